//! Prints an answer as it comes.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::{self, Write};

use serde_json::value::RawValue;
use weirgate_api::text::{self, count, duration, printable};
use weirgate_api::{Column, Freshness};
use weirgate_wording::json;

use crate::flags::Format;
use crate::output::Layout;

/// Columns are as wide as this many rows need, or this much text.
const MEASURED: (usize, usize) = (1000, 4 << 20);

/// How an answer is to be printed.
#[derive(Clone, Copy)]
pub struct Style {
    pub format: Format,
    /// Whether CSV is for a program, and so needs no guard against formulas.
    pub is_raw: bool,
}

impl Style {
    pub const FOR_PEOPLE: Self = Self { format: Format::Text, is_raw: false };
}

pub struct Printer {
    columns: Vec<Column>,
    format: Format,
    is_raw: bool,
    layout: Layout,
    /// Rows for people, while their widths are being measured.
    waiting: Option<Vec<Vec<String>>>,
    waiting_bytes: usize,
    rows: u64,
}

fn is_number(column: &Column) -> bool {
    ["INTEGER", "BIGINT", "DOUBLE", "DECIMAL"].iter().any(|kind| column.r#type.starts_with(kind))
        && !column.r#type.ends_with(']')
}

/// A spreadsheet would run text that looks like a formula, so that gets a quote mark first, unless it is raw.
fn csv_line<'a>(cells: impl Iterator<Item = Option<Cow<'a, str>>>, is_raw: bool) -> String {
    let cell = |text: Cow<'_, str>| {
        let is_formula = text.starts_with(['=', '+', '-', '@', '\t', '\r']) && text.parse::<f64>().is_err();
        let text = if is_formula && !is_raw { format!("'{text}") } else { text.into() };
        if text.is_empty() || text.contains([',', '"', '\n', '\r']) {
            format!("\"{}\"", text.replace('"', "\"\""))
        } else {
            text
        }
    };
    cells.map(|text| text.map(cell).unwrap_or_default()).collect::<Vec<_>>().join(",") + "\n"
}

impl Printer {
    pub fn new(columns: Vec<Column>, Style { format, is_raw }: Style) -> Self {
        let (layout, names) = (
            Layout::new(columns.iter().map(is_number)),
            columns.iter().map(|column| printable(column.name.as_bytes())).collect(),
        );
        Self { columns, format, is_raw, layout, waiting: Some(vec![names]), waiting_bytes: 0, rows: 0 }
    }

    /// Numbers are left as they were written, so that none is rounded.
    fn cells<'a>(&self, row: &'a str) -> io::Result<Vec<Option<Cow<'a, str>>>> {
        let members: HashMap<String, &RawValue> = serde_json::from_str(row)?;
        let cell = |column: &Column| match members.get(&column.name).map_or("null", |raw| raw.get()) {
            "null" => None,
            raw if raw.starts_with('"') && column.r#type != "JSON" => {
                serde_json::from_str::<String>(raw).ok().map(Cow::from)
            }
            raw => Some(raw.into()),
        };
        Ok(self.columns.iter().map(cell).collect())
    }

    /// Each is a JSON object.
    pub fn add<'a>(&mut self, rows: impl Iterator<Item = &'a str>) -> io::Result<()> {
        let mut out = if self.format == Format::Csv { self.take_waiting() } else { String::new() };
        for row in rows {
            self.rows += 1;
            match self.format {
                Format::Json => out.extend([row, "\n"]),
                Format::Csv => out += &csv_line(self.cells(row)?.into_iter(), self.is_raw),
                Format::Text => {
                    let plain = |(cell, column): (Option<Cow<'_, str>>, &Column)| match cell {
                        None => "NULL".into(),
                        // EXPLAIN gives a plan as lines of text.
                        Some(lines) if column.name == "plan" => {
                            lines.lines().map(|line| printable(line.as_bytes())).collect::<Vec<_>>().join("\n  ")
                        }
                        Some(text) => printable(text.as_bytes()),
                    };
                    let cells: Vec<_> = self.cells(row)?.into_iter().zip(&self.columns).map(plain).collect();
                    self.waiting_bytes += row.len();
                    match &mut self.waiting {
                        Some(waiting) if waiting.len() < MEASURED.0 && self.waiting_bytes < MEASURED.1 => {
                            waiting.push(cells)
                        }
                        _ => out.extend([self.take_waiting(), self.layout.line(&cells)]),
                    }
                }
            }
        }
        crate::output::write(out.as_bytes())
    }

    fn take_waiting(&mut self) -> String {
        match (self.waiting.take(), self.format) {
            (Some(rows), Format::Text) => {
                rows.iter().for_each(|row| self.layout.fit(row));
                rows.iter().map(|row| self.layout.line(row)).collect()
            }
            (Some(_), Format::Csv) => {
                csv_line(self.columns.iter().map(|column| Some(column.name.as_str().into())), self.is_raw)
            }
            _ => String::new(),
        }
    }

    pub fn finish(mut self, freshness: &Freshness) -> anyhow::Result<()> {
        crate::output::write(self.take_waiting().as_bytes())?;
        let mut note = Vec::new();
        match self.format {
            Format::Json => json::write_freshness(&mut note, freshness),
            _ => write!(note, "{}{}", count(self.rows, "row"), describe(freshness))?,
        }
        note.push(b'\n');
        Ok(io::stderr().write_all(&note)?)
    }
}

fn describe(freshness: &Freshness) -> String {
    if freshness.tables.is_empty() {
        return String::new();
    }
    let is_complete = freshness.complete.unwrap_or(freshness.missing == 0);
    let state = if is_complete { "complete" } else { "INCOMPLETE" };
    let as_of = match (freshness.staleness_ms, freshness.complete_as_of.and_then(text::time)) {
        (Some(0), Some(time)) => format!("{state} as of {time}, when it was asked"),
        (Some(millis), Some(time)) => format!("{state} as of {time}, {} before it was asked", duration(millis)),
        _ if is_complete => "not yet known to be complete as of any time".into(),
        _ => state.into(),
    };
    let lag = freshness.lag.map_or("lag unknown".into(), |lag| format!("lag {}", text::number(lag)));
    let open = (freshness.uncommitted > 0)
        .then(|| format!("an open transaction holds back {}", count(freshness.uncommitted, "offset")));
    let mark = (!freshness.mark.is_empty()).then(|| match freshness.mark.len() {
        ..=200 => format!("mark {}", freshness.mark),
        _ => "--format json gives its mark".into(),
    });
    let missing = (freshness.missing > 0).then(|| format!("{} lost or skipped", count(freshness.missing, "offset")));
    let rejected = (freshness.rejected > 0).then(|| format!("{} did not fit", count(freshness.rejected, "record")));
    let uncounted = (!is_complete && freshness.rejected + freshness.missing == 0)
        .then(|| "a node that is not upgraded yet does not count rejects".into());
    let source = format!("from {}", freshness.tables.join(", "));
    let nodes = (freshness.nodes != ["local"])
        .then(|| format!("on {}", text::printable(freshness.nodes.join(", ").as_bytes())));
    [Some(as_of), Some(source), rejected, missing, uncounted, Some(lag), open, nodes, mark]
        .into_iter()
        .flatten()
        .map(|part| format!("; {part}"))
        .collect()
}
