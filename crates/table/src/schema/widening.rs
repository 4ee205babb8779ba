//! The rules by which a column becomes wider by itself. It does so only where no stored value can change.
//!
//! In this file, `kind` is the type of a column, or the innermost type of a column of lists or maps, and `guarantee` is
//! that column's.

use std::ops::RangeInclusive;

use weirgate_formats::cells::Number;
use weirgate_formats::columns::Guarantee;
use weirgate_formats::times::{self, NANOS_PER_DAY};

use super::{Column, MAX_DECIMAL_DIGITS, Type};

/// A double holds every integer of this many digits exactly.
const EXACT_DOUBLE_DIGITS: u8 = 15;
const INTEGER_DIGITS: u8 = 10;
const BIGINT_DIGITS: u8 = 19;
/// The days since 1970 of the years -9999 to 9999, which are all that a date can be written as.
const CALENDAR_DAYS: RangeInclusive<i128> = -4_371_587..=2_932_896;

/// A type, with what is known of the values that a column of that type has.
#[derive(Clone, PartialEq)]
pub struct Widened {
    pub kind: Type,
    pub guarantee: Option<Guarantee>,
}

/// Returns the numbers that a column may be built from: its integers, days, units of time, or decimals' digits.
pub fn allowed_numbers(kind: &Type, guarantee: Option<Guarantee>) -> RangeInclusive<i128> {
    let with_digits = |digits: u8| -(10i128.pow(digits.into()) - 1)..=10i128.pow(digits.into()) - 1;
    let in_nanosecond_range = |nanos_per_unit: i128| {
        let limit = i128::from(i64::MAX) / nanos_per_unit;
        -limit..=limit
    };
    match (kind, guarantee) {
        (Type::Integer, _) => i32::MIN.into()..=i32::MAX.into(),
        (Type::BigInt, Some(Guarantee::WholeDigits(digits))) => with_digits(digits.min(BIGINT_DIGITS)),
        (Type::Decimal(_, scale), _) => with_digits(whole_digits_in_use(kind, guarantee).unwrap_or(0) + scale),
        (Type::Date | Type::Timestamp(_), Some(Guarantee::NanosecondRange)) => {
            in_nanosecond_range(nanos_per_unit(kind))
        }
        (Type::Date, _) => CALENDAR_DAYS,
        _ => i64::MIN.into()..=i64::MAX.into(),
    }
}

/// Returns the length of the unit in which a date or a timestamp is held. For any other type it returns 1.
pub fn nanos_per_unit(kind: &Type) -> i128 {
    match kind {
        Type::Date => NANOS_PER_DAY,
        Type::Timestamp(..=3) => 1_000_000,
        Type::Timestamp(..=6) => 1_000,
        _ => 1,
    }
}

/// Returns the digits before the point that a type has room for, or `None` if it is not an integer or a decimal.
fn whole_digits(kind: &Type) -> Option<u8> {
    match kind {
        Type::Integer => Some(INTEGER_DIGITS),
        Type::BigInt => Some(BIGINT_DIGITS),
        Type::Decimal(digits, scale) => Some(digits - scale),
        _ => None,
    }
}

/// Returns the most digits before the point that any stored value can have.
fn whole_digits_in_use(kind: &Type, guarantee: Option<Guarantee>) -> Option<u8> {
    let room = whole_digits(kind)?;
    Some(if let Some(Guarantee::WholeDigits(digits)) = guarantee { digits.min(room) } else { room })
}

fn places(kind: &Type) -> u8 {
    if let Type::Decimal(_, scale) = kind { *scale } else { 0 }
}

/// Returns the guarantee that a column of this type starts with, while it has no values.
pub fn first_guarantee(kind: &Type) -> Option<Guarantee> {
    match kind {
        Type::Date | Type::Timestamp(..=6) => Some(Guarantee::NanosecondRange),
        _ => (whole_digits(kind)? > EXACT_DOUBLE_DIGITS).then_some(Guarantee::WholeDigits(EXACT_DOUBLE_DIGITS)),
    }
}

/// Gives a new column, and each column inside it, its [`first_guarantee`].
pub fn begin_to_evolve(column: &mut Column) {
    column.change_all(&|column| column.guarantee = first_guarantee(column.kind.innermost()));
}

/// Makes a column one that never changes by itself. One that was always null then takes any JSON.
pub fn stop_evolving(column: &mut Column) {
    column.change_all(&|column| {
        column.guarantee = None;
        if *column.kind.innermost() == Type::Null {
            *column.kind.innermost_mut() = Type::Json;
        }
    });
}

/// Returns true if the type `to` is certain to hold every stored value of a column exactly. Neither type is nested.
pub fn surely_holds(to: &Type, kind: &Type, guarantee: Option<Guarantee>) -> bool {
    let in_use = whole_digits_in_use(kind, guarantee);
    match (kind, to) {
        _ if kind == to => true,
        (Type::Null, _) | (Type::Integer, Type::BigInt) | (Type::Uuid, Type::Text) | (Type::Time(_), Type::Time(_)) => {
            true
        }
        (Type::Integer | Type::BigInt, Type::Double) => in_use <= Some(EXACT_DOUBLE_DIGITS),
        (Type::Integer | Type::BigInt | Type::Decimal(..), Type::Decimal(..)) => {
            in_use <= whole_digits(to) && places(kind) <= places(to)
        }
        (Type::Date | Type::Timestamp(_), Type::Timestamp(digits)) => {
            let is_in_range = *digits < times::NANOSECOND_DIGITS || guarantee == Some(Guarantee::NanosecondRange);
            nanos_per_unit(to) <= nanos_per_unit(kind) && is_in_range
        }
        _ => false,
    }
}

/// Returns a column's type once it is `to`, with a guarantee that still holds. Returns `None` if `to` might not hold
/// every stored value.
fn widen_to(to: Type, kind: &Type, guarantee: Option<Guarantee>) -> Option<Widened> {
    if !surely_holds(&to, kind, guarantee) {
        return None;
    }
    let guarantee = match (kind, &to) {
        (Type::Null, _) => first_guarantee(&to),
        (_, Type::Timestamp(..=6)) => guarantee,
        (_, Type::BigInt | Type::Decimal(..)) => {
            let digits = whole_digits_in_use(kind, guarantee)?.max(EXACT_DOUBLE_DIGITS);
            (Some(digits) < whole_digits(&to)).then_some(Guarantee::WholeDigits(digits))
        }
        _ => None,
    };
    Some(Widened { kind: to, guarantee })
}

/// Returns the type that holds both a column's values and those of a writer's field of the type `wanted`. Returns
/// `None` if the column is to stay as it is.
pub fn for_type(wanted: &Type, kind: &Type, guarantee: Option<Guarantee>) -> Option<Widened> {
    let to = match (kind, wanted) {
        (Type::Integer | Type::BigInt | Type::Decimal(..), Type::Decimal(..))
        | (Type::Decimal(..), Type::Integer | Type::BigInt) => {
            let scale = places(kind).max(places(wanted));
            let whole = whole_digits(kind).max(whole_digits(wanted))?;
            Type::Decimal((whole + scale).min(MAX_DECIMAL_DIGITS), scale)
        }
        (Type::Time(_), Type::Time(_)) => return None,
        _ => wanted.clone(),
    };
    if to == *kind { None } else { widen_to(to, kind, guarantee) }
}

/// Returns a type that also holds `number`, which the column does not. `may_be_double` says that a double would keep
/// the number's digits, and that its writer has not said that it is a decimal.
pub fn for_number(number: &Number, may_be_double: bool, kind: &Type, guarantee: Option<Guarantee>) -> Option<Widened> {
    let is_bigint = number.scaled(0).is_some_and(|integer| i64::try_from(integer).is_ok());
    if is_bigint && matches!(kind, Type::Integer | Type::BigInt) {
        let is_small = number.whole_digits() <= EXACT_DOUBLE_DIGITS.into();
        return Some(Widened { kind: Type::BigInt, guarantee: first_guarantee(&Type::BigInt).filter(|_| is_small) });
    }
    if may_be_double && let Some(double) = widen_to(Type::Double, kind, guarantee) {
        return Some(double);
    }
    let scale = u8::try_from((-number.exponent).max(places(kind).into())).ok()?;
    let whole = u8::try_from(number.whole_digits().max(whole_digits_in_use(kind, guarantee)?.into())).ok()?;
    let room = MAX_DECIMAL_DIGITS.checked_sub(scale).filter(|room| whole <= *room)?;
    let guaranteed = whole.max(EXACT_DOUBLE_DIGITS);
    let guarantee = (guaranteed < room).then_some(Guarantee::WholeDigits(guaranteed));
    Some(Widened { kind: Type::Decimal(MAX_DECIMAL_DIGITS, scale), guarantee })
}

/// Returns a type that also holds NaN and the infinities.
pub fn for_non_finite(kind: &Type, guarantee: Option<Guarantee>) -> Option<Widened> {
    widen_to(Type::Double, kind, guarantee)
}

/// Returns a type that also holds the time `nanos`, which the column does not.
pub fn for_time(nanos: i128, kind: &Type, guarantee: Option<Guarantee>) -> Option<Widened> {
    let is_in_nanosecond_range = i64::try_from(nanos).is_ok();
    let guarantee = guarantee.filter(|_| is_in_nanosecond_range);
    let is_precise_enough = nanos % nanos_per_unit(kind) == 0;
    if is_precise_enough {
        return Some(Widened { kind: kind.clone(), guarantee });
    }
    let digits = [6, 9].into_iter().find(|digits| times::nanos_to_timestamp(nanos, *digits).is_some())?;
    widen_to(Type::Timestamp(digits), kind, guarantee)
}
