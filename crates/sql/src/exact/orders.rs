//! Refuses a query that relies on the `ORDER BY` of a subquery where DataFusion would not keep that order.

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{Expr, LogicalPlan};

use crate::frames::covers_whole_partition;

/// The results of these aggregates depend on the order of their rows.
const ORDER_DEPENDENT: [&str; 5] = ["array_agg", "string_agg", "first_value", "last_value", "nth_value"];

/// Where the rows of a plan get an order from.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    None,
    /// They were sorted, and have since been joined, grouped or combined.
    Lost,
    /// They were sorted, and have since only been filtered and projected.
    Kept,
}

fn order_of(plan: &LogicalPlan) -> Order {
    match plan {
        LogicalPlan::Sort(_) => Order::Kept,
        // That sort was for choosing the rows.
        LogicalPlan::Limit(limit) if limit.fetch.is_some() => Order::None,
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Limit(_) => {
            order_of(plan.inputs()[0])
        }
        LogicalPlan::Aggregate(aggregate) if aggregate.group_expr.is_empty() => Order::None,
        _ if plan.inputs().into_iter().any(|input| order_of(input) != Order::None) => Order::Lost,
        _ => Order::None,
    }
}

/// Gives the name of a function that takes its rows in whatever order they come.
fn relying_on_order(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Alias(alias) => relying_on_order(&alias.expr),
        Expr::AggregateFunction(call) if call.params.order_by.is_empty() => {
            Some(call.func.name()).filter(|name| ORDER_DEPENDENT.contains(name))
        }
        Expr::WindowFunction(window) if window.params.order_by.is_empty() => {
            let is_whole = covers_whole_partition(&window.params);
            let by_position = ["row_number", "lag", "lead", "ntile"];
            Some(window.fun.name())
                .filter(|name| !is_whole || by_position.contains(name) || ORDER_DEPENDENT.contains(name))
        }
        _ => None,
    }
}

pub fn check(plan: &LogicalPlan) -> Result<()> {
    let check_one = |plan: &LogicalPlan| {
        let (input, functions) = match plan {
            LogicalPlan::Limit(limit) if order_of(&limit.input) == Order::Lost => {
                return plan_err!(
                    "the ORDER BY of a subquery does not reach this LIMIT; put an ORDER BY before the LIMIT"
                );
            }
            LogicalPlan::Aggregate(aggregate) => (&aggregate.input, &aggregate.aggr_expr),
            LogicalPlan::Window(window) => (&window.input, &window.window_expr),
            _ => return Ok(TreeNodeRecursion::Continue),
        };
        match functions.iter().find_map(relying_on_order).filter(|_| order_of(input) != Order::None) {
            Some(name) if matches!(plan, LogicalPlan::Window(_)) => {
                plan_err!("the ORDER BY of a subquery does not reach {name}; put it inside OVER (...)")
            }
            Some(name) => plan_err!("the ORDER BY of a subquery does not reach {name}; write {name}(... ORDER BY ...)"),
            None => Ok(TreeNodeRecursion::Continue),
        }
    };
    plan.apply_with_subqueries(check_one).map(drop)
}
