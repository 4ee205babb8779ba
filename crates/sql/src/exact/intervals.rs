//! Refuses intervals wherever DataFusion would compare or add them field by field.
//!
//! An interval has months, days and nanoseconds. Field by field, one day is longer than 25 hours and differs from 24 hours,
//! and a sum wraps. Comparisons and orders go by length, in `times`. The difference of two times has only one field.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::logical_expr::{Distinct, Expr, ExprSchemable, LogicalPlan, WindowFunctionDefinition};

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

fn has_intervals(kind: &DataType) -> bool {
    match kind {
        DataType::List(item) | DataType::Map(item, _) => has_intervals(item.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| has_intervals(field.data_type())),
        other => matches!(other, DataType::Interval(_)),
    }
}

/// Fails if a value of this type, which `user` is to compare or add, has intervals.
pub fn refuse_type(user: &str, kind: &DataType) -> Result<()> {
    if has_intervals(kind) {
        return plan_err!(
            "{user} cannot take these intervals; give it their seconds, with extract(epoch FROM interval)"
        );
    }
    Ok(())
}

fn refuse_among<'a>(user: &str, values: impl IntoIterator<Item = &'a Expr>, schema: &DFSchema) -> Result<()> {
    values.into_iter().try_for_each(|value| refuse_type(user, &value.get_type(schema)?))
}

pub fn check_expression(expr: &Expr, schema: &DFSchema) -> Result<()> {
    let check_aggregate = |name: &str, is_distinct: bool, arguments: &[Expr]| {
        if is_distinct || !PASSING_AGGREGATES.contains(&name) { refuse_among(name, arguments, schema) } else { Ok(()) }
    };
    match expr {
        Expr::ScalarFunction(call) if COMPARING.contains(&call.name().trim_end_matches("_n")) => {
            refuse_among(call.name(), &call.args, schema)
        }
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

pub fn check_operator(plan: &LogicalPlan, schema: &DFSchema) -> Result<()> {
    match plan {
        LogicalPlan::Aggregate(aggregate) => {
            let keys = aggregate.group_expr.iter().flat_map(|key| match key {
                Expr::GroupingSet(sets) => sets.distinct_expr(),
                key => vec![key],
            });
            refuse_among("GROUP BY", keys, schema)
        }
        LogicalPlan::Distinct(Distinct::On(distinct)) => refuse_among("DISTINCT ON", &distinct.on_expr, schema),
        LogicalPlan::Distinct(Distinct::All(input)) => {
            input.schema().fields().iter().try_for_each(|field| refuse_type("DISTINCT or UNION", field.data_type()))
        }
        _ => Ok(()),
    }
}
