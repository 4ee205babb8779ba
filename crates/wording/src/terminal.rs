//! Escapes control characters in users' text, so that printing the text cannot send commands to a terminal.

use std::borrow::Cow;
use std::io::IsTerminal;
use std::sync::LazyLock;

use weirgate_api::text::is_terminal_control;

/// Replaces each character that a terminal might act on, except newlines and tabs, with a `\uXXXX` escape.
///
/// JSON has the same escapes, so a line of JSON keeps its meaning.
pub fn escape_for_terminal(lines: &str) -> String {
    let mut text = String::with_capacity(lines.len());
    for character in lines.chars() {
        if is_terminal_control(character) && !matches!(character, '\n' | '\t') {
            text += &format!("\\u{:04x}", u32::from(character));
        } else {
            text.push(character);
        }
    }
    text
}

/// Prepares bytes for standard output. They are escaped by [`escape_for_terminal`] if that is a terminal, and are left
/// exactly as they are if it is a pipe or a file.
pub fn for_stdout(bytes: &[u8]) -> Cow<'_, [u8]> {
    static IS_TERMINAL: LazyLock<bool> = LazyLock::new(|| std::io::stdout().is_terminal());
    if *IS_TERMINAL { escape_for_terminal(&String::from_utf8_lossy(bytes)).into_bytes().into() } else { bytes.into() }
}

#[test]
fn control_characters_become_escapes() {
    assert_eq!(escape_for_terminal("\u{9b}2J\r\u{202e}\té\n"), "\\u009b2J\\u000d\\u202e\té\n");
}
