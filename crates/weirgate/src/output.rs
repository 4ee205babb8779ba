//! Standard output: results, for people or as JSON.

use std::io::{self, Write};

use console::measure_text_width;
use serde_json::Value;
use weirgate_wording::for_stdout;

use crate::flags::Format;

impl Format {
    /// Prints the objects, one a line, or else the text.
    pub fn print(self, objects: impl IntoIterator<Item = Value>, text: impl FnOnce() -> String) -> io::Result<()> {
        match self {
            Self::Json => objects.into_iter().try_for_each(|object| write(format!("{object}\n").as_bytes())),
            Self::Text | Self::Csv => {
                write(&Vec::from_iter(text().lines().flat_map(|line| line.bytes().chain([b'\n']))))
            }
        }
    }
}

pub fn write(bytes: &[u8]) -> io::Result<()> {
    io::stdout().write_all(&for_stdout(bytes))
}

/// Lines up rows under their headings. A heading that starts with `>` is aligned to the right.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let names = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let rows: Vec<_> = std::iter::once(names).chain(rows).map(Vec::from).collect();
    let mut layout = Layout::new(headings.map(|heading| heading.starts_with('>')));
    rows.iter().for_each(|row| layout.fit(row));
    rows.iter().map(|row| layout.line(row)).collect()
}

/// Each column's width, and whether it is aligned to the right.
pub struct Layout(Vec<(usize, bool)>);

impl Layout {
    /// One long cell does not push all the other rows' cells aside.
    const WIDEST: usize = 120;

    pub fn new(is_right: impl IntoIterator<Item = bool>) -> Self {
        Self(is_right.into_iter().map(|is_right| (0, is_right)).collect())
    }

    pub fn fit(&mut self, row: &[String]) {
        self.0
            .iter_mut()
            .zip(row)
            .for_each(|((width, _), cell)| *width = measure_text_width(cell).clamp(*width, Self::WIDEST));
    }

    pub fn line(&self, row: &[String]) -> String {
        let cells = self.0.iter().zip(row).map(|((width, is_right), cell)| {
            let padding = " ".repeat(width.saturating_sub(measure_text_width(cell)));
            if *is_right { padding + cell } else { cell.clone() + &padding }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    }
}
