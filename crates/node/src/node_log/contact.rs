//! Knows when this node last reached the log, by its heartbeats. So a call can fail early, and say why.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use weirgate_api::{Error, Reason, text};
use weirgate_ids::Offset;

use crate::error::Result;

/// This is longer than Kafka takes to replace a broker that has died.
const CUT_OFF_AFTER: Duration = Duration::from_secs(15);
/// A node writes one heartbeat a second, so these cover more time than any lease lasts.
const HEARTBEATS_KEPT: usize = 8;

/// This is one of the node's own heartbeats, which the log has acknowledged.
struct Heartbeat {
    sent_at: Instant,
    landed_at: Instant,
    /// Its offset in the catalog.
    offset: Offset,
}

/// This is the record of a node's latest heartbeats. A node on the embedded log writes none, and is never cut off.
pub struct LogContact {
    node_name: String,
    heartbeats: Mutex<VecDeque<Heartbeat>>,
}

impl LogContact {
    pub fn new(node_name: String) -> Self {
        Self { node_name, heartbeats: Mutex::default() }
    }

    /// Notes a heartbeat that has just landed.
    pub fn note_heartbeat(&self, sent_at: Instant, offset: Offset) {
        let mut heartbeats = self.heartbeats.lock();
        if heartbeats.len() == HEARTBEATS_KEPT {
            heartbeats.pop_front();
        }
        heartbeats.push_back(Heartbeat { sent_at, landed_at: Instant::now(), offset });
    }

    /// Returns true if a heartbeat that was sent less than `age` ago lies before `position` in the catalog.
    pub fn has_recent_heartbeat_before(&self, position: Offset, age: Duration) -> bool {
        self.heartbeats.lock().iter().any(|beat| beat.offset < position && beat.sent_at.elapsed() < age)
    }

    fn last_landed_at(&self) -> Option<Instant> {
        self.heartbeats.lock().back().map(|beat| beat.landed_at)
    }

    /// Returns the time since the last heartbeat landed, or `None` if the node has written none.
    pub fn silence(&self) -> Option<Duration> {
        self.last_landed_at().map(|time| time.elapsed())
    }

    /// Returns the error for a call that needs the log while it is out of reach.
    pub fn unreachable(&self) -> Error {
        let silence = text::duration(1000 * self.silence().unwrap_or_default().as_secs());
        let name = &self.node_name;
        let message = format!("node {name} has not reached Kafka for {silence}; check the brokers, and the node's log");
        Error::new(Reason::Unavailable, message)
    }

    /// Waits until the node has not reached the log for a long time.
    pub async fn cut_off(&self) -> Error {
        loop {
            match self.last_landed_at() {
                Some(time) if time.elapsed() >= CUT_OFF_AFTER => return self.unreachable(),
                Some(time) => sleep_until(time + CUT_OFF_AFTER).await,
                None => std::future::pending().await,
            }
        }
    }

    /// Runs `call` unless the node is cut off from the log. The call would otherwise sit through every timeout.
    ///
    /// If the node is cut off only after the call has begun, the error has the reason `reason_once_begun`.
    pub async fn unless_cut_off<T>(
        &self,
        reason_once_begun: Reason,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if self.silence().is_some_and(|silence| silence >= CUT_OFF_AFTER) {
            return Err(self.unreachable());
        }
        tokio::select! {
            biased;
            result = call => result,
            error = self.cut_off() => Err(Error::new(reason_once_begun, error.to_string())),
        }
    }
}
