//! Lets a task wait for the events on one of librdkafka's queues, without blocking a thread.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use rdkafka::bindings::*;
use tokio::sync::Notify;

use super::fault::{ClientResult, Fault, NO_ERROR};
use super::handle::{Handle, Owned};

// This returns a plain number, because a broker can send a code that the bindings' enum lacks.
unsafe extern "C" {
    fn rd_kafka_event_error(event: *mut rd_kafka_event_t) -> c_int;
}

/// Owns one of a client's queues. The order of the fields matters: the queue must be destroyed before its client.
pub struct Queue {
    pub raw: Owned<rd_kafka_queue_t>,
    /// This is notified when something is put on the queue while it is empty.
    pub filled: Arc<Notify>,
    pub client: Arc<Handle>,
}

/// Owns an event from a queue. The order of the fields matters: the event must be destroyed before its client.
pub struct Event {
    pub raw: Owned<rd_kafka_event_t>,
    _client: Arc<Handle>,
}

/// librdkafka calls this, on its own threads, when a queue stops being empty. `filled` points to the queue's `Notify`.
unsafe extern "C" fn wake(_client: *mut rd_kafka_t, filled: *mut c_void) {
    // SAFETY: the `Queue` keeps the `Notify` alive until it has turned this callback off. librdkafka turns it off under
    // the same lock that the callback runs under, so no call can still be running after that.
    let filled = unsafe { &*filled.cast::<Notify>() };
    filled.notify_one();
}

impl Queue {
    /// Takes ownership of the queue `raw`, and has librdkafka notify `filled` when something arrives on it.
    ///
    /// # Safety
    /// `raw` must be a queue of this client that nothing else owns or is woken by.
    pub unsafe fn new(client: &Arc<Handle>, raw: *mut rd_kafka_queue_t) -> Self {
        let filled = Arc::new(Notify::new());
        // SAFETY: the queue is live, and `filled` outlives the callback, as `wake` explains.
        unsafe { rd_kafka_queue_cb_event_enable(raw, Some(wake), Arc::as_ptr(&filled).cast_mut().cast()) };
        Self { raw: Owned::new(raw, rd_kafka_queue_destroy), filled, client: client.clone() }
    }

    /// Waits for the next event, and takes it off the queue. The wait is cancel-safe.
    pub async fn next_event(&self) -> Event {
        loop {
            // SAFETY: the queue is live.
            let event = Owned::new(unsafe { rd_kafka_queue_poll(self.raw.ptr, 0) }, rd_kafka_event_destroy);
            if !event.ptr.is_null() {
                return Event { raw: event, _client: self.client.clone() };
            }
            // A poll can handle one of librdkafka's internal operations, return no event, and leave more on the queue.
            // No notification would come for those, so wait only if the queue is really empty.
            // SAFETY: the queue is live.
            let is_empty = unsafe { rd_kafka_queue_length(self.raw.ptr) } == 0;
            if is_empty {
                self.filled.notified().await;
            }
        }
    }
}

impl Drop for Queue {
    /// Turns the callback off, before the `Notify` that it points to is dropped.
    fn drop(&mut self) {
        // SAFETY: the queue is live.
        unsafe { rd_kafka_queue_cb_event_enable(self.raw.ptr, None, std::ptr::null_mut()) };
    }
}

impl Event {
    /// Fails if the event as a whole reports an error. The parts of an admin call's result have errors of their own.
    pub fn result(&self) -> ClientResult<()> {
        // SAFETY: the event is live.
        unsafe {
            match rd_kafka_event_error(self.raw.ptr) {
                NO_ERROR => Ok(()),
                code => Fault::check(code, rd_kafka_event_error_string(self.raw.ptr)),
            }
        }
    }
}
