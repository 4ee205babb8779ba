//! On a real broker: beside a plain consumer of the same topic, and through the loss of a node.

use std::cell::{Cell, RefCell};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use weirgate_client::{NewRecord, Order, Record};

use crate::server::{Server, terminate};
use crate::{Options, held_key, load, median, no_op};

const RECORDS: u64 = 10_000_000;
const PARTITIONS: u32 = 16;

pub struct Broker {
    launcher: Child,
    pub address: String,
}

impl Broker {
    pub fn start() -> Result<Self> {
        let host = format!("127.{}.{}.1", fastrand::u8(1..), fastrand::u8(..));
        let launcher = Command::new("dev/kafka").args(["--host", &host]).stdout(Stdio::piped()).spawn();
        let mut launcher = launcher.context("cannot run dev/kafka; use bench/run")?;
        let address = BufReader::new(launcher.stdout.take().context("no output")?).lines().next();
        Ok(Self { launcher, address: address.context("Kafka did not start")?? })
    }

    fn node(&self, cluster: &str) -> Result<Server> {
        Server::start_with(&format!("--kafka {} --cluster {cluster}", self.address))
    }

    /// Gives the seconds that a plain consumer takes over a topic's records.
    fn read_plainly(&self, topic: &str, records: u64) -> Result<f64> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.address).set("group.id", "plain").set("enable.auto.commit", "false");
        // By default it rests for a second whenever its queue is full, which would flatter the others.
        let consumer: BaseConsumer = config.set("fetch.queue.backoff.ms", "1").create()?;
        let (mut partitions, started, mut sum) = (TopicPartitionList::new(), Instant::now(), 0);
        partitions.add_partition_offset(topic, 0, Offset::Offset(0))?;
        consumer.assign(&partitions)?;
        for message in consumer.iter().take(records as usize) {
            sum += message?.offset() as u64 + 1;
        }
        ensure!(sum == records * (records + 1) / 2, "some record was missed or repeated");
        Ok(started.elapsed().as_secs_f64())
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = terminate(&self.launcher).and_then(|()| Ok(self.launcher.wait()?));
    }
}

pub async fn no_op(options: &Options) -> Result<()> {
    let (broker, records) = (Broker::start()?, RECORDS / options.shrink);
    let server = broker.node("weirgate")?;
    load::fill(&server.client()?, "s", load::records(records, 0.0)).await?;
    let plain = async || broker.read_plainly("s", records);
    no_op::compare(options, &server, records, ("plain rdkafka consumer", plain)).await
}

pub async fn held_key(options: &Options) -> Result<()> {
    let broker = Broker::start()?;
    held_key::measure(options, broker.node("weirgate")?, async |_, stream, offsets| {
        broker.read_plainly(stream, offsets)
    })
    .await
}

pub async fn failover(options: &Options) -> Result<()> {
    let broker = Broker::start()?;
    println!("\nOne of three nodes ends, while records flow in {PARTITIONS} partitions and its readers live\n");
    println!("| | longest wait of a partition | worst run |\n|---|--:|--:|");
    for (name, is_clean) in [("kill -9", false), ("SIGTERM", true)] {
        let mut waits = Vec::new();
        for run in 0..options.runs {
            waits.push(lose_a_node(&broker, &format!("{is_clean}{run}"), is_clean).await?.as_secs_f64());
        }
        println!("| {name} | {:.2} s | {:.2} s |", median(waits.clone()), waits.into_iter().fold(0.0, f64::max));
    }
    Ok(())
}

/// Gives the longest time that any partition went without a record, from the signal on.
async fn lose_a_node(broker: &Broker, name: &str, is_clean: bool) -> Result<Duration> {
    let [mut victim, home, _third] = [broker.node(name)?, broker.node(name)?, broker.node(name)?];
    // The reader starts at the node that ends, so it must move too.
    let (writer, reader) =
        (home.client()?, weirgate_client::Client::new(&format!("{},{}", victim.address(), home.address()))?);
    writer.create_stream(name, PARTITIONS).await?;
    let (last_seen, longest, handled) =
        (RefCell::new(vec![Instant::now(); PARTITIONS as usize]), Cell::new(Duration::ZERO), Cell::new(0));
    let handler = async |record: Record| {
        let waited =
            std::mem::replace(&mut last_seen.borrow_mut()[record.partition() as usize], Instant::now()).elapsed();
        longest.set(longest.get().max(waited));
        handled.update(|count| count + 1);
    };
    let write_for = async |time: Duration| {
        let (started, mut written) = (Instant::now(), 0);
        while started.elapsed() < time {
            written +=
                writer.produce(name, (0..200).map(|key| NewRecord::new("v").key(key.to_string()))).await?.records;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        anyhow::Ok(written)
    };
    let script = async {
        let mut written = write_for(Duration::from_millis(3000 + fastrand::u64(..1000))).await?;
        longest.take();
        if is_clean {
            victim.terminate()?
        } else {
            victim.kill()
        }
        written += write_for(Duration::from_secs(8)).await?;
        while handled.get() < written {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        ensure!(handled.get() == written, "{} records were repeated", handled.get() - written);
        Ok(longest.get())
    };
    tokio::select! {
        ended = reader.group(name, "g").from("start").order(Order::Key).work(no_op::CONCURRENCY, handler) => Err(ended.err().context("the reader ended")?.into()),
        longest = script => longest,
    }
}
