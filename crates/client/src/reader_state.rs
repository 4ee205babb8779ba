//! The state that a reader's handlers share with the task that talks to the server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::inbox::{Inbox, Millis};

/// This is a reader's inbox, with the means to wake those who wait on it.
pub struct ReaderState {
    pub inbox: Mutex<Inbox>,
    /// Wakes one taker, which wakes the next if it leaves work behind.
    pub work: Arc<Notify>,
    /// Wakes the driver.
    pub news: Notify,
    pub is_stopping: AtomicBool,
    pub is_connected: AtomicBool,
    started: Instant,
}

impl ReaderState {
    pub fn new(inbox: Inbox, work: Arc<Notify>) -> Self {
        Self {
            inbox: Mutex::new(inbox),
            work,
            news: Notify::new(),
            is_stopping: AtomicBool::new(false),
            is_connected: AtomicBool::new(false),
            started: Instant::now(),
        }
    }

    #[inline]
    pub fn millis_at(&self, instant: Instant) -> Millis {
        let elapsed = instant.saturating_duration_since(self.started);
        elapsed.as_secs() * 1000 + u64::from(elapsed.subsec_millis())
    }

    pub fn now(&self) -> Millis {
        self.millis_at(Instant::now())
    }

    pub fn instant_of(&self, time: Millis) -> Instant {
        self.started + Duration::from_millis(time)
    }

    pub async fn sleep_until(&self, time: Millis) {
        tokio::time::sleep(Duration::from_millis(time.saturating_sub(self.now()))).await;
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        self.inbox.lock().close();
        self.work.notify_waiters();
        self.work.notify_one();
        self.news.notify_one();
    }
}
