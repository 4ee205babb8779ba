//! Keeps dates and times exact from the year 1 to the year 9999, and compares intervals by their length.
//!
//! DataFusion falls back on nanoseconds, which reach only from 1677 to 2262. Here the fallback is microseconds.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, AsArray, Decimal128Array, Int64Array, make_array};
use datafusion::arrow::compute::{cast, try_binary};
use datafusion::arrow::datatypes::DataType::{self, Date32, Duration, Int32, Int64, Interval, Timestamp};
use datafusion::arrow::datatypes::TimeUnit::{self, Microsecond, Millisecond, Nanosecond, Second};
use datafusion::arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, Decimal128Type, FieldRef, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType,
    IntervalUnit,
};
use datafusion::arrow::error::ArrowError;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, Result, ScalarValue, exec_err, plan_err};
use datafusion::logical_expr::{
    BinaryExpr, Cast, ColumnarValue, Expr, ExprSchemable, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, TryCast, Volatility, cast as cast_expr, lit, try_cast,
};

use super::casts::{self, asks_for_nanoseconds};
use super::operands::OnFailure;
use super::operands::{Operand, Purpose};
use crate::wrapping::{Wrapper, wrap};

const SECONDS_PER_DAY: i64 = 86_400;
const DAYS_PER_MONTH: i128 = 30;
/// The calendar repeats, with its weekdays, every 400 years.
const SECONDS_IN_400_YEARS: i64 = 146_097 * SECONDS_PER_DAY;
/// A time can be written in an answer if it is no further than this from 1970, which is 16,000 years. A present-day
/// count of milliseconds that is mistaken for seconds lies beyond that.
const CALENDAR_SECONDS: i64 = 40 * SECONDS_IN_400_YEARS;
/// The seconds of a time in the calendar have at most this many digits.
const SECONDS_DIGITS: u8 = CALENDAR_SECONDS.ilog10() as u8 + 1;
/// These functions take a timestamp, and DataFusion would cast a date to nanoseconds for them.
const TAKING_TIMESTAMPS: [&str; 4] = ["date_trunc", "date_bin", "to_local_time", "timezone"];

fn units_per_second(unit: TimeUnit) -> i64 {
    match unit {
        Second => 1,
        Millisecond => 1_000,
        Microsecond => 1_000_000,
        Nanosecond => 1_000_000_000,
    }
}

/// Returns a constant's nanoseconds since 1970, or `None` if `expr` is no constant that can be cast to those.
fn nanoseconds_of(expr: &Expr) -> Option<i64> {
    match expr.as_literal()?.cast_to(&Timestamp(Nanosecond, None)).ok()? {
        ScalarValue::TimestampNanosecond(nanoseconds, _) => nanoseconds,
        _ => None,
    }
}

/// Returns the coarsest unit in which `nanoseconds` is a whole number.
fn coarsest_unit_for(nanoseconds: i64) -> TimeUnit {
    let holds_it = |unit: &TimeUnit| nanoseconds % (units_per_second(Nanosecond) / units_per_second(*unit)) == 0;
    [Second, Millisecond, Microsecond].into_iter().find(holds_it).unwrap_or(Nanosecond)
}

/// Returns the coarsest unit that holds all of an operand's values.
fn unit_of(operand: &Operand<'_>) -> TimeUnit {
    match (&operand.kind, nanoseconds_of(operand.expr)) {
        (_, Some(nanoseconds)) => coarsest_unit_for(nanoseconds),
        (Timestamp(unit, _), _) => *unit,
        (text, _) if text.is_string() => Microsecond,
        _ => Second,
    }
}

fn is_now(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if call.name() == "now")
}

/// Returns true if an operand is known to lie within the years that nanoseconds reach. An expression that has `now()`
/// and no column is taken to.
fn fits_nanoseconds(operand: &Operand<'_>) -> bool {
    let is_based_on_now =
        || operand.expr.exists(|part| Ok(is_now(part))).unwrap_or(false) && operand.expr.column_refs().is_empty();
    matches!(operand.kind, Timestamp(Nanosecond, _) | DataType::Null)
        || nanoseconds_of(operand.expr).is_some()
        || is_based_on_now()
}

/// Returns true if an operand is text that may have a time of day, which a cast to a date would cut off.
fn may_have_time_of_day(operand: &Operand<'_>, purpose: Purpose) -> bool {
    match operand.expr.as_literal() {
        Some(constant) => has_time_of_day(constant),
        None => operand.kind.is_string() && purpose == Purpose::Comparison,
    }
}

/// Returns true if a text is a time other than midnight.
pub fn has_time_of_day(text: &ScalarValue) -> bool {
    let day = SECONDS_PER_DAY * units_per_second(Microsecond);
    let time = text.cast_to(&Timestamp(Microsecond, None));
    text.data_type().is_string()
        && matches!(time, Ok(ScalarValue::TimestampMicrosecond(Some(time), _)) if time % day != 0)
}

/// Replaces each interval or duration with its length in nanoseconds.
fn replace_with_lengths(operands: &mut [Operand<'_>]) -> Result<()> {
    for operand in operands {
        if !matches!(operand.kind, Duration(_)) {
            operand.cast(&Interval(IntervalUnit::MonthDayNano))?;
        }
        operand.replace(|length| NANOSECONDS.call(vec![length]))?;
    }
    Ok(())
}

/// Casts dates, timestamps and text to one timestamp type, if any of them may have a time of day. Intervals that are
/// compared are replaced with their lengths.
pub fn unify(operands: &mut [Operand<'_>], purpose: Purpose) -> Result<()> {
    if purpose == Purpose::Comparison && operands.iter().any(|operand| matches!(operand.kind, Interval(_))) {
        return replace_with_lengths(operands);
    }
    let is_time = |kind: &DataType| matches!(kind, Timestamp(..) | Date32 | DataType::Null) || kind.is_string();
    let zones =
        || operands.iter().filter_map(|operand| if let Timestamp(_, zone) = &operand.kind { Some(zone) } else { None });
    let date_meets_time = operands.iter().any(|operand| operand.kind == Date32)
        && operands.iter().any(|operand| may_have_time_of_day(operand, purpose));
    let needs_timestamps = zones().next().is_some() || date_meets_time;
    let are_all_times = operands.iter().all(|operand| is_time(&operand.kind));
    if !needs_timestamps || !are_all_times {
        return Ok(());
    }
    let zone = zones().flatten().next().cloned();
    let unit = operands.iter().map(unit_of).max().unwrap_or(Second);
    if purpose == Purpose::Comparison && unit == Nanosecond && !operands.iter().all(fits_nanoseconds) {
        // No timestamp type has both the precision and the range, so the times are compared as decimals.
        for operand in operands {
            operand.cast(&Timestamp(unit_of(operand), zone.clone()))?;
            operand.replace(|time| NANOSECONDS.call(vec![time]))?;
        }
        return Ok(());
    }
    for operand in operands {
        operand.cast(&Timestamp(unit, zone.clone()))?;
    }
    Ok(())
}

/// Returns microseconds as the new target of a cast to a `TIMESTAMP` with no precision, unless the value has
/// nanoseconds. Returns `None` if the cast keeps its target.
fn cast_target(value: &Expr, target: &FieldRef, schema: &DFSchema) -> Result<Option<DataType>> {
    let Timestamp(Nanosecond, zone) = target.data_type() else { return Ok(None) };
    let source = value.get_type(schema)?;
    let has_nanoseconds = match nanoseconds_of(value) {
        Some(nanoseconds) => coarsest_unit_for(nanoseconds) == Nanosecond,
        None => matches!(source, Timestamp(Nanosecond, _)),
    };
    let keeps_target = has_nanoseconds || asks_for_nanoseconds(target);
    Ok((!keeps_target).then(|| Timestamp(Microsecond, zone.clone())))
}

/// Casts a date or a timestamp to a unit that is fine enough for the `length` that is added to it.
pub fn refine_unit_for(length: &Operand<'_>, time: &mut Operand<'_>) -> Result<()> {
    let constant = match length.expr.as_literal() {
        Some(ScalarValue::IntervalMonthDayNano(Some(interval))) => Some(interval.nanoseconds),
        _ => None,
    };
    let needed = match (&length.kind, constant) {
        (_, Some(0)) => return Ok(()),
        (_, Some(nanoseconds)) => coarsest_unit_for(nanoseconds),
        (Duration(unit), _) => *unit,
        (Interval(_), _) => Microsecond,
        _ => return Ok(()),
    };
    match time.kind.clone() {
        Date32 => time.cast(&Timestamp(needed.max(Microsecond), None)),
        Timestamp(unit, zone) => time.cast(&Timestamp(needed.max(unit), zone)),
        _ => Ok(()),
    }
}

/// Builds an expression that converts seconds since 1970 to a timestamp of type `target`. DataFusion would take most
/// numbers for nanoseconds.
fn from_seconds(seconds: &Expr, target: &DataType, on_failure: OnFailure, schema: &DFSchema) -> Result<Expr> {
    let convert = if on_failure == OnFailure::Null { try_cast } else { cast_expr };
    let unit = if let Timestamp(unit, _) = target { *unit } else { Second };
    let places = units_per_second(unit).ilog10() as u8;
    let seconds = convert(seconds.clone(), DataType::Decimal128(SECONDS_DIGITS + places, places as i8));
    let scale = ScalarValue::Decimal128(Some(units_per_second(unit).into()), places + 1, 0);
    let count = casts::make_exact(seconds, schema)? * lit(scale);
    Ok(convert(convert(count, Int64), target.clone()))
}

/// Makes a cast of `value` from or to a time exact. Returns an expression to use in place of the cast, or `None` if the
/// cast stays. It may also change `field`, which is the cast's target.
fn exact_cast(value: &Expr, field: &mut FieldRef, on_failure: OnFailure, schema: &DFSchema) -> Result<Option<Expr>> {
    let source = value.get_type(schema)?;
    if matches!(source, Timestamp(..) | Duration(_)) && field.data_type().is_numeric() {
        return plan_err!(
            "a timestamp or an interval cast to a number has no unit; extract(epoch FROM x) gives seconds"
        );
    }
    let counts_seconds = source.is_numeric() && matches!(field.data_type(), Timestamp(Nanosecond, _));
    if let Some(target) = cast_target(value, field, schema)?
        && !counts_seconds
    {
        *field = Arc::new(field.as_ref().clone().with_data_type(target));
    }
    if counts_seconds && let Timestamp(_, zone) = field.data_type() {
        let unit = if asks_for_nanoseconds(field) { Nanosecond } else { Microsecond };
        return from_seconds(value, &Timestamp(unit, zone.clone()), on_failure, schema).map(Some);
    }
    if !field.data_type().is_temporal() {
        return Ok(None);
    }
    // A cast of a constant is done at once, so that later checks can see the time's range and unit.
    let constant = value.as_literal();
    Ok(constant.and_then(|constant| constant.cast_to(field.data_type()).ok()).map(lit))
}

/// Builds a date plus or minus a number of days, or returns `None` if the operands are of other types. DataFusion would
/// wrap the days, and take no more than 292 years of them.
fn with_days(left: &Operand<'_>, operator: Operator, right: &Operand<'_>) -> Option<Expr> {
    let is_date_then_days = left.kind == Date32 && right.kind.is_integer();
    let is_days_plus_date = operator == Operator::Plus && left.kind.is_integer() && right.kind == Date32;
    if !is_date_then_days && !is_days_plus_date {
        return None;
    }
    let days = |operand: &Operand<'_>| Box::new(cast_expr(cast_expr(operand.expr.clone(), Int32), Int64));
    let sum = Expr::BinaryExpr(BinaryExpr::new(days(left), operator, days(right)));
    Some(cast_expr(cast_expr(sum, Int32), Date32))
}

/// Chooses the units of the times that an expression takes or makes.
pub fn choose_types(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    if is_now(&expr) {
        return expr.cast_to(&Timestamp(Microsecond, Some("UTC".into())), schema);
    }
    let on_failure = if matches!(expr, Expr::TryCast(_)) { OnFailure::Null } else { OnFailure::Error };
    match &mut expr {
        Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field }) => {
            if let Some(exact) = exact_cast(value, field, on_failure, schema)? {
                return Ok(exact);
            }
        }
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::Plus | Operator::Minus), right }) => {
            let mut both = [Operand::new(left, schema)?, Operand::new(right, schema)?];
            if let Some(date) = with_days(&both[0], *op, &both[1]) {
                return Ok(date);
            }
            unify(&mut both, Purpose::Result)?;
            let [left, right] = &mut both;
            refine_unit_for(right, left)?;
            refine_unit_for(left, right)?;
        }
        Expr::ScalarFunction(call) if TAKING_TIMESTAMPS.contains(&call.name()) => {
            for argument in &mut call.args {
                let mut operand = Operand::new(argument, schema)?;
                if operand.kind == Date32 {
                    operand.cast(&Timestamp(Microsecond, None))?;
                }
            }
        }
        // DataFusion would make 1.005 seconds 1.004999999.
        Expr::ScalarFunction(call) if call.name() == "to_timestamp" => {
            if let [seconds] = &call.args[..]
                && seconds.get_type(schema)?.is_floating()
            {
                return from_seconds(seconds, &Timestamp(Microsecond, Some("UTC".into())), OnFailure::Error, schema);
            }
        }
        _ => {}
    }
    Ok(expr)
}

/// Fails if an answer's column has a date or a time that is beyond the calendar, and so cannot be written.
pub fn check_in_calendar(column: &ArrayRef) -> Result<()> {
    let limit = match column.data_type() {
        Date32 => CALENDAR_SECONDS / SECONDS_PER_DAY,
        Timestamp(unit, _) => CALENDAR_SECONDS.saturating_mul(units_per_second(*unit)),
        kind if kind.is_nested() => {
            for child in column.to_data().child_data() {
                check_in_calendar(&make_array(child.clone()))?;
            }
            return Ok(());
        }
        _ => return Ok(()),
    };
    let counts = cast(column, &Int64)?;
    let calendar = -limit..=limit;
    if counts.as_primitive::<Int64Type>().iter().flatten().any(|count| !calendar.contains(&count)) {
        return exec_err!(
            "a date or a time of the answer is over 16,000 years away; a number counts seconds or days, so use to_timestamp_millis for milliseconds, and to_date(text, '%Y%m%d') for digits"
        );
    }
    Ok(())
}

/// The function `nanoseconds(x)`. It returns a time since 1970, or the length of an interval, as a decimal. A month
/// counts as 30 days.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Nanoseconds(Signature);

static NANOSECONDS: LazyLock<Arc<ScalarUDF>> =
    LazyLock::new(|| Arc::new(Nanoseconds(Signature::any(1, Volatility::Immutable)).into()));

pub fn functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    std::iter::once(NANOSECONDS.clone())
}

impl ScalarUDFImpl for Nanoseconds {
    fn name(&self) -> &str {
        "nanoseconds"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match arguments {
            [Timestamp(..) | Duration(_) | Interval(IntervalUnit::MonthDayNano)] => {
                Ok(DataType::Decimal128(DECIMAL128_MAX_PRECISION, 0))
            }
            _ => plan_err!("an interval can be compared only with another"),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let values = call.args[0].to_array(call.number_rows)?;
        let nanoseconds: Decimal128Array = match values.data_type() {
            Timestamp(unit, _) | Duration(unit) => {
                let scale = i128::from(units_per_second(Nanosecond) / units_per_second(*unit));
                cast(&values, &Int64)?.as_primitive::<Int64Type>().unary(|count| i128::from(count) * scale)
            }
            _ => values.as_primitive::<IntervalMonthDayNanoType>().unary::<_, Decimal128Type>(|interval| {
                let IntervalMonthDayNano { months, days, nanoseconds } = interval;
                let days = i128::from(months) * DAYS_PER_MONTH + i128::from(days);
                days * i128::from(SECONDS_PER_DAY * units_per_second(Nanosecond)) + i128::from(nanoseconds)
            }),
        };
        Ok(ColumnarValue::Array(Arc::new(nanoseconds.with_data_type(call.return_type().clone()))))
    }
}

/// Wraps `date_trunc`, which works in nanoseconds and so reaches only from 1677 to 2262. The wrapper moves each time
/// close to 1970 by whole 400-year cycles of the calendar, and moves the result back.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct AnyYearDateTrunc;

/// Makes the `date_trunc` in `functions` work for any year.
pub fn extend_date_trunc(functions: &mut [Arc<ScalarUDF>]) {
    wrap(functions, &["date_trunc"], AnyYearDateTrunc);
}

impl Wrapper for AnyYearDateTrunc {
    fn call(&self, date_trunc: &ScalarUDF, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let kind = call.args[1].data_type();
        let Timestamp(unit @ (Second | Millisecond | Microsecond), _) = kind else {
            return date_trunc.invoke_with_args(call);
        };
        let cycle = SECONDS_IN_400_YEARS * units_per_second(unit);
        let times = cast(&call.args[1].to_array(call.number_rows)?, &Int64)?.as_primitive::<Int64Type>().clone();
        if times.values().iter().all(|time| (-cycle / 2..cycle / 2).contains(time)) {
            return date_trunc.invoke_with_args(call);
        }
        let shifts: Int64Array =
            times.unary(|time| time.saturating_add(cycle / 2).div_euclid(cycle).saturating_mul(cycle));
        let moved = |times: &Int64Array, sign: i64| {
            let out_of_range = || ArrowError::ComputeError("a time is out of range".into());
            let move_one =
                |time: i64, shift: i64| time.checked_add(shift.saturating_mul(sign)).ok_or_else(out_of_range);
            let times: Int64Array = try_binary(times, &shifts, move_one)?;
            cast(&times, &kind).map(ColumnarValue::Array)
        };
        let rows = call.number_rows;
        call.args[1] = moved(&times, -1)?;
        let truncated = cast(&date_trunc.invoke_with_args(call)?.to_array(rows)?, &Int64)?;
        Ok(moved(truncated.as_primitive(), 1)?)
    }
}
