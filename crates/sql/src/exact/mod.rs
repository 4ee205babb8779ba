//! This module makes DataFusion's answers exact, or else refuses the query. Start at [`Exactness`].
//!
//! It is one analyzer rule, which runs before DataFusion's own. It goes through the plan from the leaves up, and through
//! each expression from its operands up, so the types that it sees are final:
//!
//! 1. `operands`, `times` and `ranges` choose the types of an expression's operands, where DataFusion's choice would lose something.
//! 2. DataFusion casts the rest.
//! 3. `arithmetic`, `casts`, `doubles`, `percentiles`, `rounding` and `sums` put exact functions in place of those that
//!    wrap or round wrongly.
//!
//! Apart from that, `orders` refuses an `ORDER BY` that would have no effect, `intervals` refuses what would misjudge
//! their lengths, `frames` keeps rounding errors out of moving windows, `optimizer` holds back the rules that would change
//! an answer, `short_circuit` lets one condition guard another, and `statistics` keeps scans from skipping NaN.

mod arithmetic;
mod casts;
mod decimals;
mod doubles;
mod intervals;
mod operands;
mod optimizer;
mod orders;
mod percentiles;
mod ranges;
mod rounding;
mod short_circuit;
mod statistics;
mod sums;
mod times;
mod unifying;

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRewriter};
use datafusion::common::{DFSchema, ExprSchema, Result};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{AggregateUDF, Expr, LogicalPlan, ScalarUDF, Subquery};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercionRewriter;

use self::arithmetic::Calculation;
pub use self::casts::Types;
pub use self::decimals::decimal;
pub use self::optimizer::rules as optimizer_rules;
pub use self::short_circuit::guard_conditions;
pub use self::statistics::SkippingByDoubles;
pub use self::times::{check_in_calendar, extend_date_trunc, has_time_of_day};
use crate::budget::{bound_operator, bound_planned_function, check_running, checkpoint_arguments};

/// The functions that the rule calls. A node needs them by name, to run part of another's plan.
pub fn functions() -> (Vec<Arc<ScalarUDF>>, Vec<Arc<AggregateUDF>>) {
    let scalars =
        arithmetic::functions().chain(casts::functions()).chain(doubles::functions()).chain(times::functions());
    let scalars = scalars.chain(rounding::functions()).chain(sums::list_functions());
    (scalars.collect(), sums::functions().chain([percentiles::function()]).collect())
}

#[derive(Debug)]
pub struct Exactness;

impl AnalyzerRule for Exactness {
    fn name(&self) -> &str {
        "exactness"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        orders::check(&plan)?;
        rewrite_plan(plan, &[])
    }
}

/// `outer` has the columns of the queries around this one, from the outermost in.
fn rewrite_plan(plan: LogicalPlan, outer: &[&DFSchema]) -> Result<LogicalPlan> {
    let is_join = matches!(plan, LogicalPlan::Join(_));
    let mut left_columns = None::<Arc<DFSchema>>;
    let rewrite_input = |input| {
        // The right side of a lateral join sees the left.
        let visible = [outer, Vec::from_iter(left_columns.as_deref()).as_slice()].concat();
        let input = rewrite_plan(input, &visible)?;
        left_columns = is_join.then(|| input.schema().clone());
        Ok(Transformed::yes(input))
    };
    let mut plan = plan.map_children(rewrite_input).data()?;
    if let LogicalPlan::Subquery(subquery) = &mut plan {
        subquery.outer_ref_columns = subquery.subquery.all_out_ref_exprs();
    }

    let (schema, names) = (merge_schema(&plan.inputs()), NamePreserver::new(&plan));
    let mut rewriter = Rewriter { schema: &schema, outer, calculations: Vec::new() };
    let mut rewrite = |expr: Expr| {
        let name = names.save(&expr);
        Ok(Transformed::yes(name.restore(expr.rewrite(&mut rewriter)?.data)))
    };
    let plan = plan.map_expressions(|expr| match expr {
        // With a name of its own, it would no longer be known as a grouping set.
        Expr::GroupingSet(_) => expr.map_children(&mut rewrite),
        // Its arguments must still equal the keys, names and all.
        Expr::AggregateFunction(ref call) if call.func.name() == "grouping" => expr.map_children(&mut rewrite),
        _ => rewrite(expr),
    });
    let mut plan = unifying::unify_columns(plan?.data, &schema)?;
    intervals::check_operator(&plan, &schema)?;
    doubles::make_sort_keys_canonical(&mut plan, &schema)?;
    ranges::separate_windows(TypeCoercionRewriter::new(&schema).coerce_plan(plan)?.recompute_schema()?)
}

struct Rewriter<'a> {
    schema: &'a DFSchema,
    outer: &'a [&'a DFSchema],
    /// This has the kind of each expression that is being rewritten, from the outermost in.
    calculations: Vec<Calculation>,
}

impl Rewriter<'_> {
    fn rewrite_subquery(&self, subquery: &mut Subquery) -> Result<()> {
        let outer = [self.outer, &[self.schema]].concat();
        subquery.subquery = Arc::new(rewrite_plan(LogicalPlan::clone(&subquery.subquery), &outer)?);
        subquery.outer_ref_columns = subquery.subquery.all_out_ref_exprs();
        Ok(())
    }
}

impl TreeNodeRewriter for Rewriter<'_> {
    type Node = Expr;

    fn f_down(&mut self, expr: Expr) -> Result<Transformed<Expr>> {
        // This must be known before its operands have casts that the user did not write.
        let outer = self.calculations.last().copied().unwrap_or_default();
        self.calculations.push(Calculation::of(&expr, outer, self.schema)?);
        Ok(Transformed::no(expr))
    }

    fn f_up(&mut self, mut expr: Expr) -> Result<Transformed<Expr>> {
        check_running()?;
        let schema = self.schema;
        let calculation = self.calculations.pop().unwrap_or_default();
        match &mut expr {
            Expr::ScalarSubquery(subquery) => {
                self.rewrite_subquery(subquery)?;
                optimizer::check_scalar_subquery(subquery)?;
            }
            Expr::Exists(exists) => self.rewrite_subquery(&mut exists.subquery)?,
            Expr::InSubquery(among) => self.rewrite_subquery(&mut among.subquery)?,
            Expr::SetComparison(comparison) => self.rewrite_subquery(&mut comparison.subquery)?,
            Expr::OuterReferenceColumn(field, column) => {
                if let Some(now) = self.outer.iter().rev().find_map(|outer| outer.field_from_column(column).ok()) {
                    *field = now.clone();
                }
            }
            _ => {}
        }
        intervals::check_expression(&expr, schema)?;
        ranges::choose_types(&mut expr, schema)?;
        unifying::unify_operands(&mut expr, schema)?;
        arithmetic::choose_types(&mut expr, schema, calculation)?;
        let expr = times::choose_types(expr, schema)?;
        let expr = sums::make_list_totals_exact(expr, schema)?;
        let mut expr = TypeCoercionRewriter::new(schema).f_up(expr)?.data;
        doubles::make_keys_canonical(&mut expr, schema)?;
        let expr = arithmetic::make_checked(expr, schema)?;
        let expr = casts::make_exact(expr, schema)?;
        let expr = sums::make_checked(expr, schema)?;
        let expr = percentiles::make_exact(expr, schema)?;
        let mut expr = rounding::make_exact(expr, schema)?;
        bound_planned_function(&mut expr);
        checkpoint_arguments(bound_operator(expr), schema).map(Transformed::yes)
    }
}
