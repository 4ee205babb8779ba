//! Runs each file of `tests/transcripts`, and compares what happens with what the file says.
//!
//! A transcript has one command on each line, followed by indented lines that say what the command caused. A line that
//! starts with `== ` begins a new case with a new dispatcher, and one that starts with `#` is a comment.
//!
//! `WEIRGATE_REWRITE=1` writes the files anew. Read the diff before you keep it.

mod commands;
mod reader;
mod reader_commands;
mod rig;

use std::fmt::Write;
use std::path::Path;

use prost::Message;

use self::rig::Rig;

/// Returns the numbers among `words`, where a word such as `3..6` stands for 3, 4 and 5. Other words are passed over.
fn numbers(words: &[&str]) -> Vec<u64> {
    words.iter().filter_map(|word| parse_range(word)).flatten().collect()
}

fn parse_range(word: &str) -> Option<std::ops::Range<u64>> {
    if let Some((start, end)) = word.split_once("..") {
        return Some(start.parse().ok()?..end.parse().ok()?);
    }
    let number: u64 = word.parse().ok()?;
    Some(number..number + 1)
}

/// Runs the commands of a transcript, and returns the transcript of what they caused.
fn run_commands(transcript: &str) -> String {
    let mut rig = Rig::new();
    for line in transcript.lines().filter(|line| !line.starts_with(' ')) {
        writeln!(rig.output, "{line}").unwrap();
        if line.starts_with("== ") {
            rig = Rig { output: rig.output, ..Rig::new() };
        } else if !line.is_empty() && !line.starts_with('#') {
            rig.obey(line);
        }
    }
    rig.output
}

/// Panics at the first line in which two transcripts differ.
fn assert_same_lines(path: &Path, expected: &str, actual: &str) {
    // The empty line at the end of each shows a difference if one transcript is only the start of the other.
    let pairs = expected.lines().chain([""]).zip(actual.lines().chain([""]));
    for (number, (was, is)) in (1..).zip(pairs) {
        assert!(was == is, "{}:{number}\n  expected: {was}\n  but got:  {is}", path.display());
    }
}

#[test]
fn transcripts() {
    let files: Vec<_> = std::fs::read_dir("tests/transcripts").unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!files.is_empty());
    for path in files {
        let expected = std::fs::read_to_string(&path).unwrap();
        let actual = run_commands(&expected);
        if std::env::var_os("WEIRGATE_REWRITE").is_some() {
            std::fs::write(&path, &actual).unwrap();
        } else {
            assert_same_lines(&path, &expected, &actual);
        }
    }
}

#[test]
fn a_commit_s_size_follows_the_work_and_not_the_backlog() {
    let mut rig = Rig::new();
    let even = String::from_iter((0..4000).step_by(2).map(|offset| format!(" {offset}")));
    for line in ["append -*4000", "A takes 4000", format!("A acks{even}").as_str(), "set commits=held", "A acks 3001"] {
        rig.obey(line);
    }
    assert!(rig.dispatcher.state().is_finished(3001));
    let (_, one_ack) = rig.dispatcher.take_commit();
    rig.dispatcher.begin_snapshot();
    let (_, snapshot) = rig.dispatcher.take_commit();
    let change = one_ack.encoded_len();
    let whole = snapshot.encoded_len();
    assert!(change < 200 && whole > 2000, "one ack took {change} bytes, and the whole state {whole}");
}
