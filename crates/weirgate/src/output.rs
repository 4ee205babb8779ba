//! Prints commands' results on standard output, as text for people or as JSON.

use std::io::{self, Write};

use console::measure_text_width;
use serde_json::Value;
use weirgate_wording::for_stdout;

use crate::flags::Format;

impl Format {
    /// Prints a result. In JSON that is `objects`, one on each line. In any other format it is what `text` returns.
    pub fn print(self, objects: impl IntoIterator<Item = Value>, text: impl FnOnce() -> String) -> io::Result<()> {
        match self {
            Self::Json => {
                for object in objects {
                    write(format!("{object}\n").as_bytes())?;
                }
                Ok(())
            }
            Self::Text | Self::Csv => write_lines(&text()),
        }
    }
}

/// Writes `text` so that each of its lines, including the last, ends with a newline. Empty text writes nothing.
fn write_lines(text: &str) -> io::Result<()> {
    let mut output = String::new();
    for line in text.lines() {
        output.push_str(line);
        output.push('\n');
    }
    write(output.as_bytes())
}

/// Writes to standard output. If that is a terminal, characters that could control it are escaped.
pub fn write(bytes: &[u8]) -> io::Result<()> {
    io::stdout().write_all(&for_stdout(bytes))
}

/// Returns a duration as text, such as `1m 30s`, rounded up to whole seconds.
pub fn duration_rounded_up(duration_ms: u64) -> String {
    weirgate_api::text::duration(duration_ms.div_ceil(1000).saturating_mul(1000))
}

/// Lines up rows under their headings. A column whose heading starts with `>` is aligned to the right.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let names = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let rows: Vec<_> = std::iter::once(names).chain(rows).map(Vec::from).collect();
    let alignments = headings.map(|heading| if heading.starts_with('>') { Alignment::Right } else { Alignment::Left });
    let mut layout = Layout::new(alignments);
    for row in &rows {
        layout.widen_to_fit(row);
    }
    rows.iter().map(|row| layout.line(row)).collect()
}

#[derive(Clone, Copy)]
pub enum Alignment {
    Left,
    Right,
}

/// The widths and alignments of the columns of a text table.
pub struct Layout {
    columns: Vec<ColumnLayout>,
}

struct ColumnLayout {
    width: usize,
    alignment: Alignment,
}

impl Layout {
    /// No column grows wider than this, so that one long cell does not push aside the cells of all other rows.
    const MAX_COLUMN_WIDTH: usize = 120;

    /// Creates a layout with one column, of width 0, for each of `alignments`.
    pub fn new(alignments: impl IntoIterator<Item = Alignment>) -> Self {
        Self { columns: alignments.into_iter().map(|alignment| ColumnLayout { width: 0, alignment }).collect() }
    }

    pub fn widen_to_fit(&mut self, row: &[String]) {
        for (column, cell) in self.columns.iter_mut().zip(row) {
            column.width = measure_text_width(cell).clamp(column.width, Self::MAX_COLUMN_WIDTH);
        }
    }

    /// Returns `row` as one padded line, with its newline. A cell that is wider than its column is not cut.
    pub fn line(&self, row: &[String]) -> String {
        let cells = self.columns.iter().zip(row).map(|(column, cell)| {
            let padding = " ".repeat(column.width.saturating_sub(measure_text_width(cell)));
            match column.alignment {
                Alignment::Left => cell.clone() + &padding,
                Alignment::Right => padding + cell,
            }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    }
}
