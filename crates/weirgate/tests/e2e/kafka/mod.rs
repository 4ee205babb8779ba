//! What only Kafka has. `dev/test-kafka` runs these, and the other tests on Kafka too.

mod cluster;
mod compaction;
mod debezium;
mod formats;
mod limits;
mod neighbours;
mod replicas;
mod scenarios;
mod setup;
mod tables;
mod upgrade;

use crate::harness::*;

/// A node that may not manage topics, and a topic `s`.
fn site_with(partitions: i32, settings: &[(&str, &str)]) -> Site {
    let site = Site::beside(Kafka::shared()).serving();
    site.kafka().create("s", partitions, settings);
    site
}

/// A node that can hold tables, and a topic `s`.
fn site_with_store(partitions: i32) -> Site {
    let site = Site::with_server();
    site.kafka().create("s", partitions, &[]);
    site
}

/// Drains a group, and gives the offsets that ran.
fn drain(site: &Site, flags: &str) -> Vec<u32> {
    site.write("runs", "");
    site.work(&format!("s --drain {flags}"), &worker("echo $offset >> runs")).wait().ok();
    let mut offsets = site.numbers("runs");
    offsets.sort_unstable();
    offsets
}

/// Runs a line with Kafka's own commands on the path.
fn shell(site: &Site, line: &str) -> Output {
    let mut shell = std::process::Command::new("sh");
    Process::start(shell.args(["-ec", line]).env("PATH", path_with_kafka_s_tools()).current_dir(site.path(""))).wait()
}

/// Starts a node whose time of day is ahead of the kernel's. Its monotonic clock is left alone.
fn start_server_hours_ahead(site: &mut Site, hours: u32) {
    let library = shell(site, "faketime -m -f +0 printenv LD_PRELOAD").ok().stdout;
    site.start_server_under(&[
        "env",
        &format!("LD_PRELOAD={}", library.trim()),
        &format!("FAKETIME=+{hours}h"),
        "FAKETIME_DISABLE_SHM=1",
        "FAKETIME_DONT_FAKE_MONOTONIC=1",
        "FAKETIME_FORCE_MONOTONIC_FIX=0",
    ]);
}
