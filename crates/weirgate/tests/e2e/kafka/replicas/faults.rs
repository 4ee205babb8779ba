//! Steady writes and queries under each kind of fault. The checker knows when each write was acknowledged.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::*;

const PARTITIONS: usize = 4;
/// Each partition's record at offset N is `{"n":N}`, and has one of so many keys.
const KEYS: u64 = 20;
/// After `--max-lag`, an end may be this old.
const END_AGE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct History {
    /// When each partition was known to have so many records.
    acked: Mutex<Vec<(Instant, u64)>>,
    answered: AtomicU64,
    /// Odd while a fault lasts under which a query may be refused.
    era: AtomicU64,
    is_done: AtomicBool,
}

impl History {
    fn write(&self, producer: &BaseProducer) {
        for end in (5..).step_by(5).take_while(|_| !self.is_done.load(Relaxed)) {
            for (partition, n) in
                (0..PARTITIONS as i32).flat_map(|partition| (end - 5..end).map(move |n| (partition, n)))
            {
                let (key, row) = (format!("{partition}-{}", n % KEYS), json!({"n": n}).to_string());
                producer.send(BaseRecord::to("s").partition(partition).key(&key).payload(&row)).unwrap();
            }
            producer.flush(TIMEOUT).unwrap();
            self.acked.lock().unwrap().push((Instant::now(), end));
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    fn acked_by(&self, time: Instant) -> u64 {
        self.acked.lock().unwrap().iter().rfind(|(acked_at, _)| *acked_at <= time).map_or(0, |(_, end)| *end)
    }

    fn keep_asking(&self, servers: &str, seed: u64) {
        let (mut random, mut last) = (fastrand::Rng::with_seed(seed), (String::new(), [0; PARTITIONS]));
        while !self.is_done.load(Relaxed) {
            let (table, kind, era, asked_at) =
                (["t", "u"][random.usize(..2)], random.usize(..4), self.era.load(Relaxed), Instant::now());
            let bound = [
                "--staleness 0s".into(),
                "--staleness 1s".into(),
                "--max-lag 40".into(),
                format!("--staleness any --after={}", last.0),
            ];
            let query =
                format!("SELECT _partition, count(*), count(DISTINCT n), max(n) + 1, sum(n) FROM {table} GROUP BY 1");
            let line = format!("sql --format json {servers} {}", bound[kind]);
            let output = Process::start(std::process::Command::new(BINARY).args(line.split(' ')).arg(query)).wait();
            if output.code != Some(0) {
                assert!(
                    era % 2 == 1 || era != self.era.load(Relaxed),
                    "a query of {table} failed, in era {era}: {output:?}"
                );
                continue;
            }
            let mut ends = [0; PARTITIONS];
            for row in output.json_lines() {
                let [partition, count, distinct, end, sum] =
                    serde_json::from_value::<[u64; 5]>(row.as_object().unwrap().values().cloned().collect()).unwrap();
                let expected = if table == "t" { 0 } else { end.saturating_sub(KEYS) }..end;
                assert_eq!(
                    [count, distinct, sum],
                    [end - expected.start, end - expected.start, expected.sum()],
                    "a row is lost or doubled: {output:?}"
                );
                ends[partition as usize] = end;
            }
            let freshness: Value = serde_json::from_str(&output.stderr).unwrap();
            let lag_at =
                |age: Duration| ends.iter().map(|end| self.acked_by(asked_at - age).saturating_sub(*end)).sum::<u64>();
            let is_within = match kind {
                0 | 1 => lag_at(Duration::from_secs(kind as u64)) == 0,
                2 => lag_at(END_AGE) <= 40,
                _ => ends.iter().zip(last.1).all(|(now, before)| *now >= before),
            };
            let is_as_it_says =
                freshness["staleness_ms"].as_u64().is_none_or(|age| lag_at(Duration::from_millis(age)) == 0);
            assert!(is_within && is_as_it_says, "{} is not met: {output:?}", bound[kind]);
            last = (freshness["mark"].as_str().unwrap().into(), ends);
            self.answered.fetch_add(1, Relaxed);
        }
    }

    fn wait_for_answers(&self, count: u64) {
        let before = self.answered.load(Relaxed);
        wait_until("queries to be answered", || {
            self.answered.load(Relaxed) >= before + count || self.is_done.load(Relaxed)
        });
    }

    /// Under `fault`, queries may be refused.
    fn excusing(&self, cluster: &Cluster, fault: impl FnOnce()) {
        self.era.fetch_add(1, Relaxed);
        fault();
        cluster.wires.iter().for_each(|wires| _ = (wires.kafka.hold(Hold::Nothing), wires.peers.hold(Hold::Nothing)));
        (0..3).for_each(|node| cluster.wait_until_it_sees(node, 3));
        wait_until("the replicas to be back", || {
            Vec::from_iter(cluster.replicas(0).iter().map(|replica| replica["state"] == "serving"))
                == [true; 2 * PARTITIONS]
        });
        self.wait_for_answers(10);
        self.era.fetch_add(1, Relaxed);
    }
}

#[test]
#[ignore = "needs Kafka"]
fn under_faults_no_answer_is_stale_partial_lost_or_doubled() {
    let mut cluster = Cluster::wired(3, None).with_table(PARTITIONS as i32, "--replicas 2 --segment-rows 300");
    cluster.site.create_table("u --stream s --upsert --replicas 2 --segment-rows 300", "n BIGINT").ok();
    let (history, producer) = (History::default(), cluster.site.kafka().client(&[("enable.idempotence", "true")]));
    let servers = [0, 1, 2].map(|node| cluster.from(node));
    std::thread::scope(|scope| {
        let (history, _however_it_ends) = (&history, SetOnDrop(&history.is_done));
        scope.spawn(|| history.write(&producer));
        for (seed, servers) in (0..).zip(&servers) {
            scope.spawn(move || (SetOnDrop(&history.is_done), history.keep_asking(servers, seed)).1);
        }
        history.wait_for_answers(10);
        for _ in 0..std::env::var("WEIRGATE_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap()) {
            let victim = fastrand::usize(..3);
            let other = (victim + 1) % 3;
            cluster.nodes[victim].kill();
            cluster.wait_until_it_sees(other, 2);
            history.wait_for_answers(10);
            cluster.restart(victim);
            history.wait_for_answers(10);

            cluster.add_node();
            history.wait_for_answers(20);
            cluster.nodes.last().unwrap().signal(Signal::TERM);
            wait_until("it to stop", || cluster.nodes.last_mut().unwrap().has_ended());
            history.wait_for_answers(10);

            history.excusing(&cluster, || {
                cluster.nodes[other].signal(Signal::STOP);
                cluster.wait_until_it_sees(victim, 2);
                history.wait_for_answers(10);
                cluster.nodes[other].signal(Signal::CONT);
            });
            history.excusing(&cluster, || {
                cluster.wires[victim].kafka.hold(Hold::All);
                cluster.wait_until_it_sees(other, 2);
                history.wait_for_answers(20);
            });
            for cut_off in [victim..victim + 1, 0..3] {
                history.excusing(&cluster, || {
                    cut_off.for_each(|node| cluster.wires[node].peers.hold(Hold::All));
                    let is_unheard =
                        |replica: &Value| number_of(&replica["node"]) != victim || replica["state"] == "unknown";
                    wait_until("its reports to expire", || cluster.replicas(other).iter().all(is_unheard));
                    history.wait_for_answers(3);
                });
            }
        }
    });
    let end = history.acked_by(Instant::now());
    let all = cluster.site.rows("SELECT count(*), sum(n) FROM t");
    assert_eq!(all, json!([[PARTITIONS as u64 * end, PARTITIONS as u64 * (0..end).sum::<u64>()]]));
    cluster.site.run("table seal t").ok();
    let stored = |table| cluster.site.json(&format!("table show {table}"))["segments"].as_u64().unwrap() as usize;
    wait_until("the store to be swept", || crate::tables::files(&cluster.site).len() == stored("t") + stored("u"));
    println!("{} answers were checked, over {} records", history.answered.load(Relaxed), PARTITIONS as u64 * end);
}
