//! Fetches one partition from some offset on, and packs its records into chunks. librdkafka fetches ahead, into a queue
//! that it has for that partition.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use rdkafka::bindings::*;
use weirgate_ids::Offset;
use weirgate_log::Fetch;
use weirgate_record::{Chunk, ChunkBuilder};

use super::Client;
use super::fault::{ClientResult, Code, Fault, NO_ERROR, read_code};
use super::handle::Owned;
use super::queue::Queue;
use super::strings::to_c_string;

/// A chunk covers at most this many offsets, so a wide gap starts a new chunk. Some code goes through a chunk's offsets
/// one by one, including its gaps.
const MAX_CHUNK_SPAN: u64 = 1 << 14;
/// One call takes up to this many messages off the partition's queue.
const MESSAGES_AT_ONCE: usize = 128;
/// A message with this code is no record. It says that the fetches have reached the partition's end.
const PARTITION_EOF: c_int = Code::RD_KAFKA_RESP_ERR__PARTITION_EOF as c_int;

/// A feed is a client's running fetch of one partition. A client can have only one feed for each partition.
///
/// Dropping a feed stops the fetch, which blocks for a moment.
pub struct Feed {
    /// This field must come before `queue`, which keeps the client alive until the topic has been destroyed.
    topic: Owned<rd_kafka_topic_t>,
    queue: Queue,
    topic_name: CString,
    partition: i32,
    /// Each offset before this one has been returned by [`Self::take`], or is a gap.
    next: Offset,
    /// An error is kept here, so that the records which came before it can be returned first.
    fault: Option<Fault>,
}

/// These are the offsets that a broker reports with each fetch.
#[derive(Clone, Copy)]
pub struct Watermarks {
    /// The partition starts at this offset.
    pub start: Offset,
    /// The high watermark is the end of all that is written, including the records of open transactions.
    pub high: Offset,
}

impl Client {
    /// Starts to fetch a partition from the offset `from`. The client must have no other feed of that partition.
    pub fn start_feed(&self, topic: &str, partition: u32, from: Offset) -> ClientResult<Feed> {
        let client = self.handle.get();
        let topic_name = to_c_string(topic);
        let partition = partition as i32;
        // SAFETY: the client is live, and the topic is checked before it is used.
        unsafe {
            let topic = Owned::new(rd_kafka_topic_new(client, topic_name.as_ptr(), null_mut()), rd_kafka_topic_destroy);
            if topic.ptr.is_null() {
                return Err(Fault::of(rd_kafka_last_error()));
            }
            let status = rd_kafka_consume_start(topic.ptr, partition, from as i64);
            if status != 0 {
                return Err(Fault::of(rd_kafka_last_error()));
            }
            let queue = Queue::new(&self.handle, rd_kafka_queue_get_partition(client, topic_name.as_ptr(), partition));
            Ok(Feed { topic, queue, topic_name, partition, next: from, fault: None })
        }
    }
}

impl Feed {
    /// Returns a `Notify` that is notified when there may be more to [`Self::take`].
    pub fn filled(&self) -> Arc<tokio::sync::Notify> {
        self.queue.filled.clone()
    }

    /// Returns the partition's watermarks as of the last fetch, without asking a broker. One that is not known is 0.
    pub fn watermarks(&self) -> Watermarks {
        let client = self.queue.client.get();
        let mut low = 0;
        let mut high = 0;
        // SAFETY: the client is live, and this call only reads what the client has cached.
        unsafe {
            rd_kafka_get_watermark_offsets(client, self.topic_name.as_ptr(), self.partition, &mut low, &mut high)
        };
        Watermarks { start: low.max(0) as u64, high: high.max(0) as u64 }
    }

    /// Takes about `max_bytes` of the records that have been fetched, without waiting. Returns `None` if there are
    /// none.
    ///
    /// The result has no chunks if the feed has only moved past a gap.
    pub fn take(&mut self, max_bytes: usize) -> ClientResult<Option<Fetch>> {
        let from = self.next;
        let mut packer = ChunkPacker::new(from);
        let mut messages = [null_mut(); MESSAGES_AT_ONCE];
        while packer.record_bytes < max_bytes && self.fault.is_none() {
            // SAFETY: the queue is live, and `messages` has the length given.
            let count =
                unsafe { rd_kafka_consume_batch_queue(self.queue.raw.ptr, 0, messages.as_mut_ptr(), messages.len()) };
            if count <= 0 {
                break;
            }
            for raw in &messages[..count as usize] {
                // The loop goes on after a fault, because each message must still be destroyed.
                let message = Owned::new(*raw, rd_kafka_message_destroy);
                if self.fault.is_none() {
                    // SAFETY: librdkafka fetched the message, which is live until the end of this turn of the loop.
                    unsafe { self.handle_message(&*message.ptr, &mut packer) };
                }
            }
        }
        let chunks = packer.finish();
        if self.next > from {
            return Ok(Some(Fetch { chunks, next: self.next }));
        }
        match &self.fault {
            Some(fault) => Err(fault.clone()),
            None => Ok(None),
        }
    }

    /// Handles one message from the queue, which is a record, the partition's end, or an error.
    ///
    /// # Safety
    /// `message` must be one that librdkafka fetched.
    unsafe fn handle_message(&mut self, message: &rd_kafka_message_t, packer: &mut ChunkPacker) {
        let offset = message.offset.max(0) as u64;
        // SAFETY: the message is live.
        let code = unsafe { read_code(&raw const message.err) };
        match code {
            // Any offsets between the last record and the end are a gap, such as a transaction's marker.
            PARTITION_EOF => self.next = self.next.max(offset),
            NO_ERROR if offset < self.next => {}
            NO_ERROR => {
                // SAFETY: the caller promises that librdkafka fetched the message.
                unsafe { packer.add(message, offset) };
                self.next = offset + 1;
            }
            _ => {
                // SAFETY: the message is live, and so is its error's text.
                let result = unsafe { Fault::check(code, rd_kafka_message_errstr(message)) };
                self.fault = result.err();
            }
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        // Stopping also makes the messages on the queue outdated, so the partition's next feed does not get them.
        // SAFETY: the topic is live, and this partition's fetch was started.
        unsafe { rd_kafka_consume_stop(self.topic.ptr, self.partition) };
    }
}

/// Packs fetched records, which come in the order of their offsets, into chunks.
struct ChunkPacker {
    finished: Vec<Chunk>,
    open: ChunkBuilder,
    /// The open chunk's first record has this offset.
    open_base: Offset,
    /// The records that have been added take this many bytes, not counting the chunks' headers.
    record_bytes: usize,
}

impl ChunkPacker {
    fn new(from: Offset) -> Self {
        Self { finished: Vec::new(), open: ChunkBuilder::default(), open_base: from, record_bytes: 0 }
    }

    /// Adds the record in `message`, and first starts a new chunk if the record does not belong in the open one.
    ///
    /// # Safety
    /// `message` must be one that librdkafka fetched.
    unsafe fn add(&mut self, message: &rd_kafka_message_t, offset: Offset) {
        let is_full = self.open.is_full_for(message.key_len + message.len);
        if self.open.is_empty() || is_full || offset - self.open_base >= MAX_CHUNK_SPAN {
            // If one chunk has been filled, the next is likely to be filled too.
            let builder = if is_full { ChunkBuilder::with_full_capacity() } else { ChunkBuilder::default() };
            self.start_chunk(builder, offset);
        }
        self.open.skip_to((offset - self.open_base) as u32);
        let size_before = self.open.size();
        // SAFETY: the caller promises that librdkafka fetched the message.
        unsafe { push_record(&mut self.open, message) };
        self.record_bytes += self.open.size() - size_before;
    }

    /// Finishes the open chunk, and opens `builder` in its place for records from the offset `base` on.
    fn start_chunk(&mut self, builder: ChunkBuilder, base: Offset) {
        let previous = std::mem::replace(&mut self.open, builder);
        if let Some(chunk) = previous.finish_at(self.open_base) {
            self.finished.push(chunk);
        }
        self.open_base = base;
    }

    fn finish(self) -> Vec<Chunk> {
        let mut chunks = self.finished;
        if let Some(chunk) = self.open.finish_at(self.open_base) {
            chunks.push(chunk);
        }
        chunks
    }
}

/// Copies a message's timestamp, key, value and headers into `chunk` as one record.
///
/// # Safety
/// `message` must be one that librdkafka fetched.
unsafe fn push_record(chunk: &mut ChunkBuilder, message: &rd_kafka_message_t) {
    // SAFETY: every pointer points into the message, and is used with the length that the message gives for it.
    unsafe {
        let nullable_bytes =
            |start: *const c_void, len| (!start.is_null()).then(|| std::slice::from_raw_parts(start.cast::<u8>(), len));
        let mut headers = null_mut();
        let header_count = match rd_kafka_message_headers(message, &mut headers) {
            Code::RD_KAFKA_RESP_ERR_NO_ERROR => rd_kafka_header_cnt(headers),
            _ => 0,
        };
        let header = |index| {
            let mut name = c"".as_ptr();
            let mut value = null();
            let mut value_len = 0;
            rd_kafka_header_get_all(headers, index, &mut name, &mut value, &mut value_len);
            (CStr::from_ptr(name).to_bytes(), nullable_bytes(value, value_len))
        };
        let timestamp = rd_kafka_message_timestamp(message, null_mut());
        let key = nullable_bytes(message.key, message.key_len);
        let value = nullable_bytes(message.payload, message.len);
        chunk.push(timestamp, key, value, (0..header_count).map(header));
    }
}
