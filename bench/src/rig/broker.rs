//! Runs one real Kafka broker through `dev/kafka`, and makes plain Kafka clients for it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use rdkafka::{Message, Offset, TopicPartitionList};
use serde_json::json;
use tempfile::TempDir;

use super::{Peer, process, unused_host};
use crate::{Options, load};

const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// The warm-up sends single records for this long.
const WARM_UP_SECONDS: u64 = 60;
/// The warm-up then writes this many records in bulk.
const WARM_UP_RECORDS: u64 = 3_000_000;
/// The bulk write waits for the producer's queue to empty after this many records, so that the queue never fills.
const FLUSH_EVERY_RECORDS: u64 = 50_000;

/// A running Kafka broker, which is stopped when this is dropped.
pub struct Broker {
    /// The script `dev/kafka`, which stops the broker when it is terminated.
    launcher: Child,
    pub address: String,
    /// The process id of the broker itself.
    pub pid: u32,
    /// The program that runs Kafka's own Java clients. It lives as long as the broker, so that it stays warm too.
    pub driver: Peer,
    _folder: TempDir,
}

/// A producer that writes to Kafka as another application would. It holds no record back to fill a batch.
pub struct Writer {
    producer: ThreadedProducer<DefaultProducerContext>,
}

impl Writer {
    /// Queues a record for sending, and does not wait for its acknowledgement.
    pub fn send(&self, topic: &str, partition: u32, key: &[u8], value: &[u8]) -> Result<()> {
        let record = BaseRecord::to(topic).partition(partition as i32).key(key).payload(value);
        self.producer.send(record).map_err(|(error, _)| anyhow!(error))
    }
}

impl Broker {
    pub fn start() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut command = Command::new("dev/kafka");
        command.args(["--host", &unused_host(), "--dir"]).arg(folder.path());
        // The broker gets a heap of a fixed size, as Kafka's own start script would give it.
        command.env("JDK_JAVA_OPTIONS", "-Xms1g");
        let launcher = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut launcher = launcher.context("cannot run dev/kafka; use bench/run")?;
        let first_line = BufReader::new(launcher.stdout.take().context("no output")?).lines().next();
        let address = first_line.context("Kafka did not start; run dev/kafka to see why")??;
        let pid = std::fs::read_to_string(folder.path().join("1.pid"))?.trim().parse()?;
        Ok(Self { launcher, driver: Peer::kafka(&address, pid)?, address, pid, _folder: folder })
    }

    fn config(&self) -> ClientConfig {
        ClientConfig::new().set("bootstrap.servers", &self.address).clone()
    }

    /// Returns a consumer that reads the topic's first partition from its start.
    pub fn consumer(&self, topic: &str) -> Result<BaseConsumer> {
        let mut config = self.config();
        config.set("group.id", "plain").set("enable.auto.commit", "false");
        // By default librdkafka rests for a second whenever its queue is full, which would flatter the other systems.
        let consumer: BaseConsumer = config.set("fetch.queue.backoff.ms", "1").create()?;
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition_offset(topic, 0, Offset::Offset(0))?;
        consumer.assign(&partitions)?;
        Ok(consumer)
    }

    pub fn writer(&self) -> Result<Writer> {
        let producer = self.config().set("enable.idempotence", "true").set("linger.ms", "0").create()?;
        Ok(Writer { producer })
    }

    /// Does each kind of work that is timed later, so that Java has compiled those paths by then.
    pub fn warm_up(&self, options: &Options) -> Result<()> {
        let started = Instant::now();
        let topic = "one-by-one";
        let writer = self.writer()?;
        writer.send(topic, 0, b"key", b"value")?;
        writer.producer.flush(CALL_TIMEOUT)?;
        let consumer = self.consumer(topic)?;
        while started.elapsed() < options.scaled_seconds(WARM_UP_SECONDS) {
            let message = consumer.poll(CALL_TIMEOUT).context("Kafka gave no record")??;
            if message.offset() % 4 == 0 {
                // The producer asks for the ends, because on the consumer's connection that would wait behind a fetch.
                writer.producer.client().fetch_watermarks(topic, 0, CALL_TIMEOUT)?;
                consumer.commit_message(&message, CommitMode::Async)?;
            }
            writer.send(topic, 0, b"key", b"value")?;
        }
        self.warm_up_in_bulk(options, &writer)
    }

    /// Writes many records, and has the Java clients read them in a share group and commit offsets.
    fn warm_up_in_bulk(&self, options: &Options, writer: &Writer) -> Result<()> {
        let topic = "in-bulk";
        let records = options.scaled_count(WARM_UP_RECORDS);
        for number in 0..records {
            writer.send(topic, 0, &load::key(0), &[b'x'; load::VALUE_BYTES])?;
            let is_last = number + 1 == records;
            if number.is_multiple_of(FLUSH_EVERY_RECORDS) || is_last {
                writer.producer.flush(CALL_TIMEOUT)?;
            }
        }
        for _ in 1..options.runs {
            self.driver.time_work(json!({"do": "share", "topic": topic, "consumers": 1}), records)?;
            self.driver.time_commits(topic, 64, options.scaled_count(1000))?;
        }
        Ok(())
    }

    /// Deletes all topics but Kafka's own, so that no benchmark pays for the partitions of an earlier one.
    pub async fn delete_topics(&self) -> Result<()> {
        let admin: AdminClient<DefaultClientContext> = self.config().create()?;
        let metadata = admin.inner().fetch_metadata(None, CALL_TIMEOUT)?;
        let belongs_to_kafka = |name: &str| name.starts_with("__") && !name.starts_with("__weirgate");
        let names = metadata.topics().iter().map(|topic| topic.name());
        let topics: Vec<&str> = names.filter(|name| !belongs_to_kafka(name)).collect();
        if !topics.is_empty() {
            admin.delete_topics(&topics, &AdminOptions::new().request_timeout(Some(CALL_TIMEOUT))).await?;
        }
        Ok(())
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if process::terminate(&self.launcher).is_ok() {
            let _ = self.launcher.wait();
        }
    }
}
