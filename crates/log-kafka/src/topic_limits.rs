//! What a topic takes. A record that it would refuse is refused here, since a broker's refusal stops the whole producer.

use std::time::SystemTime;

use weirgate_log::{Error, Result};
use weirgate_record::{Chunk, RecordRef};

use super::Settings;
use super::topic_settings::TopicSettings;

/// Kafka's timestamp for a record that has none. No broker refuses it, whatever this machine's clock says.
pub const NO_TIMESTAMP: i64 = -1;

/// This is librdkafka's own size of a batch, which fits Kafka's default limit.
const USUAL_BATCH_BYTES: usize = 1_000_000;
/// A topic whose settings cannot be read gets batches that any sensible limit allows.
const CAUTIOUS_BATCH_BYTES: usize = 64 << 10;
/// The least that a batch adds to its one record.
const BATCH_HEADER_BYTES: usize = 61;
/// The most that it adds beyond that.
const RECORD_FRAME_BYTES: usize = 32;

/// These are a topic's limits on what is written to it, as far as they are known.
pub struct TopicLimits {
    /// librdkafka does not split a batch that a broker finds too large, so none is made larger than this.
    pub batch_bytes: usize,
    record_bytes: Option<usize>,
    /// If the client does, only the broker can tell whether a large record fits.
    compresses: bool,
    /// How many milliseconds a timestamp may be behind the clock, and ahead of it.
    behind: Option<i64>,
    ahead: Option<i64>,
    needs_keys: bool,
}

impl TopicLimits {
    /// `topic` is empty if the topic's settings cannot be read.
    pub fn new(topic: &TopicSettings, client: &Settings) -> Self {
        let max_bytes = topic.get("max.message.bytes").and_then(|bytes| bytes.parse::<usize>().ok());
        let fitting = match max_bytes {
            None => CAUTIOUS_BATCH_BYTES,
            Some(bytes) if bytes > USUAL_BATCH_BYTES => USUAL_BATCH_BYTES,
            // Few sizes mean few clients.
            Some(bytes) => 1 << bytes.saturating_sub(BATCH_HEADER_BYTES).max(1).ilog2(),
        };
        let chosen = client.get("batch.size").and_then(|bytes| bytes.parse().ok()).unwrap_or(usize::MAX);
        let compresses = client.get("compression.type").is_some_and(|codec| codec != "none");
        let checks_timestamps = topic.get("message.timestamp.type").is_some_and(|kind| kind == "CreateTime");
        let leeway = |name: &str| topic.get(name)?.parse().ok().filter(|_| checks_timestamps);
        Self {
            batch_bytes: fitting.min(chosen),
            record_bytes: max_bytes.map(|bytes| bytes.saturating_sub(BATCH_HEADER_BYTES)),
            compresses,
            behind: leeway("message.timestamp.before.max.ms"),
            ahead: leeway("message.timestamp.after.max.ms"),
            needs_keys: topic.get("cleanup.policy").is_some_and(|policy| policy.contains("compact")),
        }
    }

    /// Whether it knows how far a timestamp may be from the clock.
    pub fn knows_leeway(&self) -> bool {
        self.ahead.is_some()
    }

    /// Fails if the topic would refuse a record. Gives whether it is known that it would refuse none.
    pub fn check(&self, topic: &str, chunks: &[Chunk]) -> Result<bool> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
        let mut largest = 0;
        for record in chunks.iter().flat_map(Chunk::records) {
            self.check_record(topic, record, now)?;
            largest = largest.max(record.body.0.len());
        }
        Ok(self.record_bytes.is_some_and(|limit| largest + RECORD_FRAME_BYTES <= limit))
    }

    fn check_record(&self, topic: &str, record: RecordRef<'_>, now: i64) -> Result<()> {
        let RecordRef { timestamp, body, .. } = record;
        if !self.compresses && self.record_bytes.is_some_and(|limit| body.0.len() > limit) {
            return Err(Error::TooLarge(topic.into()));
        }
        let is_beyond = |limit: Option<i64>, distance: i64| limit.is_some_and(|limit| distance > limit);
        let cause = if self.needs_keys && body.key().is_none() {
            "it is compacted, and takes no record without a key".into()
        } else if timestamp == NO_TIMESTAMP {
            return Ok(());
        } else if timestamp <= 0 {
            format!("Kafka cannot keep the timestamp {timestamp}; give a time after the start of 1970, or none")
        } else if is_beyond(self.ahead, timestamp - now) {
            format!("the timestamp {timestamp} is further ahead than its message.timestamp.after.max.ms allows")
        } else if is_beyond(self.behind, now - timestamp) {
            format!("the timestamp {timestamp} is older than its message.timestamp.before.max.ms allows")
        } else {
            return Ok(());
        };
        Err(Error::BadRecord(format!("a record cannot be written to topic {topic}: {cause}")))
    }
}
