//! Parses numbers and booleans from text. Each parser returns `None` rather than round or wrap a value that should be
//! exact.

/// A double holds every integer below this exactly. It is a little under 2^53.
const EXACT_DOUBLE_LIMIT: f64 = 9e15;

/// An exact decimal number, whose value is `digits` times ten to the power of `exponent`.
pub struct Number {
    /// The significant digits, with the sign. [`Number::parse`] moves any zeros at their end into `exponent`.
    pub digits: i128,
    pub exponent: i32,
}

impl Number {
    /// Parses a number such as `-12.50` or `1e3`. Returns `None` if `text` is not a number, or if its significant
    /// digits overflow an `i128`, which always holds 38 of them.
    pub fn parse(text: &str) -> Option<Self> {
        let (mantissa, exponent) = match text.split_once(['e', 'E']) {
            Some((mantissa, exponent)) => (mantissa, i32::from(exponent.parse::<i16>().ok()?)),
            None => (text, 0),
        };
        let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        if whole.is_empty() && fraction.is_empty() {
            return None;
        }

        let mut digits = 0i128;
        // Zeros are only counted until another digit follows them, so those at the end cannot overflow `digits`.
        let mut trailing_zeros = 0u32;
        for character in whole.chars().chain(fraction.chars()) {
            let digit = character.to_digit(10)?;
            if digit != 0 {
                let shift = 10i128.checked_pow(trailing_zeros + 1)?;
                digits = digits.checked_mul(shift)?.checked_add(digit.into())?;
                trailing_zeros = 0;
            } else if digits != 0 {
                trailing_zeros += 1;
            }
        }

        let exponent = if digits == 0 { 0 } else { exponent + trailing_zeros as i32 - fraction.len() as i32 };
        let digits = if mantissa.starts_with('-') { -digits } else { digits };
        Some(Self { digits, exponent })
    }

    /// Returns the value times ten to the power of `places`, so 12.5 with two places is 1250. Returns `None` if the
    /// result is not a whole number, or overflows.
    pub fn scaled(&self, places: u8) -> Option<i128> {
        let power = u32::try_from(self.exponent + i32::from(places)).ok()?;
        self.digits.checked_mul(10i128.checked_pow(power)?)
    }

    /// Returns how many digits the number has before its point, which is 0 or less for a number below one.
    pub fn whole_digits(&self) -> i32 {
        self.significant_digits() + self.exponent
    }

    /// Returns the number of decimal digits in `digits`, or 0 if the number is zero.
    pub fn significant_digits(&self) -> i32 {
        self.digits.unsigned_abs().checked_ilog10().map_or(0, |log| log as i32 + 1)
    }
}

/// Parses an integer, which may also be written as `2.0` or `1e3`.
#[inline]
pub fn integer(text: &str) -> Option<i64> {
    text.parse().ok().or_else(|| Number::parse(text)?.scaled(0)?.try_into().ok())
}

/// Parses a double. A fraction becomes the nearest double, as it would for any reader of JSON. An integer is refused
/// unless a double holds it exactly.
pub fn double(text: &str) -> Option<f64> {
    let Some(value) = text.parse::<f64>().ok().filter(|value| value.is_finite()) else { return non_finite(text) };
    if value.abs() < EXACT_DOUBLE_LIMIT {
        return Some(value);
    }
    let is_written_as_integer = !text.contains(['.', 'e', 'E']);
    let is_rounded = is_written_as_integer && text.parse::<i128>().ok() != Some(value as i128);
    if is_rounded { None } else { Some(value) }
}

/// Returns true if `text` is one of `words`, whatever its letter case.
fn is_among(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// Parses NaN or an infinity, as any of the common languages and spreadsheets spell it.
pub fn non_finite(text: &str) -> Option<f64> {
    const NAN: [&str; 7] = ["nan", "qnan", "nanq", "nan(ind)", "1.#qnan", "1.#ind", ".nan"];
    const INFINITY: [&str; 5] = ["inf", "infinity", "∞", "1.#inf", ".inf"];
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    if is_among(unsigned, &INFINITY) {
        return Some(if text.starts_with('-') { f64::NEG_INFINITY } else { f64::INFINITY });
    }
    is_among(unsigned, &NAN).then_some(f64::NAN)
}

/// Parses the words for true and false that only a column declared as `BOOLEAN` accepts. Inference does not take them
/// for booleans, since `NO` may be Norway.
pub fn yes_or_no(text: &str) -> Option<bool> {
    if is_among(text, &["yes", "y", "t"]) {
        Some(true)
    } else if is_among(text, &["no", "n", "f"]) {
        Some(false)
    } else {
        None
    }
}

/// Parses `true` or `false` in any letter case, or `1` or `0`.
pub fn boolean(text: &str) -> Option<bool> {
    if text.eq_ignore_ascii_case("false") || text == "0" {
        Some(false)
    } else if text.eq_ignore_ascii_case("true") || text == "1" {
        Some(true)
    } else {
        None
    }
}

#[test]
fn nothing_is_rounded_or_wrapped() {
    let integers =
        ["2", "2.0", "1e3", "-0", "9223372036854775807", "3.5", "9223372036854775808", "1e-1", "1e99", "", "-", "."];
    assert_eq!(integers.map(integer)[..5], [2, 2, 1000, 0, i64::MAX].map(Some));
    assert_eq!(integers.map(integer)[5..], [None; 7]);
    assert_eq!(
        ["0.1", "9007199254740992", "9007199254740993", "1e999", "-Inf"].map(double),
        [Some(0.1), Some(9007199254740992.0), None, None, Some(f64::NEG_INFINITY)]
    );
    assert_eq!(["-nan", "NaN"].map(|text| double(text).map(f64::to_bits)), [Some(f64::NAN.to_bits()); 2]);
    assert_eq!(
        ["12.50", "-.5", "0.125"].map(|text| Number::parse(text).unwrap().scaled(2)),
        [Some(1250), Some(-50), None]
    );
}
