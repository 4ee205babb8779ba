//! Finds the type of a column of single values, and says why if it is text but nearly something else.

use weirgate_api::text::cut;

use super::Source;
use super::numbers::{Numbers, starts_like_a_code};
use crate::cells::{self, Number};
use crate::decode::csv::{Csv, without_currency};
use crate::decode::json::Value;
use crate::schema::Type;
use crate::times::{self, USUAL_FORMATS};

const CELL_BYTES_SHOWN: usize = 40;
/// The shortest and the longest that a date with a format can be.
const FORMATTED_BYTES: std::ops::RangeInclusive<usize> = 6..=50;

/// How many values of one sort have been seen, and the first of them, with its offset.
#[derive(Default)]
struct Seen {
    count: u64,
    first: Option<(String, u64)>,
}

impl Seen {
    fn add(&mut self, value: &str, offset: u64) {
        self.count += 1;
        self.first.get_or_insert_with(|| (cut(value, CELL_BYTES_SHOWN).into(), offset));
    }
}

/// A format that all the formatted dates of a column fit.
struct Candidate {
    format: &'static str,
    /// Whether it reads some value as another time than the first candidate does.
    differs: bool,
}

#[derive(Default)]
pub struct Scalars {
    is_csv: bool,
    booleans: Seen,
    numbers: Numbers,
    /// NaN and the infinities. They are numbers only beside others, since `Nan` is also a name.
    non_finite: Seen,
    iso_times: Seen,
    formatted_times: Seen,
    candidates: Vec<Candidate>,
    /// The most digits of a second, or `None` for dates alone.
    second_digits: Option<u8>,
    texts: Seen,
    /// How many of the texts are each of these.
    amounts: u64,
    percentages: u64,
    yes_or_no: u64,
    /// These are such as `1,5` in a comma file.
    decimal_commas: u64,
    /// These would be read as numbers if the column were declared so: strings in JSON, and `1,5` between tabs.
    spelt_numbers: u64,
    /// These are the values of any sort that have spaces around them.
    padded: Seen,
}

fn is_name_of_a_time(name: &str) -> bool {
    let name = name.to_lowercase();
    ["date", "datum", "time"].iter().any(|word| name.contains(word))
        || name.split(|letter: char| !letter.is_alphabetic()).any(|word| ["day", "at", "on", "when"].contains(&word))
}

impl Scalars {
    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    fn count(&self) -> u64 {
        let sorts = [&self.booleans, &self.non_finite, &self.iso_times, &self.formatted_times, &self.texts];
        self.numbers.count + sorts.iter().map(|seen| seen.count).sum::<u64>()
    }

    pub fn add(&mut self, value: Value<'_>, source: &Source<'_>) {
        self.is_csv |= source.csv.is_some();
        if let Value::Text(text) = &value
            && (text.starts_with(' ') || text.ends_with(' '))
        {
            self.padded.add(text, source.offset);
        }
        match (value, source.csv) {
            (Value::Boolean, _) => self.booleans.add("true", source.offset),
            (Value::Number(text), _) => self.numbers.add(text),
            (Value::Text(cell), Some(_)) if source.nulls.is_null(&cell, false) => {}
            (Value::Text(cell), Some(csv)) if self.numbers.add_cell(cell.trim(), csv) => {}
            (Value::Text(cell), Some(_)) if cell.trim().len() > 1 && cells::boolean(cell.trim()).is_some() => {
                self.booleans.add(&cell, source.offset)
            }
            (Value::Text(cell), Some(csv)) => self.add_text(cell.trim(), source.offset, Some(csv)),
            (Value::Text(text), None) => self.add_text(&text, source.offset, None),
            _ => {}
        }
    }

    fn add_text(&mut self, text: &str, offset: u64, csv: Option<Csv>) {
        let fits = |nanos: &i128| times::timestamp_of(*nanos, 9).or(times::timestamp_of(*nanos, 6)).is_some();
        if cells::non_finite(text).is_some() {
            self.non_finite.add(text, offset);
        } else if let Some(nanos) = times::instant(text).filter(fits) {
            self.iso_times.add(text, offset);
            self.note_precision(nanos, text.len() > "2026-01-31".len());
        } else if self.add_formatted(text) {
            self.formatted_times.add(text, offset);
        } else {
            self.texts.add(text, offset);
            let is_number = |text: &str| Number::parse(&csv.map_or(text.into(), |csv| csv.number(text))).is_some();
            self.amounts +=
                u64::from(csv.is_some() && without_currency(text) != text && is_number(&without_currency(text)));
            let is_code = starts_like_a_code(text.as_bytes());
            self.spelt_numbers +=
                u64::from(!is_code && csv.is_none_or(|csv| csv.has_doubtful_comma(text)) && is_number(text));
            self.percentages += u64::from(text.strip_suffix('%').is_some_and(|number| is_number(number.trim_end())));
            self.decimal_commas +=
                u64::from(csv.is_some() && text.contains(',') && Number::parse(&text.replacen(',', ".", 1)).is_some());
            self.yes_or_no += u64::from(text.len() > 1 && cells::yes_or_no(text).is_some());
        }
    }

    /// Records after the sample may be more exact than those in it, so a time gets at least six digits.
    fn note_precision(&mut self, nanos: i128, has_time: bool) {
        self.second_digits = self.second_digits.max(has_time.then_some(if nanos % 1000 == 0 { 6 } else { 9 }));
    }

    /// Keeps the candidates that fit `text`. If none does, it is no date, and they all stay.
    fn add_formatted(&mut self, text: &str) -> bool {
        // Trying every format is slow, so a column that is plainly text is spared it.
        let is_plainly_text = self.texts.count > 2 + self.formatted_times.count;
        if is_plainly_text
            || !FORMATTED_BYTES.contains(&text.len())
            || !text.contains(|letter: char| letter.is_ascii_digit())
        {
            return false;
        }
        let usual = USUAL_FORMATS.iter().filter(|_| self.candidates.is_empty()).map(|format| (&**format, false));
        let tried = usual.chain(self.candidates.iter().map(|candidate| (candidate.format, candidate.differs)));
        let fitting = Vec::from_iter(
            tried.filter_map(|(format, differs)| Some((format, differs, times::in_format(text, format)?))),
        );
        let Some(&(first_format, _, first_nanos)) = fitting.first() else { return false };
        let candidate = |(format, differs, nanos)| Candidate {
            format,
            differs: format != first_format && (differs || nanos != first_nanos),
        };
        self.candidates = fitting.into_iter().map(candidate).collect();
        self.note_precision(first_nanos, first_format.contains("%M"));
        true
    }

    fn time_type(&self) -> Type {
        self.second_digits.map_or(Type::Date, Type::Timestamp)
    }

    /// Gives the format of a column of dates, unless it could be another, or they could be something else.
    fn certain_format(&self) -> Option<&'static str> {
        let first = self.candidates.first()?.format;
        // `1/1/2026` alone does not show which is the day, and a later record might.
        let has_rival = self.candidates[1..].iter().any(|other| other.differs || other.format.contains("%m"));
        // `1.2.10` may be a version.
        let may_be_versions = first == "%d.%m.%y";
        (self.is_csv && !has_rival && !may_be_versions).then_some(first)
    }

    /// Gives the type, and its format if it needs one. `name` is for the notes.
    pub fn kind(&self, name: &str, notes: &mut Vec<String>) -> (Type, Option<String>) {
        let (all, numbers) = (self.count(), &self.numbers);
        let times = self.iso_times.count + self.formatted_times.count;
        let number_type = numbers.kind(self.non_finite.count > 0).filter(|_| numbers.doubtful_cell().is_none());
        if all == 0 {
            (if self.is_csv { Type::Text } else { Type::Json }, None)
        } else if all == self.booleans.count {
            (Type::Boolean, None)
        } else if let Some(kind) =
            number_type.filter(|_| numbers.count > 0 && all == numbers.count + self.non_finite.count)
        {
            if let Some((one, other)) = &numbers.merged_cells {
                notes.push(format!(
                    "in column {name}, {one:?} and {other:?} become one value; if they must differ, as versions do, declare it TEXT with --columns"
                ));
            }
            if self.is_csv && numbers.serial_dates == all && is_name_of_a_time(name) {
                notes.push(format!(
                    "column {name} is {kind}, and may have a spreadsheet's serial dates; save the file with them as dates, or in SQL add them to DATE '1899-12-30'"
                ));
            }
            (kind, None)
        } else if all == self.iso_times.count {
            (self.time_type(), None)
        } else if let Some(format) = self.certain_format().filter(|_| all == times) {
            if format.contains("%y") {
                notes.push(format!("column {name} has years of two digits, which are read as 1969 to 2068"));
            }
            (self.time_type(), Some(format.into()))
        } else {
            notes.extend(self.why_text(name).map(|cause| format!("column {name} is TEXT, since {cause}")));
            notes.extend(self.padded.first.iter().map(|(text, offset)| {
                format!(
                    "in column {name}, {text:?} at offset {offset} has spaces around it, so it sorts and groups apart from that text without them; in SQL, trim removes them"
                )
            }));
            (Type::Text, None)
        }
    }

    /// Says why the column is text, if it is nearly of another type.
    fn why_text(&self, name: &str) -> Option<String> {
        let (all, numbers) = (self.count(), self.numbers.count);
        let times = self.iso_times.count + self.formatted_times.count;
        let example = self.texts.first.as_ref().map_or("", |(text, _)| text);
        let first_of =
            |sorts: &[&Seen]| sorts.iter().filter_map(|seen| seen.first.clone()).min_by_key(|(_, offset)| *offset);
        let odd_one_out = |sorts: &[&Seen], is_not: &str| {
            let (text, offset) = first_of(sorts)?;
            let as_null = if self.is_csv { "make it null with --null, or " } else { "" };
            Some(format!(
                "{text:?} at offset {offset} is not {is_not}; {as_null}declare the type with --columns, which rejects a record that does not fit"
            ))
        };
        if all == times {
            let declared =
                self.candidates.iter().map(|candidate| format!("{} FORMAT '{}'", self.time_type(), candidate.format));
            let (text, _) = self.formatted_times.first.as_ref()?;
            let declared = Vec::from_iter(declared).join(" or ");
            Some(format!(
                "the format of dates such as {text:?} is not certain, and as text they sort wrongly; declare it with --columns, as {declared}"
            ))
        } else if self.amounts > 0 && all == self.amounts + numbers {
            Some(format!(
                "it has amounts such as {example:?}; declare it DECIMAL(18,2) with --columns to read their numbers"
            ))
        } else if self.spelt_numbers > 0 && all == self.spelt_numbers + numbers {
            Some(format!(
                "it has numbers written as text, such as {example:?}, which sort as text; declare it BIGINT, DECIMAL or DOUBLE with --columns to read them"
            ))
        } else if self.percentages > 0 && all == self.percentages + numbers {
            Some(format!(
                "it has percentages such as {example:?}; in SQL, rtrim({name}, '%')::DOUBLE gives their numbers"
            ))
        } else if self.decimal_commas > 0 && all == self.decimal_commas + numbers {
            Some(format!(
                "it has commas, as in {example:?}; if they start fractions, replace({name}, ',', '.')::DOUBLE gives their numbers in SQL"
            ))
        } else if self.yes_or_no > 1 && all == self.yes_or_no + self.booleans.count {
            Some(format!(
                "it has words such as {example:?}; declare it BOOLEAN with --columns to read them as true and false"
            ))
        } else if let Some(cell) = self.numbers.doubtful_cell().filter(|_| all == numbers) {
            Some(format!(
                "the point in {cell:?} may group thousands or start a fraction; if it starts a fraction, declare it DOUBLE with --columns, and if not, save the file with no mark for thousands"
            ))
        } else if all == numbers + self.non_finite.count && numbers > 0 {
            Some("no type of number holds all its values exactly; declare it DOUBLE or DECIMAL with --columns".into())
        } else if 2 * (numbers + self.non_finite.count) >= all && numbers > 0 {
            odd_one_out(&[&self.texts, &self.booleans, &self.iso_times, &self.formatted_times], "a number")
        } else if 2 * times >= all {
            odd_one_out(&[&self.texts, &self.booleans, &self.non_finite], "a date like the others")
        } else if 2 * self.booleans.count >= all {
            odd_one_out(&[&self.texts, &self.non_finite], "true or false")
        } else {
            None
        }
    }
}
