//! Gives a query's parameters their values, which must not be rounded on their way to a comparison.

use datafusion::arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::logical_expr::LogicalPlan;
use weirgate_api::text;
use weirgate_table::json_rows::kind_name;

use crate::exact::{decimal, has_time_of_day};

/// Puts the values of parameters into a plan. Each takes the type of what it is compared with, or else that of its JSON.
pub fn with_params(plan: LogicalPlan, params: &[String]) -> Result<LogicalPlan, DataFusionError> {
    let kinds = plan.get_parameter_types()?;
    let name = |index: usize| format!("${}", index + 1);
    if let Some(other) =
        kinds.keys().find(|name| name.strip_prefix('$').is_none_or(|number| number.parse::<u32>().is_err()))
    {
        return Err(DataFusionError::Plan(format!("write parameters as $1, $2 and so on, not as {other}")));
    }
    if kinds.len() != params.len() || (0..params.len()).any(|index| !kinds.contains_key(&name(index))) {
        let (wanted, given) = (text::count(kinds.len() as u64, "parameter"), params.len());
        return Err(DataFusionError::Plan(format!(
            "the query has {wanted} and was given {given}; write them as $1, $2 and so on, and give each a value"
        )));
    }
    let value = |(index, raw): (usize, &String)| {
        let refuse = |cause: &str| {
            DataFusionError::Plan(format!("parameter {} is {}, which {cause}", name(index), text::cut(raw, 60)))
        };
        let (own, as_text) = match serde_json::from_str(raw) {
            Ok(serde_json::Value::Null) => return Ok(ScalarValue::Null),
            Ok(serde_json::Value::Bool(value)) => (value.into(), raw.as_str().into()),
            Ok(serde_json::Value::Number(number)) => {
                // It has the type that it would have as a literal.
                let exact = number
                    .as_i64()
                    .map(ScalarValue::from)
                    .or_else(|| decimal(raw).filter(|_| !raw.contains(['e', 'E'])));
                (exact.unwrap_or(number.as_f64().into()), raw.as_str().into())
            }
            Ok(serde_json::Value::String(text)) => (text.as_str().into(), ScalarValue::from(text)),
            _ => return Err(refuse("is not a JSON string, number, boolean or null")),
        };
        match kinds[&name(index)].as_ref().filter(|kind| **kind != DataType::Null) {
            Some(DataType::Decimal128(..)) => decimal(raw.trim_matches('"')).ok_or_else(|| refuse("is not a decimal")),
            // Such as 2.5 beside an integer, which must not be rounded.
            Some(kind) if kind.is_integer() && own.data_type().is_numeric() => Ok(own),
            Some(DataType::Date32) if has_time_of_day(&own) => Ok(own),
            // It is a time, whose unit is chosen as a literal's is; or else a length, as in `now() - $1`.
            Some(kind @ (DataType::Date32 | DataType::Timestamp(..))) => {
                let in_unit = |unit| match kind {
                    DataType::Timestamp(_, zone) => DataType::Timestamp(unit, zone.clone()),
                    date => date.clone(),
                };
                let units = [TimeUnit::Nanosecond, TimeUnit::Microsecond];
                let time = units.into_iter().find_map(|unit| as_text.cast_to(&in_unit(unit)).ok());
                let length = || match own.data_type().is_string() {
                    true => own.cast_to(&DataType::Interval(IntervalUnit::MonthDayNano)).ok(),
                    false => Some(own.clone()).filter(|_| *kind == DataType::Date32),
                };
                time.or_else(length).ok_or_else(|| refuse("is no date, time or interval"))
            }
            Some(kind) => as_text.cast_to(kind).map_err(|_| refuse(&format!("is not {}", kind_name(kind)))),
            None => Ok(own),
        }
    };
    plan.with_param_values(params.iter().enumerate().map(value).collect::<Result<Vec<_>, _>>()?)
}
