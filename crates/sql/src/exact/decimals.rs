//! Reads and divides decimals, without losing a digit unnoticed.

use datafusion::arrow::datatypes::i256;
use datafusion::common::ScalarValue;
use weirgate_table::cells::Number;

/// Reads a decimal, with as many places as it needs.
pub fn decimal(text: &str) -> Option<ScalarValue> {
    let number = Number::parse(text)?;
    let scale = u8::try_from((-number.exponent).max(0)).ok()?;
    let digits = (number.significant_digits() + number.exponent.max(0)).max(scale.into()).max(1);
    (digits <= 38).then_some(ScalarValue::Decimal128(Some(number.scaled(scale)?), digits as u8, scale as i8))
}

/// Gives `dividend * 10^shift / divisor`, with a half rounded away from zero, or `None` if it is too large.
pub fn rounded_quotient(dividend: i128, shift: u32, divisor: i128) -> Option<i128> {
    let scaled = i256::from_i128(dividend).checked_mul(i256::from_i128(10).checked_pow(shift)?)?;
    let half = i256::from_i128(divisor / 2).wrapping_abs();
    let nudged = if dividend < 0 { scaled.checked_sub(half)? } else { scaled.checked_add(half)? };
    nudged.checked_div(i256::from_i128(divisor))?.to_i128()
}
