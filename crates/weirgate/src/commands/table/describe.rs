//! Tables, for people.

use weirgate_api::text::{count, cut, duration, number, printable, size};
use weirgate_api::{Column, LagStatus, Record, Replica, Segment, Table};
use weirgate_wording::Named;

use crate::commands::lag;
use crate::output;

/// Beyond these, only those with something to report are shown.
const PARTITIONS_SHOWN: usize = 16;
const VALUE_BYTES_SHOWN: usize = 300;

fn columns(columns: &[Column]) -> String {
    output::table(
        ["COLUMN", "TYPE"],
        columns.iter().map(|column| [&column.name, &column.r#type].map(|text| printable(text.as_bytes()))),
    )
}

fn kind(table: &Table) -> String {
    let by = if table.version_column.is_empty() { String::new() } else { format!(", by {}", table.version_column) };
    printable(
        match (table.upsert, table.primary_key.join(", ")) {
            (false, _) => "a row for each record".into(),
            (true, key) if key.is_empty() => format!("the latest row of each key{by}"),
            (true, key) => format!("the latest row of each ({key}){by}"),
        }
        .as_bytes(),
    )
}

pub fn made(table: &Table, flags: &str) -> String {
    let (name, stream) = (&table.table, &table.stream);
    let source = match table.sampled {
        0 => String::new(),
        sampled => {
            let records = count(sampled, "record");
            let has_doubles = table.columns.iter().any(|column| column.r#type == "DOUBLE");
            let on_money = if has_doubles { " Sums of money are exact only in a DECIMAL." } else { "" };
            format!(
                "Its columns were inferred from {records}.{on_money}\n\
                 To choose them, run `weirgate table delete {name} --yes{flags}`, and make it again with --columns.\n"
            )
        }
    };
    let in_sql =
        if name.contains('-') || name.starts_with(char::is_numeric) { format!("\"{name}\"") } else { name.clone() };
    format!(
        "made table {name}, with {} of stream {stream}\n{source}\n{}\nTry: weirgate sql 'SELECT * FROM {in_sql} LIMIT 5'{flags}",
        kind(table),
        columns(&table.columns)
    )
}

pub fn unknown_fields(table: &Table) -> Option<String> {
    let each = table
        .unknown_fields
        .iter()
        .map(|field| format!("{} ({})", printable(field.name.as_bytes()), number(field.records)));
    let all = each.reduce(|all, one| all + ", " + &one)?;
    Some(format!("fields that are no column: {all}. Letter case matters; `weirgate table set --add-columns` adds one"))
}

pub fn table(table: &Table) -> String {
    let (name, settings) = (&table.table, table.settings.clone().unwrap_or_default());
    let mut lines = vec![
        format!("table {name}: {} of stream {}", kind(table), table.stream),
        format!("{}; {} stored, in {}", count(table.rows, "row"), count(table.segments, "segment"), size(table.bytes)),
        format!(
            "{}; seals at {}, {} or {}{}; staleness {}; on loss, {}; on reject, {}",
            count(settings.replicas().into(), "replica"),
            count(settings.segment_rows(), "record"),
            size(settings.segment_bytes()),
            duration(settings.segment_age_ms()),
            settings.max_age_ms.map_or(String::new(), |age| format!(", and drops after {}", duration(age))),
            settings.staleness(),
            settings.on_loss().name(),
            settings.on_reject().name()
        ),
    ];
    lines.extend(
        (table.rejects > 0).then(|| {
            format!("{} did not fit; `weirgate table rejects {name}` says why", count(table.rejects, "record"))
        }),
    );
    lines.extend((table.skipped > 0).then(|| format!("{} skipped by a seek", count(table.skipped, "offset"))));
    if !table.null_markers.is_empty() {
        let markers =
            Vec::from_iter(table.null_markers.iter().map(|marker| format!("\"{}\"", printable(marker.as_bytes()))));
        lines.push(format!("the cells of CSV that are null in any column: {}", markers.join(", ")));
    }
    lines.extend(unknown_fields(table));
    lines.extend(table.notes.iter().map(|note| printable(note.as_bytes())));
    let mut partitions = table.partitions.clone();
    if partitions.len() > PARTITIONS_SHOWN {
        partitions.sort_by_key(|partition| (partition.reason.is_empty(), std::cmp::Reverse(partition.lag)));
        partitions.truncate(PARTITIONS_SHOWN);
    }
    let rest = (table.partitions.len() - partitions.len()) as u64;
    let rest = if rest > 0 {
        format!("and {}, which `weirgate lag` shows", count(rest, "more partition"))
    } else {
        String::new()
    };
    format!("{}\n\n{}\n{}{rest}", lines.join("\n"), columns(&table.columns), lag::describe(&partitions))
}

pub fn list(tables: &[Table]) -> String {
    let row = |table: &Table| {
        let status =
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
            status.unwrap_or(LagStatus::Ok).name().into(),
        ]
    };
    output::table(
        ["TABLE", "STREAM", "KIND", ">ROWS", ">REJECTS", ">MISSING", ">LAG", ">STORED", "STATUS"],
        tables.iter().map(row),
    )
}

pub fn segments(segments: &[Segment]) -> String {
    let row = |segment: &Segment| {
        let [partition, start, end] =
            [segment.partition.into(), segment.start, segment.end].map(|number| number.to_string());
        let bytes = if segment.file.is_empty() { "-".into() } else { size(segment.bytes) };
        let copies =
            Vec::from_iter(segment.replicas.iter().map(|copy| format!("{} {}", copy.node, copy.source().name())))
                .join(", ");
        [
            partition,
            start,
            end,
            match segment.lost {
                0 => segment.state().name().into(),
                lost => format!("{}, {} lost", segment.state().name(), number(lost)),
            },
            number(segment.rows),
            bytes,
            copies,
            segment.file.clone(),
        ]
    };
    output::table(
        [">PARTITION", ">START", ">END", "STATE", ">ROWS", ">SIZE", "REPLICAS", "FILE"],
        segments.iter().map(row),
    )
}

pub fn replicas(replicas: &[Replica]) -> String {
    let row = |replica: &Replica| {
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
    };
    output::table(
        [">PARTITION", "NODE", "STATE", ">POSITION", ">LAG", ">REPORT AGE", "REASON"],
        replicas.iter().map(row),
    )
}

pub fn reject(partition: u32, record: &Record, reason: &str) -> String {
    let value = record
        .value
        .as_ref()
        .map_or("(null)".into(), |value| printable(&value[..value.len().min(2 * VALUE_BYTES_SHOWN)]));
    let more = if value.len() > VALUE_BYTES_SHOWN { "..." } else { "" };
    format!(
        "partition {partition}, offset {}: {}\n  {}{more}\n",
        record.offset,
        printable(reason.as_bytes()),
        cut(&value, VALUE_BYTES_SHOWN)
    )
}
