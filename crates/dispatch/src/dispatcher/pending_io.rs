//! Tracks the I/O requests that are under way, and when one that failed may be made again.

use weirgate_ids::Offset;

use crate::action::IoKind;
use crate::keys::WantedRedrive;
use crate::{IoFailure, IoToken, Millis};

/// After an I/O request fails, the next of its kind waits this long.
const IO_RETRY_DELAY_MS: Millis = 1000;

/// The state of each kind of I/O request, and what the requests under way were made for.
#[derive(Default)]
pub(super) struct PendingIo {
    /// Grows each time that the working state is rebuilt. A result from an earlier generation is ignored.
    generation: u64,
    /// One state for each [`IoKind`].
    states: [IoState; IoKind::COUNT],
    /// The offset at which the sweep under way reads.
    pub sweep_from: Offset,
    /// How many sweeps have been started.
    pub sweep_count: u64,
    /// The redriven records that are being fetched.
    pub redrives: Vec<WantedRedrive>,
    /// The records whose dead letters are being written.
    pub dead_letters: Vec<Offset>,
}

#[derive(Default)]
struct IoState {
    is_running: bool,
    /// Set if the last request of this kind failed. It stays set while the next one runs.
    failed: Option<FailedIo>,
}

struct FailedIo {
    failure: IoFailure,
    retry_at: Millis,
}

impl PendingIo {
    /// Returns an empty `PendingIo` that ignores the results of all requests made so far.
    pub fn next_generation(&self) -> Self {
        Self { generation: self.generation + 1, ..Self::default() }
    }

    /// Returns true if no request of this kind is running, and none has failed too recently.
    pub fn can_start(&self, kind: IoKind, now: Millis) -> bool {
        let state = &self.states[kind as usize];
        !state.is_running && state.failed.as_ref().is_none_or(|failed| failed.retry_at <= now)
    }

    /// Marks a request as running, and returns the token that its result must come back with.
    pub fn start(&mut self, kind: IoKind) -> IoToken {
        self.states[kind as usize].is_running = true;
        IoToken { generation: self.generation, kind }
    }

    /// Returns false if the request is from before a seek or some other rebuild, so that its result must be ignored.
    pub fn is_current(&self, token: IoToken) -> bool {
        token.generation == self.generation
    }

    /// Marks the request of this kind as ended, with its failure if it had one.
    pub fn finish(&mut self, now: Millis, kind: IoKind, failure: Option<IoFailure>) {
        let failed = failure.map(|failure| FailedIo { failure, retry_at: now + IO_RETRY_DELAY_MS });
        self.states[kind as usize] = IoState { is_running: false, failed };
    }

    /// Forgets each failure whose request is due to be made again and has not been, because it is no longer needed.
    /// Call this after starting the requests that are needed.
    pub fn forget_stale_failures(&mut self, now: Millis) {
        for state in &mut self.states {
            if !state.is_running && state.failed.as_ref().is_some_and(|failed| failed.retry_at <= now) {
                state.failed = None;
            }
        }
    }

    /// Returns true if a request is under way that will bring records into memory.
    pub fn is_reading(&self) -> bool {
        [IoKind::Scan, IoKind::Sweep, IoKind::Redrives].iter().any(|kind| self.states[*kind as usize].is_running)
    }

    /// Returns why the last request of this kind failed, if it did.
    pub fn failure(&self, kind: IoKind) -> Option<&IoFailure> {
        self.states[kind as usize].failed.as_ref().map(|failed| &failed.failure)
    }

    /// Returns the next time after `now` at which a request that failed may be made again.
    pub fn next_retry_at(&self, now: Millis) -> Option<Millis> {
        let failed = self.states.iter().filter_map(|state| state.failed.as_ref());
        failed.map(|failed| failed.retry_at).filter(|time| *time > now).min()
    }
}
