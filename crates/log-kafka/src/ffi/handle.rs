//! Owns librdkafka's objects, and destroys them when they are dropped.

use rdkafka::bindings::rd_kafka_t;

/// Owns one of librdkafka's objects, and calls its destructor when dropped. The pointer may be null.
pub struct Owned<T> {
    pub ptr: *mut T,
    destroy: unsafe extern "C" fn(*mut T),
}

impl<T> Owned<T> {
    /// Takes ownership of `ptr`. `destroy` must be librdkafka's destructor for that kind of object.
    pub fn new(ptr: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Self {
        Self { ptr, destroy }
    }
}

// SAFETY: librdkafka's objects may be used and destroyed on any thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: the objects that this crate shares between threads do their own locking.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.ptr.is_null() {
            // SAFETY: the object is owned here, and was paired with its destructor when it was made.
            unsafe { (self.destroy)(self.ptr) }
        }
    }
}

/// Owns a librdkafka client. Each of the client's queues and events holds an `Arc` of this, because the client must be
/// destroyed after everything that belongs to it.
pub struct Handle {
    /// This is `None` only while the handle is being dropped.
    client: Option<Owned<rd_kafka_t>>,
}

impl Handle {
    pub fn new(client: Owned<rd_kafka_t>) -> Self {
        Self { client: Some(client) }
    }

    /// Returns the raw client, which is live for as long as this handle is.
    pub fn get(&self) -> *mut rd_kafka_t {
        self.client.as_ref().map_or(std::ptr::null_mut(), |client| client.ptr)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // Destroying a client blocks until its threads have ended, so that is done on a thread of its own.
        let client = self.client.take();
        let _ = weirgate_tasks::spawn_thread("close a Kafka client", move || drop(client));
    }
}
