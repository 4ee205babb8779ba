//! One real Kafka broker, from `dev/kafka`.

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

const PATIENCE: Duration = Duration::from_secs(60);

pub struct Broker {
    launcher: Child,
    pub address: String,
    pub process: u32,
    /// Kafka's own clients, which stay warm too.
    pub driver: Peer,
    _folder: TempDir,
}

/// Writes to Kafka as another application would, and holds no record back to fill a batch.
pub struct Writer(ThreadedProducer<DefaultProducerContext>);

impl Writer {
    pub fn send(&self, (topic, partition): (&str, u32), key: &[u8], value: &[u8]) -> Result<()> {
        let record = BaseRecord::to(topic).partition(partition as i32).key(key).payload(value);
        self.0.send(record).map_err(|(error, _)| anyhow!(error))
    }
}

impl Broker {
    pub fn start() -> Result<Self> {
        let (folder, mut command) = (tempfile::tempdir()?, Command::new("dev/kafka"));
        command.args(["--host", &unused_host(), "--dir"]).arg(folder.path());
        // A fixed heap, as Kafka's own script gives it.
        command.env("JDK_JAVA_OPTIONS", "-Xms1g");
        let launcher = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut launcher = launcher.context("cannot run dev/kafka; use bench/run")?;
        let address = BufReader::new(launcher.stdout.take().context("no output")?).lines().next();
        let address = address.context("Kafka did not start; run dev/kafka to see why")??;
        let process = std::fs::read_to_string(folder.path().join("1.pid"))?.trim().parse()?;
        Ok(Self { launcher, driver: Peer::kafka(&address, process)?, address, process, _folder: folder })
    }

    fn config(&self) -> ClientConfig {
        ClientConfig::new().set("bootstrap.servers", &self.address).clone()
    }

    /// At the start of the topic's first partition.
    pub fn consumer(&self, topic: &str) -> Result<BaseConsumer> {
        let mut config = self.config();
        config.set("group.id", "plain").set("enable.auto.commit", "false");
        // By default it rests for a second whenever its queue is full, which would flatter the others.
        let consumer: BaseConsumer = config.set("fetch.queue.backoff.ms", "1").create()?;
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition_offset(topic, 0, Offset::Offset(0))?;
        consumer.assign(&partitions)?;
        Ok(consumer)
    }

    /// Does each kind of work that is timed later, so that Java compiles those paths.
    pub fn warm_up(&self, options: &Options) -> Result<()> {
        let (started, topic, writer) = (Instant::now(), "one-by-one", self.writer()?);
        writer.send((topic, 0), b"key", b"value")?;
        writer.0.flush(PATIENCE)?;
        let consumer = self.consumer(topic)?;
        while started.elapsed() < options.seconds(60) {
            let message = consumer.poll(PATIENCE).context("Kafka gave no record")??;
            if message.offset() % 4 == 0 {
                // On the consumer's connection this would wait behind a fetch.
                writer.0.client().fetch_watermarks(topic, 0, PATIENCE)?;
                consumer.commit_message(&message, CommitMode::Async)?;
            }
            writer.send((topic, 0), b"key", b"value")?;
        }
        let (topic, records) = ("in-bulk", options.count(3_000_000));
        for number in 0..records {
            writer.send((topic, 0), &load::key(0), &[b'x'; 100])?;
            if number % 50_000 == 0 || number + 1 == records {
                writer.0.flush(PATIENCE)?;
            }
        }
        for _ in 1..options.runs {
            self.driver.work(json!({"do": "share", "topic": topic, "consumers": 1}), records)?;
            self.driver.commit(topic, 64, options.count(1000))?;
        }
        Ok(())
    }

    /// So that no benchmark pays for the partitions of an earlier one.
    pub async fn delete_topics(&self) -> Result<()> {
        let admin: AdminClient<DefaultClientContext> = self.config().create()?;
        let metadata = admin.inner().fetch_metadata(None, PATIENCE)?;
        let is_kafka_s = |name: &str| name.starts_with("__") && !name.starts_with("__weirgate");
        let topics =
            Vec::from_iter(metadata.topics().iter().map(|topic| topic.name()).filter(|name| !is_kafka_s(name)));
        if !topics.is_empty() {
            admin.delete_topics(&topics, &AdminOptions::new().request_timeout(Some(PATIENCE))).await?;
        }
        Ok(())
    }

    pub fn writer(&self) -> Result<Writer> {
        Ok(Writer(self.config().set("enable.idempotence", "true").set("linger.ms", "0").create()?))
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = process::terminate(&self.launcher).and_then(|()| Ok(self.launcher.wait()?));
    }
}
