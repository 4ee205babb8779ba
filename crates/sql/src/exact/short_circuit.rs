//! Lets one condition guard another that can fail, as in `WHERE n <> 0 AND total / n > 20`.
//!
//! DataFusion evaluates both sides of `AND` and `OR` for a whole batch, so the division would meet the zeros. Each
//! condition that divides by a column or casts text is put last, in a `CASE`, which evaluates a branch only for the
//! rows that reach it.

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, JoinType, Result};
use datafusion::logical_expr::utils::{merge_schema, split_binary_owned, split_conjunction};
use datafusion::logical_expr::{Case, Expr, ExprSchemable, LogicalPlan, Operator, lit};

use super::arithmetic::CHECKED_DIVIDE;
use super::uuids;

/// Returns true if an expression divides by something that may be zero, or casts text that may not fit.
fn needs_guard(expr: &Expr, schema: &DFSchema) -> bool {
    let is_variable = |divisor: &Expr| divisor.as_literal().is_none();
    let can_fail = |part: &Expr| {
        Ok(match part {
            Expr::BinaryExpr(binary) if matches!(binary.op, Operator::Divide | Operator::Modulo) => {
                is_variable(&binary.right) && !binary.right.get_type(schema)?.is_floating()
            }
            Expr::ScalarFunction(call) if call.name() == CHECKED_DIVIDE => call.args.get(1).is_some_and(is_variable),
            Expr::ScalarFunction(call) => uuids::is_failing_cast(&call.func),
            Expr::Cast(cast) => !cast.field.data_type().is_string() && cast.expr.get_type(schema)?.is_string(),
            _ => false,
        })
    };
    expr.exists(can_fail).unwrap_or(true)
}

/// Returns true if an operator is a filter whose condition has a part that can fail.
pub fn is_filter_to_guard(operator: &LogicalPlan) -> bool {
    matches!(operator, LogicalPlan::Filter(filter) if needs_guard(&filter.predicate, filter.input.schema()))
}

/// Rewrites a chain of `AND`s or `OR`s as a `CASE` that tests the safe links first, and then each link that can fail.
/// The result is true for the same rows. Where the original is null it may be false, which a filter treats alike.
fn guarded(condition: Expr, schema: &DFSchema) -> Expr {
    let joining = match &condition {
        Expr::BinaryExpr(binary) if matches!(binary.op, Operator::And | Operator::Or) => binary.op,
        _ => return condition,
    };
    if !needs_guard(&condition, schema) {
        return condition;
    }
    let links = split_binary_owned(condition, joining);
    let (fallible, guards): (Vec<_>, Vec<_>) = links.into_iter().partition(|link| needs_guard(link, schema));
    let is_and = joining == Operator::And;
    let guard = guards.into_iter().reduce(if is_and { Expr::and } else { Expr::or });
    let mut tests = Vec::from_iter(guard.into_iter().chain(fallible.into_iter().map(|link| guarded(link, schema))));
    let last = tests.pop();
    // An `AND` is decided by the first test that is not true, and an `OR` by the first that is true.
    let deciding_branch = |test: Expr| {
        let decides = if is_and { test.is_not_true() } else { test };
        (Box::new(decides), Box::new(lit(!is_and)))
    };
    Expr::Case(Case::new(None, tests.into_iter().map(deciding_branch).collect(), last.map(Box::new)))
}

/// Guards a filter's condition. Its comparisons of a column with a constant also stay outside the `CASE`, where a scan
/// can skip row groups by them.
fn guarded_filter(condition: Expr, schema: &DFSchema) -> Expr {
    let links = split_conjunction(&condition);
    let can_skip_rows = |link: &&Expr| {
        matches!(link, Expr::BinaryExpr(binary)
            if binary.left.try_as_col().is_some() && binary.right.as_literal().is_some())
    };
    let comparisons = Vec::from_iter(links.into_iter().filter(can_skip_rows).cloned());
    comparisons.into_iter().fold(guarded(condition, schema), Expr::and)
}

/// Guards the conditions of filters and joins. It runs on the optimized plan, since a `CASE` cannot be pushed down in
/// parts.
pub fn guard_conditions(plan: LogicalPlan) -> Result<LogicalPlan> {
    let guard = |mut operator: LogicalPlan| {
        match &mut operator {
            LogicalPlan::Filter(filter) if needs_guard(&filter.predicate, filter.input.schema()) => {
                filter.predicate = guarded_filter(filter.predicate.clone(), filter.input.schema());
            }
            // The other joins come from subqueries, and some of them tell null from false.
            LogicalPlan::Join(join) if join.join_type == JoinType::Inner || join.join_type.is_outer() => {
                let schema = merge_schema(&[&join.left, &join.right]);
                join.filter = join.filter.take().map(|condition| guarded(condition, &schema));
            }
            _ => return Ok(Transformed::no(operator)),
        }
        Ok(Transformed::yes(operator))
    };
    plan.transform_up_with_subqueries(guard).data()
}
