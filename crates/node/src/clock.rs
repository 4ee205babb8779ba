//! The node's two clocks: one that never jumps, for deadlines, and the time of day, for records' timestamps.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;
use weirgate_dispatch::Millis;

/// This clock counts milliseconds. It starts from the time of day, so that due times can be stored and used after a
/// restart, and from then on it never jumps.
#[derive(Clone, Copy)]
pub struct Clock {
    started: Instant,
    started_at: Millis,
}

impl Clock {
    pub fn new() -> Self {
        Self { started: Instant::now(), started_at: time_of_day().max(0) as Millis }
    }

    pub fn now(self) -> Millis {
        self.started_at + self.started.elapsed().as_millis() as Millis
    }

    /// Converts a time on this clock into an `Instant` to sleep until. A time that has passed becomes the present, and
    /// one that is over a year away becomes a year from now, so that the `Instant` cannot overflow.
    pub fn instant_of(self, time: Millis) -> Instant {
        const ONE_YEAR_MS: Millis = 365 * 86_400_000;
        let present = Instant::now();
        let since_start_ms = time.min(self.now() + ONE_YEAR_MS).saturating_sub(self.started_at);
        present.max(self.started + Duration::from_millis(since_start_ms))
    }
}

/// Returns the milliseconds since 1970 by the system's clock, for comparing with records' timestamps.
pub fn time_of_day() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}
