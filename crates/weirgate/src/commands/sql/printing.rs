//! Prints a query's answer as it arrives: the rows on standard output, and then their freshness on standard error.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::{self, Write};

use serde_json::value::RawValue;
use weirgate_api::text::{self, count, duration, printable};
use weirgate_api::{Column, Freshness};
use weirgate_wording::json;

use crate::flags::Format;
use crate::output::{Alignment, Layout};

/// In text, the widths of the columns are measured on the first rows, which are buffered for that. Buffering ends at
/// this many rows or at [`MEASURED_BYTES`], so that a large answer is never all in memory.
const MEASURED_ROWS: usize = 1000;
const MEASURED_BYTES: usize = 4 << 20;
/// A longer mark is left out of the line of text that says how fresh an answer is.
const MARK_BYTES_SHOWN: usize = 200;

/// Says how an answer is to be printed.
#[derive(Clone, Copy)]
pub struct Style {
    pub format: Format,
    /// If this is set, CSV is meant for a program, so text that looks like a spreadsheet formula is left as it is.
    pub is_raw: bool,
}

impl Style {
    pub const TEXT: Self = Self { format: Format::Text, is_raw: false };
}

/// Prints one answer. Call [`Self::add_rows`] for each part of it, and then [`Self::finish`].
pub struct AnswerPrinter {
    columns: Vec<Column>,
    style: Style,
    layout: Layout,
    /// This holds the header row and, in text, the rows that are being measured. It is `None` once they are printed.
    buffered_rows: Option<Vec<Vec<String>>>,
    /// In text, the rows so far had this many bytes of JSON.
    received_bytes: usize,
    row_count: u64,
}

impl AnswerPrinter {
    pub fn new(columns: Vec<Column>, style: Style) -> Self {
        let layout = Layout::new(columns.iter().map(alignment_of));
        let header = columns.iter().map(|column| printable(column.name.as_bytes())).collect();
        Self { columns, style, layout, buffered_rows: Some(vec![header]), received_bytes: 0, row_count: 0 }
    }

    /// Prints `rows`, each of which is a JSON object. In text, the first rows are only buffered for now.
    pub fn add_rows<'a>(&mut self, rows: impl Iterator<Item = &'a str>) -> io::Result<()> {
        // CSV has no widths to measure, so its header is printed at once.
        let mut output = if self.style.format == Format::Csv { self.take_buffered_lines() } else { String::new() };
        for row in rows {
            self.row_count += 1;
            match self.style.format {
                Format::Json => {
                    output.push_str(row);
                    output.push('\n');
                }
                Format::Csv => output += &csv_line(self.cells(row)?.into_iter(), self.style.is_raw),
                Format::Text => self.add_text_row(row, &mut output)?,
            }
        }
        crate::output::write(output.as_bytes())
    }

    /// Buffers `row` if widths are still being measured. Otherwise appends it to `output`, after any buffered rows.
    fn add_text_row(&mut self, row: &str, output: &mut String) -> io::Result<()> {
        let is_explanation = self.columns.iter().map(|column| &*column.name).eq(["plan_type", "plan"]);
        let cells: Vec<String> = self.cells(row)?.into_iter().map(|cell| text_cell(cell, is_explanation)).collect();
        self.received_bytes += row.len();
        if let Some(buffered_rows) = &mut self.buffered_rows
            && buffered_rows.len() < MEASURED_ROWS
            && self.received_bytes < MEASURED_BYTES
        {
            buffered_rows.push(cells);
        } else {
            output.push_str(&self.take_buffered_lines());
            output.push_str(&self.layout.line(&cells));
        }
        Ok(())
    }

    /// Splits a row's JSON object into one cell for each column, with `None` for a null.
    ///
    /// Numbers are not parsed, but kept as the server wrote them, so that none is rounded.
    fn cells<'a>(&self, row: &'a str) -> io::Result<Vec<Option<Cow<'a, str>>>> {
        let members: HashMap<String, &RawValue> = serde_json::from_str(row)?;
        let cell = |column: &Column| match members.get(&column.name).map_or("null", |raw| raw.get()) {
            "null" => None,
            // A string loses its quotes and escapes, except in a column of JSON, where they are part of the value.
            raw if raw.starts_with('"') && column.r#type != "JSON" => {
                serde_json::from_str::<String>(raw).ok().map(Cow::from)
            }
            raw => Some(raw.into()),
        };
        Ok(self.columns.iter().map(cell).collect())
    }

    /// Ends buffering, and returns the header and any buffered rows as lines. In text, this fixes the columns' widths.
    /// Later calls return an empty string.
    fn take_buffered_lines(&mut self) -> String {
        let Some(rows) = self.buffered_rows.take() else { return String::new() };
        match self.style.format {
            Format::Text => {
                for row in &rows {
                    self.layout.widen_to_fit(row);
                }
                rows.iter().map(|row| self.layout.line(row)).collect()
            }
            Format::Csv => {
                csv_line(self.columns.iter().map(|column| Some(column.name.as_str().into())), self.style.is_raw)
            }
            Format::Json => String::new(),
        }
    }

    /// Prints any rows that are still buffered, and then says on standard error how fresh the answer is.
    pub fn finish(mut self, freshness: &Freshness) -> anyhow::Result<()> {
        crate::output::write(self.take_buffered_lines().as_bytes())?;
        let mut note = Vec::new();
        match self.style.format {
            Format::Json => json::write_freshness(&mut note, freshness),
            Format::Text | Format::Csv => {
                write!(note, "{}{}", count(self.row_count, "row"), describe_freshness(freshness))?;
            }
        }
        note.push(b'\n');
        io::stderr().write_all(&note)?;
        Ok(())
    }
}

/// Aligns numbers to the right, and all other types, including lists of numbers, to the left.
fn alignment_of(column: &Column) -> Alignment {
    let is_numeric = ["INTEGER", "BIGINT", "DOUBLE", "DECIMAL"].iter().any(|name| column.r#type.starts_with(name));
    let is_list = column.r#type.ends_with(']');
    if is_numeric && !is_list { Alignment::Right } else { Alignment::Left }
}

/// Returns a cell as it is shown in a text table.
fn text_cell(cell: Option<Cow<'_, str>>, is_explanation: bool) -> String {
    match cell {
        None => "NULL".into(),
        // EXPLAIN returns its plan as several lines of text in one cell, so these line breaks are kept.
        Some(plan) if is_explanation => {
            plan.lines().map(|line| printable(line.as_bytes())).collect::<Vec<_>>().join("\n  ")
        }
        Some(text) => printable(text.as_bytes()),
    }
}

/// Returns one line of CSV, with its newline. A null is an empty cell with no quotes.
fn csv_line<'a>(cells: impl Iterator<Item = Option<Cow<'a, str>>>, is_raw: bool) -> String {
    let cells: Vec<String> = cells.map(|cell| cell.map(|text| csv_cell(text, is_raw)).unwrap_or_default()).collect();
    cells.join(",") + "\n"
}

/// Returns `text` as a cell of CSV. Empty text is quoted, so that it differs from a null.
///
/// A spreadsheet would run text that looks like a formula, so such text gets a `'` before it, unless `is_raw` is set.
fn csv_cell(text: Cow<'_, str>, is_raw: bool) -> String {
    let is_formula = text.starts_with(['=', '+', '-', '@', '\t', '\r']) && text.parse::<f64>().is_err();
    let text = if is_formula && !is_raw { format!("'{text}") } else { text.into_owned() };
    let needs_quotes = text.is_empty() || text.contains([',', '"', '\n', '\r']);
    if needs_quotes { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}

/// Returns the text that follows the count of rows, in parts that each start with "; ". It is empty if the query read
/// no table.
fn describe_freshness(freshness: &Freshness) -> String {
    if freshness.tables.is_empty() {
        return String::new();
    }
    // A server of release 0.1.0 does not send `complete`.
    let is_complete = freshness.complete.unwrap_or(freshness.missing == 0);
    let mut parts =
        vec![describe_completeness(freshness, is_complete), format!("from {}", freshness.tables.join(", "))];
    if freshness.rejected > 0 {
        parts.push(format!("{} did not fit", count(freshness.rejected, "record")));
    }
    if freshness.missing > 0 {
        parts.push(format!("{} lost or skipped", count(freshness.missing, "offset")));
    }
    if !is_complete && freshness.rejected + freshness.missing == 0 {
        parts.push("a node that is not upgraded yet does not count rejects".into());
    }
    match freshness.lag {
        Some(lag) => parts.push(format!("lag {}", text::number(lag))),
        None => parts.push("lag unknown".into()),
    }
    if freshness.uncommitted > 0 {
        parts.push(format!("an open transaction holds back {}", count(freshness.uncommitted, "offset")));
    }
    if freshness.nodes != ["local"] {
        parts.push(format!("on {}", printable(freshness.nodes.join(", ").as_bytes())));
    }
    if freshness.mark.len() > MARK_BYTES_SHOWN {
        parts.push("--format json gives its mark".into());
    } else if !freshness.mark.is_empty() {
        parts.push(format!("mark {}", freshness.mark));
    }
    format!("; {}", parts.join("; "))
}

/// Returns a phrase that says whether the answer is complete, and as of what time.
fn describe_completeness(freshness: &Freshness, is_complete: bool) -> String {
    let state = if is_complete { "complete" } else { "INCOMPLETE" };
    match (freshness.staleness_ms, freshness.complete_as_of.and_then(text::time)) {
        (Some(0), Some(time)) => format!("{state} as of {time}, when it was asked"),
        (Some(staleness_ms), Some(time)) => {
            format!("{state} as of {time}, {} before it was asked", duration(staleness_ms))
        }
        _ if is_complete => "not yet known to be complete as of any time".into(),
        _ => state.into(),
    }
}
