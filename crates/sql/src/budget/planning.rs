//! Bounds, from the logical plan alone, what planning a query and evaluating its expressions will cost.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, plan_err};
use datafusion::execution::context::SessionConfig;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{BinaryExpr, Distinct, Expr, GroupingSet, LogicalPlan, Operator};

use super::Budget;
use super::expansion::Survey;
use super::sizes::bytes_of_scalar;

/// The optimizer may join all of a query's conditions into chains of `AND` or `OR`, as deep as they are long.
const CONDITIONS: usize = 2000;
const GROUPING_SETS: usize = 4096;
/// The work of planning a sort, and of keeping its top rows, grows with the square of its keys or faster.
const KEYS_OF_A_SORT: usize = 128;
const KEYS_OF_ALL_SORTS: usize = 2000;
/// The result of one part of an expression takes about this much for each row.
const PART_BYTES: usize = 16;
/// Each key of a sort takes up to this much more. A window or an aggregate keeps copies of it as values of their own.
const KEY_BYTES: usize = 256;
/// These rules push conditions down towards the tables. The last sends them to other nodes, which push them down there.
const PUSHING_RULES: [&str; 4] = ["push_down_filter", "FilterPushdown", "FilterPushdown(Post)", "Shipping"];

/// Gives how many groups each row goes into. It is one, unless there is a `CUBE`, a `ROLLUP` or `GROUPING SETS`.
fn grouping_sets(plan: &LogicalPlan) -> usize {
    let LogicalPlan::Aggregate(aggregate) = plan else { return 1 };
    match aggregate.group_expr.first() {
        Some(Expr::GroupingSet(GroupingSet::Cube(columns))) => 2usize.saturating_pow(columns.len() as u32),
        Some(Expr::GroupingSet(GroupingSet::Rollup(columns))) => columns.len() + 1,
        Some(Expr::GroupingSet(GroupingSet::GroupingSets(sets))) => sets.len().max(1),
        _ => 1,
    }
}

/// Gives the depth of a condition once each group of `AND`s or of `OR`s is one chain.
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
        if conditions > CONDITIONS {
            return plan_err!("the query has more than {CONDITIONS} conditions; simplify it, or join with VALUES");
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(())
}

/// Gives the number of keys of each sort that an operator asks for: its own, and those of its windows and aggregates.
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
        if grouping_sets(operator) > GROUPING_SETS {
            return plan_err!("the query has more than {GROUPING_SETS} grouping sets; give CUBE fewer columns");
        }
        for keys in keys_of_sorts(operator)? {
            all_keys += keys;
            if keys > KEYS_OF_A_SORT || all_keys > KEYS_OF_ALL_SORTS {
                return plan_err!(
                    "ORDER BY and PARTITION BY may have {KEYS_OF_A_SORT} keys in one place, \
                     and {KEYS_OF_ALL_SORTS} in the whole query; give them fewer"
                );
            }
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(())
}

/// Gives a session that pushes no condition down.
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
/// A plan that is too large already is refused. If only pushing its conditions down would make it so, `session` is changed
/// to leave them where they are. The same goes for *dynamic filters*, the conditions that an operator makes as it runs,
/// such as the bound of `max` or of `ORDER BY ... LIMIT`.
pub fn bound_planning_cost(plan: &LogicalPlan, session: &mut SessionState) -> Result<()> {
    check_conditions(plan)?;
    check_sorts_and_groups(plan)?;
    let survey = Survey::of(plan)?;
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

/// Tells whether [`keep_key_bounds_in_place`] was called on the session that has this configuration.
pub fn are_key_bounds_kept_in_place(config: &SessionConfig) -> bool {
    !config.options().optimizer.enable_topk_dynamic_filter_pushdown
}

/// Gives the most rows that a batch of this optimized plan may have, and the most bytes that the expressions of one of
/// its operators take for a row. A constant can be copied to every row.
pub fn batch_rows_for(plan: &LogicalPlan, budget: &Budget) -> Result<(usize, usize)> {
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
    Ok((budget.step_bytes() / most_bytes, most_bytes))
}
