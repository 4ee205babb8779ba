//! Which replica answers, and when none may.

use super::*;

#[test]
#[ignore = "needs Kafka"]
fn back_but_behind() {
    let mut cluster = Cluster::wired(3, None).with_table(1, "--replicas 2");
    let [current, back, router] = cluster.two_and_a_router();
    cluster.nodes[back].kill();
    // So that the router does not become the next replica.
    cluster.wires[router].kafka.hold(RECORDS);
    cluster.write(0, 0..10_000);
    cluster.wires[back].kafka.hold(RECORDS);
    cluster.restart(back);
    cluster.wait_for_replica(router, back, |replica| replica["lag"] == 10_000);
    for round in 0..100 {
        let wishes = [json!({}), json!({"max_lag": 10}), json!({"staleness": "any"})][round % 3].clone();
        assert_eq!(cluster.tally([router, back][round % 2], wishes), (tally_of(0..10_000), vec![current]));
    }
    cluster.wires[back].kafka.hold(Hold::Nothing);
    wait_until("it to share the load", || {
        cluster.tally(router, json!({"max_lag": 10})) == (tally_of(0..10_000), vec![back])
    });
}

#[test]
#[ignore = "needs Kafka"]
fn counts_going_back() {
    let mut cluster = Cluster::wired(3, None).with_table(1, "--replicas 2");
    let [ahead, behind, router] = cluster.two_and_a_router();
    cluster.write(0, 0..100);
    cluster.settled(router, 2);
    [behind, router].iter().for_each(|node| cluster.wires[*node].kafka.hold(RECORDS));
    cluster.write(0, 100..150);
    let first = cluster.ask(router, TALLY, json!({}));
    let after = |wait| json!({"staleness": "any", "after": first["freshness"]["mark"], "wait": wait});
    (0..20).for_each(|round| assert_eq!(cluster.tally(round % 3, after("10s")), (tally_of(0..150), vec![ahead])));
    cluster.nodes[ahead].kill();
    cluster.refuses(router, after("500ms"), "partition 0");
    assert_eq!(cluster.tally(router, json!({"staleness": "any"})), (tally_of(0..100), vec![behind]));
    cluster.wires[behind].kafka.hold(Hold::Nothing);
    assert_eq!(cluster.tally(router, after("1m")).0, tally_of(0..150));
}

#[test]
#[ignore = "needs Kafka"]
fn no_report_yet() {
    let mut cluster = Cluster::wired(3, None).with_table(1, "");
    let (_, only) = cluster.settled(0, 1).pop_first().unwrap();
    cluster.wires.iter().for_each(|wires| wires.kafka.hold(RECORDS));
    cluster.nodes[only].kill();
    cluster.write(0, 0..5000);
    cluster.restart(only);
    for node in [only, (only + 1) % 3] {
        cluster.refuses(node, json!({"max_lag": 10, "wait": "0s"}), "partition 0");
        cluster.refuses(node, json!({"max_lag": 10, "wait": "3s"}), "partition 0 is 5,000 offsets behind");
    }
    cluster.wires[only].kafka.hold(Hold::Nothing);
    assert!(cluster.tally(0, json!({"max_lag": 10, "wait": "1m"})).0[0].as_u64() >= Some(4990));
}

#[test]
#[ignore = "needs Kafka"]
fn empty_or_behind() {
    let mut cluster = Cluster::wired(3, None).with_table(4, "");
    cluster.site.create_table("u --stream s --upsert", "n BIGINT").ok();
    (0..4).for_each(|partition| cluster.write(partition, 10 * partition as u32..10 * partition as u32 + 10));
    let holder = cluster.settled(0, 4).iter().find(|(partition, _)| *partition == 2).unwrap().1;
    let router = (holder + 1) % 3;
    cluster.site.run("get u 0}").ok();
    cluster.wires.iter().for_each(|wires| wires.kafka.hold(RECORDS));
    cluster.write(2, 40..45);
    let cause = format!("partition 2 is 5 offsets behind, at 10 (it is catching up on node n{holder})");
    cluster.refuses(router, json!({"wait": "300ms"}), &cause);
    cluster.site.run("get u 44} --wait 300ms").exits(4, "partition 2 is 5 offsets behind");

    cluster.wires.iter().for_each(|wires| wires.kafka.hold(Hold::Nothing));
    cluster.site.run("table seal t").ok();
    std::fs::rename(cluster.site.path("store"), cluster.site.path("away")).unwrap();
    cluster.nodes[holder].kill();
    cluster.refuses(router, json!({"staleness": "any", "wait": "0s"}), "has no replica");
    cluster.wait_until_it_sees(router, 2);
    let answer = cluster.ask(router, TALLY, json!({"staleness": "any"}));
    assert!(answer["rows"].is_null() && answer["error"].as_str().unwrap().contains("it is not there"), "{answer}");
    std::fs::rename(cluster.site.path("away"), cluster.site.path("store")).unwrap();
    wait_until("the others to take it over", || cluster.ask(router, TALLY, json!({}))["rows"][0]["count(*)"] == 45);
}

#[test]
#[ignore = "needs Kafka"]
fn last_report_was_zero() {
    let cluster = Cluster::wired(3, None).with_table(1, "--replicas 2");
    for (round, freezes) in [(1, true), (2, false)] {
        let [well, ill, router] = cluster.two_and_a_router();
        cluster.settled(router, 2);
        if freezes {
            cluster.nodes[ill].signal(Signal::STOP)
        } else {
            cluster.wires[ill].kafka.hold(Hold::All)
        }
        cluster.write(0, 1000 * (round - 1)..1000 * round);
        let all = tally_of(0..1000 * u64::from(round));
        wait_until("its report to age out", || {
            let (tally, nodes) = cluster.tally(router, json!({}));
            assert!(tally == all && nodes != [ill], "{tally} on {nodes:?}");
            cluster
                .replicas(router)
                .iter()
                .all(|replica| number_of(&replica["node"]) != ill || replica["lag"].is_null())
        });
        for node in [router, if freezes { well } else { ill }] {
            for wishes in [json!({"max_lag": 10}), json!({"staleness": "any"}), json!({"staleness": "1s"})] {
                cluster.wait_for_replica(node, well, |replica| replica["lag"] == 0);
                wait_until("another to answer", || cluster.tally(node, wishes.clone()).1 != [ill]);
            }
        }
        if !freezes {
            cluster.wait_for_replica(ill, ill, |replica| replica["state"] == "unknown" && replica["lag"].is_null());
            cluster.wires[well].peers.hold(Hold::All);
            cluster.wires[router].peers.hold(Hold::All);
            cluster.refuses(ill, json!({"max_lag": 10, "wait": "0s"}), "");
        }
        cluster.nodes[ill].signal(Signal::CONT);
        cluster.wires.iter().for_each(|wires| _ = (wires.kafka.hold(Hold::Nothing), wires.peers.hold(Hold::Nothing)));
        cluster.wait_for_nodes(3);
        wait_until("it to be back", || cluster.settled(0, 2).contains(&(0, ill)));
    }
}

#[test]
#[ignore = "needs Kafka"]
fn queries_share_their_calls_for_ends() {
    let cluster = Cluster::wired(3, None).with_table(6, "--replicas 2 --upsert");
    cluster.write(0, 0..10);
    cluster.settled(0, 12);
    std::thread::scope(|scope| {
        for caller in 0..60 {
            let address = &cluster.addresses[caller % 3];
            scope.spawn(move || {
                (0..10).for_each(|_| assert_eq!(http(address, "GET /v1/tables/t/rows/7%7D", "").0, 200))
            });
        }
    });
    assert!(cluster.wires.iter().all(|wires| wires.kafka.state.most_in_flight.load(Relaxed) == 1));
    assert!(cluster.wires.iter().map(|wires| wires.kafka.state.end_calls.load(Relaxed)).sum::<u64>() < 600);
}
