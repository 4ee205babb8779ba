//! Cuts a JSON input into values, without holding more than one of them in memory.

use std::io::BufRead;

use super::validate;
use crate::{Error, MAX_ITEM_BYTES, RawItem};

/// A reader that returns each element of a top-level array, and each top-level value that is not an array.
///
/// It only finds where each value ends. The caller has serde_json check that the value is valid.
pub struct ValueReader<R> {
    input: R,
    /// The line that the next byte is on, counted from 1.
    line: u64,
    expected: ExpectedToken,
    /// The text of the value that was read last.
    value: Vec<u8>,
}

/// What may come next in the input, apart from whitespace.
#[derive(Clone, Copy, PartialEq)]
enum ExpectedToken {
    /// The reader is outside any array. An array or another value may start, or the input may end.
    TopLevelValue,
    /// The reader has just passed the `[` of a top-level array.
    ElementOrArrayEnd,
    /// The reader has just passed a comma.
    Element,
    /// The reader has just passed an element.
    CommaOrArrayEnd,
}

impl<R: BufRead> ValueReader<R> {
    pub fn new(input: R) -> Self {
        Self { input, line: 1, expected: ExpectedToken::TopLevelValue, value: Vec::new() }
    }

    /// Returns the next byte without consuming it, or `None` at the end of the input.
    fn peek_byte(&mut self) -> Result<Option<u8>, Error> {
        let buffered = self.input.fill_buf().map_err(|error| Error::at_line(self.line, error))?;
        Ok(buffered.first().copied())
    }

    /// Consumes `byte`, which `peek_byte` has just returned.
    fn consume_byte(&mut self, byte: u8) {
        if byte == b'\n' {
            self.line += 1;
        }
        self.input.consume(1);
    }

    /// Returns the next value, or `None` at the end of the input.
    pub fn next_value(&mut self) -> Result<Option<RawItem<'_>>, Error> {
        if !self.skip_to_value()? {
            return Ok(None);
        }
        if self.expected != ExpectedToken::TopLevelValue {
            self.expected = ExpectedToken::CommaOrArrayEnd;
        }
        let first_line = self.line;
        self.read_value()?;
        // Whitespace is removed only from valid JSON, or else the invalid `1 2` would become the valid `12`.
        if self.line > first_line && validate(&self.value).is_ok() {
            self.compact_value();
        }
        Ok(Some(RawItem { line: first_line, text: &self.value }))
    }

    /// Consumes whitespace and the brackets and commas of top-level arrays, up to the first byte of a value. Returns
    /// false if the input ends first.
    fn skip_to_value(&mut self) -> Result<bool, Error> {
        use ExpectedToken::{CommaOrArrayEnd, Element, ElementOrArrayEnd, TopLevelValue};

        while let Some(byte) = self.peek_byte()? {
            self.expected = match (self.expected, byte) {
                (unchanged, _) if byte.is_ascii_whitespace() => unchanged,
                (TopLevelValue, b'[') => ElementOrArrayEnd,
                (ElementOrArrayEnd | CommaOrArrayEnd, b']') => TopLevelValue,
                (CommaOrArrayEnd, b',') => Element,
                (CommaOrArrayEnd, _) => {
                    return Err(Error::at_line(self.line, "a `,` or `]` is missing before this value"));
                }
                (_, b',' | b']' | b'}') => {
                    return Err(Error::at_line(self.line, format!("a value is missing before `{}`", byte as char)));
                }
                _ => return Ok(true),
            };
            self.consume_byte(byte);
        }
        if self.expected != TopLevelValue {
            return Err(Error::at_line(self.line, "the array has no closing `]`; the file may be cut short"));
        }
        Ok(false)
    }

    /// Copies the value that starts at the next byte into `self.value`.
    fn read_value(&mut self) -> Result<(), Error> {
        let first_line = self.line;
        // This counts the objects and arrays that are open within the value.
        let mut depth = 0usize;
        let mut strings = StringTracker::default();
        self.value.clear();
        while let Some(byte) = self.peek_byte()? {
            let is_outside_string = strings.advance(byte);
            // A scalar has no closing bracket, so it ends before the next separator.
            if is_outside_string && depth == 0 && is_separator(byte) {
                break;
            }
            self.consume_byte(byte);
            self.value.push(byte);
            if self.value.len() > MAX_ITEM_BYTES {
                return Err(Error::item_too_long(first_line));
            }
            match byte {
                b'{' | b'[' if is_outside_string => depth += 1,
                b'}' | b']' if is_outside_string && depth == 1 => break,
                b'}' | b']' if is_outside_string => depth -= 1,
                _ => {}
            }
        }
        Ok(())
    }

    /// Removes the whitespace outside strings from `self.value`, so that a pretty-printed value becomes one line.
    fn compact_value(&mut self) {
        let mut strings = StringTracker::default();
        self.value.retain(|byte| {
            let is_outside_string = strings.advance(*byte);
            !(is_outside_string && byte.is_ascii_whitespace())
        });
    }
}

/// Returns true if `byte` ends a scalar value that comes before it.
fn is_separator(byte: u8) -> bool {
    byte.is_ascii_whitespace() || b",]}".contains(&byte)
}

/// Follows JSON text byte by byte, to tell which bytes belong to strings.
#[derive(Default)]
struct StringTracker {
    is_in_string: bool,
    /// Whether the previous byte was a backslash that escapes the next one.
    is_escaped: bool,
}

impl StringTracker {
    /// Takes in the next byte, and returns true if that byte is outside every string. A string includes its quotes.
    fn advance(&mut self, byte: u8) -> bool {
        let is_quote = byte == b'"' && !self.is_escaped;
        self.is_escaped = self.is_in_string && byte == b'\\' && !self.is_escaped;
        if is_quote {
            self.is_in_string = !self.is_in_string;
        }
        !self.is_in_string && !is_quote
    }
}
