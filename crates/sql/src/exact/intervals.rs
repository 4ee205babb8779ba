//! Refuses intervals wherever DataFusion would compare or add them field by field.
//!
//! An interval has months, days and nanoseconds. Field by field, one day is longer than 25 hours and differs from 24
//! hours, and a sum wraps. Comparisons and orders need no refusal, because `times` makes them go by length. Nor does
//! the difference of two timestamps, which has only one field.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::logical_expr::{Distinct, Expr, ExprSchemable, LogicalPlan, WindowFunctionDefinition};

use super::operands::has_part;

/// These aggregates neither compare nor add their values, unless they have `DISTINCT`.
const PASSING_AGGREGATES: [&str; 6] = ["count", "array_agg", "first_value", "last_value", "nth_value", "any_value"];
/// These functions compare their arguments, or the items of those.
const COMPARING: [&str; 20] = [
    "greatest",
    "least",
    "nullif",
    "map_extract",
    "array_distinct",
    "array_except",
    "array_has",
    "array_has_all",
    "array_has_any",
    "array_intersect",
    "array_max",
    "array_min",
    "array_position",
    "array_positions",
    "array_remove",
    "array_remove_all",
    "array_replace",
    "array_replace_all",
    "array_sort",
    "array_union",
];

/// Fails if the type `kind` has intervals. `operation` names what would compare or add them, for the message.
pub fn refuse_type(operation: &str, kind: &DataType) -> Result<()> {
    if has_part(kind, |part| matches!(part, DataType::Interval(_))) {
        return plan_err!(
            "{operation} cannot take these intervals; give it their seconds, with extract(epoch FROM interval)"
        );
    }
    Ok(())
}

fn refuse_among<'a>(operation: &str, values: impl IntoIterator<Item = &'a Expr>, schema: &DFSchema) -> Result<()> {
    values.into_iter().try_for_each(|value| refuse_type(operation, &value.get_type(schema)?))
}

/// Refuses to extract any part but days or the epoch from a difference of timestamps. For a difference of 50 hours,
/// DataFusion's `hour` is 50. For any other interval, and in other dialects, it is 2.
fn refuse_totals_as_parts(arguments: &[Expr], schema: &DFSchema) -> Result<()> {
    let [part, value] = arguments else { return Ok(()) };
    let part = part.as_literal().and_then(ScalarValue::try_as_str).flatten().unwrap_or("").to_lowercase();
    let is_certain = ["epoch", "day", "days"].contains(&part.trim_matches(['\'', '"']));
    if matches!(value.get_type(schema)?, DataType::Duration(_)) && !is_certain {
        return plan_err!(
            "extract takes only day and epoch from a difference of timestamps; extract(epoch FROM d) / 3600 gives all its hours"
        );
    }
    Ok(())
}

/// Refuses a call of a function or an aggregate that would misjudge an interval.
pub fn check_expression(expr: &Expr, schema: &DFSchema) -> Result<()> {
    let check_aggregate = |name: &str, is_distinct: bool, arguments: &[Expr]| {
        if is_distinct || !PASSING_AGGREGATES.contains(&name) { refuse_among(name, arguments, schema) } else { Ok(()) }
    };
    match expr {
        Expr::ScalarFunction(call) if COMPARING.contains(&call.name().trim_end_matches("_n")) => {
            refuse_among(call.name(), &call.args, schema)
        }
        Expr::ScalarFunction(call) if call.name() == "date_part" => refuse_totals_as_parts(&call.args, schema),
        Expr::AggregateFunction(call) => check_aggregate(call.func.name(), call.params.distinct, &call.params.args),
        Expr::WindowFunction(window) => match &window.fun {
            WindowFunctionDefinition::AggregateUDF(function) => {
                check_aggregate(function.name(), window.params.distinct, &window.params.args)
            }
            WindowFunctionDefinition::WindowUDF(_) => Ok(()),
        },
        _ => Ok(()),
    }
}

/// Refuses a `GROUP BY`, a `DISTINCT` or a `UNION` that would compare intervals.
pub fn check_operator(plan: &LogicalPlan, schema: &DFSchema) -> Result<()> {
    match plan {
        LogicalPlan::Aggregate(aggregate) => {
            let keys = aggregate.group_expr.iter().flat_map(|key| match key {
                Expr::GroupingSet(sets) => sets.distinct_expr(),
                key => vec![key],
            });
            refuse_among("GROUP BY", keys, schema)
        }
        LogicalPlan::Distinct(Distinct::On(distinct)) => {
            let order = distinct.sort_expr.iter().flatten().map(|key| &key.expr);
            refuse_among("DISTINCT ON", order.chain(&distinct.on_expr), schema)
        }
        LogicalPlan::Distinct(Distinct::All(input)) => {
            input.schema().fields().iter().try_for_each(|field| refuse_type("DISTINCT or UNION", field.data_type()))
        }
        _ => Ok(()),
    }
}
