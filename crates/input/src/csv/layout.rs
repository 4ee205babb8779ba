//! Detects a CSV file's delimiter and header from its first rows.
//!
//! The same sample is split with each likely delimiter, and the [`Candidate`] that makes the most regular table wins.

use std::cmp::Reverse;

use super::candidate::{Candidate, SAMPLE_ROWS};
use super::cells::Dialect;
use crate::source::{Sample, Source};
use crate::{Error, Options};

/// The delimiters that are tried if neither the user nor the file names one.
const DELIMITERS: [u8; 4] = *b",;\t|";
/// Detection stops waiting for more rows once it has read this much.
const SAMPLE_BYTES: usize = 1 << 20;

/// What must be known of a CSV file before its rows can be read.
pub struct Layout {
    pub dialect: Dialect,
    /// The line on which the header starts, counted from 1. The rows above it are titles or comments.
    pub header_line: u64,
}

impl Layout {
    /// Detects the layout without consuming any input. Fails if the delimiter or the header is ambiguous.
    pub fn detect(source: &mut Source<'_>, options: &Options) -> Result<Self, Error> {
        let sample = source.peek(|bytes| is_enough_to_detect(bytes, options));
        let candidates = ranked_candidates(sample, options);
        source.check_no_failure()?;

        let best = &candidates[0];
        let header_line = match best.header_line_with(&options.key_fields) {
            Some(line) => line,
            None => {
                if let Some(runner_up) = candidates.get(1) {
                    check_no_tie(best, runner_up)?;
                }
                best.guess_header_line()?
            }
        };
        let trims_cells = best.has_space_after_delimiters(header_line);
        Ok(Self { dialect: Dialect { delimiter: best.delimiter, quote: options.quote, trims_cells }, header_line })
    }
}

/// Returns true if `bytes`, the start of the input, are enough to detect the layout from.
fn is_enough_to_detect(bytes: &[u8], options: &Options) -> bool {
    let lines = memchr::memchr_iter(b'\n', bytes).count();
    if bytes.len() >= SAMPLE_BYTES || lines > SAMPLE_ROWS {
        return true;
    }
    if lines <= 1 {
        return false;
    }
    // Once the key fields have identified the header, there is no need to wait for a slow pipe to fill the sample.
    let candidates = ranked_candidates(Sample { bytes, is_whole: false }, options);
    candidates[0].header_line_with(&options.key_fields).is_some()
}

/// Splits the sample with each possible delimiter, and returns the results, best first. There is at least one.
fn ranked_candidates(sample: Sample<'_>, options: &Options) -> Vec<Candidate> {
    let declared = declared_delimiter(sample.bytes);
    let delimiters = match options.delimiter.or(declared) {
        Some(only) => vec![only],
        None => DELIMITERS.to_vec(),
    };
    let mut candidates = Vec::new();
    for delimiter in delimiters {
        let mut candidate = Candidate::new(sample, delimiter, options.quote);
        if declared.is_some() {
            candidate.ignore_first_line();
        }
        candidates.push(candidate);
    }
    candidates.sort_by_key(|candidate| {
        let has_key_columns = candidate.header_line_with(&options.key_fields).is_some() && candidate.width > 1;
        Reverse((has_key_columns, candidate.rows_of_width, candidate.width))
    });
    candidates
}

/// Returns the delimiter that a first line such as `sep=;` declares. Excel reads and writes such a line.
fn declared_delimiter(sample: &[u8]) -> Option<u8> {
    let rest = sample.strip_prefix(b"sep=").or(sample.strip_prefix(b"\"sep="))?;
    rest.first().copied().filter(u8::is_ascii)
}

/// Fails if two delimiters split the sample into equally regular tables of several columns.
fn check_no_tie(best: &Candidate, runner_up: &Candidate) -> Result<(), Error> {
    let is_as_good = runner_up.rows_of_width == best.rows_of_width && runner_up.width == best.width;
    if best.width > 1 && is_as_good {
        let one = best.delimiter as char;
        let other = runner_up.delimiter as char;
        let cause = format!("its delimiter could be {one:?} or {other:?}; say which with --delimiter");
        return Err(Error::without_line(cause));
    }
    Ok(())
}

/// Returns true if some common delimiter splits the sample into a table with a plausible header.
pub fn looks_like_table(sample: Sample<'_>) -> bool {
    DELIMITERS.into_iter().any(|delimiter| Candidate::new(sample, delimiter, None).looks_like_table())
}
