//! These functions keep users' text from steering a terminal.

use std::borrow::Cow;
use std::io::IsTerminal;
use std::sync::LazyLock;

use weirgate_api::text::can_steer;

/// Lines that cannot steer a terminal. JSON keeps its meaning.
pub fn defused(lines: &str) -> String {
    let mut text = String::with_capacity(lines.len());
    for character in lines.chars() {
        match can_steer(character) && !matches!(character, '\n' | '\t') {
            true => text += &format!("\\u{:04x}", u32::from(character)),
            false => text.push(character),
        }
    }
    text
}

/// A pipe or a file gets the very bytes, and a terminal none that could steer it.
pub fn for_stdout(bytes: &[u8]) -> Cow<'_, [u8]> {
    static IS_TERMINAL: LazyLock<bool> = LazyLock::new(|| std::io::stdout().is_terminal());
    if *IS_TERMINAL { defused(&String::from_utf8_lossy(bytes)).into_bytes().into() } else { bytes.into() }
}

#[test]
fn control_characters_become_escapes() {
    assert_eq!(defused("\u{9b}2J\r\u{202e}\té\n"), "\\u009b2J\\u000d\\u202e\té\n");
}
