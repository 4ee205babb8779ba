//! Refuses a `.proto` file that is nested so deeply that the compiler, which recurses, would overflow its stack.

use prost_reflect::{DynamicMessage, ReflectMessage, Value};
use prost_types::FileDescriptorProto;

/// A file's brackets may be nested this deep.
const MAX_BRACKET_DEPTH: usize = 64;

/// Fails if a file's source has brackets that are nested too deeply.
///
/// The compiler limits the depth of messages itself, but not that of an option's value, which may use any bracket.
pub fn check_source(text: &str) -> Result<(), &'static str> {
    let mut closing_brackets = Vec::new();
    let mut rest = text.as_bytes();
    while let Some((first, after)) = rest.split_first() {
        rest = after;
        match first {
            b'/' if rest.starts_with(b"/") => rest = after_first(rest, b"\n"),
            b'#' => rest = after_first(rest, b"\n"),
            b'/' if rest.starts_with(b"*") => rest = after_first(&rest[1..], b"*/"),
            b'"' | b'\'' => rest = after_string(rest, *first),
            b'{' => closing_brackets.push(b'}'),
            b'[' => closing_brackets.push(b']'),
            b'<' => closing_brackets.push(b'>'),
            _ if closing_brackets.last() == Some(first) => closing_brackets.truncate(closing_brackets.len() - 1),
            _ => {}
        }
        if closing_brackets.len() > MAX_BRACKET_DEPTH {
            return Err("it is nested too deeply");
        }
    }
    Ok(())
}

/// Returns what follows the first `end` in `text`, which is nothing if there is none.
fn after_first<'a>(text: &'a [u8], end: &[u8]) -> &'a [u8] {
    text.windows(end.len()).position(|window| window == end).map_or(&[], |at| &text[at + end.len()..])
}

/// Returns what follows a string whose opening quote has been consumed. A string that is not closed ends with its line.
fn after_string(mut rest: &[u8], quote: u8) -> &[u8] {
    loop {
        rest = match rest {
            [b'\\', b'\\' | b'"' | b'\'', after @ ..] => after,
            [first, after @ ..] if *first != quote && *first != b'\n' => after,
            [_, after @ ..] => return after,
            [] => return rest,
        };
    }
}

/// Fails if a descriptor has an option whose value is still source text, which no compiler leaves in one.
///
/// Its messages need no check, because decoding it has limited their depth.
pub fn check_descriptor(file: &FileDescriptorProto) -> Result<(), &'static str> {
    if has_option_as_text(&file.transcode_to_dynamic()) { Err("it has an option that is not compiled") } else { Ok(()) }
}

fn has_option_as_text(message: &DynamicMessage) -> bool {
    message.fields().any(|(field, value)| match value {
        Value::Message(inner) => has_option_as_text(inner),
        Value::List(items) => items.iter().filter_map(Value::as_message).any(has_option_as_text),
        _ => field.name() == "aggregate_value",
    })
}
