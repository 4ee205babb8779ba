use std::time::{Duration, SystemTime};

use tokio::time::Instant;
use weirgate_dispatch::Millis;

/// Starts from the time of day, so that due times can be stored, and then never jumps.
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

    pub fn instant_of(self, time: Millis) -> Instant {
        const FAR_ENOUGH: Millis = 365 * 86_400_000;
        Instant::now().max(
            self.started + Duration::from_millis(time.min(self.now() + FAR_ENOUGH).saturating_sub(self.started_at)),
        )
    }
}

/// Milliseconds since 1970, for comparing with records' timestamps.
pub fn time_of_day() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}
