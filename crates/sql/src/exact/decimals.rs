//! Reads and divides decimals, without losing a digit unnoticed.

use datafusion::arrow::datatypes::{DECIMAL128_MAX_PRECISION, i256};
use datafusion::common::ScalarValue;
use weirgate_formats::cells::Number;

/// Parses a decimal, with as many places as it needs. Returns `None` if the text is no number, or needs over 38 digits.
pub fn decimal(text: &str) -> Option<ScalarValue> {
    let number = Number::parse(text)?;
    let scale = u8::try_from((-number.exponent).max(0)).ok()?;
    let digits = (number.significant_digits() + number.exponent.max(0)).max(scale.into()).max(1);
    let fits = digits <= i32::from(DECIMAL128_MAX_PRECISION);
    fits.then_some(ScalarValue::Decimal128(Some(number.scaled(scale)?), digits as u8, scale as i8))
}

/// Returns `dividend * 10^shift / divisor`, with a half rounded away from zero, or `None` if it is too large.
pub fn rounded_quotient(dividend: i128, shift: u32, divisor: i128) -> Option<i128> {
    let scaled = i256::from_i128(dividend).checked_mul(i256::from_i128(10).checked_pow(shift)?)?;
    let half = i256::from_i128(divisor / 2).wrapping_abs();
    let nudged = if dividend < 0 { scaled.checked_sub(half)? } else { scaled.checked_add(half)? };
    nudged.checked_div(i256::from_i128(divisor))?.to_i128()
}
