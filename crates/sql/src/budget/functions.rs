//! Bounds the functions that can make far more than they are given, or take far longer than reading it.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::datatypes::{IntervalMonthDayNanoType, IntervalUnit, TimeUnit};
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::logical_expr::{ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF};

use super::expressions::{check_step, checkpoint_function};
use super::metering::check;
use super::patterns;
use super::sizes::{bytes_of_largest, bytes_of_value, integers, item_counts, most_items, text_lengths, texts};
use super::slices::call_in_slices;
use super::stand_ins::run_step;
use crate::wrapping::{Wrapper, is_wrapped_in, wrap};

/// A buffer that grows as it is filled can take this many times its content.
const BUFFER_GROWTH: usize = 2;
/// If a replacement cannot add more than this, its matches are not counted first.
const HARMLESS_BYTES: usize = 1 << 20;
/// One character takes this much as an item of a list. One byte of a `to_char` pattern can also write this much.
const BYTES_PER_CHARACTER: usize = 20;
const NANOSECONDS_PER_DAY: i128 = 86_400_000_000_000;
const SHORTEST_MONTH_DAYS: i128 = 28;

/// Says how a function makes its output, and so how to estimate the output's size. As a [`Wrapper`], it checks before
/// each call that there is room for that output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum OutputCost {
    /// The function repeats its first argument as often as its second says.
    Repeating,
    /// The function fills its first argument up to the length in its second, with its third.
    Padding,
    /// The function puts its third argument in place of each match in a text.
    ReplacingText,
    /// The function puts its other arguments in place of, or between, the items of a list.
    ForEachItem,
    /// The function makes a list from its first argument to its second, in steps of its third.
    Series,
    /// The function may cut its first argument into single characters.
    Splitting,
    /// The function may copy its first argument for each group of the pattern in its second.
    Capturing,
    /// The function writes out the pattern in its second argument.
    Formatting,
    /// The function puts its first argument between all the others.
    Separating,
}

const OUTPUT_COSTS: [(OutputCost, &[&str]); 9] = [
    (OutputCost::Repeating, &["repeat", "array_repeat"]),
    (OutputCost::Padding, &["lpad", "rpad", "array_resize"]),
    (OutputCost::ReplacingText, &["replace", "regexp_replace"]),
    (OutputCost::ForEachItem, &["array_to_string", "array_replace_all", "array_replace_n"]),
    (OutputCost::Series, &["range", "generate_series"]),
    (OutputCost::Splitting, &["string_to_array"]),
    (OutputCost::Capturing, &["regexp_match"]),
    (OutputCost::Formatting, &["to_char"]),
    (OutputCost::Separating, &["concat_ws"]),
];

/// These functions may compare each character or item of their first argument with each of their second.
const PAIRWISE: [&str; 7] = ["levenshtein", "strpos", "btrim", "ltrim", "rtrim", "array_has_all", "array_has_any"];

/// Wraps those of `functions` that need a bound. They keep their names and results. It also adds the functions that
/// `budget` puts into plans, which a node must know by name to run part of another node's plan.
pub fn bound_functions(functions: &mut Vec<Arc<ScalarUDF>>) {
    for (cost, names) in OUTPUT_COSTS {
        wrap(functions, names, cost);
    }
    wrap(functions, &PAIRWISE, Pairwise);
    patterns::bound_regex_functions(functions);
    functions.extend(patterns::functions().chain([checkpoint_function()]));
}

/// Bounds a function that DataFusion has put in the place of some syntax, as `strpos` for `position(a IN b)`.
pub fn bound_planned_function(expr: &mut Expr) {
    if let Expr::ScalarFunction(call) = expr
        && !is_wrapped_in::<Pairwise>(&call.func)
    {
        wrap(std::slice::from_mut(&mut call.func), &PAIRWISE, Pairwise);
    }
}

/// Adds up counts without overflow. A negative count is taken as zero.
fn sum_of_counts(counts: impl Iterator<Item = i128>) -> usize {
    counts.map(|count| usize::try_from(count.max(0)).unwrap_or(usize::MAX)).fold(0, usize::saturating_add)
}

/// Returns an argument as an array, in which a constant comes only once.
fn values_of(argument: &ColumnarValue) -> Result<Arc<dyn Array>> {
    match argument {
        ColumnarValue::Array(array) => Ok(array.clone()),
        ColumnarValue::Scalar(scalar) => scalar.to_array(),
    }
}

/// Returns the most bytes that one copy of an argument's value adds to a list.
fn bytes_as_item(value: &ColumnarValue) -> Result<usize> {
    let values = values_of(value)?;
    Ok(bytes_of_largest(&values))
}

/// Returns the most bytes that one copy of an argument's value adds to a text.
fn bytes_as_text(value: &ColumnarValue) -> Result<usize> {
    let values = values_of(value)?;
    Ok(texts(&ColumnarValue::Array(values.clone()), values.len())?.iter().flatten().map(str::len).max().unwrap_or(0))
}

/// Returns an argument of a series as a number for each row. Dates and times are in nanoseconds, and a null is zero.
fn series_numbers(value: &ColumnarValue, rows: usize) -> Result<Vec<i128>> {
    let unit = match value.data_type() {
        DataType::Date32 => NANOSECONDS_PER_DAY,
        DataType::Timestamp(unit, _) => 1000i128.pow(TimeUnit::Nanosecond as u32 - unit as u32),
        _ => 1,
    };
    let numbers = integers(value, rows)?;
    Ok(Vec::from_iter(numbers.iter().map(|number| i128::from(number.unwrap_or(0)) * unit)))
}

/// Returns the shortest length that each row's interval can have, in nanoseconds.
fn interval_nanoseconds(intervals: &ColumnarValue, rows: usize) -> Result<Vec<i128>> {
    let mut lengths = Vec::new();
    for interval in intervals.to_array(rows)?.as_primitive::<IntervalMonthDayNanoType>() {
        let interval = interval.unwrap_or_default();
        let months = i128::from(interval.months);
        let days = i128::from(interval.days);
        let nanoseconds = i128::from(interval.nanoseconds);
        let parts = [months, days, nanoseconds];
        if parts.iter().any(|part| *part < 0) && parts.iter().any(|part| *part > 0) {
            return exec_err!("the step of a series must not have both positive and negative parts");
        }
        lengths.push((months * SHORTEST_MONTH_DAYS + days) * NANOSECONDS_PER_DAY + nanoseconds);
    }
    Ok(lengths)
}

/// Returns the most bytes that a call of `range` or `generate_series` makes.
fn bytes_of_series(call: &ScalarFunctionArgs) -> Result<usize> {
    let rows = call.number_rows;
    let (starts, ends) = match &call.args[..] {
        [end] => (vec![0; rows], series_numbers(end, rows)?),
        [start, end, ..] => (series_numbers(start, rows)?, series_numbers(end, rows)?),
        [] => return Ok(0),
    };
    let steps = match call.args.get(2) {
        None => vec![1; rows],
        Some(step) if step.data_type() == DataType::Interval(IntervalUnit::MonthDayNano) => {
            interval_nanoseconds(step, rows)?
        }
        Some(step) => series_numbers(step, rows)?,
    };
    let lengths = (0..rows).map(|row| (ends[row] - starts[row]).checked_div(steps[row]).unwrap_or(0));
    Ok(sum_of_counts(lengths).saturating_mul(size_of::<i64>()))
}

/// Wraps one of [`PAIRWISE`], and calls it in slices if it could be slow.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Pairwise;

impl Wrapper for Pairwise {
    fn call(&self, function: &ScalarUDF, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [first, second] = &call.args[..] else { return function.invoke_with_args(call) };
        let sizes = |argument: &ColumnarValue| {
            if argument.data_type().is_nested() {
                values_of(argument).map(|lists| Vec::from_iter(item_counts(&lists)))
            } else {
                text_lengths(argument, call.number_rows)
            }
        };
        let firsts = sizes(first)?;
        let seconds = sizes(second)?;
        // A constant list has only one size, which `cycle` repeats for every row.
        let pairs = firsts.iter().cycle().zip(seconds.iter().cycle()).take(call.number_rows);
        let row_ops = Vec::from_iter(pairs.map(|(first, second)| first.saturating_mul(*second)));
        call_in_slices(function.name(), call, &row_ops, |slice| function.invoke_with_args(slice))
    }
}

impl OutputCost {
    /// Returns the most bytes that a call of `replace` or `regexp_replace` adds. If that could be much, it counts the
    /// matches by making the call twice, to replace them with nothing and with one byte.
    fn bytes_of_replacing(function: &ScalarUDF, call: &ScalarFunctionArgs) -> Result<usize> {
        let rows = call.number_rows;
        let replacement = &call.args[2];
        let longest = bytes_as_text(replacement)?;
        let most_bytes = bytes_of_value(&call.args[0], rows).saturating_mul(longest);
        if most_bytes <= HARMLESS_BYTES {
            return Ok(most_bytes);
        }
        check_step(bytes_of_value(&call.args[0], rows), rows)?;
        let bytes_of = |value: &ColumnarValue| texts(value, rows).map(|texts| texts.total_bytes_len());
        let bytes_with = |text: &str| {
            let mut trial = call.clone();
            trial.args[2] = ColumnarValue::Scalar(ScalarValue::from(text).cast_to(&replacement.data_type())?);
            bytes_of(&function.invoke_with_args(trial)?)
        };
        let unmatched = bytes_with("")?;
        let matches = bytes_with("x")?.saturating_sub(unmatched);
        let matched = bytes_of(&call.args[0])?.saturating_sub(unmatched);
        // A replacement can refer to what was matched, as `\1` does.
        let references = texts(replacement, rows)?.iter().flatten().map(|text| text.matches(['\\', '$']).count()).max();
        Ok(matches.saturating_mul(longest).saturating_add(matched.saturating_mul(references.unwrap_or(0))))
    }

    /// Returns the most bytes that the call makes, beyond those of its arguments.
    fn bytes_made(self, function: &ScalarUDF, call: &ScalarFunctionArgs) -> Result<usize> {
        let makes_text = call.return_type().is_string();
        let total_count = || {
            integers(&call.args[1], call.number_rows)
                .map(|counts| sum_of_counts(counts.iter().flatten().map(i128::from)))
        };
        let bytes_of = |argument: usize| bytes_of_value(&call.args[argument], call.number_rows);
        match self {
            OutputCost::Splitting => Ok(bytes_of(0).saturating_mul(BYTES_PER_CHARACTER)),
            OutputCost::Formatting => Ok(bytes_of(1).saturating_mul(BYTES_PER_CHARACTER)),
            OutputCost::Separating => Ok(bytes_of(0).saturating_mul(call.args.len())),
            OutputCost::Capturing => {
                let patterns = values_of(&call.args[1])?;
                let patterns = texts(&ColumnarValue::Array(patterns.clone()), patterns.len())?;
                let groups = patterns.iter().flatten().map(|pattern| pattern.matches('(').count()).max();
                Ok(bytes_of(0).saturating_mul(groups.unwrap_or(0)))
            }
            OutputCost::Repeating if makes_text => Ok(total_count()?.saturating_mul(bytes_as_text(&call.args[0])?)),
            OutputCost::Repeating => Ok(total_count()?.saturating_mul(bytes_as_item(&call.args[0])?)),
            OutputCost::Padding if makes_text => Ok(total_count()?.saturating_mul(char::MAX.len_utf8())),
            OutputCost::Padding => {
                let fill_bytes = call.args.get(2).map_or(Ok(0), bytes_as_item)?;
                Ok(total_count()?.saturating_mul(fill_bytes.max(size_of::<i128>())))
            }
            OutputCost::ReplacingText => Self::bytes_of_replacing(function, call),
            OutputCost::ForEachItem => {
                let lists = values_of(&call.args[0])?;
                let items = most_items(&lists).saturating_mul(call.number_rows);
                let each = call.args[1..].iter().map(bytes_as_item).sum::<Result<usize>>()?;
                Ok(items.saturating_mul(each))
            }
            OutputCost::Series => bytes_of_series(call),
        }
    }
}

impl Wrapper for OutputCost {
    fn call(&self, function: &ScalarUDF, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        check(0)?;
        let bytes = self.bytes_made(function, &call)?.saturating_mul(BUFFER_GROWTH);
        check_step(bytes, call.number_rows)?;
        run_step(bytes, || function.invoke_with_args(call))?
    }
}
