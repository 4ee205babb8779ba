//! Keeps DataFusion's optimizer rules away from the plans that they would change wrongly.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, FunctionalDependencies, JoinType, NullEquality, Result, plan_err};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan, Subquery};
use datafusion::optimizer::{ApplyOrder, Optimizer, OptimizerConfig, OptimizerRule};

use super::short_circuit::is_filter_to_guard;
use crate::budget::{ExpansionSurvey, check_running};

type Rule = Arc<dyn OptimizerRule + Send + Sync>;
type PlanTest = fn(&LogicalPlan) -> bool;

/// Each pair has the name of a rule, and a test for the plans that it gets wrong or makes too large. The rule is
/// skipped for those plans.
const EXCEPTIONS: [(&str, PlanTest); 5] = [
    ("push_down_filter", filters_a_total_by_no_column),
    ("extract_equijoin_predicate", matches_null_keys),
    ("eliminate_cross_join", has_inner_join_on_null_keys),
    ("push_down_limit", limits_by_large_keys),
    ("common_sub_expression_eliminate", has_filter_to_guard),
];
/// These rules drop keys, groups or joins because of functional dependencies, which say that some columns determine
/// others. DataFusion gets those wrong for a group of joined groups, so these rules are given plans without any.
const TRUSTING_DEPENDENCIES: [&str; 4] =
    ["eliminate_duplicated_expr", "eliminate_join", "optimize_projections", "replace_distinct_aggregate"];

/// Returns true for a filter with a condition that names no column, above an aggregate that has a grand total. The rule
/// would push that condition below the aggregate, which returns its total even for no rows.
fn filters_a_total_by_no_column(plan: &LogicalPlan) -> bool {
    let LogicalPlan::Filter(filter) = plan else { return false };
    let mut conditions = split_conjunction(&filter.predicate);
    let mut input = &*filter.input;
    // The rule merges filters first.
    while let LogicalPlan::Filter(inner) = input {
        conditions.extend(split_conjunction(&inner.predicate));
        input = &inner.input;
    }
    let LogicalPlan::Aggregate(aggregate) = input else { return false };
    let has_total = aggregate.group_expr.iter().all(|group| matches!(group, Expr::GroupingSet(_)));
    has_total && conditions.iter().any(|condition| !condition.any_column_refs())
}

/// Returns true for a join in which null keys match. The rule would make an `=` one more key of that join, so that it
/// would be true of two nulls.
fn matches_null_keys(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNull)
}

/// Returns true if the plan has an inner join in which null keys match. The rule merges all inner joins into one list,
/// whose keys then either all match nulls or all do not.
fn has_inner_join_on_null_keys(plan: &LogicalPlan) -> bool {
    any_operator(plan, |part| {
        matches_null_keys(part) && matches!(part, LogicalPlan::Join(join) if join.join_type == JoinType::Inner)
    })
}

/// Returns true for a limit or a sort whose keys would expand too far. The rule writes sort keys out through each
/// projection, to see whether the sort can go below a join.
fn limits_by_large_keys(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::Limit(_) | LogicalPlan::Sort(_))
        && ExpansionSurvey::of(plan).map_or(true, |survey| survey.has_large_keys())
}

/// Returns true if any filter of the plan has a part that can fail. If the filter repeats a division, the rule would
/// compute that first for all rows, before the condition that guards it. The rule takes a whole plan at once, so the
/// whole plan is searched.
fn has_filter_to_guard(plan: &LogicalPlan) -> bool {
    any_operator(plan, is_filter_to_guard)
}

/// Returns true if any operator of `plan`, or of its subqueries, passes `test`.
fn any_operator(plan: &LogicalPlan, test: PlanTest) -> bool {
    let look = |part: &LogicalPlan| Ok(if test(part) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue });
    matches!(plan.apply_with_subqueries(look), Ok(TreeNodeRecursion::Stop))
}

/// Removes the functional dependencies from the schemas of a plan.
fn without_dependencies(plan: LogicalPlan) -> Result<LogicalPlan> {
    if !any_operator(&plan, |part| !part.schema().functional_dependencies().is_empty()) {
        return Ok(plan);
    }
    let forget = |mut part: LogicalPlan| {
        let schema = match &mut part {
            LogicalPlan::Aggregate(aggregate) => &mut aggregate.schema,
            LogicalPlan::Distinct(Distinct::On(distinct)) => &mut distinct.schema,
            LogicalPlan::Join(join) => &mut join.schema,
            LogicalPlan::Projection(projection) => &mut projection.schema,
            LogicalPlan::SubqueryAlias(alias) => &mut alias.schema,
            LogicalPlan::Union(union) => &mut union.schema,
            LogicalPlan::Unnest(unnest) => &mut unnest.schema,
            LogicalPlan::Window(window) => &mut window.schema,
            _ => return Ok(Transformed::no(part)),
        };
        if !schema.functional_dependencies().is_empty() {
            *schema = Arc::new(DFSchema::clone(schema).with_functional_dependencies(FunctionalDependencies::empty())?);
        }
        Ok(Transformed::yes(part))
    };
    plan.transform_up_with_subqueries(forget).data()
}

/// Returns DataFusion's rules, each with its exception, and with a checkpoint.
pub fn rules() -> Vec<Rule> {
    let with_exception = |rule: Rule| -> Rule {
        let is_exception = EXCEPTIONS.iter().find(|(name, _)| *name == rule.name()).map(|(_, test)| *test);
        Arc::new(WithException { rule, is_exception })
    };
    Optimizer::new().rules.into_iter().map(with_exception).collect()
}

/// One of DataFusion's rules, which passes a checkpoint first and skips the plans that `is_exception` picks.
#[derive(Debug)]
struct WithException {
    rule: Rule,
    is_exception: Option<PlanTest>,
}

impl OptimizerRule for WithException {
    fn name(&self) -> &str {
        self.rule.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.rule.apply_order()
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        check_running()?;
        if self.is_exception.is_some_and(|test| test(&plan)) {
            Ok(Transformed::no(plan))
        } else if TRUSTING_DEPENDENCIES.contains(&self.name()) {
            self.rule.rewrite(without_dependencies(plan)?, config)
        } else {
            self.rule.rewrite(plan, config)
        }
    }
}

/// Refuses a scalar subquery that refers to the outer query and has `HAVING` with no `GROUP BY`. The rule that turns
/// the subquery into a join would drop that condition, if it is true for an empty input.
pub fn check_scalar_subquery(subquery: &Subquery) -> Result<()> {
    let filters_a_total = |part: &LogicalPlan| match part {
        LogicalPlan::Filter(filter) => {
            matches!(&*filter.input, LogicalPlan::Aggregate(total) if total.group_expr.is_empty())
        }
        _ => false,
    };
    if !subquery.outer_ref_columns.is_empty() && subquery.subquery.exists(|part| Ok(filters_a_total(part)))? {
        return plan_err!(
            "a subquery that refers to the outer query cannot have HAVING with no GROUP BY; select CASE WHEN ... THEN ... END"
        );
    }
    Ok(())
}
