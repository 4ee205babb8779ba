//! Lets records run up to one fault after another, and then judges the promise by what the workers wrote down.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use crate::harness::*;

const KEYS: u64 = 40;
const RECORDS: u64 = 4000;

/// Records are numbered across partitions, in turn. A key is every fortieth.
pub struct Trial {
    pub random: fastrand::Rng,
    partitions: u64,
    faults: u64,
    made: u64,
    /// The trace's length, and each partition's durable floor, at moments of the run.
    floors: Vec<(usize, Vec<u64>)>,
}

fn events(site: &Site) -> Vec<(bool, u64, u32)> {
    let trace = site.read("trace");
    let event = |line: &str| match line.trim_end().split(' ').collect::<Vec<_>>()[..] {
        [what, number, process] => (what == "start", number.parse().unwrap(), process.parse().unwrap()),
        _ => panic!("a bad line: {line}"),
    };
    trace.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(event).collect()
}

impl Trial {
    pub fn new(site: &Site, partitions: u64, faults: u64) -> Self {
        site.run(&format!("stream create s --partitions {partitions}")).ok();
        for partition in 0..partitions {
            let line = |number: u64| {
                format!("{}\n", json!({"key": format!("k{}", number % KEYS), "value": number.to_string()}))
            };
            let lines: String = (partition..RECORDS).step_by(partitions as usize).map(line).collect();
            site.feed(&format!("produce s --input records --partition {partition}"), lines).ok();
        }
        Self { random: fastrand::Rng::with_seed(1), partitions, faults, made: 0, floors: Vec::new() }
    }

    /// Its workers wait at each record from `limit` on, so that every fault meets running records.
    pub fn start_pool(site: &Site, flags: &str) -> Process {
        let body = r#"number=${line#*\"value\":\"}; number=${number%%\"*}
            echo "start $number $$" >> trace
            while read -r limit < limit; [ $number -ge ${limit:-0} ]; do sleep 0.02; done
            echo "end $number $$" >> trace"#;
        site.work(&format!("s --group g --workers 8 --drain --backoff 10ms {flags}"), &worker(body))
    }

    /// Gives a worker that is running a record; or `None` after the last fault, when all may run.
    pub fn run_to_next_fault(&mut self, site: &Site) -> Option<u32> {
        self.made += 1;
        let limit = self.made * RECORDS / (self.faults + 1);
        site.write("limit", format!("{limit}\n"));
        if self.made > self.faults {
            return None;
        }
        // Some faults land while records flow, and some once the workers have all come to the limit.
        let mark = limit - self.random.u64(..100);
        let is_running =
            |(is_start, number, process): &&(bool, u64, u32)| *is_start && *number >= mark && is_alive(*process);
        let worker = wait_for("records to run", || events(site).iter().rfind(is_running).map(|event| event.2));
        if self.made.is_multiple_of(2) {
            let status = site.wait_for_status("an answer", |_| true);
            let floors =
                status["partitions"].as_array().unwrap().iter().map(|partition| partition["floor"].as_u64().unwrap());
            self.floors.push((events(site).len(), floors.collect()));
        }
        Some(worker)
    }

    /// Gives the number of repeats.
    pub fn check(&self, site: &Site) -> usize {
        let events = events(site);
        let last_line_of: BTreeMap<_, _> =
            events.iter().enumerate().map(|(line, (.., process))| (*process, line)).collect();
        let (mut running, mut ended, mut starts) = (BTreeMap::new(), BTreeSet::new(), 0);
        for (line, &(is_start, number, process)) in events.iter().enumerate() {
            if is_start {
                let (rival, partition, offset) =
                    (running.insert(number % KEYS, process), number % self.partitions, number / self.partitions);
                assert!(
                    rival.is_none_or(|rival| last_line_of[&rival] < line),
                    "line {line}: its key is running in {rival:?}"
                );
                assert!(number < KEYS || ended.contains(&(number - KEYS)), "line {line}: {number} skips a record");
                assert!(
                    self.floors.iter().all(|(since, floors)| line < *since || offset >= floors[partition as usize]),
                    "line {line}: {number} was confirmed"
                );
                starts += 1;
            } else {
                running.remove(&(number % KEYS));
                ended.insert(number);
            }
        }
        assert_eq!(ended.len() as u64, RECORDS);
        assert_eq!(fields(&site.status(), "lag dead held"), json!([0, 0, 0]));
        starts - ended.len()
    }
}
