//! Rounds doubles by the digits that they print as.
//!
//! DataFusion multiplies by a power of ten first, which cuts 0.29 to 0.28.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{AsArray, Float64Array};
use datafusion::arrow::compute::binary;
use datafusion::arrow::datatypes::{DataType, Float64Type, Int64Type};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{ColumnarValue, Expr, ExprSchemable, ScalarUDF, Volatility, create_udf};
use weirgate_formats::cells::Number;

use super::decimals::rounded_quotient;

/// A value is rounded by arithmetic on doubles if it has fewer than this many units of the last place that is kept, and
/// at most [`MAX_QUICK_PLACES`] places are asked for. Within those limits, powers of ten and halves are exact.
const MAX_QUICK_UNITS: f64 = 1e14;
const MAX_QUICK_PLACES: u64 = 22;

#[derive(Clone, Copy)]
enum Direction {
    /// Rounds to the nearest value. A half goes away from zero.
    Nearest,
    TowardZero,
}

/// Rounds by writing the digits out, which is slow. Returns `None` for NaN and the infinities, which have no digits.
fn round_digits(value: f64, places: i64, direction: Direction) -> Option<f64> {
    let number = Number::parse(&format!("{value:e}"))?;
    let dropped = places.saturating_add(number.exponent.into()).saturating_neg();
    if dropped <= 0 {
        return Some(value);
    }
    let Some(unit) = u32::try_from(dropped).ok().and_then(|dropped| 10i128.checked_pow(dropped)) else {
        return Some(0.0);
    };
    let units = match direction {
        Direction::Nearest => rounded_quotient(number.digits, 0, unit)?,
        Direction::TowardZero => number.digits / unit,
    };
    format!("{units}e{}", -places).parse().ok()
}

/// Rounds `value` to `places` after the point. A negative number of places rounds to tens, hundreds and so on.
fn round_to(value: f64, places: i64, direction: Direction) -> f64 {
    let power = 10f64.powi(places.unsigned_abs().min(MAX_QUICK_PLACES) as i32);
    let size = value.abs();
    let units = if places < 0 { size / power } else { size * power };
    // This is false for NaN and the infinities too, which are returned unchanged.
    let is_quick = units < MAX_QUICK_UNITS && places.unsigned_abs() <= MAX_QUICK_PLACES;
    if !is_quick {
        return round_digits(value, places, direction).unwrap_or(value);
    }
    // Both operands are exact, so the result is the same double that parsing those digits would give.
    let value_of = |units: f64| if places < 0 { units * power } else { units / power };
    let units = match direction {
        Direction::Nearest if size >= value_of(units.floor() + 0.5) => units.floor() + 1.0,
        Direction::Nearest => units.floor(),
        Direction::TowardZero if size < value_of(units.round()) => units.round() - 1.0,
        Direction::TowardZero => units.round(),
    };
    if units == 0.0 { 0.0 } else { value_of(units).copysign(value) }
}

fn function(name: &str, direction: Direction) -> Arc<ScalarUDF> {
    let apply = move |arguments: &[ColumnarValue]| {
        let arrays = ColumnarValue::values_to_arrays(arguments)?;
        let values = arrays[0].as_primitive::<Float64Type>();
        let places = arrays[1].as_primitive::<Int64Type>();
        let rounded: Float64Array = binary(values, places, |value, places| round_to(value, places, direction))?;
        Ok(ColumnarValue::Array(Arc::new(rounded)))
    };
    let arguments = vec![DataType::Float64, DataType::Int64];
    Arc::new(create_udf(name, arguments, DataType::Float64, Volatility::Immutable, Arc::new(apply)))
}

static ROUND: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| function("round_double", Direction::Nearest));
static TRUNC: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| function("trunc_double", Direction::TowardZero));

pub fn functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    [ROUND.clone(), TRUNC.clone()].into_iter()
}

/// Replaces `round(double, places)` or `trunc(double, places)` with its exact form.
pub fn make_exact(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let Expr::ScalarFunction(call) = &expr else { return Ok(expr) };
    let (function, value, places) = match (call.name(), &call.args[..]) {
        ("round", [value, places]) => (&ROUND, value, places),
        ("trunc", [value, places]) => (&TRUNC, value, places),
        _ => return Ok(expr),
    };
    if value.get_type(schema)? != DataType::Float64 {
        return Ok(expr);
    }
    Ok(function.call(vec![value.clone(), places.clone().cast_to(&DataType::Int64, schema)?]))
}

#[test]
fn a_double_is_rounded_as_the_decimal_that_it_prints_as() {
    for thousandths in (-30_000i64..30_000).chain(999_999_999_000..1_000_000_001_000) {
        let value = thousandths as f64 / 1000.0;
        let nearest = (thousandths + 5 * thousandths.signum()) / 10;
        assert_eq!(round_to(value, 2, Direction::Nearest), nearest as f64 / 100.0, "{value}");
        assert_eq!(round_to(value, 2, Direction::TowardZero), (thousandths / 10) as f64 / 100.0, "{value}");
    }
    let cases = [(1250.0, -2), (1e300, 400), (1e300, -400), (f64::INFINITY, 2), (4.001, 15), (1.235e-30, 32)];
    let rounded = cases.map(|(value, places)| round_to(value, places, Direction::Nearest));
    assert_eq!(rounded, [1300.0, 1e300, 0.0, f64::INFINITY, 4.001, 1.24e-30]);
}
