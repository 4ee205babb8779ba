//! Lets a step hold its thread for long, while another thread *stands in* and runs that thread's other tasks.

use std::cell::Cell;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};

use datafusion::common::Result;
use datafusion::common::utils::get_available_parallelism;
use parking_lot::Mutex;
use tokio::task::block_in_place;
use weirgate_api::{Error, Reason};

use super::LONG_STEP_BYTES;
use super::account::fail;
use super::process_limit::{check_room_in_process, limit_bytes};

/// The stack of a query's thread holds the deepest query that the limits allow. Frames are much larger in a debug build.
pub const STACK_BYTES: usize = if cfg!(debug_assertions) { 32 << 20 } else { 6 << 20 };

const MOST_THREADS: usize = 64;
/// Under `ulimit -d`, the stand-ins' stacks may take an eighth of the limit.
const SHARE_OF_LIMIT: usize = 8;
/// However low that limit is, there may be so many stand-ins for each core.
const LEAST_THREADS_A_CORE: usize = 4;

/// This counts the stand-ins that are free, if `ulimit -d` makes them few. A long step that began without one would hold
/// one of the engine's workers, and a few such steps would stop all other queries.
struct Reserve {
    free: usize,
    /// These tasks are woken when one comes back. A semaphore would hand it to an operator that may never be polled again.
    waiting: Vec<Waker>,
}

static RESERVE: LazyLock<Option<Mutex<Reserve>>> =
    LazyLock::new(|| threads_within_limit().map(|free| Mutex::new(Reserve { free, waiting: Vec::new() })));

thread_local! {
    static HAS_STAND_IN: Cell<bool> = const { Cell::new(false) };
}

/// Gives how many stand-ins there may be, if `ulimit -d` makes them fewer than usual.
fn threads_within_limit() -> Option<usize> {
    let least = LEAST_THREADS_A_CORE * get_available_parallelism();
    let threads = (limit_bytes()? / SHARE_OF_LIMIT / STACK_BYTES).max(least);
    (threads < MOST_THREADS).then_some(threads)
}

/// Gives the most stand-ins that there may be. Even a few short steps can start them all: on a busy processor, one is
/// called again before the last has woken.
pub fn stand_in_threads() -> usize {
    threads_within_limit().unwrap_or(MOST_THREADS)
}

/// This is the right to run one long step.
pub struct StandIn {
    /// The step is within another, whose stand-in it shares.
    is_shared: bool,
}

impl StandIn {
    /// Gives `None` if all are in use, and then wakes `waiter` once one is free. It fails if the process has no room for
    /// another thread's stack.
    pub fn reserve(waiter: Option<&Waker>) -> Result<Option<Self>, Error> {
        if HAS_STAND_IN.get() {
            return Ok(Some(Self { is_shared: true }));
        }
        check_room_in_process(STACK_BYTES)?;
        if let Some(reserve) = &*RESERVE {
            let mut reserve = reserve.lock();
            if reserve.free == 0 {
                reserve.waiting.extend(waiter.cloned());
                return Ok(None);
            }
            reserve.free -= 1;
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
        let Some(reserve) = &*RESERVE else { return };
        let waiting = {
            let mut reserve = reserve.lock();
            reserve.free += 1;
            std::mem::take(&mut reserve.waiting)
        };
        waiting.into_iter().for_each(Waker::wake);
    }
}

/// Polls something that may hold its thread for long. It is pending until a stand-in is free.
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

/// Runs a step that makes up to so many bytes, with a stand-in if those are many.
pub fn run_step<T>(bytes: usize, step: impl FnOnce() -> T) -> Result<T> {
    if bytes < LONG_STEP_BYTES { Ok(step()) } else { with_stand_in(step) }
}
