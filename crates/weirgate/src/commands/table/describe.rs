//! Formats tables as text for people. Their JSON is in `weirgate_wording::json`.

use weirgate_api::text::{count, cut, duration, number, printable, size};
use weirgate_api::{Column, Envelope, LagStatus, Record, Replica, Segment, Table};
use weirgate_wording::Named;

use crate::commands::lag;
use crate::output;

/// `table show` lists at most this many partitions.
const PARTITIONS_SHOWN: usize = 16;
/// The value of a rejected record is cut to this length.
const VALUE_BYTES_SHOWN: usize = 300;

fn columns(columns: &[Column]) -> String {
    let row = |column: &Column| [printable(column.name.as_bytes()), printable(column.r#type.as_bytes())];
    output::table(["COLUMN", "TYPE"], columns.iter().map(row))
}

/// Returns a phrase that says which rows the table keeps, such as "the latest row of each key".
fn rows_kept(table: &Table) -> String {
    let key = table.primary_key.join(", ");
    let by_version =
        if table.version_column.is_empty() { String::new() } else { format!(" (by {})", table.version_column) };
    let phrase = if !table.upsert {
        "a row for each record".to_owned()
    } else if key.is_empty() {
        format!("the latest row{by_version} of each key")
    } else {
        format!("the latest row{by_version} of each ({key})")
    };
    printable(phrase.as_bytes())
}

/// Returns the text of `table create`. `hint_suffix` is appended to each command that the text suggests.
pub fn created(table: &Table, hint_suffix: &str) -> String {
    let name = &table.table;
    let stream = &table.stream;
    let decoding = decoding_line(table).map(|line| line + "\n").unwrap_or_default();
    let inference = inference_note(table, hint_suffix);
    let needs_quotes = name.contains('-') || name.starts_with(char::is_numeric);
    let name_in_sql = if needs_quotes { format!("\"{name}\"") } else { name.clone() };
    format!(
        "made table {name}, with {} of stream {stream}\n{decoding}{inference}\n{}\nTry: weirgate sql 'SELECT * FROM {name_in_sql} LIMIT 5'{hint_suffix}",
        rows_kept(table),
        columns(&table.columns)
    )
}

/// Returns a sentence on how the table decodes records, if it has an envelope or was given a schema.
fn decoding_line(table: &Table) -> Option<String> {
    let by_schema = match &*table.schema_file {
        "" => String::new(),
        file => format!(" by the schema {}", printable(file.as_bytes())),
    };
    let records = match table.envelope() {
        Envelope::Debezium => "Debezium's changes",
        Envelope::Connect => "Kafka Connect's records",
        _ if by_schema.is_empty() => return None,
        _ => "values",
    };
    Some(format!("It reads {records}{by_schema}."))
}

/// Returns the lines that say that a new table's columns were inferred, or an empty string if the user gave them.
fn inference_note(table: &Table, hint_suffix: &str) -> String {
    if table.sampled == 0 {
        return String::new();
    }
    let name = &table.table;
    let records = count(table.sampled, "record");
    let has_doubles = table.columns.iter().any(|column| column.r#type == "DOUBLE");
    let money_advice = if has_doubles { " Sums of money are exact only in a DECIMAL." } else { "" };
    format!(
        "Its columns were inferred from {records}.{money_advice}\n\
         To choose them, run `weirgate table delete {name} --yes{hint_suffix}`, and make it again with --columns.\n"
    )
}

/// Returns a warning that lists the records' fields which are not columns, or `None` if there are no such fields.
pub fn unknown_fields(table: &Table) -> Option<String> {
    if table.unknown_fields.is_empty() {
        return None;
    }
    let fields: Vec<String> = table
        .unknown_fields
        .iter()
        .map(|field| format!("{} ({})", printable(field.name.as_bytes()), number(field.records)))
        .collect();
    let all = fields.join(", ");
    Some(format!("fields that have no column: {all}. Letter case matters; `weirgate table set --add-columns` adds one"))
}

/// Returns the text of `table show`: a summary, the columns, and the lag of the partitions.
pub fn table(table: &Table) -> String {
    format!("{}\n\n{}\n{}", summary_lines(table).join("\n"), columns(&table.columns), partition_lags(table))
}

fn summary_lines(table: &Table) -> Vec<String> {
    let name = &table.table;
    let mut lines = vec![
        format!("table {name}: {} of stream {}", rows_kept(table), table.stream),
        format!("{}; {} stored, in {}", count(table.rows, "row"), count(table.segments, "segment"), size(table.bytes)),
        settings_line(table),
    ];
    lines.extend(decoding_line(table));
    if table.rejects > 0 {
        let rejects = count(table.rejects, "record");
        lines.push(format!("{rejects} did not fit; `weirgate table rejects {name}` says why"));
    }
    if table.skipped > 0 {
        lines.push(format!("{} skipped by a seek", count(table.skipped, "offset")));
    }
    if !table.null_markers.is_empty() {
        let markers: Vec<String> =
            table.null_markers.iter().map(|marker| format!("\"{}\"", printable(marker.as_bytes()))).collect();
        lines.push(format!("the cells of CSV that are null in any column: {}", markers.join(", ")));
    }
    if let Some(warning) = unknown_fields(table) {
        lines.push(warning);
    }
    lines.extend(table.notes.iter().map(|note| printable(note.as_bytes())));
    lines
}

fn settings_line(table: &Table) -> String {
    let settings = table.settings.clone().unwrap_or_default();
    format!(
        "{}; seals at {}, {} or {}{}; staleness {}; on loss, {}; on reject, {}{}",
        count(settings.replicas().into(), "replica"),
        count(settings.segment_rows(), "record"),
        size(settings.segment_bytes()),
        duration(settings.segment_age_ms()),
        settings.max_age_ms.map_or(String::new(), |age_ms| format!(", and drops after {}", duration(age_ms))),
        settings.staleness(),
        settings.on_loss().name(),
        settings.on_reject().name(),
        if settings.evolve() { "; evolves" } else { "" }
    )
}

/// Returns the table's rows of `weirgate lag`. If there are more than [`PARTITIONS_SHOWN`], it lists first the
/// partitions that have something to report, then those with the most lag, and only counts the rest.
fn partition_lags(table: &Table) -> String {
    if table.partitions.len() <= PARTITIONS_SHOWN {
        return lag::describe(&table.partitions);
    }
    let mut partitions = table.partitions.clone();
    partitions.sort_by_key(|partition| (partition.reason.is_empty(), std::cmp::Reverse(partition.lag)));
    let (shown, left_out) = partitions.split_at(PARTITIONS_SHOWN);
    let mut text = lag::describe(shown);
    text += &format!("and {}, which `weirgate lag` shows", count(left_out.len() as u64, "more partition"));
    text
}

/// Returns the text of `table list`.
pub fn list(tables: &[Table]) -> String {
    output::table(
        ["TABLE", "STREAM", "KIND", ">ROWS", ">REJECTS", ">MISSING", ">LAG", ">STORED", "STATUS"],
        tables.iter().map(table_row),
    )
}

fn table_row(table: &Table) -> [String; 9] {
    let first_problem =
        table.partitions.iter().map(|partition| partition.status()).find(|status| *status != LagStatus::Ok);
    [
        table.table.clone(),
        table.stream.clone(),
        if table.upsert { "upsert" } else { "append" }.into(),
        number(table.rows),
        number(table.rejects),
        number(table.partitions.iter().map(|partition| partition.lost + partition.skipped).sum()),
        number(table.partitions.iter().map(|partition| partition.lag).sum()),
        size(table.bytes),
        first_problem.unwrap_or(LagStatus::Ok).name().into(),
    ]
}

/// Returns the text of `table segments`.
pub fn segments(segments: &[Segment]) -> String {
    output::table(
        [">PARTITION", ">START", ">END", "STATE", ">ROWS", ">SIZE", "REPLICAS", "FILE"],
        segments.iter().map(segment_row),
    )
}

fn segment_row(segment: &Segment) -> [String; 8] {
    let state = match segment.lost {
        0 => segment.state().name().into(),
        lost => format!("{}, {} lost", segment.state().name(), number(lost)),
    };
    let file_size = if segment.file.is_empty() { "-".into() } else { size(segment.bytes) };
    let copies: Vec<String> =
        segment.replicas.iter().map(|copy| format!("{} {}", copy.node, copy.source().name())).collect();
    [
        segment.partition.to_string(),
        segment.start.to_string(),
        segment.end.to_string(),
        state,
        number(segment.rows),
        file_size,
        copies.join(", "),
        segment.file.clone(),
    ]
}

/// Returns the text of `table replicas`.
pub fn replicas(replicas: &[Replica]) -> String {
    output::table(
        [">PARTITION", "NODE", "STATE", ">POSITION", ">LAG", ">REPORT AGE", "REASON"],
        replicas.iter().map(replica_row),
    )
}

fn replica_row(replica: &Replica) -> [String; 7] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    [
        replica.partition.to_string(),
        replica.node.clone(),
        replica.state().name().into(),
        or_dash(replica.position.map(|position| position.to_string())),
        or_dash(replica.lag.map(number)),
        or_dash(replica.report_age_ms.map(duration)),
        printable(replica.reason.as_bytes()),
    ]
}

/// Returns two lines about a rejected record: where it is and why it did not fit, and then the start of its value.
pub fn reject(partition: u32, record: &Record, reason: &str) -> String {
    let value = match &record.value {
        // Only the start of a long value is escaped. That start is longer than what is shown, so it gets the ellipsis.
        Some(value) => printable(&value[..value.len().min(2 * VALUE_BYTES_SHOWN)]),
        None => "(null)".into(),
    };
    let ellipsis = if value.len() > VALUE_BYTES_SHOWN { "..." } else { "" };
    format!(
        "partition {partition}, offset {}: {}\n  {}{ellipsis}\n",
        record.offset,
        printable(reason.as_bytes()),
        cut(&value, VALUE_BYTES_SHOWN)
    )
}
