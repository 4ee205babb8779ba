//! Finds the members of a JSON object, with less work than a general parser does to keep their text.
//!
//! It stops at anything that is unusual or wrong, and leaves the rest, and the wording of the error, to that parser.

use serde::Deserialize;
use serde_json::value::RawValue;

pub struct Members<'a> {
    pub text: &'a str,
    at: usize,
    pub found: usize,
}

impl<'a> Members<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0, found: 0 }
    }

    #[inline(always)]
    fn peek(&self) -> u8 {
        self.text.as_bytes().get(self.at).copied().unwrap_or(0)
    }

    #[inline(always)]
    fn skip_spaces(&mut self) {
        while matches!(self.peek(), b' ' | b'\n' | b'\r' | b'\t') {
            self.at += 1;
        }
    }

    #[inline(always)]
    fn take(&mut self, mark: u8) -> Option<()> {
        if self.peek() != mark {
            self.skip_spaces();
        }
        (self.peek() == mark).then(|| self.at += 1)
    }

    /// The next name, and the JSON of its value. After `None`, ask [`Self::has_ended`].
    #[inline(always)]
    pub fn next(&mut self) -> Option<(&'a str, &'a str)> {
        let mut ahead = Self { ..*self };
        let member = ahead.member(if self.at == 0 { b'{' } else { b',' })?;
        (self.at, self.found) = (ahead.at, self.found + 1);
        Some(member)
    }

    /// What stands before the value of a member with this name, if there are no spaces. `None` if it needs an escape.
    pub fn head(name: &str, is_first: bool) -> Option<String> {
        let is_plain = !name.bytes().any(|byte| matches!(byte, b'"' | b'\\' | ..0x20));
        is_plain.then(|| format!("{}\"{name}\":", if is_first { '{' } else { ',' }))
    }

    /// The next member's value, if it is plain and comes after this [`Self::head`].
    #[inline(always)]
    pub fn next_after(&mut self, head: &str) -> Option<&'a str> {
        self.text.as_bytes()[self.at..].starts_with(head.as_bytes()).then_some(())?;
        let ahead = Self { at: self.at + head.len(), ..*self };
        self.at = ahead.plain_value_end()?;
        self.found += 1;
        Some(&self.text[ahead.at..self.at])
    }

    /// Whether all was found, and the text is a valid object.
    #[inline]
    pub fn has_ended(&mut self) -> bool {
        let is_closed = self.at > 0 && self.take(b'}').is_some();
        self.skip_spaces();
        is_closed && self.at == self.text.len()
    }

    #[inline(always)]
    fn member(&mut self, after: u8) -> Option<(&'a str, &'a str)> {
        self.take(after)?;
        self.take(b'"')?;
        let name = self.at..self.plain_string_end(self.at)?;
        self.at = name.end + 1;
        self.take(b':')?;
        self.skip_spaces();
        let start = self.at;
        self.at = self.plain_value_end().or_else(|| any_value_len(self.text.get(start..)?).map(|len| start + len))?;
        Some((&self.text[name], &self.text[start..self.at]))
    }

    /// Where the closing quote is, unless an escape or a control character comes first.
    #[inline(always)]
    fn plain_string_end(&self, mut at: usize) -> Option<usize> {
        const ONES: u64 = u64::MAX / 255;
        let bytes = self.text.as_bytes();
        while let Some(eight) = bytes.get(at..)?.first_chunk() {
            // The high bit of the first byte that is below `limit` is set, and none before it.
            let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word & (ONES * 0x80);
            let word = u64::from_le_bytes(*eight);
            let special = below(word ^ (ONES * 0x22), 1) | below(word ^ (ONES * 0x5c), 1) | below(word, 0x20);
            at += special.trailing_zeros() as usize / 8;
            if special != 0 {
                return (bytes[at] == b'"').then_some(at);
            }
        }
        at += bytes[at..].iter().position(|byte| matches!(byte, b'"' | b'\\' | ..0x20))?;
        (bytes[at] == b'"').then_some(at)
    }

    /// For a string with no escape, or a number with no exponent.
    #[inline(always)]
    fn plain_value_end(&self) -> Option<usize> {
        let bytes = self.text.as_bytes();
        if self.peek() == b'"' {
            return self.plain_string_end(self.at + 1).map(|quote| quote + 1);
        }
        let digits_end = |start: usize| {
            Some(start + bytes[start..].iter().position(|byte| !byte.is_ascii_digit()).filter(|len| *len > 0)?)
        };
        let start = self.at + usize::from(self.peek() == b'-');
        let whole = digits_end(start).filter(|end| bytes[start] != b'0' || *end == start + 1)?;
        let end = if bytes[whole] == b'.' { digits_end(whole + 1)? } else { whole };
        (!matches!(bytes[end], b'e' | b'E')).then_some(end)
    }
}

fn any_value_len(text: &str) -> Option<usize> {
    Some(<&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(text)).ok()?.get().len())
}
