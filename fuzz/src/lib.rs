//! Wraps each of weirgate's parsers as a fuzz target.
//!
//! `cases/TARGET.txt` has one percent-encoded input on each line. They are examples for the fuzzer to start from, and
//! every failing input that it has found. The tests run them all.

use std::ops::Range;
use std::sync::LazyLock;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use prost::Message;
use weirgate_api::{Mark, Position, ProduceRequest, Record, limits, text};
use weirgate_input::{Format, Options, Quote, Records, TotalRow};
use weirgate_log_kafka::properties;

/// A target that needs several inputs splits its one input at these bytes.
const PART_SEPARATOR: &[u8] = b"|||";
/// These bytes of a chunk's header hold its length. `weirgate-record` has a drawing of the header.
const LENGTH_FIELD: Range<usize> = 8..12;
/// These bytes of a chunk's header hold its CRC-32C.
const CHECKSUM_FIELD: Range<usize> = 17..21;

/// A function that feeds arbitrary bytes to a parser, and panics if the parser panics or breaks one of its rules.
pub type Target = fn(&[u8]);

/// Every target, under the name of its file in `cases`.
pub const TARGETS: [(&str, Target); 13] = [
    ("catalog", |bytes| weirgate_node::fuzzing::catalog(&parts(bytes))),
    ("chunks", chunks),
    ("formats", |bytes| with_schema(bytes, weirgate_formats::fuzzing::decode)),
    ("heartbeats", |bytes| weirgate_node::fuzzing::heartbeats(&parts(bytes))),
    ("input", input),
    ("journal", |bytes| weirgate_journal::fuzzing::replay(&parts(bytes))),
    ("properties", java_properties),
    ("records", records),
    ("replies", weirgate_pool::fuzzing::reply),
    ("rows", rows),
    ("shard", |bytes| weirgate_node::fuzzing::shard(&parts(bytes))),
    ("spellings", spellings),
    ("typed_rows", |bytes| with_schema(bytes, weirgate_table::fuzzing::typed_rows)),
];

/// Reads and decodes the saved inputs of the target with this name.
pub fn cases(target: &str) -> Vec<Vec<u8>> {
    let path = format!("{}/cases/{target}.txt", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path).expect("each target has cases");
    text.lines().map(|line| percent_decode_str(line).collect()).collect()
}

/// Encodes an input as a line for a file in `cases`.
pub fn as_case(bytes: &[u8]) -> String {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    percent_encode(bytes, ESCAPED).to_string()
}

/// Splits one input into several, at each [`PART_SEPARATOR`]. There is always at least one part.
fn parts(mut bytes: &[u8]) -> Vec<&[u8]> {
    let mut parts = Vec::new();
    while let Some(at) = bytes.windows(PART_SEPARATOR.len()).position(|window| window == PART_SEPARATOR) {
        parts.push(&bytes[..at]);
        bytes = &bytes[at + PART_SEPARATOR.len()..];
    }
    parts.push(bytes);
    parts
}

/// Recovers and reads a file of the embedded log whose contents are the input's parts, one after the other.
fn chunks(bytes: &[u8]) {
    static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().expect("a temporary folder"));
    let contents: Vec<u8> = parts(bytes).into_iter().flat_map(to_chunk).collect();
    weirgate_log_embedded::fuzzing::log_file(FOLDER.path(), &contents);
}

/// Returns the bytes that a part stands for in a log file.
///
/// A part that starts with `+` loses that sign and is given a correct length and checksum, which a fuzzer could not
/// guess. Any other part, and one that is too short for those fields, stays as it is.
fn to_chunk(part: &[u8]) -> Vec<u8> {
    let Some(chunk) = part.strip_prefix(b"+").filter(|chunk| chunk.len() > CHECKSUM_FIELD.end) else {
        return part.to_vec();
    };
    // Each of the two fields covers all the bytes that follow it.
    let length = (chunk.len() - LENGTH_FIELD.end) as u32;
    let checksum = crc32c::crc32c(&chunk[CHECKSUM_FIELD.end..]);
    let mut chunk = chunk.to_vec();
    chunk[LENGTH_FIELD].copy_from_slice(&length.to_be_bytes());
    chunk[CHECKSUM_FIELD].copy_from_slice(&checksum.to_be_bytes());
    chunk
}

/// Reads an input file as `produce` does, and checks that line numbers never fall and no record is too large.
/// The first three bytes choose the options, and the rest are the file.
fn input(bytes: &[u8]) {
    let [format, key, encoding, content @ ..] = bytes else { return };
    let Ok(records) = Records::new(content, input_options(*format, *key, *encoding)) else { return };
    let mut last_line = 1;
    for (line, record) in records.map_while(Result::ok) {
        assert!(line >= last_line);
        assert!(record.size() <= limits::RECORD_BYTES);
        last_line = line;
    }
}

/// Chooses the options for reading an input file from three bytes.
///
/// The low bits of the bytes choose the format, the key's fields and the encoding. The top two bits of `key` choose the
/// quoting, and those of `encoding` what to do with a row of totals. Except for the key's fields, a choice beyond its
/// list leaves the option unset.
fn input_options(format: u8, key: u8, encoding: u8) -> Options {
    Options {
        format: <Format as weirgate_wording::Named>::NAMES.get(usize::from(format % 8)).map(|(format, _)| *format),
        key_fields: ["id", "a.b"].iter().take(usize::from(key % 4)).map(|field| field.to_string()).collect(),
        encoding: ["utf-16le", "shift_jis", "binary"].get(usize::from(encoding % 8)).map(|name| name.to_string()),
        quote: [Quote::Double, Quote::None].get(usize::from(key / 64)).copied(),
        total_row: [TotalRow::Skip, TotalRow::Keep].get(usize::from(encoding / 64)).copied(),
        ..Options::default()
    }
}

/// Parses a file of Kafka properties, and each value as JAAS settings. Checks that every line number is in the file.
fn java_properties(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    for (line, _, value) in properties::parse(&text) {
        assert!((1..=text.lines().count()).contains(&line));
        properties::jaas(&value);
    }
}

/// Decodes the input as a request to produce, and as a single record.
///
/// Weirgate reads encoded records in place with its own code, which must agree with the Protocol Buffers library.
fn records(bytes: &[u8]) {
    if let Ok(request) = ProduceRequest::decode(bytes) {
        let again = ProduceRequest::decode(&*request.encode_to_vec()).expect("it was just encoded");
        assert_eq!(format!("{again:?}"), format!("{request:?}"));
    }
    if let Ok(record) = Record::decode(bytes) {
        let records: weirgate_api::Records = [&record].into_iter().collect();
        let view = records.get(0);
        assert_eq!((view.key, view.value), (record.key.as_deref(), record.value.as_deref()));
        assert_eq!((view.headers().count(), view.size()), (record.headers.len(), record.size()));
    }
}

/// Turns records' values into a table's rows. The first part declares the columns, and each other part is a value.
/// If the first part ends with `;`, the values are treated as having come from CSV.
fn rows(bytes: &[u8]) {
    let parts = parts(bytes);
    let columns = String::from_utf8_lossy(parts[0]);
    let is_from_csv = columns.ends_with(';');
    weirgate_table::fuzzing::rows(columns.trim_end_matches(';'), &parts[1..], is_from_csv);
}

/// Decodes records that have a schema. The first part is an Avro or Protobuf schema, and each other part is a value.
fn with_schema(bytes: &[u8], decode: fn(&str, &[&[u8]])) {
    let parts = parts(bytes);
    decode(&String::from_utf8_lossy(parts[0]), &parts[1..]);
}

/// Parses the input as each short text that a user can type: a position, a size, a staleness and a mark.
/// Also checks that the input's printable form has no control character.
fn spellings(bytes: &[u8]) {
    let given = String::from_utf8_lossy(bytes);
    // The results are discarded where the only rule is that parsing and formatting do not panic.
    let _ = given.parse::<Position>();
    if let Ok(size) = text::parse_size(&given) {
        let _ = text::size(size);
    }
    if let Ok(Some(staleness)) = text::parse_staleness(&given) {
        let _ = text::duration(text::millis(staleness));
    }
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
