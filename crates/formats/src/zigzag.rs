//! Reads the zigzag varints of Avro, and the lengths that are written so. Confluent's frames have such numbers too.

pub const CUT_SHORT: &str = "it ends too soon";

/// Takes a zigzag varint from the start of `rest`.
#[inline(always)]
pub fn take_long(rest: &mut &[u8]) -> Result<i64, &'static str> {
    let mut zigzag = 0u64;
    for (index, byte) in rest.iter().take(10).enumerate() {
        zigzag |= u64::from(byte & 0x7f) << (7 * index);
        if *byte < 0x80 {
            if index == 9 && *byte > 1 {
                break;
            }
            *rest = &rest[index + 1..];
            return Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
        }
    }
    Err(if rest.len() < 10 { CUT_SHORT } else { "a number is too long" })
}

/// Takes a length from the start of `rest`, and then that many bytes.
#[inline(always)]
pub fn take_bytes<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8], &'static str> {
    let len = usize::try_from(take_long(rest)?).map_err(|_| "a length is negative")?;
    rest.split_off(..len).ok_or(CUT_SHORT)
}

/// Returns the unscaled integer and the scale of a `big-decimal`.
pub fn split_big_decimal(mut bytes: &[u8]) -> Result<(&[u8], i64), &'static str> {
    let unscaled = take_bytes(&mut bytes)?;
    Ok((unscaled, take_long(&mut bytes)?))
}
