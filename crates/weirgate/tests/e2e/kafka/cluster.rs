//! Several nodes on one Kafka.

use std::cell::RefCell;

use futures::{StreamExt, TryStreamExt};
use rustix::process::Signal;
use serde_json::{Value, json};
use weirgate_client::{NewRecord, Order};

use super::*;
use crate::trial::Trial;

#[test]
#[ignore = "needs Kafka"]
fn any_node_takes_any_call_and_new_nodes_go_on_where_the_old_ones_were() {
    let mut cluster = Cluster::start(Kafka::shared(), 3, "");
    let (site, at) = (&cluster.site, |node: usize, line: &str| format!("{line} {}", cluster.from(node % 3)));
    let mut shards: Vec<_> = cluster.listed(1).iter().map(|node| node["shards"].as_u64().unwrap()).collect();
    shards.sort_unstable();
    assert_eq!(shards, [5, 5, 6]);
    site.run(&at(0, "stream create s --partitions 12")).ok();
    site.produce((0..600).map(|number| format!("k{}", number % 60)));
    let body = r#"case $line in *'"key":"k7"'*) verdict=hold;; *'"value":"8"'*) verdict=reject;; esac"#;
    site.work(&at(1, "s --group g --drain"), &worker(body)).wait().exits(3, "finished 589 records");
    for partition in 0..12 {
        site.run(&at(partition, &format!("cursor set s c 0 --partition {partition}"))).ok();
    }
    site.run(&at(2, "cursor seek s c --to end-1")).ok();
    let state = |site: &Site, flags: &str| {
        let [mut group, cursors] = ["group show s g", "cursor list s"]
            .map(|line| site.run(&format!("{line} {flags} --format json")).ok().json_lines());
        (fields(&group[0], "lag held dead"), group[0]["top_keys"].take(), cursors)
    };
    let before = state(site, &cluster.from(0));
    assert_eq!((&before.0, before.2.len()), (&json!([10, 1, 1]), 12));
    assert!((1..3).all(|node| state(site, &cluster.from(node)) == before));

    // A node that stops cleanly is not waited for.
    cluster.nodes[0].signal(Signal::TERM);
    cluster.nodes.remove(0).wait().exits(0, "stopped");
    assert_eq!(
        Value::from_iter(cluster.listed(1).iter().map(|node| fields(node, "node shards alive"))),
        json!([["n1", 8, true], ["n2", 8, true]])
    );
    cluster.nodes.clear();
    assert!(!cluster.site.path("weirgate-data").exists() && !cluster.site.path("data").exists());
    cluster.site.address = None;
    cluster.site.start_server();
    let site = &cluster.site;
    assert_eq!(state(site, ""), before);
    assert_eq!(site.run("nodes").ok().stdout.matches(" dead ").count(), 2);
    site.run("group retry s g --all").ok();
    site.run("group redrive s g").ok();
    assert_eq!(drain(site, "--group g").len(), 11);
}

#[test]
#[ignore = "needs Kafka"]
fn never_backwards() {
    let mut cluster = Cluster::start(Kafka::shared(), 2, " --shards 1");
    let owns = |cluster: &Cluster, node: usize| {
        let name = format!("n{node}");
        cluster.listed(node).iter().any(|listed| listed["node"] == name.as_str() && listed["shards"] == 1)
    };
    let offset = |cluster: &Cluster, node: usize, line: &str| {
        let line = format!("cursor {line} --format json --server {}", cluster.addresses[node]);
        wait_for("an answer", || cluster.site.run(&line).json_lines().pop())["offset"].take()
    };
    cluster.wait_until_it_sees(1, 2);
    let (first, other) = if owns(&cluster, 0) { (0, 1) } else { (1, 0) };
    cluster.site.fill("s", 300);
    assert_eq!(offset(&cluster, first, "set s c 100"), 100);
    // It wakes with 100 in its memory.
    cluster.nodes[first].signal(Signal::STOP);
    wait_until("the shard to move", || owns(&cluster, other));
    assert_eq!(offset(&cluster, other, "set s c 200"), 200);
    cluster.nodes[first].signal(Signal::CONT);
    assert_eq!(offset(&cluster, first, "get s c"), 200);
    wait_until("it to move back", || owns(&cluster, first) && !owns(&cluster, other));
    assert_eq!([first, other].map(|node| offset(&cluster, node, "set s c 150")), [200; 2]);
    cluster.restart(first);
    assert_eq!(["get s c", "seek s c --to 150"].map(|line| offset(&cluster, first, line)), [200, 150]);
}

#[test]
#[ignore = "needs Kafka"]
fn even_a_read_waits_for_a_commit_and_calls_share_one() {
    let cluster = Cluster::start(Kafka::shared(), 1, " --shards 1");
    let site = &cluster.site;
    site.fill("s", 1);
    site.run("cursor set s c 1").ok();
    let commits = || site.kafka().ends("__weirgate", 1..2)[0];
    let before = commits();
    site.run("cursor get s c --partition 0").ok();
    assert!(commits() > before);
    block_on(async {
        let client = site.client();
        let get = async |_: u32| client.cursor("s", "c").get().await.map(drop);
        futures::stream::iter(0..4000).map(get).buffer_unordered(512).try_collect::<()>().await.unwrap();
    });
    let made = commits() - before;
    assert!(made < 2000, "4,000 calls made {made} commits");
}

#[test]
#[ignore = "needs Kafka"]
fn a_node_that_cannot_be_reached_or_told_apart_does_not_join() {
    let cluster = Cluster::start(Kafka::shared(), 1, "");
    let serve = |flags: &str| cluster.site.start(&format!("serve {} --listen 127.0.0.1:0 {flags}", cluster.site.flags));
    let address = own_host() + ":7420";
    let joining =
        cluster.site.start(&format!("serve {} --listen {address} --advertise {}:1", cluster.site.flags, own_host()));
    wait_until("it to listen", || std::net::TcpStream::connect(&address).is_ok());
    assert_eq!(http(&address, "GET /readyz", "").0, 503);
    let refusal = joining.wait();
    refusal.exits(1, "--server").exits(1, "--advertise").exits(1, "--cluster");
    serve("--node n0").wait().exits(2, "a node named n0 is running");
    serve("--shards 3").wait().exits(2, "has 16 shards");

    cluster.site.fill("s", 3);
    assert_eq!(drain(&cluster.site, ""), [0, 1, 2]);
    assert_eq!(drain(&cluster.site, &format!("{} --cluster other", cluster.site.flags)), [0, 1, 2]);
    assert!(cluster.site.kafka().topics().contains(&"__other".into()));
    assert_eq!(Value::from_iter(cluster.listed(0).iter().map(|node| fields(node, "node shards"))), json!([["n0", 16]]));
}

#[test]
#[ignore = "needs Kafka"]
fn pools_that_are_their_own_nodes_share_a_group() {
    let site = Site::beside(Kafka::shared());
    site.kafka().create("s", 4, &[]);
    let start = |name: &str| {
        site.work(&format!("s {} --workers 2", site.flags), &worker(&format!("echo $offset >> {name}; sleep 0.01")))
    };
    let mut pools = ["one", "other"].map(start);
    let addresses = pools.each_mut().map(Process::address);
    addresses.iter().for_each(|address| wait_until("a pool to be ready", || http(address, "GET /readyz", "").0 == 200));
    (0..4).for_each(|partition| site.kafka().write(partition, 0..250));
    let runs = || ["one", "other"].map(|file| site.read(file).lines().count());
    wait_until("both to work", || runs().iter().all(|runs| *runs > 50));
    let [leaving, _staying] = pools;
    leaving.signal(Signal::TERM);
    leaving.wait().ok();
    wait_until("the mirror to reach the end", || site.kafka().committed("weirgate.s.default") == Some(250));
    wait_until("the rest", || runs().iter().sum::<usize>() >= 1000);
    assert_eq!(runs().iter().sum::<usize>(), 1000);
}

/// Bytes, by librdkafka's log of what it received.
fn fetched(node: &Process) -> u64 {
    let size = |line: &str| {
        line.split_once("Received FetchResponse (")?.1.split(", ").nth(1)?.strip_suffix(" bytes")?.parse::<u64>().ok()
    };
    node.stderr().lines().filter_map(size).sum()
}

#[test]
#[ignore = "needs Kafka"]
fn an_unordered_backlog_is_fetched_by_the_reader_s_own_node() {
    const RECORDS: u64 = 200_000;
    let cluster = Cluster::start(Kafka::shared(), 2, " --shards 1 -X debug=protocol");
    let away = cluster.listed(0).iter().position(|node| node["shards"] == 0).unwrap();
    cluster.site.produce_many((0..RECORDS).map(|_| NewRecord::new(&[b'x'; 500][..])));
    let seen = RefCell::new(Vec::new());
    block_on(async {
        let group = weirgate_client::Client::new(&cluster.addresses[away]).unwrap().group("s", "g").from("start");
        group.order(Order::None).drain(64, async |record| seen.borrow_mut().push(record.offset())).await.unwrap()
    });
    seen.borrow_mut().sort_unstable();
    assert!(seen.into_inner().into_iter().eq(0..RECORDS));
    let [at_reader, at_owner] = [away, 1 - away].map(|node| fetched(&cluster.nodes[node]));
    assert!(
        at_reader > 450 * RECORDS && at_owner < at_reader / 10,
        "the reader's node fetched {at_reader} bytes, and the owner {at_owner}"
    );
}

#[test]
#[ignore = "needs Kafka"]
fn killing_only_nodes_repeats_no_record() {
    let mut cluster = Cluster::start(Kafka::shared(), 3, "");
    let mut trial = Trial::new(&cluster.site, 8, 8);
    let pools = [0, 1].map(|node| Trial::start_pool(&cluster.site, &format!("--lease 60s {}", cluster.from(node))));
    while trial.run_to_next_fault(&cluster.site).is_some() {
        let node = trial.random.usize(..3);
        if trial.random.bool() {
            cluster.nodes[node].kill();
            cluster.wait_for_nodes(2);
        }
        cluster.restart(node);
    }
    pools.into_iter().for_each(|pool| drop(pool.wait().ok()));
    assert_eq!(trial.check(&cluster.site), 0);
}

#[test]
#[ignore = "needs Kafka"]
fn the_promise_holds_while_nodes_and_brokers_die_and_freeze() {
    let mut cluster = Cluster::start(Kafka::start("--brokers 3"), 3, " --shards 6");
    let (mut trial, mut faults) =
        (Trial::new(&cluster.site, 8, 6), (1..).zip(["node", "broker", "freeze", "back", "freeze", "node"]));
    let pools = [0, 1].map(|node| Trial::start_pool(&cluster.site, &format!("--lease 3s {}", cluster.from(node))));
    let cursors = |cluster: &Cluster, node: usize| {
        let list = || {
            Some(cluster.site.run(&format!("cursor list s --format json {}", cluster.from(node))))
                .filter(|list| list.code == Some(0))
        };
        Vec::from_iter(
            wait_for("the cursors", list).json_lines().iter().map(|cursor| cursor["offset"].as_u64().unwrap()),
        )
    };
    while trial.run_to_next_fault(&cluster.site).is_some() {
        let (round, fault) = faults.next().unwrap();
        let (node, other) = (round % 3, (round + 1) % 3);
        let set_all = |offset, at: usize| {
            let set = |partition| {
                cluster.site.run(&format!("cursor set s c {offset} --partition {partition} {}", cluster.from(at)))
            };
            (0..8).for_each(|partition| wait_until("a cursor to be set", || set(partition).code == Some(0)));
        };
        set_all(2 * round, node);
        let mut confirmed = 2 * round as u64;
        match fault {
            "node" => cluster.restart(node),
            "broker" => cluster.site.kafka().kill_broker(2),
            "back" => cluster.site.kafka.as_mut().unwrap().restart_broker(2),
            _ => {
                // Its shards move, and go on without it. It then wakes with all that it knew out of date.
                cluster.nodes[node].signal(Signal::STOP);
                set_all(2 * round + 1, other);
                confirmed += 1;
                wait_until("it to be found dead", || cluster.listed(other).iter().any(|node| node["alive"] == false));
                cluster.nodes[node].signal(Signal::CONT);
            }
        }
        assert_eq!(cursors(&cluster, node), [confirmed; 8], "after {fault}");
    }
    pools.into_iter().for_each(|pool| drop(pool.wait().ok()));
    trial.check(&cluster.site);
    cluster.wait_for_nodes(3);

    // Every broker has a replica, and only one of them can be the leader.
    let near = |rack: u32| {
        let flags = format!("{} --cluster r{rack} -X client.rack=rack-{rack} -X debug=fetch", cluster.site.flags);
        let output = cluster
            .site
            .work(&format!("s --order none --drain {flags}"), &worker(":"))
            .wait()
            .exits(0, "finished 4,000 records");
        output.stderr.contains(&format!("to {rack} (leader is"))
            || output.stderr.contains(&format!("preferred replica {rack}"))
    };
    assert!(near(1) || near(3));

    // A leader that does not answer is not an empty partition.
    let site = &cluster.site;
    let create = "--create --topic lone --replica-assignment 3";
    shell(site, &format!("kafka-topics.sh --bootstrap-server {} {create}", site.kafka().address)).ok();
    site.fill("lone", 5);
    signal(site.kafka().broker(3), Signal::STOP);
    for _ in 0..2 {
        let output = site.run("consume lone --drain");
        assert!(output.code == Some(1) && output.stderr.contains("Kafka"), "{output:?}");
    }
    signal(site.kafka().broker(3), Signal::CONT);
    wait_until("the leader", || site.run("consume lone --drain").stdout.lines().count() == 5);
}

#[test]
#[ignore = "needs Kafka"]
fn clients_leave_a_node_that_is_cut_off_from_kafka() {
    let cluster = Cluster::wired(2, None);
    let site = &cluster.site;
    site.produce(["a"]);
    let (reader, _pool) = (site.start("consume s"), site.work("s --group g", &worker("echo $offset >> runs")));
    wait_until("both to read", || reader.stdout() == "0\n" && site.read("runs") == "0\n");
    cluster.wires[0].kafka.hold(Hold::All);
    wait_until("the node to notice", || http(&cluster.addresses[0], "GET /readyz", "").0 == 503);
    with_wait_limit(std::time::Duration::from_secs(60), || {
        site.produce(["b"]);
        assert_eq!(site.run("consume s --drain").ok().stdout, "0\n0\n");
        site.work("s --group new --drain", &worker(":")).wait().exits(0, "finished 2 records");
        wait_until("both to read on", || reader.stdout() == "0\n0\n" && site.read("runs").ends_with("1\n"));

        let logs = |node: usize, text: &str| wait_until(text, || cluster.nodes[node].stderr().contains(text));
        logs(0, "ERROR Kafka is away");
        logs(1, r#"a node is taken for dead, since its heartbeats have stopped node="n0""#);
        logs(1, r#"shards have moved to a node node="n1" shards="#);
        cluster.wires[0].kafka.hold(Hold::Nothing);
        logs(0, "INFO Kafka is back away_ms=");
        logs(1, r#"a node has joined node="n0""#);
    });
}
