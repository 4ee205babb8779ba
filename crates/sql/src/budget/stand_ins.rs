//! Lets a step hold its thread for a long time, while a spare thread *stands in* and runs that thread's other tasks.
//! The stand-ins are the threads that Tokio's `block_in_place` hands those tasks to.

use std::cell::Cell;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};

use datafusion::common::Result;
use datafusion::common::utils::get_available_parallelism;
use parking_lot::Mutex;
use tokio::task::block_in_place;
use weirgate_api::{Error, Reason};

use super::LONG_STEP_BYTES;
use super::metering::fail;
use super::process_limit::{check_room_in_process, limit_bytes};

/// The stack of a query's thread holds the deepest query that the limits allow. Frames are much larger in a debug
/// build.
pub const STACK_BYTES: usize = if cfg!(debug_assertions) { 32 << 20 } else { 6 << 20 };

const MAX_THREADS: usize = 64;
/// Under `ulimit -d`, the stand-ins' stacks may take the limit divided by this.
const LIMIT_DIVISOR: usize = 8;
/// However low `ulimit -d` is, there may be this many stand-ins for each core.
const MIN_THREADS_PER_CORE: usize = 4;

/// Counts the stand-ins that are free. A long step that began without one would hold one of the engine's workers, and a
/// few such steps would stop all other queries.
struct StandInPool {
    free: usize,
    /// The tasks to wake when a stand-in becomes free. All are woken, because a semaphore could hand the stand-in to an
    /// operator that is never polled again.
    waiting: Vec<Waker>,
}

/// The process's pool of stand-ins. It is `None`, and they are not counted, unless `ulimit -d` makes them fewer than
/// usual.
static POOL: LazyLock<Option<Mutex<StandInPool>>> =
    LazyLock::new(|| threads_within_limit().map(|free| Mutex::new(StandInPool { free, waiting: Vec::new() })));

thread_local! {
    /// True while this thread runs a long step.
    static HAS_STAND_IN: Cell<bool> = const { Cell::new(false) };
}

/// Returns how many stand-ins `ulimit -d` allows, or `None` if it allows the usual number.
fn threads_within_limit() -> Option<usize> {
    let least = MIN_THREADS_PER_CORE * get_available_parallelism();
    let threads = (limit_bytes()? / LIMIT_DIVISOR / STACK_BYTES).max(least);
    (threads < MAX_THREADS).then_some(threads)
}

/// Returns the most stand-ins that there may be. Even a few short steps can start them all, because on a busy processor
/// the next stand-in is called for before the last one has woken.
pub fn stand_in_threads() -> usize {
    threads_within_limit().unwrap_or(MAX_THREADS)
}

/// The right to run one long step. Dropping it frees the stand-in.
pub struct StandIn {
    /// True if the step runs inside another long step, and shares that one's stand-in.
    is_shared: bool,
}

impl StandIn {
    /// Reserves a stand-in. Returns `None` if all are in use, and then wakes `waiter` once one is free. Fails if the
    /// process has no room for another thread's stack.
    pub fn reserve(waiter: Option<&Waker>) -> Result<Option<Self>, Error> {
        if HAS_STAND_IN.get() {
            return Ok(Some(Self { is_shared: true }));
        }
        check_room_in_process(STACK_BYTES)?;
        if let Some(pool) = &*POOL {
            let mut pool = pool.lock();
            if pool.free == 0 {
                if let Some(waiter) = waiter {
                    pool.waiting.push(waiter.clone());
                }
                return Ok(None);
            }
            pool.free -= 1;
        }
        Ok(Some(Self { is_shared: false }))
    }

    /// Runs `step` on this thread, while the stand-in runs the thread's other tasks.
    pub fn run<T>(self, step: impl FnOnce() -> T) -> T {
        if self.is_shared {
            return step();
        }
        HAS_STAND_IN.set(true);
        block_in_place(step)
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        if self.is_shared {
            return;
        }
        HAS_STAND_IN.set(false);
        let Some(pool) = &*POOL else { return };
        let waiting = {
            let mut pool = pool.lock();
            pool.free += 1;
            std::mem::take(&mut pool.waiting)
        };
        for waker in waiting {
            waker.wake();
        }
    }
}

/// Calls `poll`, which may hold its thread for a long time, with a stand-in. Returns `Pending` without calling it while
/// no stand-in is free.
pub fn poll_with_stand_in<T>(
    context: &mut Context<'_>,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Result<Poll<T>> {
    match StandIn::reserve(Some(context.waker())).map_err(fail)? {
        Some(stand_in) => Ok(stand_in.run(|| poll(context))),
        None => Ok(Poll::Pending),
    }
}

/// Runs a long step that cannot wait, such as a call of a function. It fails if no stand-in is free.
pub fn with_stand_in<T>(step: impl FnOnce() -> T) -> Result<T> {
    let Some(stand_in) = StandIn::reserve(None).map_err(fail)? else {
        let message =
            "heavy queries hold all the threads that the server's `ulimit -d` allows; try again, or raise that";
        return Err(fail(Error::new(Reason::LimitReached, message)));
    };
    Ok(stand_in.run(step))
}

/// Runs a step that produces up to `bytes`. It takes a stand-in if that makes the step long.
pub fn run_step<T>(bytes: usize, step: impl FnOnce() -> T) -> Result<T> {
    if bytes < LONG_STEP_BYTES { Ok(step()) } else { with_stand_in(step) }
}
