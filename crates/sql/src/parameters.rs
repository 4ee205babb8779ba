//! Gives a query's parameters their values, which must not be rounded on their way to a comparison.

use std::collections::HashMap;

use datafusion::arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::logical_expr::LogicalPlan;
use weirgate_api::text;
use weirgate_table::json_rows::sql_type_name;

use crate::exact::{bytes_of_text, decimal, has_time_of_day};

/// An error quotes at most this much of a parameter.
const MAX_QUOTED_BYTES: usize = 60;

/// Puts the values of parameters into a plan. Each takes the type of what it is compared with, or else that of its
/// JSON.
pub fn with_params(plan: LogicalPlan, params: &[String]) -> Result<LogicalPlan, DataFusionError> {
    let kinds = plan.get_parameter_types()?;
    check_names(&kinds, params.len())?;
    let mut values = Vec::new();
    for (index, json) in params.iter().enumerate() {
        let name = name_of(index);
        let expected_kind = kinds[&name].as_ref().filter(|kind| **kind != DataType::Null);
        values.push(value_of(&name, json, expected_kind)?);
    }
    plan.with_param_values(values)
}

/// Returns the name of the parameter at `index`. The first is `$1`.
fn name_of(index: usize) -> String {
    format!("${}", index + 1)
}

/// Fails unless the query's parameters, which are the keys of `kinds`, are exactly `$1` up to the number `given`.
fn check_names(kinds: &HashMap<String, Option<DataType>>, given: usize) -> Result<(), DataFusionError> {
    let is_numbered = |name: &str| name.strip_prefix('$').is_some_and(|number| number.parse::<u32>().is_ok());
    if let Some(other) = kinds.keys().find(|name| !is_numbered(name)) {
        return Err(DataFusionError::Plan(format!("write parameters as $1, $2 and so on, not as {other}")));
    }
    if kinds.len() != given || (0..given).any(|index| !kinds.contains_key(&name_of(index))) {
        let wanted = text::count(kinds.len() as u64, "parameter");
        return Err(DataFusionError::Plan(format!(
            "the query has {wanted} and was given {given}; write them as $1, $2 and so on, and give each a value"
        )));
    }
    Ok(())
}

/// Converts one parameter's JSON to a value. `expected_kind` is the type of what it is compared with, if that is known.
fn value_of(name: &str, json: &str, expected_kind: Option<&DataType>) -> Result<ScalarValue, DataFusionError> {
    let refuse = |cause: &str| {
        DataFusionError::Plan(format!("parameter {name} is {}, which {cause}", text::cut(json, MAX_QUOTED_BYTES)))
    };
    // `own` has the type of the JSON value. `as_text` is the same value as text, from which it is cast to other types.
    let (own, as_text) = match serde_json::from_str(json) {
        Ok(serde_json::Value::Null) => return Ok(ScalarValue::Null),
        Ok(serde_json::Value::Bool(value)) => (ScalarValue::from(value), ScalarValue::from(json)),
        Ok(serde_json::Value::Number(number)) => (as_literal(&number, json), ScalarValue::from(json)),
        Ok(serde_json::Value::String(text)) => (ScalarValue::from(text.as_str()), ScalarValue::from(text)),
        _ => return Err(refuse("is not a JSON string, number, boolean or null")),
    };
    match expected_kind {
        Some(DataType::Decimal128(..)) => decimal(json.trim_matches('"')).ok_or_else(|| refuse("is not a decimal")),
        // A number such as 2.5 must not be rounded to the integer type beside it.
        Some(kind) if kind.is_integer() && own.data_type().is_numeric() => Ok(own),
        Some(DataType::Date32) if has_time_of_day(&own) => Ok(own),
        Some(kind @ (DataType::Date32 | DataType::Timestamp(..))) => {
            let value = as_time(&as_text, kind).or_else(|| as_length_of_time(&own, kind));
            value.ok_or_else(|| refuse("is no date, time or interval"))
        }
        Some(DataType::Binary) if let Some(Some(text)) = own.try_as_str() => bytes_of_text(text),
        Some(kind) => as_text.cast_to(kind).map_err(|_| refuse(&format!("is not {}", sql_type_name(kind)))),
        None => Ok(own),
    }
}

/// Returns a number with the type that it would have as a literal in SQL: an integer, a decimal, or else a double.
fn as_literal(number: &serde_json::Number, json: &str) -> ScalarValue {
    let has_exponent = json.contains(['e', 'E']);
    if let Some(integer) = number.as_i64() {
        ScalarValue::from(integer)
    } else if !has_exponent && let Some(exact) = decimal(json) {
        exact
    } else {
        ScalarValue::from(number.as_f64())
    }
}

/// Reads a text as a date or a timestamp, whichever `kind` is. As with a literal, a timestamp is in nanoseconds if it
/// fits them, and otherwise in microseconds.
fn as_time(text: &ScalarValue, kind: &DataType) -> Option<ScalarValue> {
    let in_unit = |unit| match kind {
        DataType::Timestamp(_, zone) => DataType::Timestamp(unit, zone.clone()),
        date => date.clone(),
    };
    [TimeUnit::Nanosecond, TimeUnit::Microsecond].into_iter().find_map(|unit| text.cast_to(&in_unit(unit)).ok())
}

/// Reads a value as a length to add to a time of type `kind`, as in `now() - $1`. Text is an interval. Any other value
/// is taken only beside a date, where a number counts days.
fn as_length_of_time(value: &ScalarValue, kind: &DataType) -> Option<ScalarValue> {
    if value.data_type().is_string() {
        value.cast_to(&DataType::Interval(IntervalUnit::MonthDayNano)).ok()
    } else if *kind == DataType::Date32 {
        Some(value.clone())
    } else {
        None
    }
}
