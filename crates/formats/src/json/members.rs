//! A fast scanner for the members of a JSON object. It finds their text with less work than a general parser needs.
//!
//! The scanner stops at anything that is unusual or wrong. The caller then leaves the rest of the object, and the
//! wording of any error, to the general parser.

use serde::Deserialize;
use serde_json::value::RawValue;

/// A position in the text of a JSON object. The scanner looks ahead with a copy of itself, so that a failed attempt
/// does not move the position.
#[derive(Clone, Copy)]
pub struct MemberScanner<'a> {
    pub text: &'a str,
    /// The index in `text` of the next byte to scan.
    position: usize,
    /// How many members the scanner has returned.
    pub members_found: usize,
}

/// Returns true for a byte that a JSON string cannot hold without an escape.
#[inline(always)]
fn needs_escape(byte: u8) -> bool {
    matches!(byte, b'"' | b'\\' | ..0x20)
}

/// Looks in eight bytes, read in little-endian order, for the first one for which [`needs_escape`] is true.
///
/// The lowest bit that is set in the result is the high bit of that byte. The result is 0 if there is no such byte.
#[inline(always)]
fn find_needs_escape(word: u64) -> u64 {
    /// Multiplying a byte by this repeats it in all eight bytes of a word.
    const EACH_BYTE: u64 = u64::MAX / 255;
    // Sets the high bit of the first byte that is below `limit`, and no bit before it. Later bits mean nothing.
    let below = |word: u64, limit: u8| word.wrapping_sub(EACH_BYTE * u64::from(limit)) & !word & (EACH_BYTE * 0x80);
    let equal_to = |byte: u8| below(word ^ (EACH_BYTE * u64::from(byte)), 1);
    equal_to(b'"') | equal_to(b'\\') | below(word, 0x20)
}

impl<'a> MemberScanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, position: 0, members_found: 0 }
    }

    /// Returns the text that comes before the value of member number `index`, if that member is called `name` and the
    /// object has no spaces. Returns `None` if the name needs an escape.
    pub fn prefix(name: &str, index: usize) -> Option<String> {
        if name.bytes().any(needs_escape) {
            return None;
        }
        let separator = if index == 0 { '{' } else { ',' };
        Some(format!("{separator}\"{name}\":"))
    }

    /// Returns the JSON of the next member's value, if the member begins with this [`Self::prefix`] and its value is
    /// simple. Otherwise it returns `None` and does not move.
    #[inline(always)]
    pub fn next_value_after(&mut self, prefix: &str) -> Option<&'a str> {
        if !self.text.as_bytes()[self.position..].starts_with(prefix.as_bytes()) {
            return None;
        }
        let at_value = Self { position: self.position + prefix.len(), ..*self };
        self.position = at_value.simple_value_end()?;
        self.members_found += 1;
        Some(&self.text[at_value.position..self.position])
    }

    /// Returns the next member's name and the JSON of its value.
    ///
    /// `None` means either that the object has ended, or that the scanner has given up. [`Self::finish`] says which.
    #[inline(always)]
    pub fn next_member(&mut self) -> Option<(&'a str, &'a str)> {
        let separator = if self.position == 0 { b'{' } else { b',' };
        let mut ahead = *self;
        let member = ahead.scan_member(separator)?;
        self.position = ahead.position;
        self.members_found += 1;
        Some(member)
    }

    /// Consumes the closing brace. Returns true if the text ends there, so it is a valid object whose members have all
    /// been found.
    #[inline]
    pub fn finish(&mut self) -> bool {
        let is_closed = self.position > 0 && self.take(b'}').is_some();
        is_closed && self.is_at_end()
    }

    /// Returns the next byte, or 0 at the end of the text.
    #[inline(always)]
    fn peek(&self) -> u8 {
        self.text.as_bytes().get(self.position).copied().unwrap_or(0)
    }

    #[inline(always)]
    fn skip_spaces(&mut self) {
        while matches!(self.peek(), b' ' | b'\n' | b'\r' | b'\t') {
            self.position += 1;
        }
    }

    /// Consumes any spaces and then `byte`. Returns `None` if another byte comes after the spaces.
    #[inline(always)]
    pub fn take(&mut self, byte: u8) -> Option<()> {
        if self.peek() != byte {
            self.skip_spaces();
        }
        if self.peek() != byte {
            return None;
        }
        self.position += 1;
        Some(())
    }

    /// Consumes `separator` and the member after it. Returns the member's name and the JSON of its value.
    #[inline(always)]
    fn scan_member(&mut self, separator: u8) -> Option<(&'a str, &'a str)> {
        self.take(separator)?;
        self.take(b'"')?;
        let name = self.position..self.closing_quote(self.position)?;
        self.position = name.end + 1;
        self.take(b':')?;
        Some((&self.text[name], self.take_value()?))
    }

    /// Consumes any spaces and then one value, and returns its JSON. Returns `None` if the value is not valid.
    #[inline(always)]
    pub fn take_value(&mut self) -> Option<&'a str> {
        self.skip_spaces();
        let start = self.position;
        self.position = match self.simple_value_end() {
            Some(end) => end,
            None => start + any_value_len(self.text.get(start..)?)?,
        };
        Some(&self.text[start..self.position])
    }

    /// Consumes `token` and returns true, if it comes next with no spaces before it.
    #[inline(always)]
    pub fn take_token(&mut self, token: &str) -> bool {
        let is_next = self.text.as_bytes()[self.position..].starts_with(token.as_bytes());
        if is_next {
            self.position += token.len();
        }
        is_next
    }

    /// Returns true if only spaces are left.
    pub fn is_at_end(&mut self) -> bool {
        self.skip_spaces();
        self.position == self.text.len()
    }

    /// Returns the index of the quote that closes a string whose content begins at `start`. Returns `None` if an
    /// escape, a control character or the end of the text comes first.
    #[inline(always)]
    fn closing_quote(&self, start: usize) -> Option<usize> {
        let bytes = self.text.as_bytes();
        let mut index = start;
        while let Some(eight) = bytes.get(index..)?.first_chunk() {
            let found = find_needs_escape(u64::from_le_bytes(*eight));
            // If nothing was found, all 64 bits are zero, so this moves past all eight bytes.
            index += found.trailing_zeros() as usize / 8;
            if found != 0 {
                return (bytes[index] == b'"').then_some(index);
            }
        }
        index += bytes[index..].iter().position(|byte| needs_escape(*byte))?;
        (bytes[index] == b'"').then_some(index)
    }

    /// Returns the index just after the value that comes next, if that value is *simple*: a string with no escape, or
    /// a number with no exponent.
    #[inline(always)]
    fn simple_value_end(&self) -> Option<usize> {
        let bytes = self.text.as_bytes();
        if self.peek() == b'"' {
            return self.closing_quote(self.position + 1).map(|quote| quote + 1);
        }
        // Returns the index after one or more digits. Another byte must follow them, so that index is in bounds.
        let digits_end = |start: usize| {
            let digits = bytes[start..].iter().position(|byte| !byte.is_ascii_digit())?;
            (digits > 0).then_some(start + digits)
        };
        let start = if self.peek() == b'-' { self.position + 1 } else { self.position };
        let integer_end = digits_end(start)?;
        let has_leading_zero = bytes[start] == b'0' && integer_end != start + 1;
        if has_leading_zero {
            return None;
        }
        let end = if bytes[integer_end] == b'.' { digits_end(integer_end + 1)? } else { integer_end };
        let has_exponent = matches!(bytes[end], b'e' | b'E');
        if has_exponent { None } else { Some(end) }
    }
}

/// Returns the length of the JSON value with which `text` begins, or `None` if that value is not valid.
fn any_value_len(text: &str) -> Option<usize> {
    let mut parser = serde_json::Deserializer::from_str(text);
    let value = <&RawValue>::deserialize(&mut parser).ok()?;
    Some(value.get().len())
}
