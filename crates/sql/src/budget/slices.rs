//! Cuts a call that could take long into calls on a few rows each, with a checkpoint before each.
//!
//! Work is counted in elementary operations, or *ops*. One op compares two characters or two items, and takes a few
//! nanoseconds.

use datafusion::arrow::array::Array;
use datafusion::arrow::compute::concat;
use datafusion::common::{DataFusionError, Result, ScalarValue};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs};
use weirgate_api::Error;

use super::metering::{check_running, fail};
use super::stand_ins::with_stand_in;

/// The most ops that one row may take. Nothing can stop a query within a row.
pub const MAX_ROW_OPS: usize = 200_000_000;
/// A slice has as many rows as fit in this many ops, and at least one.
const MAX_SLICE_OPS: usize = 30_000_000;
/// A call of fewer ops than this keeps its thread's other tasks waiting for a few milliseconds at most.
const QUICK_OPS: usize = 1_000_000;

/// Ends the query because the function `name` would take too long. A plain error would not do: if it came while a
/// constant was being folded, the optimizer would try the call again.
pub fn too_slow(name: &str) -> DataFusionError {
    fail(Error::invalid(format!("{name} would take too long on values of this size; give it shorter ones")))
}

/// Returns the same call on only `rows` rows, from `first_row` on.
fn slice_of(call: &ScalarFunctionArgs, first_row: usize, rows: usize) -> ScalarFunctionArgs {
    let slice = |argument: &ColumnarValue| match argument {
        ColumnarValue::Array(array) => ColumnarValue::Array(array.slice(first_row, rows)),
        constant => constant.clone(),
    };
    ScalarFunctionArgs { args: call.args.iter().map(slice).collect(), number_rows: rows, ..call.clone() }
}

/// Returns the number of rows in each slice.
fn slice_lengths(row_ops: &[usize]) -> Vec<usize> {
    let mut lengths = vec![0];
    let mut ops_so_far = 0;
    for ops in row_ops {
        match lengths.last_mut() {
            Some(length) if *length == 0 || ops_so_far + ops <= MAX_SLICE_OPS => {
                *length += 1;
                ops_so_far += ops;
            }
            _ => {
                lengths.push(1);
                ops_so_far = *ops;
            }
        }
    }
    lengths
}

/// Passes `call` to `invoke`, whole or in slices. `row_ops` has the most ops that each row can take.
pub fn call_in_slices(
    name: &str,
    call: ScalarFunctionArgs,
    row_ops: &[usize],
    mut invoke: impl FnMut(ScalarFunctionArgs) -> Result<ColumnarValue>,
) -> Result<ColumnarValue> {
    if row_ops.iter().any(|ops| *ops > MAX_ROW_OPS) {
        return Err(too_slow(name));
    }
    if row_ops.iter().sum::<usize>() < QUICK_OPS {
        return invoke(call);
    }
    with_stand_in(|| {
        let lengths = slice_lengths(row_ops);
        if lengths.len() == 1 {
            return invoke(call);
        }
        // If all arguments are constants, every row has the same result.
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
    let half = MAX_SLICE_OPS / 2;
    assert_eq!(slice_lengths(&[MAX_ROW_OPS, half, half, 1, MAX_ROW_OPS, 0]), [1, 2, 1, 1, 1]);
}
