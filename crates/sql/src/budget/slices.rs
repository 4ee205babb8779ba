//! Cuts a call that could take long into calls on a few rows each, with a checkpoint before each.
//!
//! Work is counted in *steps*. One step compares two characters or two items, and takes a few nanoseconds.

use datafusion::arrow::array::Array;
use datafusion::arrow::compute::concat;
use datafusion::common::{DataFusionError, Result, ScalarValue};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs};
use weirgate_api::Error;

use super::account::{check_running, fail};
use super::stand_ins::with_stand_in;

/// The most steps that one row may take. Nothing can stop a query within a row.
pub const ROW_STEPS: usize = 200_000_000;
/// A slice has as many rows as fit in so many steps, and at least one.
const SLICE_STEPS: usize = 30_000_000;
/// A call of fewer steps than this keeps its thread's other tasks waiting for a few milliseconds at most.
const QUICK_STEPS: usize = 1_000_000;

/// Ends the query. After any other error, the optimizer would try the call again.
pub fn too_slow(name: &str) -> DataFusionError {
    fail(Error::invalid(format!("{name} would take too long on values of this size; give it shorter ones")))
}

fn slice_of(call: &ScalarFunctionArgs, first_row: usize, rows: usize) -> ScalarFunctionArgs {
    let slice = |argument: &ColumnarValue| match argument {
        ColumnarValue::Array(array) => ColumnarValue::Array(array.slice(first_row, rows)),
        constant => constant.clone(),
    };
    ScalarFunctionArgs { args: call.args.iter().map(slice).collect(), number_rows: rows, ..call.clone() }
}

/// Gives the number of rows in each slice.
fn slice_lengths(row_steps: &[usize]) -> Vec<usize> {
    let mut lengths = vec![0];
    let mut steps_so_far = 0;
    for steps in row_steps {
        match lengths.last_mut() {
            Some(length) if *length == 0 || steps_so_far + steps <= SLICE_STEPS => {
                *length += 1;
                steps_so_far += steps;
            }
            _ => {
                lengths.push(1);
                steps_so_far = *steps;
            }
        }
    }
    lengths
}

/// Passes `call` to `invoke`, whole or in slices. `row_steps` has the most steps that each row can take.
pub fn call_in_slices(
    name: &str,
    call: ScalarFunctionArgs,
    row_steps: &[usize],
    mut invoke: impl FnMut(ScalarFunctionArgs) -> Result<ColumnarValue>,
) -> Result<ColumnarValue> {
    if row_steps.iter().any(|steps| *steps > ROW_STEPS) {
        return Err(too_slow(name));
    }
    if row_steps.iter().sum::<usize>() < QUICK_STEPS {
        return invoke(call);
    }
    with_stand_in(|| {
        let lengths = slice_lengths(row_steps);
        if lengths.len() == 1 {
            return invoke(call);
        }
        if call.args.iter().all(|argument| matches!(argument, ColumnarValue::Scalar(_))) {
            let result = invoke(slice_of(&call, 0, 1))?.into_array(1)?;
            return ScalarValue::try_from_array(&result, 0).map(ColumnarValue::Scalar);
        }
        let mut results = Vec::new();
        let mut first_row = 0;
        for rows in lengths {
            check_running()?;
            results.push(invoke(slice_of(&call, first_row, rows))?.into_array(rows)?);
            first_row += rows;
        }
        Ok(ColumnarValue::Array(concat(&Vec::from_iter(results.iter().map(|result| &**result)))?))
    })?
}

#[test]
fn a_slice_has_the_rows_that_fit_and_at_least_one() {
    let half = SLICE_STEPS / 2;
    assert_eq!(slice_lengths(&[ROW_STEPS, half, half, 1, ROW_STEPS, 0]), [1, 2, 1, 1, 1]);
}
