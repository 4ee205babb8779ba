//! Writes the notes on a column of scalars whose inferred type may surprise the user.
//!
//! If the column has to be text but is nearly of another type, a note says why, and what to do about it.

use super::{CandidateFormat, Example, Scalars, Tally};
use crate::schema::Type;

/// Returns true if a column's name suggests that it holds dates or times.
fn is_name_of_a_time(name: &str) -> bool {
    let name = name.to_lowercase();
    ["date", "datum", "time"].iter().any(|word| name.contains(word))
        || name.split(|letter: char| !letter.is_alphabetic()).any(|word| ["day", "at", "on", "when"].contains(&word))
}

impl Scalars {
    /// Warns if a column that became a number may really hold versions or dates.
    pub(super) fn add_notes_on_numbers(&self, name: &str, kind: &Type, notes: &mut Vec<String>) {
        if let Some((one, other)) = &self.numbers.merged_cells {
            notes.push(format!(
                "in column {name}, {one:?} and {other:?} become one value; if they must differ, as versions do, \
                 declare it TEXT with --columns"
            ));
        }
        if self.is_csv && self.numbers.serial_dates == self.count() && is_name_of_a_time(name) {
            notes.push(format!(
                "column {name} is {kind}, and may have a spreadsheet's serial dates; save the file with them as \
                 dates, or in SQL add them to DATE '1899-12-30'"
            ));
        }
    }

    /// Says why a column became text, and warns if some of its values have spaces around them.
    pub(super) fn add_notes_on_text(&self, name: &str, notes: &mut Vec<String>) {
        if let Some(cause) = self.why_text(name) {
            notes.push(format!("column {name} is TEXT, since {cause}"));
        }
        if let Some(Example { text, offset }) = &self.padded.first {
            notes.push(format!(
                "in column {name}, {text:?} at offset {offset} has spaces around it, so it sorts and groups apart \
                 from that text without them; in SQL, trim removes them"
            ));
        }
    }

    /// Says why the column is text. Returns `None` unless the column is nearly of another type.
    fn why_text(&self, name: &str) -> Option<String> {
        if self.count() == self.time_count() {
            return self.explain_uncertain_format();
        }
        self.explain_near_misses(name).or_else(|| self.explain_numbers()).or_else(|| self.explain_minority())
    }

    /// Explains a column whose values are all dates, by listing the formats that they could have.
    fn explain_uncertain_format(&self) -> Option<String> {
        let Example { text, .. } = self.formatted_times.first.as_ref()?;
        let declare = |candidate: &CandidateFormat| format!("{} FORMAT '{}'", self.time_type(), candidate.format);
        let declared = Vec::from_iter(self.candidate_formats.iter().map(declare)).join(" or ");
        Some(format!(
            "the format of dates such as {text:?} is not certain, and as text they sort wrongly; declare it with \
             --columns, as {declared}"
        ))
    }

    /// Explains a column in which all the texts are the same kind of near miss. Returns `None` for any other column.
    fn explain_near_misses(&self, name: &str) -> Option<String> {
        let total = self.count();
        let misses = &self.near_misses;
        let are_all_but_numbers = |count: u64| count > 0 && total == count + self.numbers.count;
        let example = self.texts.first.as_ref().map_or("", |first| first.text.as_str());
        if are_all_but_numbers(misses.amounts) {
            Some(format!(
                "it has amounts such as {example:?}; declare it DECIMAL(18,2) with --columns to read their numbers"
            ))
        } else if are_all_but_numbers(misses.numbers_as_text) {
            Some(format!(
                "it has numbers written as text, such as {example:?}, which sort as text; declare it BIGINT, DECIMAL \
                 or DOUBLE with --columns to read them"
            ))
        } else if are_all_but_numbers(misses.percentages) {
            Some(format!(
                "it has percentages such as {example:?}; in SQL, rtrim({name}, '%')::DOUBLE gives their numbers"
            ))
        } else if are_all_but_numbers(misses.decimal_commas) {
            Some(format!(
                "it has commas, as in {example:?}; if they start fractions, replace({name}, ',', '.')::DOUBLE gives \
                 their numbers in SQL"
            ))
        } else if misses.yes_or_no > 1 && total == misses.yes_or_no + self.booleans.count {
            Some(format!(
                "it has words such as {example:?}; declare it BOOLEAN with --columns to read them as true and false"
            ))
        } else {
            None
        }
    }

    /// Explains a column whose values are all numbers. Returns `None` for any other column.
    fn explain_numbers(&self) -> Option<String> {
        let total = self.count();
        let numbers = self.numbers.count;
        if total == numbers
            && let Some(cell) = self.numbers.unresolved_cell()
        {
            Some(format!(
                "the point in {cell:?} may group thousands or start a fraction; if it starts a fraction, declare it \
                 DOUBLE with --columns, and if not, save the file with no mark for thousands"
            ))
        } else if numbers > 0 && total == numbers + self.non_finite.count {
            Some("no type of number holds all its values exactly; declare it DOUBLE or DECIMAL with --columns".into())
        } else {
            None
        }
    }

    /// Explains a column in which at least half of the values are of one type, by quoting the first value that is not.
    fn explain_minority(&self) -> Option<String> {
        let is_half_or_more = |count: u64| 2 * count >= self.count();
        let numbers = self.numbers.count;
        if numbers > 0 && is_half_or_more(numbers + self.non_finite.count) {
            self.quote_first_of(&[&self.texts, &self.booleans, &self.iso_times, &self.formatted_times], "a number")
        } else if is_half_or_more(self.time_count()) {
            self.quote_first_of(&[&self.texts, &self.booleans, &self.non_finite], "a date like the others")
        } else if is_half_or_more(self.booleans.count) {
            self.quote_first_of(&[&self.texts, &self.non_finite], "true or false")
        } else {
            None
        }
    }

    /// Says that the earliest example among `tallies` is not what was `expected`. Returns `None` if they are all empty.
    fn quote_first_of(&self, tallies: &[&Tally], expected: &str) -> Option<String> {
        let examples = tallies.iter().filter_map(|tally| tally.first.as_ref());
        let Example { text, offset } = examples.min_by_key(|example| example.offset)?;
        // A code such as 007 is a real value, so it must not be mistaken for a marker of null.
        if text.len() > 1 && text.starts_with('0') && text.bytes().all(|byte| byte.is_ascii_digit()) {
            return Some(format!(
                "{text:?} at offset {offset} has a leading zero; to read it as a number, declare the type with --columns"
            ));
        }
        let as_null = if self.is_csv { "make it null with --null, or " } else { "" };
        Some(format!(
            "{text:?} at offset {offset} is not {expected}; {as_null}declare the type with --columns, which rejects a \
             record that does not fit"
        ))
    }
}
