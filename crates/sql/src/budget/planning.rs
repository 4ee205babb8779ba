//! Bounds, from the logical plan alone, what planning a query and evaluating its expressions will cost.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, plan_err};
use datafusion::execution::context::SessionConfig;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{BinaryExpr, Distinct, Expr, GroupingSet, LogicalPlan, Operator};

use super::Budget;
use super::expansion::ExpansionSurvey;
use super::sizes::bytes_of_scalar;

/// The most conditions that a query may have. The optimizer may join them all into chains of `AND` or `OR`, which are
/// as deep as they are long.
const MAX_CONDITIONS: usize = 2000;
const MAX_GROUPING_SETS: usize = 4096;
/// The work of planning a sort, and of keeping its top rows, grows with the square of its keys or faster.
const MAX_KEYS_PER_SORT: usize = 128;
const MAX_SORT_KEYS_PER_QUERY: usize = 2000;
/// The result of one part of an expression takes about this much for each row.
const PART_BYTES: usize = 16;
/// Each key of a sort takes up to this much more for each row, because a window or an aggregate keeps copies of the key
/// as separate values.
const KEY_BYTES: usize = 256;
/// These rules push conditions down towards the tables. The last sends them to other nodes, which push them down there.
const PUSHING_RULES: [&str; 4] = ["push_down_filter", "FilterPushdown", "FilterPushdown(Post)", "Shipping"];

/// Returns how many groups an operator puts each row into. That is one, unless it has a `CUBE`, a `ROLLUP` or `GROUPING
/// SETS`.
fn grouping_sets(plan: &LogicalPlan) -> usize {
    let LogicalPlan::Aggregate(aggregate) = plan else { return 1 };
    match aggregate.group_expr.first() {
        Some(Expr::GroupingSet(GroupingSet::Cube(columns))) => 2usize.saturating_pow(columns.len() as u32),
        Some(Expr::GroupingSet(GroupingSet::Rollup(columns))) => columns.len() + 1,
        Some(Expr::GroupingSet(GroupingSet::GroupingSets(sets))) => sets.len().max(1),
        _ => 1,
    }
}

/// Returns the depth of a condition once each group of `AND`s or of `OR`s is one chain.
fn chained_depth(expr: &Expr) -> usize {
    match expr {
        Expr::Not(inner) => chained_depth(inner),
        Expr::BinaryExpr(BinaryExpr { op: joining @ (Operator::And | Operator::Or), .. }) => {
            let links = split_binary(expr, *joining);
            links.len() + links.into_iter().map(chained_depth).max().unwrap_or(0)
        }
        _ => 0,
    }
}

fn check_conditions(plan: &LogicalPlan) -> Result<()> {
    let mut conditions = 0;
    plan.apply_with_subqueries(|operator| {
        conditions += match operator {
            LogicalPlan::Filter(filter) => 1 + chained_depth(&filter.predicate),
            LogicalPlan::Join(join) => join.filter.as_ref().map_or(0, chained_depth),
            _ => 0,
        };
        if conditions > MAX_CONDITIONS {
            return plan_err!("the query has more than {MAX_CONDITIONS} conditions; simplify it, or join with VALUES");
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(())
}

/// Returns the number of keys of each sort that an operator asks for: its own, and those of its windows and aggregates.
fn keys_of_sorts(operator: &LogicalPlan) -> Result<Vec<usize>> {
    let mut keys = match operator {
        LogicalPlan::Sort(sort) => vec![sort.expr.len()],
        LogicalPlan::Distinct(Distinct::On(distinct)) => Vec::from_iter(distinct.sort_expr.as_ref().map(Vec::len)),
        _ => Vec::new(),
    };
    let mut note_call = |part: &Expr| {
        match part {
            Expr::WindowFunction(call) => keys.push(call.params.partition_by.len() + call.params.order_by.len()),
            Expr::AggregateFunction(call) => keys.push(call.params.order_by.len()),
            _ => {}
        }
        Ok(TreeNodeRecursion::Continue)
    };
    operator.apply_expressions(|expr| expr.apply(&mut note_call))?;
    Ok(keys)
}

fn check_sorts_and_groups(plan: &LogicalPlan) -> Result<()> {
    let mut all_keys = 0;
    plan.apply_with_subqueries(|operator| {
        if grouping_sets(operator) > MAX_GROUPING_SETS {
            return plan_err!("the query has more than {MAX_GROUPING_SETS} grouping sets; give CUBE fewer columns");
        }
        for keys in keys_of_sorts(operator)? {
            all_keys += keys;
            if keys > MAX_KEYS_PER_SORT || all_keys > MAX_SORT_KEYS_PER_QUERY {
                return plan_err!(
                    "ORDER BY and PARTITION BY may have {MAX_KEYS_PER_SORT} keys in one place, \
                     and {MAX_SORT_KEYS_PER_QUERY} in the whole query; give them fewer"
                );
            }
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(())
}

/// Returns a copy of `session` that pushes no condition down.
fn without_pushing_rules(session: &SessionState) -> SessionState {
    let logical = session.optimizers().iter().filter(|rule| !PUSHING_RULES.contains(&rule.name()));
    let physical = session.physical_optimizers().iter().filter(|rule| !PUSHING_RULES.contains(&rule.name()));
    SessionStateBuilder::new_from_existing(session.clone())
        .with_optimizer_rules(logical.cloned().collect())
        .with_physical_optimizer_rules(physical.cloned().collect())
        .build()
}

/// Keeps the optimizer from making a plan far larger or deeper, since nothing can stop it meanwhile.
///
/// A plan that is too large already is refused. If only pushing its conditions down would make it so, `session` is
/// changed to leave them where they are. The same goes for *dynamic filters*, the conditions that an operator makes as
/// it runs, such as the bound of `max` or of `ORDER BY ... LIMIT`.
pub fn bound_planning_cost(plan: &LogicalPlan, session: &mut SessionState) -> Result<()> {
    check_conditions(plan)?;
    check_sorts_and_groups(plan)?;
    let survey = ExpansionSurvey::of(plan)?;
    survey.check_condition_parts()?;
    if survey.has_large_conditions() {
        *session = without_pushing_rules(session);
    }
    if survey.has_large_keys() {
        keep_key_bounds_in_place(session);
    }
    Ok(())
}

/// Stops `session` from pushing down the bounds that `max`, `min` and `ORDER BY ... LIMIT` find as they run.
pub fn keep_key_bounds_in_place(session: &mut SessionState) {
    let options = &mut session.config_mut().options_mut().optimizer;
    options.enable_aggregate_dynamic_filter_pushdown = false;
    options.enable_topk_dynamic_filter_pushdown = false;
}

/// Returns true if [`keep_key_bounds_in_place`] was called on the session that has this configuration.
pub fn are_key_bounds_kept_in_place(config: &SessionConfig) -> bool {
    !config.options().optimizer.enable_topk_dynamic_filter_pushdown
}

/// Says how large the batches of a plan may be.
pub struct BatchSize {
    /// The most rows that a batch may have, if one step on it is to fit the budget.
    pub max_rows: usize,
    /// The most bytes that the expressions of any one operator take for a row.
    pub expression_bytes: usize,
}

/// Estimates the batch size for an optimized plan. A constant counts in full, since it can be copied to every row.
pub fn estimate_batch_size(plan: &LogicalPlan, budget: &Budget) -> Result<BatchSize> {
    let mut most_bytes = 1;
    plan.apply_with_subqueries(|operator| {
        let mut bytes = PART_BYTES * operator.schema().fields().len();
        bytes += KEY_BYTES * keys_of_sorts(operator)?.iter().sum::<usize>();
        let mut measure = |part: &Expr| {
            bytes += part.as_literal().map_or(PART_BYTES, bytes_of_scalar);
            // A list of constants becomes one set, which is not copied.
            let is_set = matches!(part, Expr::InList(among)
                if matches!(*among.expr, Expr::Column(_)) && among.list.iter().all(|item| item.as_literal().is_some()));
            Ok(if is_set { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
        };
        if !matches!(operator, LogicalPlan::Values(_)) {
            operator.apply_expressions(|expr| expr.apply(&mut measure))?;
        }
        most_bytes = most_bytes.max(bytes.saturating_mul(grouping_sets(operator)));
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(BatchSize { max_rows: budget.step_bytes() / most_bytes, expression_bytes: most_bytes })
}
