//! Checks records against their topic's limits before they are sent. A record that the topic would refuse is refused
//! here, because a refusal by a broker stops the whole producer.

use std::time::SystemTime;

use weirgate_log::{Error, Result};
use weirgate_record::{Chunk, RecordRef};

use super::Settings;
use super::topic_settings::TopicSettings;

/// This is Kafka's timestamp for a record that has none. No broker refuses it, whatever this machine's clock says.
pub const NO_TIMESTAMP: i64 = -1;

/// This is librdkafka's own size of a batch, which fits Kafka's default limit.
const USUAL_BATCH_BYTES: usize = 1_000_000;
/// A topic whose settings cannot be read gets batches that any sensible limit allows.
const CAUTIOUS_BATCH_BYTES: usize = 64 << 10;
/// A batch of one record is at least this much larger than the record's body.
const BATCH_HEADER_BYTES: usize = 61;
/// A batch of one record is at most this much larger than the record's body and [`BATCH_HEADER_BYTES`] together.
const RECORD_FRAME_BYTES: usize = 32;

/// These are a topic's limits on what is written to it, as far as they are known.
pub struct TopicLimits {
    /// librdkafka does not split a batch that a broker finds too large, so none is made larger than this.
    pub batch_bytes: usize,
    /// A record whose body is larger than this cannot fit uncompressed. It is `None` if the limit is not known.
    max_record_bytes: Option<usize>,
    /// If the client compresses its batches, only the broker can tell whether a large record fits.
    client_compresses: bool,
    /// A record's timestamp may be this far behind the clock. It is `None` if no such limit is known to apply.
    max_behind_ms: Option<i64>,
    /// A record's timestamp may be this far ahead of the clock. It is `None` if no such limit is known to apply.
    max_ahead_ms: Option<i64>,
    /// A compacted topic takes no record without a key.
    needs_keys: bool,
}

/// Returns a size of batch that fits in a topic whose `max.message.bytes` is given, or is not known.
fn fitting_batch_bytes(max_message_bytes: Option<usize>) -> usize {
    match max_message_bytes {
        None => CAUTIOUS_BATCH_BYTES,
        Some(bytes) if bytes > USUAL_BATCH_BYTES => USUAL_BATCH_BYTES,
        // Each size needs a client of its own, so round down to a power of two to keep the sizes few.
        Some(bytes) => 1 << bytes.saturating_sub(BATCH_HEADER_BYTES).max(1).ilog2(),
    }
}

impl TopicLimits {
    /// Works out the limits from the topic's settings and the user's client settings. `topic` is empty if the topic's
    /// settings cannot be read.
    pub fn new(topic: &TopicSettings, client: &Settings) -> Self {
        let max_message_bytes = topic.get("max.message.bytes").and_then(|bytes| bytes.parse::<usize>().ok());
        let users_batch_bytes = client.get("batch.size").and_then(|bytes| bytes.parse().ok()).unwrap_or(usize::MAX);
        // A topic that stamps records with the broker's own time does not check the timestamps that they come with.
        let checks_timestamps = topic.get("message.timestamp.type").is_some_and(|kind| kind == "CreateTime");
        let timestamp_limit = |name: &str| -> Option<i64> {
            if !checks_timestamps {
                return None;
            }
            topic.get(name)?.parse().ok()
        };
        Self {
            batch_bytes: fitting_batch_bytes(max_message_bytes).min(users_batch_bytes),
            max_record_bytes: max_message_bytes.map(|bytes| bytes.saturating_sub(BATCH_HEADER_BYTES)),
            client_compresses: client.get("compression.type").is_some_and(|codec| codec != "none"),
            max_behind_ms: timestamp_limit("message.timestamp.before.max.ms"),
            max_ahead_ms: timestamp_limit("message.timestamp.after.max.ms"),
            needs_keys: topic.get("cleanup.policy").is_some_and(|policy| policy.contains("compact")),
        }
    }

    /// Returns true if it is known how far a timestamp may be from the clock, so that [`Self::check`] checks that.
    pub fn knows_timestamp_limits(&self) -> bool {
        self.max_ahead_ms.is_some()
    }

    /// Fails if the topic is known to refuse one of the records.
    ///
    /// Otherwise returns true if all are sure to be accepted, and false if a broker might still refuse one, because the
    /// limit on size is not known or a record is near it or above it.
    pub fn check(&self, topic: &str, chunks: &[Chunk]) -> Result<bool> {
        let now_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
        let mut largest_bytes = 0;
        for record in chunks.iter().flat_map(Chunk::records) {
            self.check_record(topic, record, now_ms)?;
            largest_bytes = largest_bytes.max(record.body.0.len());
        }
        Ok(self.max_record_bytes.is_some_and(|limit| largest_bytes + RECORD_FRAME_BYTES <= limit))
    }

    /// Fails if the topic would refuse the record for its size, its lack of a key, or its timestamp.
    fn check_record(&self, topic: &str, record: RecordRef<'_>, now_ms: i64) -> Result<()> {
        let RecordRef { timestamp, body, .. } = record;
        if !self.client_compresses && self.max_record_bytes.is_some_and(|limit| body.0.len() > limit) {
            return Err(Error::TooLarge(topic.into()));
        }
        let is_beyond = |limit: Option<i64>, distance: i64| limit.is_some_and(|limit| distance > limit);
        let cause = if self.needs_keys && body.key().is_none() {
            "it is compacted, and takes no record without a key".into()
        } else if timestamp == NO_TIMESTAMP {
            return Ok(());
        } else if timestamp <= 0 {
            format!("Kafka cannot keep the timestamp {timestamp}; give a time after the start of 1970, or none")
        } else if is_beyond(self.max_ahead_ms, timestamp - now_ms) {
            format!("the timestamp {timestamp} is further ahead than its message.timestamp.after.max.ms allows")
        } else if is_beyond(self.max_behind_ms, now_ms - timestamp) {
            format!("the timestamp {timestamp} is older than its message.timestamp.before.max.ms allows")
        } else {
            return Ok(());
        };
        Err(Error::BadRecord(format!("a record cannot be written to topic {topic}: {cause}")))
    }
}
