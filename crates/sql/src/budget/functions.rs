//! Bounds the functions that can make far more than they are given, or take far longer than reading it.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::datatypes::{IntervalMonthDayNanoType, IntervalUnit, TimeUnit};
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::logical_expr::{ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF};

use super::account::check;
use super::expressions::{check_step, checkpoint_function};
use super::patterns;
use super::sizes::{bytes_of_largest, bytes_of_value, integers, item_counts, most_items, text_lengths, texts};
use super::slices::call_in_slices;
use super::stand_ins::run_step;
use crate::wrapping::{Wrapper, is_wrapped_in, wrap};

/// A buffer that grows as it is filled can take so many times its content.
const BUFFER_GROWTH: usize = 2;
/// A replacement that cannot add more than this is made without a trial.
const HARMLESS_BYTES: usize = 1 << 20;
/// One character takes this much as an item of a list, and one byte of a pattern can write as much.
const BYTES_FOR_A_CHARACTER: usize = 20;
const NANOSECONDS_A_DAY: i128 = 86_400_000_000_000;
const SHORTEST_MONTH_DAYS: i128 = 28;

/// A cost says how to tell the bytes that a call will make.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Cost {
    /// It makes its first argument as often as its second says.
    Repeating,
    /// It fills its first argument up to the length in its second, with its third.
    Padding,
    /// It puts its third argument in place of each match in a text.
    ReplacingText,
    /// It puts its other arguments in place of, or between, the items of a list.
    ForEachItem,
    /// It makes a list from its first argument to its second, in steps of its third.
    Series,
    /// It may cut its first argument into single characters.
    Splitting,
    /// It may copy its first argument for each group of the pattern in its second.
    Capturing,
    /// It writes out the pattern in its second argument.
    Formatting,
    /// It puts its first argument between all the others.
    Separating,
}

const COSTS: [(Cost, &[&str]); 9] = [
    (Cost::Repeating, &["repeat", "array_repeat"]),
    (Cost::Padding, &["lpad", "rpad", "array_resize"]),
    (Cost::ReplacingText, &["replace", "regexp_replace"]),
    (Cost::ForEachItem, &["array_to_string", "array_replace_all", "array_replace_n"]),
    (Cost::Series, &["range", "generate_series"]),
    (Cost::Splitting, &["string_to_array"]),
    (Cost::Capturing, &["regexp_match"]),
    (Cost::Formatting, &["to_char"]),
    (Cost::Separating, &["concat_ws"]),
];

/// These may compare each character or item of their first argument with each of their second.
const PAIRWISE: [&str; 7] = ["levenshtein", "strpos", "btrim", "ltrim", "rtrim", "array_has_all", "array_has_any"];

/// Wraps those of `functions` that need it, which keep their names and results. It also adds the functions
/// that this module puts into plans, which a node needs by name to run part of another's plan.
pub fn bound_functions(functions: &mut Vec<Arc<ScalarUDF>>) {
    for (cost, names) in COSTS {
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

fn sum_of_counts(counts: impl Iterator<Item = i128>) -> usize {
    counts.map(|count| usize::try_from(count.max(0)).unwrap_or(usize::MAX)).fold(0, usize::saturating_add)
}

/// Gives an array that has each distinct value of an argument: a constant only once.
fn values_of(argument: &ColumnarValue) -> Result<Arc<dyn Array>> {
    match argument {
        ColumnarValue::Array(array) => Ok(array.clone()),
        ColumnarValue::Scalar(scalar) => scalar.to_array(),
    }
}

/// Gives the most bytes that one copy of a value adds to a text or a list.
fn unit_bytes(value: &ColumnarValue, makes_text: bool) -> Result<usize> {
    let values = values_of(value)?;
    if !makes_text {
        return Ok(bytes_of_largest(&values));
    }
    Ok(texts(&ColumnarValue::Array(values.clone()), values.len())?.iter().flatten().map(str::len).max().unwrap_or(0))
}

fn bytes_of_series(call: &ScalarFunctionArgs) -> Result<usize> {
    let rows = call.number_rows;
    let point = |value: &ColumnarValue| {
        let unit = match value.data_type() {
            DataType::Date32 => NANOSECONDS_A_DAY,
            DataType::Timestamp(unit, _) => 1000i128.pow(TimeUnit::Nanosecond as u32 - unit as u32),
            _ => 1,
        };
        integers(value, rows)
            .map(|points| Vec::from_iter(points.iter().map(|point| i128::from(point.unwrap_or(0)) * unit)))
    };
    let (starts, ends) = match &call.args[..] {
        [end] => (vec![0; rows], point(end)?),
        [start, end, ..] => (point(start)?, point(end)?),
        [] => return Ok(0),
    };
    let steps = match call.args.get(2) {
        None => vec![1; rows],
        Some(step) if step.data_type() == DataType::Interval(IntervalUnit::MonthDayNano) => {
            let mut steps = Vec::new();
            for step in step.to_array(rows)?.as_primitive::<IntervalMonthDayNanoType>() {
                let step = step.unwrap_or_default();
                let parts = [i128::from(step.months), step.days.into(), step.nanoseconds.into()];
                if parts.iter().any(|part| *part < 0) && parts.iter().any(|part| *part > 0) {
                    return exec_err!("the step of a series must not have both positive and negative parts");
                }
                steps.push((parts[0] * SHORTEST_MONTH_DAYS + parts[1]) * NANOSECONDS_A_DAY + parts[2]);
            }
            steps
        }
        Some(step) => point(step)?,
    };
    let lengths = (0..rows).map(|row| (ends[row] - starts[row]).checked_div(steps[row]).unwrap_or(0));
    Ok(sum_of_counts(lengths).saturating_mul(size_of::<i64>()))
}

/// This wraps one of [`PAIRWISE`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Pairwise;

impl Wrapper for Pairwise {
    fn call(&self, function: &ScalarUDF, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [first, second] = &call.args[..] else { return function.invoke_with_args(call) };
        let sizes = |argument: &ColumnarValue| match argument.data_type().is_nested() {
            true => values_of(argument).map(|lists| Vec::from_iter(item_counts(&lists))),
            false => text_lengths(argument, call.number_rows),
        };
        let (firsts, seconds) = (sizes(first)?, sizes(second)?);
        let pairs = firsts.iter().cycle().zip(seconds.iter().cycle()).take(call.number_rows);
        let row_steps = Vec::from_iter(pairs.map(|(first, second)| first.saturating_mul(*second)));
        call_in_slices(function.name(), call, &row_steps, |slice| function.invoke_with_args(slice))
    }
}

impl Cost {
    /// Counts the matches by replacing them twice, with nothing and with one byte.
    fn bytes_of_replacing(function: &ScalarUDF, call: &ScalarFunctionArgs) -> Result<usize> {
        let (rows, replacement) = (call.number_rows, &call.args[2]);
        let longest = unit_bytes(replacement, true)?;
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

    /// Gives the most bytes that the call makes, beyond those of its arguments.
    fn bytes_made(self, function: &ScalarUDF, call: &ScalarFunctionArgs) -> Result<usize> {
        let makes_text = call.return_type().is_string();
        let total_count = || {
            integers(&call.args[1], call.number_rows)
                .map(|counts| sum_of_counts(counts.iter().flatten().map(i128::from)))
        };
        let bytes_of = |argument: usize| bytes_of_value(&call.args[argument], call.number_rows);
        match self {
            Cost::Splitting => Ok(bytes_of(0).saturating_mul(BYTES_FOR_A_CHARACTER)),
            Cost::Formatting => Ok(bytes_of(1).saturating_mul(BYTES_FOR_A_CHARACTER)),
            Cost::Separating => Ok(bytes_of(0).saturating_mul(call.args.len())),
            Cost::Capturing => {
                let patterns = values_of(&call.args[1])?;
                let patterns = texts(&ColumnarValue::Array(patterns.clone()), patterns.len())?;
                let groups = patterns.iter().flatten().map(|pattern| pattern.matches('(').count()).max();
                Ok(bytes_of(0).saturating_mul(groups.unwrap_or(0)))
            }
            Cost::Repeating => Ok(total_count()?.saturating_mul(unit_bytes(&call.args[0], makes_text)?)),
            Cost::Padding if makes_text => Ok(total_count()?.saturating_mul(char::MAX.len_utf8())),
            Cost::Padding => {
                let fill_bytes = call.args.get(2).map_or(Ok(0), |fill| unit_bytes(fill, false))?;
                Ok(total_count()?.saturating_mul(fill_bytes.max(size_of::<i128>())))
            }
            Cost::ReplacingText => Self::bytes_of_replacing(function, call),
            Cost::ForEachItem => {
                let lists = values_of(&call.args[0])?;
                let items = most_items(&lists).saturating_mul(call.number_rows);
                let each = call.args[1..].iter().map(|other| unit_bytes(other, false)).sum::<Result<usize>>()?;
                Ok(items.saturating_mul(each))
            }
            Cost::Series => bytes_of_series(call),
        }
    }
}

impl Wrapper for Cost {
    fn call(&self, function: &ScalarUDF, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        check(0)?;
        let bytes = self.bytes_made(function, &call)?.saturating_mul(BUFFER_GROWTH);
        check_step(bytes, call.number_rows)?;
        run_step(bytes, || function.invoke_with_args(call))?
    }
}
