//! Lets a step hold its thread for long, while another thread *stands in* and runs that thread's other tasks.

use datafusion::common::Result;

use super::LONG_STEP_BYTES;
use super::account::fail;
use super::process_limit::check_room_in_process;
use crate::engine::STACK_BYTES;

/// Runs `step` once a stand-in has been called. It fails if the process has no room for that thread's stack.
pub fn with_stand_in<T>(step: impl FnOnce() -> T) -> Result<T> {
    check_room_in_process(STACK_BYTES).map_err(fail)?;
    Ok(tokio::task::block_in_place(step))
}

/// Runs a step that makes up to so many bytes, with a stand-in if those are many.
pub fn run_step<T>(bytes: usize, step: impl FnOnce() -> T) -> Result<T> {
    if bytes < LONG_STEP_BYTES { Ok(step()) } else { with_stand_in(step) }
}
