//! Reads numbers and booleans from text. Each gives `None` rather than lose anything.

/// `digits` times ten to the power of `exponent`, with no zero at the end of `digits`.
pub struct Number {
    pub digits: i128,
    pub exponent: i32,
}

impl Number {
    /// `None` if it is no number, or has over 38 digits that matter.
    pub fn parse(text: &str) -> Option<Self> {
        let (body, exponent) = match text.split_once(['e', 'E']) {
            Some((body, exponent)) => (body, i32::from(exponent.parse::<i16>().ok()?)),
            None => (text, 0),
        };
        let unsigned = body.strip_prefix(['-', '+']).unwrap_or(body);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let (mut digits, mut zeros) = (0i128, 0u32);
        for digit in whole.chars().chain(fraction.chars()).map(|digit| digit.to_digit(10)) {
            match digit? {
                0 => zeros += u32::from(digits != 0),
                digit => {
                    let shift = 10i128.checked_pow(std::mem::take(&mut zeros) + 1)?;
                    digits = digits.checked_mul(shift)?.checked_add(digit.into())?;
                }
            }
        }
        let exponent = if digits == 0 { 0 } else { exponent + zeros as i32 - fraction.len() as i32 };
        (whole.len() + fraction.len() > 0)
            .then_some(Self { digits: if body.starts_with('-') { -digits } else { digits }, exponent })
    }

    /// In units of so many places after the point.
    pub fn scaled(&self, places: u8) -> Option<i128> {
        self.digits.checked_mul(10i128.checked_pow((self.exponent + i32::from(places)).try_into().ok()?)?)
    }

    pub fn significant_digits(&self) -> i32 {
        self.digits.unsigned_abs().checked_ilog10().map_or(0, |log| log as i32 + 1)
    }
}

#[inline]
pub fn whole(text: &str) -> Option<i64> {
    text.parse().ok().or_else(|| Number::parse(text)?.scaled(0)?.try_into().ok())
}

/// A fraction becomes the nearest double, as it would for any reader of JSON. An integer must be held exactly.
pub fn double(text: &str) -> Option<f64> {
    let Some(value) = text.parse::<f64>().ok().filter(|value| value.is_finite()) else { return non_finite(text) };
    let is_rounded = || !text.contains(['.', 'e', 'E']) && text.parse::<i128>().ok() != Some(value as i128);
    (value.abs() < 9e15 || !is_rounded()).then_some(value)
}

/// Reads NaN or an infinity, as any of the common languages and spreadsheets spell it.
pub fn non_finite(text: &str) -> Option<f64> {
    const NAN: [&str; 7] = ["nan", "qnan", "nanq", "nan(ind)", "1.#qnan", "1.#ind", ".nan"];
    const INFINITY: [&str; 5] = ["inf", "infinity", "∞", "1.#inf", ".inf"];
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let is_among = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(unsigned));
    if is_among(&INFINITY) {
        return Some(if text.starts_with('-') { f64::NEG_INFINITY } else { f64::INFINITY });
    }
    is_among(&NAN).then_some(f64::NAN)
}

/// Reads the words that only a declared `BOOLEAN` takes, since `NO` may be Norway.
pub fn yes_or_no(text: &str) -> Option<bool> {
    let is_among = |words: [&str; 3]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_among(["yes", "y", "t"]) { Some(true) } else { is_among(["no", "n", "f"]).then_some(false) }
}

pub fn boolean(text: &str) -> Option<bool> {
    [("false", "0"), ("true", "1")]
        .iter()
        .position(|(word, digit)| text.eq_ignore_ascii_case(word) || text == *digit)
        .map(|at| at == 1)
}

#[test]
fn nothing_is_rounded_or_wrapped() {
    let wholes =
        ["2", "2.0", "1e3", "-0", "9223372036854775807", "3.5", "9223372036854775808", "1e-1", "1e99", "", "-", "."];
    assert_eq!(wholes.map(whole)[..5], [2, 2, 1000, 0, i64::MAX].map(Some));
    assert_eq!(wholes.map(whole)[5..], [None; 7]);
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
