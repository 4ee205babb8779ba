//! Real brokers, and what Kafka's other users do with them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::config::FromClientConfig;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use rustix::process::Signal;
use tempfile::TempDir;

use super::*;

/// Brokers that each stand alone, with spaces between. `dev/test-kafka` sets it.
const BROKERS: &str = "WEIRGATE_TEST_KAFKA";
pub const TIMEOUT: Duration = Duration::from_secs(60);

static FREE: LazyLock<Mutex<Vec<String>>> = LazyLock::new(|| {
    Mutex::new(std::env::var(BROKERS).expect("dev/test-kafka runs this test").split(' ').map(String::from).collect())
});

pub fn is_on_kafka() -> bool {
    std::env::var_os(BROKERS).is_some()
}

/// A Kafka that one test has to itself.
pub struct Kafka {
    pub address: String,
    own: Option<Own>,
}

struct Own {
    restarted: Vec<Process>,
    launcher: Process,
    folder: TempDir,
}

fn launch(line: &str) -> Process {
    Process::start(Command::new(project_root().join("dev/kafka")).args(line.split(' ')).stdin(Stdio::null()))
}

/// `PATH`, with this weirgate and Kafka's own commands.
pub fn path_with_kafka_s_tools() -> String {
    format!("{}:{}", launch("tools").wait().ok().stdout.trim(), path_with_weirgate())
}

impl Kafka {
    /// One that earlier tests have used, with its topics deleted.
    pub fn shared() -> Self {
        let address = loop {
            let free = FREE.lock().unwrap().pop();
            match free {
                Some(address) => break address,
                None => std::thread::sleep(Duration::from_millis(50)),
            }
        };
        let kafka = Self { address, own: None };
        wait_until("the topics to be deleted", || {
            let mut topics = kafka.topics();
            topics.retain(|topic| !["__consumer_offsets", "__transaction_state"].contains(&&**topic));
            topics.iter().for_each(|topic| kafka.delete(topic));
            topics.is_empty()
        });
        kafka
    }

    /// `flags` are those of `dev/kafka`.
    pub fn start(flags: &str) -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), flags)
    }

    /// Starts one broker on the files that another wrote, which are moved.
    pub fn start_from(files: &Path) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::rename(files, folder.path().join("1")).unwrap();
        Self::start_in(folder, "--brokers 1")
    }

    fn start_in(folder: TempDir, flags: &str) -> Self {
        let launcher = launch(&format!("{flags} --host {} --dir {}", own_host(), folder.path().display()));
        let mut kafka = Self { address: String::new(), own: Some(Own { restarted: Vec::new(), launcher, folder }) };
        let launcher = &mut kafka.own.as_mut().unwrap().launcher;
        kafka.address = wait_for("Kafka to start", || {
            assert!(!launcher.has_ended(), "dev/kafka failed");
            launcher.stdout().strip_suffix('\n').map(String::from)
        });
        kafka
    }

    pub fn folder(&self) -> PathBuf {
        self.own.as_ref().unwrap().folder.path().into()
    }

    pub fn broker(&self, number: u32) -> u32 {
        fs::read_to_string(self.folder().join(format!("{number}.pid"))).unwrap().trim().parse().unwrap()
    }

    pub fn kill_broker(&self, number: u32) {
        let process = self.broker(number);
        signal(process, Signal::KILL);
        wait_until("the broker to die", || !is_alive(process));
    }

    pub fn restart_broker(&mut self, number: u32) {
        let broker = launch(&format!("broker {} {number}", self.folder().display()));
        self.own.as_mut().unwrap().restarted.push(broker);
    }

    pub fn client<T: FromClientConfig>(&self, settings: &[(&str, &str)]) -> T {
        let mut config = ClientConfig::new();
        settings.iter().for_each(|(name, value)| _ = config.set(*name, *value));
        config.set("bootstrap.servers", &self.address).create().unwrap()
    }

    fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.client(&[])
    }

    pub fn topics(&self) -> Vec<String> {
        let metadata = self.client::<BaseProducer>(&[]).client().fetch_metadata(None, TIMEOUT).unwrap();
        metadata.topics().iter().map(|topic| topic.name().into()).collect()
    }

    pub fn groups(&self) -> Vec<String> {
        let groups = self.client::<BaseProducer>(&[]).client().fetch_group_list(None, TIMEOUT).unwrap();
        groups.groups().iter().map(|group| group.name().into()).collect()
    }

    pub fn create(&self, topic: &str, partitions: i32, settings: &[(&str, &str)]) {
        let new = NewTopic { config: settings.into(), ..NewTopic::new(topic, partitions, TopicReplication::Fixed(-1)) };
        block_on(self.admin().create_topics([&new], &AdminOptions::new())).unwrap().remove(0).unwrap();
        self.wait_for_partition(topic, partitions - 1);
    }

    pub fn grow(&self, topic: &str, partitions: i32) {
        let growth = NewPartitions::new(topic, partitions as usize);
        block_on(self.admin().create_partitions([&growth], &AdminOptions::new())).unwrap().remove(0).unwrap();
        self.wait_for_partition(topic, partitions - 1);
    }

    fn wait_for_partition(&self, topic: &str, partition: i32) {
        let watermarks =
            || self.client::<BaseConsumer>(&[]).fetch_watermarks(topic, partition, Duration::from_millis(500));
        wait_until("the partition to have a leader", || watermarks().is_ok());
    }

    pub fn ends(&self, topic: &str, partitions: std::ops::Range<i32>) -> Vec<i64> {
        let consumer: BaseConsumer = self.client(&[]);
        partitions.map(|partition| consumer.fetch_watermarks(topic, partition, TIMEOUT).unwrap().1).collect()
    }

    pub fn delete(&self, topic: &str) {
        block_on(self.admin().delete_topics(&[topic], &AdminOptions::new())).unwrap();
    }

    /// Of partition 0 of topic `s`, as are the next two.
    pub fn delete_records(&self, before: i64) {
        block_on(self.admin().delete_records(&at(before), &AdminOptions::new())).unwrap();
    }

    pub fn commit(&self, group: &str, offset: i64) {
        self.client::<BaseConsumer>(&[("group.id", group)]).commit(&at(offset), CommitMode::Sync).unwrap();
    }

    pub fn committed(&self, group: &str) -> Option<i64> {
        let committed = self.client::<BaseConsumer>(&[("group.id", group)]).committed_offsets(at(0), TIMEOUT).unwrap();
        committed.elements()[0].offset().to_raw().filter(|offset| *offset >= 0)
    }

    /// To a partition of topic `s`.
    pub fn write(&self, partition: i32, numbers: std::ops::Range<u32>) {
        send(&self.client(&[("enable.idempotence", "true")]), partition, numbers);
    }

    /// A producer whose transaction has begun.
    pub fn transaction(&self) -> BaseProducer {
        let producer: BaseProducer = self.client(&[("transactional.id", &fastrand::u64(..).to_string())]);
        producer.init_transactions(TIMEOUT).and_then(|()| producer.begin_transaction()).unwrap();
        producer
    }
}

fn at(offset: i64) -> TopicPartitionList {
    let offsets = BTreeMap::from([(("s".to_owned(), 0), Offset::Offset(offset))]);
    TopicPartitionList::from_topic_map(&offsets.into_iter().collect()).unwrap()
}

/// Each number is a record's key and its value.
pub fn send(producer: &BaseProducer, partition: i32, numbers: std::ops::Range<u32>) {
    for number in numbers.map(|number| number.to_string()) {
        producer.send(BaseRecord::to("s").partition(partition).key(&number).payload(&number)).unwrap();
    }
    producer.flush(TIMEOUT).unwrap();
}

impl Drop for Kafka {
    fn drop(&mut self) {
        match &mut self.own {
            None => FREE.lock().unwrap().push(self.address.clone()),
            Some(own) => {
                own.launcher.signal(Signal::TERM);
                let _ = own.launcher.child.wait();
            }
        }
    }
}
