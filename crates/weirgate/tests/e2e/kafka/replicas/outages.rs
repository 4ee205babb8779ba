//! What replicas answer while Kafka or the store is out of reach.

use super::*;

#[test]
#[ignore = "needs Kafka"]
fn a_node_that_is_cut_off_during_a_seek_serves_no_rows_from_before_it() {
    for flags in ["--replicas 2", "--replicas 2 --upsert"] {
        let cluster = Cluster::wired(2, None).with_table(1, flags);
        cluster.write(0, 0..100);
        cluster.site.run("table pause t").ok();
        cluster.settled(0, 2);
        cluster.wires[1].kafka.hold(Hold::All);
        // Otherwise it could pass the query on to the other node.
        cluster.wires.iter().for_each(|wires| wires.peers.hold(Hold::All));
        cluster.wait_until_it_sees(0, 1);
        cluster.site.run(&format!("table seek t --to 40 {}", cluster.from(0))).ok();
        let answer = cluster.ask(1, TALLY, json!({"staleness": "any", "wait": "2s"}));
        assert!(answer["error"].is_string(), "{answer}");
    }
}

#[test]
#[ignore = "needs Kafka"]
fn a_quiet_table_is_answered_as_of_just_before_kafka_went_away() {
    for nodes in [1, 3] {
        let cluster = Cluster::wired(nodes, None).with_table(1, "--replicas 2");
        cluster.write(0, 0..100);
        assert_eq!(cluster.tally(0, json!({})).0, tally_of(0..100));
        // The query's own proof must grow older than the bound.
        std::thread::sleep(std::time::Duration::from_secs(10));
        cluster.wires.iter().for_each(|wires| wires.kafka.hold(Hold::All));
        cluster.refuses(0, json!({"wait": "0s"}), "Kafka");
        assert_eq!(cluster.tally(0, json!({"staleness": "medium", "wait": "0s"})).0, tally_of(0..100));
    }
}

#[test]
#[ignore = "needs Kafka and S3"]
fn a_seek_fails_promptly_while_the_store_stalls_and_replicas_go_on_serving() {
    let cluster = Cluster::wired(3, Some(S3::start())).with_table(2, "--replicas 2");
    cluster.write(0, 0..100);
    cluster.write(1, 100..200);
    cluster.settled(0, 4);
    // The first stall is found before the seek begins, and the second only once it stores rows.
    for hold in [Hold::All, Hold::Requests(".parquet")] {
        cluster.wires.iter().flat_map(|wires| &wires.s3).for_each(|s3| s3.hold(hold));
        let seek = cluster.site.start("table seek t --to 50 --partition 0");
        if hold != Hold::All {
            wait_until("an upload", || listed(&cluster.site, "segments", "state")[0][0] == "sealed");
            cluster.wires.iter().flat_map(|wires| &wires.s3).for_each(|s3| s3.hold(Hold::All));
        }
        seek.wait().exits(1, "s3://").exits(1, "does not answer in time");
        (0..9).for_each(|round| assert_eq!(cluster.tally(round % 3, json!({})).0, tally_of(0..200)));
    }
}
