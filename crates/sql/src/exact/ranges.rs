//! Makes the key of a window fine enough for the offsets of its `RANGE`, which DataFusion rounds to the key's type.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, IntervalUnit};
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::logical_expr::utils::generate_sort_key;
use datafusion::logical_expr::{Expr, LogicalPlan, Window, WindowFrameBound, WindowFrameUnits, lit};

use super::decimals::decimal;
use super::operands::Operand;
use super::times;

/// Casts the key of a window to a type that can hold `offset`, the text of one bound of its `RANGE`.
fn fit_key(key: &mut Operand<'_>, offset: &str, schema: &DFSchema) -> Result<()> {
    match (key.kind.clone(), decimal(offset.trim())) {
        (DataType::Date32 | DataType::Timestamp(..), Some(_)) => {
            plan_err!("the RANGE of a date or a time needs a unit, as in INTERVAL '{offset} days' PRECEDING")
        }
        (DataType::Date32 | DataType::Timestamp(..), None) => {
            let interval = DataType::Interval(IntervalUnit::MonthDayNano);
            let mut length = lit(ScalarValue::try_from_string(offset.into(), &interval)?);
            times::refine_unit_for(&Operand::new(&mut length, schema)?, key)
        }
        (kind, Some(ScalarValue::Decimal128(_, _, places))) if kind.is_integer() => {
            let wide =
                if places == 0 { DataType::Int64 } else { DataType::Decimal128(DECIMAL128_MAX_PRECISION, places) };
            key.cast(&wide)
        }
        (DataType::Decimal128(_, key_places), Some(ScalarValue::Decimal128(_, _, places))) => {
            key.cast(&DataType::Decimal128(DECIMAL128_MAX_PRECISION, places.max(key_places)))
        }
        _ => Ok(()),
    }
}

/// If `expr` is a window function with a `RANGE` frame, casts its key to fit both bounds.
pub fn choose_types(expr: &mut Expr, schema: &DFSchema) -> Result<()> {
    let Expr::WindowFunction(window) = expr else { return Ok(()) };
    let frame = &window.params.window_frame;
    let (WindowFrameUnits::Range, Some(key)) = (frame.units, window.params.order_by.first_mut()) else { return Ok(()) };
    for bound in [&frame.start_bound, &frame.end_bound] {
        // An offset is text until DataFusion gives it a type.
        if let WindowFrameBound::Preceding(offset) | WindowFrameBound::Following(offset) = bound
            && let ScalarValue::Utf8(Some(offset)) = offset
        {
            fit_key(&mut Operand::new(&mut key.expr, schema)?, offset, schema)?;
        }
    }
    Ok(())
}

/// Splits a window operator whose functions no longer share their keys, as after [`choose_types`] has cast some. One
/// operator sorts its rows only once, so each run of functions with equal keys needs its own.
pub fn separate_windows(plan: LogicalPlan) -> Result<LogicalPlan> {
    let LogicalPlan::Window(Window { input, window_expr, .. }) = &plan else { return Ok(plan) };
    let keys_of = |expr: &Expr| match expr.clone().unalias() {
        Expr::WindowFunction(window) => generate_sort_key(&window.params.partition_by, &window.params.order_by).ok(),
        _ => None,
    };
    let groups = Vec::from_iter(window_expr.chunk_by(|one, next| keys_of(one) == keys_of(next)));
    if groups.len() == 1 {
        return Ok(plan);
    }
    let add_operator =
        |input: LogicalPlan, group: &[Expr]| Window::try_new(group.to_vec(), Arc::new(input)).map(LogicalPlan::Window);
    groups.into_iter().try_fold(LogicalPlan::clone(input), add_operator)
}
