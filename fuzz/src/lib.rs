//! Every parser that weirgate has, as a function of some bytes that panics if a rule is broken.
//!
//! `cases/TARGET.txt` has a percent-encoded input on each line: examples for the fuzzer to start from, and all that it
//! has found. The tests run them.

use std::sync::LazyLock;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use prost::Message;
use weirgate_api::{Mark, Position, ProduceRequest, Record, limits, text};
use weirgate_input::{Format, Options, Quote, Records, TotalRow};
use weirgate_log_kafka::properties;

pub type Target = fn(&[u8]);

pub const TARGETS: [(&str, Target); 11] = [
    ("catalog", |bytes| weirgate_node::fuzzing::catalog(&parts(bytes))),
    ("chunks", chunks),
    ("heartbeats", |bytes| weirgate_node::fuzzing::heartbeats(&parts(bytes))),
    ("input", input),
    ("journal", |bytes| weirgate_journal::fuzzing::replay(&parts(bytes))),
    ("properties", java_properties),
    ("records", records),
    ("replies", weirgate_pool::fuzzing::reply),
    ("rows", rows),
    ("shard", |bytes| weirgate_node::fuzzing::shard(&parts(bytes))),
    ("spellings", spellings),
];

pub fn cases(target: &str) -> Vec<Vec<u8>> {
    let path = format!("{}/cases/{target}.txt", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path).expect("each target has cases");
    text.lines().map(|line| percent_decode_str(line).collect()).collect()
}

pub fn as_case(bytes: &[u8]) -> String {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    percent_encode(bytes, ESCAPED).to_string()
}

/// Cuts one input into several, at each `|||`.
fn parts(mut bytes: &[u8]) -> Vec<&[u8]> {
    let mut parts = Vec::new();
    while let Some(at) = bytes.windows(3).position(|window| window == b"|||") {
        parts.push(&bytes[..at]);
        bytes = &bytes[at + 3..];
    }
    parts.push(bytes);
    parts
}

/// A part that starts with `+` is given a true length and checksum, which a fuzzer could not guess.
fn chunks(bytes: &[u8]) {
    static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().expect("a temporary folder"));
    let seal = |part: &[u8]| match part.strip_prefix(b"+").filter(|chunk| chunk.len() > 21) {
        None => part.to_vec(),
        Some(chunk) => {
            let (length, checksum) = (chunk.len() as u32 - 12, crc32c::crc32c(&chunk[21..]));
            [&chunk[..8], &length.to_be_bytes(), &chunk[12..17], &checksum.to_be_bytes(), &chunk[21..]].concat()
        }
    };
    weirgate_log_embedded::fuzzing::log_file(
        FOLDER.path(),
        &parts(bytes).into_iter().flat_map(seal).collect::<Vec<_>>(),
    );
}

/// The first three bytes choose the format, the key and the encoding.
fn input(bytes: &[u8]) {
    let [format, key, encoding, content @ ..] = bytes else { return };
    let options = Options {
        format: <Format as weirgate_wording::Named>::NAMES.get(usize::from(format % 8)).map(|(format, _)| *format),
        key_fields: ["id", "a.b"].iter().take(usize::from(key % 4)).map(|field| field.to_string()).collect(),
        encoding: ["utf-16le", "shift_jis", "binary"].get(usize::from(encoding % 8)).map(|name| name.to_string()),
        quote: [Quote::Double, Quote::None].get(usize::from(key / 64)).copied(),
        total_row: [TotalRow::Skip, TotalRow::Keep].get(usize::from(encoding / 64)).copied(),
        ..Options::default()
    };
    let mut last_line = 1;
    for (line, record) in Records::new(content, options).into_iter().flatten().map_while(Result::ok) {
        assert!(line >= std::mem::replace(&mut last_line, line) && record.size() <= limits::RECORD_BYTES);
    }
}

fn java_properties(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    for (line, _, value) in properties::parse(&text) {
        assert!((1..=text.lines().count()).contains(&line));
        properties::jaas(&value);
    }
}

/// Records are read in place by weirgate's own code, which must agree with Protocol Buffers' library.
fn records(bytes: &[u8]) {
    let _ = ProduceRequest::decode(bytes).inspect(|request| {
        let again = ProduceRequest::decode(&*request.encode_to_vec()).expect("it was just encoded");
        assert_eq!(format!("{again:?}"), format!("{request:?}"));
    });
    if let Ok(record) = Record::decode(bytes) {
        let records: weirgate_api::Records = [&record].into_iter().collect();
        let view = records.get(0);
        assert_eq!((view.key, view.value), (record.key.as_deref(), record.value.as_deref()));
        assert_eq!((view.headers().count(), view.size()), (record.headers.len(), record.size()));
    }
}

/// The first part declares the columns. The rest are values, and came from CSV if it ends with `;`.
fn rows(bytes: &[u8]) {
    let parts = parts(bytes);
    let columns = String::from_utf8_lossy(parts[0]);
    weirgate_table::fuzzing::rows(columns.trim_end_matches(';'), &parts[1..], columns.ends_with(';'));
}

/// Positions, marks, durations and sizes.
fn spellings(bytes: &[u8]) {
    let given = String::from_utf8_lossy(bytes);
    let _ = (given.parse::<Position>(), text::parse_size(&given).map(text::size));
    let _ = text::parse_staleness(&given).map(|bound| bound.map(text::millis).map(text::duration));
    if let Ok(mark) = given.parse::<Mark>() {
        assert_eq!(mark.to_string().parse(), Ok(mark));
    }
    assert!(!text::printable(bytes).contains(char::is_control));
}

#[test]
fn every_kept_case_passes() {
    for (name, target) in TARGETS {
        let cases = cases(name);
        assert!(!cases.is_empty(), "{name} has no case");
        for case in cases {
            assert!(std::panic::catch_unwind(|| target(&case)).is_ok(), "{name}: {}", as_case(&case));
        }
    }
}
