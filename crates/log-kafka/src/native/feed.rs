//! One partition, fetched from an offset on. librdkafka fetches ahead into the partition's own queue.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use rdkafka::bindings::*;
use weirgate_log::Fetch;
use weirgate_record::ChunkBuilder;

use super::{Client, Code, Fault, Outcome, Owned, Queue, c_text, number};

/// A chunk's offsets are sometimes gone through one by one, so a wide gap starts another.
const CHUNK_SPAN: u64 = 1 << 14;
const MESSAGES_AT_ONCE: usize = 128;
const AT_THE_END: i32 = Code::RD_KAFKA_RESP_ERR__PARTITION_EOF as i32;

/// A client can have only one of these for a partition. Dropping it blocks for a moment.
pub struct Feed {
    topic: Owned<rd_kafka_topic_t>,
    queue: Queue,
    name: CString,
    partition: i32,
    /// All before this has been given, or is a gap.
    pub next: u64,
    /// It came after records that were given first.
    fault: Option<Fault>,
}

impl Client {
    pub fn feed(&self, topic: &str, partition: u32, from: u64) -> Outcome<Feed> {
        let (client, name, partition) = (self.handle.get(), c_text(topic), partition as i32);
        // SAFETY: the client is live, and each handle is checked before it is used.
        unsafe {
            let topic = Owned(rd_kafka_topic_new(client, name.as_ptr(), std::ptr::null_mut()), rd_kafka_topic_destroy);
            if topic.0.is_null() || rd_kafka_consume_start(topic.0, partition, from as i64) != 0 {
                return Err(Fault::of(rd_kafka_last_error()));
            }
            let queue = Queue::new(&self.handle, rd_kafka_queue_get_partition(client, name.as_ptr(), partition));
            Ok(Feed { topic, queue, name, partition, next: from, fault: None })
        }
    }
}

impl Feed {
    /// Notified when there may be more to [`Self::take`].
    pub fn filled(&self) -> Arc<tokio::sync::Notify> {
        self.queue.filled.clone()
    }

    /// The partition's start and high watermark, as of the last fetch.
    pub fn watermarks(&self) -> (u64, u64) {
        let (mut low, mut high) = (0, 0);
        // SAFETY: the client is live, and this only reads what it has cached.
        unsafe {
            rd_kafka_get_watermark_offsets(
                self.queue.client.get(),
                self.name.as_ptr(),
                self.partition,
                &mut low,
                &mut high,
            )
        };
        (low.max(0) as u64, high.max(0) as u64)
    }

    /// About `max_bytes` of what has come. `None` if nothing has.
    pub fn take(&mut self, max_bytes: usize) -> Outcome<Option<Fetch>> {
        let (from, mut chunks, mut open) = (self.next, Vec::new(), (ChunkBuilder::default(), self.next));
        let (mut messages, mut bytes) = ([std::ptr::null_mut(); MESSAGES_AT_ONCE], 0);
        while bytes < max_bytes && self.fault.is_none() {
            // SAFETY: the queue is live, and `messages` has the length given.
            let count =
                unsafe { rd_kafka_consume_batch_queue(self.queue.raw.0, 0, messages.as_mut_ptr(), messages.len()) };
            if count <= 0 {
                break;
            }
            for message in messages[..count as usize].iter().map(|raw| Owned(*raw, rd_kafka_message_destroy)) {
                // SAFETY: it is live until the end of this turn.
                let (fields, offset) = unsafe { (&*message.0, (*message.0).offset.max(0) as u64) };
                // SAFETY: the same.
                match unsafe { number(&raw const fields.err) } {
                    _ if self.fault.is_some() => {}
                    AT_THE_END => self.next = self.next.max(offset),
                    0 if offset < self.next => {}
                    0 => {
                        let is_full = open.0.is_full_for(fields.key_len + fields.len);
                        if open.0.is_empty() || is_full || offset - open.1 >= CHUNK_SPAN {
                            let next = if is_full { ChunkBuilder::roomy() } else { ChunkBuilder::default() };
                            let (full, base) = std::mem::replace(&mut open, (next, offset));
                            chunks.extend(full.finish_at(base));
                        }
                        open.0.skip_to((offset - open.1) as u32);
                        let before = open.0.size();
                        // SAFETY: the same.
                        unsafe { push(&mut open.0, fields) };
                        (self.next, bytes) = (offset + 1, bytes + open.0.size() - before);
                    }
                    // SAFETY: the same.
                    code => self.fault = unsafe { Fault::check(code, rd_kafka_message_errstr(fields)) }.err(),
                }
            }
        }
        chunks.extend(open.0.finish_at(open.1));
        match &self.fault {
            _ if self.next > from => Ok(Some(Fetch { chunks, next: self.next })),
            Some(fault) => Err(fault.clone()),
            None => Ok(None),
        }
    }
}

/// # Safety
/// `message` must be one that librdkafka fetched.
unsafe fn push(chunk: &mut ChunkBuilder, message: &rd_kafka_message_t) {
    // SAFETY: every pointer is into the message, with the length that it gives.
    unsafe {
        let bytes = |start: *const std::ffi::c_void, len| {
            (!start.is_null()).then(|| std::slice::from_raw_parts(start.cast::<u8>(), len))
        };
        let mut headers = std::ptr::null_mut();
        let count = match rd_kafka_message_headers(message, &mut headers) {
            Code::RD_KAFKA_RESP_ERR_NO_ERROR => rd_kafka_header_cnt(headers),
            _ => 0,
        };
        let header = |index| {
            let (mut name, mut value, mut len) = (c"".as_ptr(), std::ptr::null(), 0);
            rd_kafka_header_get_all(headers, index, &mut name, &mut value, &mut len);
            (CStr::from_ptr(name).to_bytes(), bytes(value, len))
        };
        let timestamp = rd_kafka_message_timestamp(message, std::ptr::null_mut());
        chunk.push(
            timestamp,
            bytes(message.key, message.key_len),
            bytes(message.payload, message.len),
            (0..count).map(header),
        );
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        // SAFETY: it was started. This also voids what is in its queue, so the next feed does not get it.
        unsafe { rd_kafka_consume_stop(self.topic.0, self.partition) };
    }
}
