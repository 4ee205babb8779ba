//! Makes DataFusion's answers exact, or else refuses the query. Start at [`Exactness`].
//!
//! That is one analyzer rule, which runs before DataFusion's own. It goes through the plan from the leaves up, and
//! through each expression from its operands up, so the types that it sees are final. It treats each expression in
//! three stages:
//!
//! 1. `unifying`, `arithmetic`, `times` and `ranges` choose the types of the operands, where DataFusion's choice would
//!    lose something.
//! 2. DataFusion casts the rest.
//! 3. `arithmetic`, `casts`, `doubles`, `percentiles`, `rounding` and `sums` put exact functions in place of those that
//!    wrap or round wrongly.
//!
//! Other modules each prevent one kind of wrong answer or needless refusal:
//!
//! - `bytes` and `uuids` read text as the bytes or the UUID that it spells.
//! - `null_sums` lets a column that has been null so far be summed.
//! - `orders` refuses an `ORDER BY` that would have no effect.
//! - `intervals` refuses whatever would misjudge the length of an interval.
//! - `crate::frames` keeps rounding errors out of moving windows.
//! - `optimizer` holds back the rules that would change an answer.
//! - `short_circuit` lets one condition guard another.
//! - `statistics` keeps scans from skipping NaN.

mod arithmetic;
mod bytes;
mod casts;
mod decimals;
mod doubles;
mod intervals;
mod null_sums;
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
mod totals;
mod unifying;
mod uuids;

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRewriter};
use datafusion::common::{DFSchema, ExprSchema, Result};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{AggregateUDF, Expr, LogicalPlan, ScalarUDF, Subquery};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercionRewriter;

use self::arithmetic::DecimalContext;
pub use self::bytes::bytes_of_text;
pub use self::casts::TableTypes;
pub use self::decimals::decimal;
pub use self::null_sums::lenient_sum;
pub use self::optimizer::rules as optimizer_rules;
pub use self::short_circuit::guard_conditions;
pub use self::statistics::SkippingByDoubles;
pub use self::times::{check_in_calendar, extend_date_trunc, has_time_of_day};
use crate::budget::{bound_operator, bound_planned_function, check_running, checkpoint_arguments};

/// Returns the scalar functions that the rule puts into plans. A node must know them by name, to run part of another
/// node's plan.
pub fn scalar_functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    arithmetic::functions()
        .chain(casts::functions())
        .chain(doubles::functions())
        .chain(times::functions())
        .chain(rounding::functions())
        .chain(uuids::functions())
        .chain(sums::list_functions())
}

/// Returns the aggregates that the rule puts into plans, which a node must also know by name.
pub fn aggregate_functions() -> impl Iterator<Item = Arc<AggregateUDF>> {
    sums::functions().chain([percentiles::function()])
}

/// The analyzer rule that makes a plan exact.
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

/// Rewrites the inputs of `plan`, then its expressions, and then the operator itself. `outer` has the columns of the
/// queries around this one, from the outermost in.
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

    let schema = merge_schema(&plan.inputs());
    let names = NamePreserver::new(&plan);
    let mut rewriter = ExprRewriter { schema: &schema, outer, decimal_contexts: Vec::new() };
    let mut rewrite = |expr: Expr| {
        let name = names.save(&expr);
        Ok(Transformed::yes(name.restore(expr.rewrite(&mut rewriter)?.data)))
    };
    let plan = plan.map_expressions(|expr| match expr {
        // Only the keys inside are rewritten. If the set itself got an alias, DataFusion would no longer see a grouping
        // set.
        Expr::GroupingSet(_) => expr.map_children(&mut rewrite),
        // The arguments of `grouping` are rewritten like the keys, because they must still equal those, aliases
        // included.
        Expr::AggregateFunction(ref call) if call.func.name() == "grouping" => expr.map_children(&mut rewrite),
        _ => rewrite(expr),
    });
    let mut plan = unifying::unify_columns(plan?.data, &schema)?;
    intervals::check_operator(&plan, &schema)?;
    doubles::make_sort_keys_canonical(&mut plan, &schema)?;
    ranges::separate_windows(TypeCoercionRewriter::new(&schema).coerce_plan(plan)?.recompute_schema()?)
}

/// Rewrites the expressions of one operator.
struct ExprRewriter<'a> {
    /// The columns of the operator's inputs.
    schema: &'a DFSchema,
    /// The columns of the queries around this one, from the outermost in.
    outer: &'a [&'a DFSchema],
    /// Has an entry for each expression that is being rewritten, from the outermost in.
    decimal_contexts: Vec<DecimalContext>,
}

impl ExprRewriter<'_> {
    fn rewrite_subquery(&self, subquery: &mut Subquery) -> Result<()> {
        let outer = [self.outer, &[self.schema]].concat();
        subquery.subquery = Arc::new(rewrite_plan(LogicalPlan::clone(&subquery.subquery), &outer)?);
        subquery.outer_ref_columns = subquery.subquery.all_out_ref_exprs();
        Ok(())
    }

    /// If `expr` has a subquery, rewrites that. If it is a column of an outer query, gives it that column's new type.
    fn rewrite_links_to_other_queries(&self, expr: &mut Expr) -> Result<()> {
        match expr {
            Expr::ScalarSubquery(subquery) => {
                self.rewrite_subquery(subquery)?;
                optimizer::check_scalar_subquery(subquery)?;
            }
            Expr::Exists(exists) => self.rewrite_subquery(&mut exists.subquery)?,
            Expr::InSubquery(among) => self.rewrite_subquery(&mut among.subquery)?,
            Expr::SetComparison(comparison) => self.rewrite_subquery(&mut comparison.subquery)?,
            Expr::OuterReferenceColumn(field, column) => {
                if let Some(rewritten) = self.outer.iter().rev().find_map(|outer| outer.field_from_column(column).ok())
                {
                    *field = rewritten.clone();
                }
            }
            _ => {}
        }
        Ok(())
    }
}

impl TreeNodeRewriter for ExprRewriter<'_> {
    type Node = Expr;

    fn f_down(&mut self, expr: Expr) -> Result<Transformed<Expr>> {
        // The context is worked out on the way down, before the operands get casts that the user did not write.
        let outer = self.decimal_contexts.last().copied().unwrap_or_default();
        self.decimal_contexts.push(DecimalContext::of(&expr, outer, self.schema)?);
        Ok(Transformed::no(expr))
    }

    fn f_up(&mut self, mut expr: Expr) -> Result<Transformed<Expr>> {
        check_running()?;
        let schema = self.schema;
        let decimal_context = self.decimal_contexts.pop().unwrap_or_default();
        self.rewrite_links_to_other_queries(&mut expr)?;
        intervals::check_expression(&expr, schema)?;

        // Deal with the types that DataFusion would take for text, or would refuse.
        let expr = uuids::make_casts_exact(expr, schema)?;
        let expr = uuids::make_calls_exact(expr, schema)?;
        let mut expr = bytes::make_casts_exact(expr)?;
        bytes::make_lengths_exact(&mut expr, schema)?;
        null_sums::resolve(&mut expr, schema)?;

        // Choose the operands' types, and let DataFusion cast the rest.
        ranges::choose_types(&mut expr, schema)?;
        unifying::unify_operands(&mut expr, schema)?;
        arithmetic::choose_types(&mut expr, schema, decimal_context)?;
        let expr = times::choose_types(expr, schema)?;
        let expr = sums::make_list_totals_exact(expr, schema)?;
        let mut expr = TypeCoercionRewriter::new(schema).f_up(expr)?.data;

        // Put exact functions in place of DataFusion's.
        doubles::make_keys_canonical(&mut expr, schema)?;
        let expr = arithmetic::make_checked(expr, schema)?;
        let expr = casts::make_exact(expr, schema)?;
        let expr = sums::make_checked(expr, schema)?;
        let expr = percentiles::make_exact(expr, schema)?;
        let mut expr = rounding::make_exact(expr, schema)?;

        // Add the budget's bounds and checkpoints, which must be in place before constants are folded.
        bound_planned_function(&mut expr);
        checkpoint_arguments(bound_operator(expr), schema).map(Transformed::yes)
    }
}
