//! Bounds, from the logical plan alone, what planning a query and evaluating its expressions will cost.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{BinaryExpr, Expr, GroupingSet, LogicalPlan, Operator};
use foldhash::HashMap;

use super::Budget;
use super::sizes::bytes_of_scalar;

/// The most parts, and levels, that one expression may have once the optimizer has expanded it.
const EXPANDED_PARTS: usize = 100_000;
const EXPANDED_DEPTH: usize = 300;
/// The optimizer may join all of a query's conditions into chains of `AND` or `OR`, as deep as they are long.
const CONDITIONS: usize = 2000;
const GROUPING_SETS: usize = 4096;
/// The result of one part of an expression takes about this much for each row.
const PART_BYTES: usize = 16;

/// The size of an expression, once the optimizer has put the expression of each column in its place.
#[derive(Clone, Copy)]
struct Expansion {
    parts: usize,
    depth: usize,
}

const ONE_PART: Expansion = Expansion { parts: 1, depth: 1 };

/// The expansion of each column, by its name.
type Columns = HashMap<String, Expansion>;

/// The optimizer writes the operands of these out twice.
fn is_doubling(expr: &Expr) -> bool {
    match expr {
        Expr::ScalarFunction(call) => ["coalesce", "nvl"].contains(&call.name()),
        other => matches!(other, Expr::Between(_) | Expr::SetComparison(_)),
    }
}

fn expand(expr: &Expr, columns: &Columns) -> Result<Expansion> {
    if let Expr::Column(column) = expr {
        return Ok(columns.get(&column.name).copied().unwrap_or(ONE_PART));
    }
    let (mut parts, mut depth) = (0usize, 0);
    expr.apply_children(|child| {
        let child = expand(child, columns)?;
        parts = parts.saturating_add(child.parts);
        depth = child.depth.max(depth);
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(Expansion {
        parts: parts.saturating_mul(if is_doubling(expr) { 2 } else { 1 }).saturating_add(1),
        depth: depth + usize::from(!matches!(expr, Expr::Alias(_))),
    })
}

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

fn check_expansion(plan: &LogicalPlan) -> Result<Columns> {
    if grouping_sets(plan) > GROUPING_SETS {
        return plan_err!("the query has more than {GROUPING_SETS} grouping sets; give CUBE fewer columns");
    }
    let mut columns = Columns::default();
    for input in plan.inputs() {
        for (name, own) in check_expansion(input)? {
            let known = columns.entry(name).or_insert(own);
            *known = Expansion { parts: own.parts.max(known.parts), depth: own.depth.max(known.depth) };
        }
    }
    plan.apply_subqueries(|subquery| check_expansion(subquery).map(|_| TreeNodeRecursion::Continue))?;
    // A condition is pushed down through projections, and takes in the expression of each column that it names.
    let no_columns = Columns::default();
    let taken_in = if matches!(plan, LogicalPlan::Filter(_) | LogicalPlan::Join(_)) { &columns } else { &no_columns };
    plan.apply_expressions(|expr| {
        if expand(expr, taken_in)?.parts > EXPANDED_PARTS {
            return plan_err!("an expression of the query expands to more than {EXPANDED_PARTS} parts; simplify it");
        }
        // Projections are merged too, where that repeats nothing.
        if expand(expr, &columns)?.depth > EXPANDED_DEPTH {
            return plan_err!("an expression of the query expands to more than {EXPANDED_DEPTH} deep; simplify it");
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let outputs = match plan {
        LogicalPlan::Projection(projection) => &projection.expr,
        LogicalPlan::Aggregate(aggregate) => &aggregate.group_expr,
        _ => return Ok(columns),
    };
    let names = plan.schema().fields().iter().map(|field| field.name().clone());
    names.zip(outputs).map(|(name, expr)| Ok((name, expand(expr, &columns)?))).collect()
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

/// Refuses a plan that the optimizer would make far larger or deeper, since nothing can stop it meanwhile.
pub fn check_planning_cost(plan: &LogicalPlan) -> Result<()> {
    check_conditions(plan)?;
    check_expansion(plan).map(drop)
}

/// Gives the most rows that a batch of this optimized plan may have, and the most bytes that the expressions of one of
/// its operators take for a row. A constant can be copied to every row.
pub fn batch_rows_for(plan: &LogicalPlan, budget: &Budget) -> Result<(usize, usize)> {
    let mut most_bytes = 1;
    plan.apply_with_subqueries(|operator| {
        let mut bytes = PART_BYTES * operator.schema().fields().len();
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
