//! Refuses a query that relies on the `ORDER BY` of a subquery where DataFusion would not keep that order.

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{Expr, LogicalPlan};

use crate::frames::covers_whole_partition;

/// The results of these aggregates depend on the order of their rows.
const ORDER_DEPENDENT: [&str; 5] = ["array_agg", "string_agg", "first_value", "last_value", "nth_value"];

/// The results of these window functions depend on a row's position, whatever its frame is.
const POSITION_DEPENDENT: [&str; 4] = ["row_number", "lag", "lead", "ntile"];

/// Says what has become of an `ORDER BY` by the time that rows leave a plan.
#[derive(Clone, Copy, PartialEq)]
enum RowOrder {
    /// The query has asked for no order of these rows.
    None,
    /// The rows were sorted, and have since been joined, grouped or combined.
    Lost,
    /// The rows were sorted, and have since only been filtered and projected.
    Kept,
}

fn order_of(plan: &LogicalPlan) -> RowOrder {
    match plan {
        LogicalPlan::Sort(_) => RowOrder::Kept,
        // A sort below a `LIMIT` has served its purpose, which was to choose the rows.
        LogicalPlan::Limit(limit) if limit.fetch.is_some() => RowOrder::None,
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Limit(_) => {
            order_of(plan.inputs()[0])
        }
        LogicalPlan::Aggregate(aggregate) if aggregate.group_expr.is_empty() => RowOrder::None,
        _ if plan.inputs().into_iter().any(|input| order_of(input) != RowOrder::None) => RowOrder::Lost,
        _ => RowOrder::None,
    }
}

/// If `expr` calls a function whose result depends on the order in which its rows happen to come, returns the
/// function's name.
fn relying_on_order(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Alias(alias) => relying_on_order(&alias.expr),
        Expr::AggregateFunction(call) if call.params.order_by.is_empty() => {
            Some(call.func.name()).filter(|name| ORDER_DEPENDENT.contains(name))
        }
        Expr::WindowFunction(window) if window.params.order_by.is_empty() => {
            let name = window.fun.name();
            let depends_on_order = !covers_whole_partition(&window.params)
                || POSITION_DEPENDENT.contains(&name)
                || ORDER_DEPENDENT.contains(&name);
            depends_on_order.then_some(name)
        }
        _ => None,
    }
}

fn check_operator(operator: &LogicalPlan) -> Result<()> {
    let (input, functions) = match operator {
        LogicalPlan::Limit(limit) if order_of(&limit.input) == RowOrder::Lost => {
            return plan_err!("the ORDER BY of a subquery does not reach this LIMIT; put an ORDER BY before the LIMIT");
        }
        LogicalPlan::Aggregate(aggregate) => (&aggregate.input, &aggregate.aggr_expr),
        LogicalPlan::Window(window) => (&window.input, &window.window_expr),
        _ => return Ok(()),
    };
    let Some(name) = functions.iter().find_map(relying_on_order) else { return Ok(()) };
    if order_of(input) == RowOrder::None {
        Ok(())
    } else if matches!(operator, LogicalPlan::Window(_)) {
        plan_err!("the ORDER BY of a subquery does not reach {name}; put it inside OVER (...)")
    } else {
        plan_err!("the ORDER BY of a subquery does not reach {name}; write {name}(... ORDER BY ...)")
    }
}

/// Fails if a `LIMIT`, an aggregate or a window function anywhere in `plan` relies on an order that may not reach it.
pub fn check(plan: &LogicalPlan) -> Result<()> {
    plan.apply_with_subqueries(|operator| {
        check_operator(operator)?;
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(())
}
