//! Encodes and decodes Kafka's signed variable-length integers, and byte strings that start with one as their length.
//!
//! An integer is zigzag-encoded, and then written seven bits to a byte, low bits first. The top bit of a byte is set if
//! another byte follows.

/// Maps 0, -1, 1, -2, ... to 0, 1, 2, 3, ..., so that a small negative number also takes few bytes.
#[inline]
fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

/// Returns how many bytes [`put`] writes for `value`.
#[inline]
pub fn len(value: i64) -> usize {
    (64 - (zigzag(value) | 1).leading_zeros() as usize).div_ceil(7)
}

/// Appends `value` to `out`.
#[inline]
pub fn put(out: &mut Vec<u8>, value: i64) {
    let mut rest = zigzag(value);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

/// Decodes an integer from the start of `input`, and moves `input` past it.
///
/// Returns `None` if the input ends too soon, or if the integer goes on for more than ten bytes.
#[inline]
pub fn take(input: &mut &[u8]) -> Option<i64> {
    let mut raw = 0u64;
    for shift in (0..64).step_by(7) {
        let (&byte, rest) = input.split_first()?;
        *input = rest;
        raw |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some((raw >> 1) as i64 ^ -((raw & 1) as i64));
        }
    }
    None
}

/// Appends the length of `bytes` and then the bytes themselves. `None` is written as the length -1, which means null.
#[inline]
pub fn put_bytes(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    put(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(bytes.unwrap_or_default());
}

/// Returns how many bytes [`put_bytes`] writes for `bytes`.
#[inline]
pub fn bytes_len(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |bytes| len(bytes.len() as i64) + bytes.len())
}

/// Decodes what [`put_bytes`] wrote, and moves `input` past it. Returns `None` for null, or if the input ends too soon.
#[inline]
pub fn take_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = usize::try_from(take(input)?).ok()?;
    input.split_off(..len)
}
