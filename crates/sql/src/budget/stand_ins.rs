//! Lets a step hold its thread for long, while another thread *stands in* and runs that thread's other tasks.

use std::cell::Cell;
use std::num::NonZero;
use std::sync::LazyLock;

use datafusion::common::Result;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use super::LONG_STEP_BYTES;
use super::account::fail;
use super::process_limit::{check_room_in_process, limit_bytes, over_process_limit};
use crate::engine::STACK_BYTES;

const MOST_THREADS: usize = 64;
/// Under `ulimit -d`, the stand-ins' stacks may take an eighth of the limit.
const SHARE_OF_LIMIT: usize = 8;
/// However low that limit is, there may be so many stand-ins for each core.
const LEAST_THREADS_A_CORE: usize = 4;

/// Under `ulimit -d`, each step that has a stand-in holds one of these permits, so that a thread is always left for other
/// queries.
static PERMITS: LazyLock<Option<Semaphore>> = LazyLock::new(|| threads_within_limit().map(Semaphore::new));

thread_local! {
    static HAS_STAND_IN: Cell<bool> = const { Cell::new(false) };
}

/// Gives how many stand-ins there may be, if `ulimit -d` makes them fewer than usual.
fn threads_within_limit() -> Option<usize> {
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let threads = (limit_bytes()? / SHARE_OF_LIMIT / STACK_BYTES).max(LEAST_THREADS_A_CORE * cores);
    (threads < MOST_THREADS).then_some(threads)
}

/// Gives the most stand-ins that there may be. Even a few short steps can start them all: on a busy processor, one is
/// called again before the last has woken.
pub fn stand_in_threads() -> usize {
    threads_within_limit().unwrap_or(MOST_THREADS)
}

/// This clears [`HAS_STAND_IN`] when a step ends, even by a panic.
struct Step;

impl Drop for Step {
    fn drop(&mut self) {
        HAS_STAND_IN.set(false);
    }
}

/// Runs `step` once a stand-in has been called. It fails if the process has no room for that thread's stack.
pub fn with_stand_in<T>(step: impl FnOnce() -> T) -> Result<T> {
    if HAS_STAND_IN.get() {
        return Ok(step());
    }
    check_room_in_process(STACK_BYTES).map_err(fail)?;
    let _permit = PERMITS.as_ref().map(Semaphore::try_acquire).transpose().map_err(|_| fail(over_process_limit()))?;
    HAS_STAND_IN.set(true);
    let _step = Step;
    Ok(block_in_place(step))
}

/// Runs a step that makes up to so many bytes, with a stand-in if those are many.
pub fn run_step<T>(bytes: usize, step: impl FnOnce() -> T) -> Result<T> {
    if bytes < LONG_STEP_BYTES { Ok(step()) } else { with_stand_in(step) }
}
