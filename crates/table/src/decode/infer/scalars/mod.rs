//! Infers the type of a column whose values are neither lists nor objects.

mod notes;

use std::ops::RangeInclusive;

use weirgate_api::text::cut;
use weirgate_ids::Offset;

use super::numbers::{Numbers, starts_like_a_code};
use super::{InferredType, SampleContext};
use crate::decode::csv::{Csv, without_currency};
use crate::schema::Type;
use weirgate_formats::cells::{self, Number};
use weirgate_formats::json::JsonValue;
use weirgate_formats::times::{self, USUAL_FORMATS};

/// A note quotes at most this much of a value.
const MAX_EXAMPLE_BYTES: usize = 40;
/// Only text of these lengths can be a date in one of the usual formats.
const FORMATTED_DATE_BYTES: RangeInclusive<usize> = 6..=50;
/// Once a column's texts outnumber its formatted dates by more than this, no further value is tried as such a date.
const MAX_EXCESS_TEXTS: u64 = 2;

/// A value that a note can quote, with the offset of its record.
struct Example {
    text: String,
    offset: Offset,
}

/// Counts the values of one category, and keeps the first of them as an example.
#[derive(Default)]
struct Tally {
    count: u64,
    first: Option<Example>,
}

impl Tally {
    fn add(&mut self, value: &str, offset: Offset) {
        self.count += 1;
        self.first.get_or_insert_with(|| Example { text: cut(value, MAX_EXAMPLE_BYTES).into(), offset });
    }
}

/// A format that all the formatted dates of a column have fitted so far.
#[derive(Clone, Copy)]
struct CandidateFormat {
    format: &'static str,
    /// This is set if the format has read some value as a different time than the first candidate did.
    differs_from_first: bool,
}

/// Counts the texts that are nearly values of another type. A text may be counted in several fields.
#[derive(Default)]
struct NearMisses {
    /// CSV cells such as `£2.50`.
    amounts: u64,
    /// Texts such as `12%`.
    percentages: u64,
    /// Texts such as `yes` and `No`.
    yes_or_no: u64,
    /// CSV cells such as `1,5` in a comma file.
    decimal_commas: u64,
    /// Texts that a column declared as a number would accept: numbers in JSON strings, and `1,5` in a tab file.
    numbers_as_text: u64,
}

impl NearMisses {
    fn add(&mut self, text: &str, csv: Option<Csv>) {
        let is_number = |text: &str| match csv {
            Some(csv) => Number::parse(&csv.to_json_number(text)).is_some(),
            None => Number::parse(text).is_some(),
        };
        if csv.is_some() {
            let amount = without_currency(text);
            if amount != text && is_number(&amount) {
                self.amounts += 1;
            }
            if text.contains(',') && Number::parse(&text.replacen(',', ".", 1)).is_some() {
                self.decimal_commas += 1;
            }
        }
        let needs_declared_type = csv.is_none_or(|csv| csv.has_ambiguous_comma(text));
        if needs_declared_type && !starts_like_a_code(text.as_bytes()) && is_number(text) {
            self.numbers_as_text += 1;
        }
        if text.strip_suffix('%').is_some_and(|number| is_number(number.trim_end())) {
            self.percentages += 1;
        }
        if text.len() > 1 && cells::yes_or_no(text).is_some() {
            self.yes_or_no += 1;
        }
    }
}

/// Summarises the scalar values of one column. Each value that is not null is counted in exactly one of `booleans`,
/// `numbers`, `non_finite`, `iso_times`, `formatted_times` and `texts`.
#[derive(Default)]
pub struct Scalars {
    /// This is set if any value came from a CSV file.
    is_csv: bool,
    booleans: Tally,
    numbers: Numbers,
    /// NaN and the infinities. They count as numbers only if the column has other numbers, since `Nan` is also a name.
    non_finite: Tally,
    iso_times: Tally,
    formatted_times: Tally,
    candidate_formats: Vec<CandidateFormat>,
    /// The fractional digits of a second that the times need, or `None` if they are all dates with no time of day.
    second_digits: Option<u8>,
    texts: Tally,
    near_misses: NearMisses,
    /// The strings of any category that begin or end with a space.
    padded: Tally,
}

/// Returns true if a timestamp in nanoseconds or in microseconds holds the time exactly.
fn fits_timestamp(nanos: i128) -> bool {
    times::nanos_to_timestamp(nanos, 9).is_some() || times::nanos_to_timestamp(nanos, 6).is_some()
}

impl Scalars {
    /// Returns true if no value but null has been added.
    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    /// Returns the number of values that are not null.
    fn count(&self) -> u64 {
        self.booleans.count + self.numbers.count + self.non_finite.count + self.time_count() + self.texts.count
    }

    fn time_count(&self) -> u64 {
        self.iso_times.count + self.formatted_times.count
    }

    pub(super) fn add(&mut self, value: JsonValue<'_>, context: &SampleContext<'_>) {
        self.is_csv |= context.csv.is_some();
        match value {
            JsonValue::Boolean => self.booleans.add("true", context.offset),
            JsonValue::Number(text) => self.numbers.add(text),
            JsonValue::Text(text) => {
                if text.starts_with(' ') || text.ends_with(' ') {
                    self.padded.add(&text, context.offset);
                }
                match context.csv {
                    Some(csv) => self.add_cell(&text, csv, context),
                    None => self.add_text(&text, context.offset, None),
                }
            }
            JsonValue::Null | JsonValue::List | JsonValue::Object => {}
        }
    }

    /// Adds a CSV cell. Unlike a JSON string, a cell may also stand for null, a number or a boolean.
    fn add_cell(&mut self, cell: &str, csv: Csv, context: &SampleContext<'_>) {
        if context.nulls.is_null(cell) {
            return;
        }
        let trimmed = cell.trim();
        if self.numbers.try_add_cell(trimmed, csv) {
            return;
        }
        if trimmed.len() > 1 && cells::boolean(trimmed).is_some() {
            self.booleans.add(cell, context.offset);
        } else {
            self.add_text(trimmed, context.offset, Some(csv));
        }
    }

    /// Adds a string, which may turn out to be NaN, an infinity, a date or a time.
    fn add_text(&mut self, text: &str, offset: Offset, csv: Option<Csv>) {
        if cells::non_finite(text).is_some() {
            self.non_finite.add(text, offset);
        } else if let Some(nanos) = times::parse_iso(text).filter(|nanos| fits_timestamp(*nanos)) {
            self.iso_times.add(text, offset);
            let has_time_of_day = text.len() > "2026-01-31".len();
            if has_time_of_day {
                self.note_precision(nanos);
            }
        } else if self.narrow_formats(text) {
            self.formatted_times.add(text, offset);
        } else {
            self.texts.add(text, offset);
            self.near_misses.add(text, csv);
        }
    }

    /// Raises `second_digits` to what a time needs. Records after the sample may be more precise than those in it, so
    /// a time gets at least six digits.
    fn note_precision(&mut self, nanos: i128) {
        let is_whole_microseconds = nanos % 1000 == 0;
        let digits = if is_whole_microseconds { 6 } else { 9 };
        self.second_digits = self.second_digits.max(Some(digits));
    }

    /// Keeps only the candidate formats that `text` fits, and returns true. If it fits none, it is not a date, so this
    /// returns false and keeps them all. Before the column's first date, every usual format is a candidate.
    fn narrow_formats(&mut self, text: &str) -> bool {
        // Trying every format is slow, so it is not done for a column that is plainly text.
        let is_plainly_text = self.texts.count > self.formatted_times.count + MAX_EXCESS_TEXTS;
        let could_be_date =
            FORMATTED_DATE_BYTES.contains(&text.len()) && text.contains(|letter: char| letter.is_ascii_digit());
        if is_plainly_text || !could_be_date {
            return false;
        }

        let with_time = |candidate: CandidateFormat| Some((candidate, times::parse_formatted(text, candidate.format)?));
        let fitting: Vec<(CandidateFormat, i128)> = if self.candidate_formats.is_empty() {
            let usual = USUAL_FORMATS
                .iter()
                .map(|format| CandidateFormat { format: format.as_str(), differs_from_first: false });
            usual.filter_map(with_time).collect()
        } else {
            self.candidate_formats.iter().copied().filter_map(with_time).collect()
        };
        let Some(&(first, first_nanos)) = fitting.first() else { return false };

        self.candidate_formats.clear();
        for (candidate, nanos) in fitting {
            let is_first = candidate.format == first.format;
            let differs_from_first = !is_first && (candidate.differs_from_first || nanos != first_nanos);
            self.candidate_formats.push(CandidateFormat { format: candidate.format, differs_from_first });
        }
        let has_time_of_day = first.format.contains("%M");
        if has_time_of_day {
            self.note_precision(first_nanos);
        }
        true
    }

    /// Returns the type that holds the column's dates and times.
    fn time_type(&self) -> Type {
        self.second_digits.map_or(Type::Date, Type::Timestamp)
    }

    /// Returns the format of a CSV column of dates. Returns `None` if another format could be the right one, or if the
    /// values may not be dates at all.
    fn certain_format(&self) -> Option<&'static str> {
        let (first, others) = self.candidate_formats.split_first()?;
        // Any other format with a numeric month is a rival, even if it has agreed so far. `1/1/2026` alone does not
        // show which number is the day, and a later record might.
        let has_rival = others.iter().any(|other| other.differs_from_first || other.format.contains("%m"));
        // `1.2.10` may be a version number.
        let may_be_versions = first.format == "%d.%m.%y";
        (self.is_csv && !has_rival && !may_be_versions).then_some(first.format)
    }

    /// Returns the column's type if all its values are numbers, and one type is certain to hold them.
    fn number_type(&self) -> Option<Type> {
        let numbers = &self.numbers;
        let has_only_numbers = numbers.count > 0 && self.count() == numbers.count + self.non_finite.count;
        if !has_only_numbers || numbers.unresolved_cell().is_some() {
            return None;
        }
        if self.non_finite.count > 0 { numbers.fits_double().then_some(Type::Double) } else { numbers.infer_type() }
    }

    /// Returns a type that holds all the values. `name` is the column's name in the notes.
    pub(super) fn infer_type(&self, name: &str, notes: &mut Vec<String>) -> InferredType {
        let total = self.count();
        if total == 0 {
            let kind = if self.is_csv { Type::Text } else { Type::Null };
            return kind.into();
        }
        if total == self.booleans.count {
            return Type::Boolean.into();
        }
        if let Some(kind) = self.number_type() {
            self.add_notes_on_numbers(name, &kind, notes);
            return kind.into();
        }
        if total == self.iso_times.count {
            return self.time_type().into();
        }
        if total == self.time_count()
            && let Some(format) = self.certain_format()
        {
            if format.contains("%y") {
                notes.push(format!("column {name} has years of two digits, which are read as 1969 to 2068"));
            }
            return InferredType { kind: self.time_type(), format: Some(format.into()) };
        }
        self.add_notes_on_text(name, notes);
        Type::Text.into()
    }
}
