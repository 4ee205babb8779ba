//! Standard output: results, for people or as JSON.

use std::io::{self, Write};

use console::measure_text_width;
use serde_json::Value;

use crate::cli::Format;

impl Format {
    /// Prints the objects, one a line, or else the text.
    pub fn print(self, objects: impl IntoIterator<Item = Value>, text: impl FnOnce() -> String) -> io::Result<()> {
        let mut out = io::stdout().lock();
        match self {
            Self::Json => objects.into_iter().try_for_each(|object| writeln!(out, "{object}")),
            Self::Text => text().lines().try_for_each(|line| writeln!(out, "{line}")),
        }
    }
}

/// Lines up rows under their headings. A heading that starts with `>` is aligned to the right.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let names = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let rows: Vec<_> = std::iter::once(names).chain(rows).collect();
    let widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = (0..N).map(|column| {
            let padding = " ".repeat(widths[column] - measure_text_width(&row[column]));
            if headings[column].starts_with('>') { padding + &row[column] } else { row[column].clone() + &padding }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
