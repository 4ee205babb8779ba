//! The state that a reader's handlers share with its driver, which is the task that talks to the server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::inbox::{Inbox, Millis};

/// A reader's inbox, with the reader's clock and the means to wake those who wait on the inbox.
pub struct ReaderState {
    pub inbox: Mutex<Inbox>,
    /// Wakes one handler that waits for a job. That handler wakes the next one if it leaves work behind.
    pub wake_handler: Arc<Notify>,
    /// Wakes the driver, because the inbox may have something to send.
    pub wake_driver: Notify,
    pub is_stopping: AtomicBool,
    pub is_connected: AtomicBool,
    /// The moment at which the reader's clock reads 0.
    started_at: Instant,
}

impl ReaderState {
    pub fn new(inbox: Inbox, wake_handler: Arc<Notify>) -> Self {
        Self {
            inbox: Mutex::new(inbox),
            wake_handler,
            wake_driver: Notify::new(),
            is_stopping: AtomicBool::new(false),
            is_connected: AtomicBool::new(false),
            started_at: Instant::now(),
        }
    }

    /// Converts an instant to a time on the reader's clock.
    #[inline]
    pub fn millis_at(&self, instant: Instant) -> Millis {
        let elapsed = instant.saturating_duration_since(self.started_at);
        elapsed.as_secs() * 1000 + u64::from(elapsed.subsec_millis())
    }

    /// Returns the present time on the reader's clock.
    pub fn now(&self) -> Millis {
        self.millis_at(Instant::now())
    }

    /// Converts a time on the reader's clock to an instant.
    pub fn instant_of(&self, time: Millis) -> Instant {
        self.started_at + Duration::from_millis(time)
    }

    pub async fn sleep_until(&self, time: Millis) {
        tokio::time::sleep(Duration::from_millis(time.saturating_sub(self.now()))).await;
    }

    /// Closes the inbox, and wakes every handler and the driver so that they see it.
    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        self.inbox.lock().close();
        self.wake_handler.notify_waiters();
        // Unlike `notify_waiters`, this also reaches a pool that is not waiting at this moment.
        self.wake_handler.notify_one();
        self.wake_driver.notify_one();
    }
}
