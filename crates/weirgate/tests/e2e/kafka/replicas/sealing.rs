//! One replica uploads each segment, and the others come by it in their own ways.

use super::*;

/// How each replica came by the segment that starts there, by node.
fn sources(cluster: &Cluster, start: u64, count: usize) -> Vec<String> {
    wait_for("each replica to have the segment", || {
        let segments = listed(&cluster.site, "segments", "start replicas");
        let copies = segments.as_array()?.iter().find(|segment| segment[0] == start)?[1].as_object()?;
        (copies.len() == count).then(|| copies.values().map(|source| source.as_str().unwrap().into()).collect())
    })
}

fn sorted(mut sources: Vec<String>) -> Vec<String> {
    sources.sort();
    sources
}

fn wait_for_one_file_each(cluster: &Cluster) {
    wait_until("the store to be swept", || {
        let mut files: Vec<String> =
            serde_json::from_value::<Vec<[Option<String>; 1]>>(listed(&cluster.site, "segments", "file"))
                .unwrap()
                .into_iter()
                .flat_map(|[file]| file)
                .collect();
        files.sort();
        cluster.s3.as_ref().unwrap().files() == files
    });
}

#[test]
#[ignore = "needs Kafka and S3"]
fn a_replica_keeps_catches_up_or_downloads() {
    let cluster = Cluster::wired(3, Some(S3::start()));
    for kind in ["", "--upsert"] {
        cluster.site.kafka().create("s", 1, &[]);
        cluster.site.create_table(&format!("t --stream s --replicas 3 --segment-rows 100 {kind}"), "n BIGINT").ok();
        cluster.settled(0, 3);
        let traffic =
            || Vec::from_iter(cluster.wires.iter().map(|wires| wires.s3.as_ref().unwrap().state.bytes.load(Relaxed)));
        cluster.write(0, 0..99);
        cluster.settled(0, 3);
        cluster.site.run("table seal t").ok();
        assert_eq!(sorted(sources(&cluster, 0, 3)), ["kept", "kept", "uploaded"]);

        cluster.wires[2].kafka.hold(RECORDS);
        cluster.write(0, 99..199);
        cluster.wait_for_replica(0, 2, |replica| {
            replica["reason"].as_str().is_some_and(|reason| reason.contains("behind a segment"))
        });
        cluster.wires[2].kafka.hold(Hold::Nothing);
        assert_eq!(sources(&cluster, 99, 3)[2], "caught-up");

        cluster.site.run("table set t --segment-rows 20000").ok();
        cluster.wires[2].kafka.hold(RECORDS);
        let before = traffic();
        cluster.write(0, 199..20_300);
        assert_eq!(sources(&cluster, 199, 3)[2], "downloaded");
        let size = listed(&cluster.site, "segments", "bytes")[2][0].as_u64().unwrap();
        let files_moved = Vec::from_iter(traffic().iter().zip(before).map(|(after, before)| (after - before) / size));
        assert!(files_moved == [0, 1, 1] || files_moved == [1, 0, 1], "{files_moved:?}");
        cluster.wires[2].kafka.hold(Hold::Nothing);
        cluster.all_have(3, 0..20_300);
        wait_for_one_file_each(&cluster);

        cluster.site.run("table delete t --yes").ok();
        cluster.site.run("stream delete s --yes").ok();
        wait_until("its files to go", || cluster.s3.as_ref().unwrap().files().is_empty());
    }
}

#[test]
#[ignore = "needs Kafka and S3"]
fn an_uploader_that_fails_at_any_step_is_replaced_and_its_late_file_is_harmless() {
    let mut cluster = Cluster::wired(3, Some(S3::start())).with_table(1, "--replicas 3 --segment-rows 100");
    let [after_the_cut, midway, before_the_offer] =
        [Hold::Requests("PUT "), Hold::Requests("PAR1"), Hold::ResponsesTo("PUT ")];
    let steps = [
        (after_the_cut, Some(Signal::KILL)),
        (midway, Some(Signal::KILL)),
        (before_the_offer, Some(Signal::KILL)),
        (Hold::Nothing, Some(Signal::KILL)),
        (after_the_cut, Some(Signal::STOP)),
        (before_the_offer, None),
    ];
    for (start, (hold, signal)) in (0..).step_by(100).zip(steps) {
        cluster.settled(0, 3);
        let wires = Vec::from_iter(cluster.wires.iter().map(|wires| wires.s3.as_ref().unwrap()));
        wires.iter().for_each(|wire| wire.hold(hold));
        cluster.write(0, start..start + 100);
        let uploader = wait_for("an upload", || match hold {
            Hold::Nothing => sources(&cluster, start.into(), 3).iter().position(|source| source == "uploaded"),
            _ => wires.iter().position(|wire| wire.state.holding.load(Relaxed) > 0),
        });
        (1..3).for_each(|other| wires[(uploader + other) % 3].hold(Hold::Nothing));
        signal.inspect(|signal| cluster.nodes[uploader].signal(*signal));
        let other = (uploader + 1) % 3;
        wait_until("the segment to be stored", || {
            let segments =
                cluster.site.run(&format!("table segments t --format json {}", cluster.from(other))).json_lines();
            assert_eq!(cluster.tally(other, json!({})).0, tally_of(0..u64::from(start) + 100));
            segments.iter().any(|segment| fields(segment, "end state") == json!([start + 100, "online"]))
        });
        wires[uploader].hold(Hold::Nothing);
        match signal {
            Some(Signal::KILL) => cluster.restart(uploader),
            _ => cluster.nodes[uploader].signal(Signal::CONT),
        }
        assert!(sources(&cluster, start.into(), 3)[uploader] != "uploaded");
        cluster.all_have(3, 0..u64::from(start) + 100);
    }
    wait_for_one_file_each(&cluster);
}

#[test]
#[ignore = "needs Kafka"]
fn laggard_seals() {
    let cluster = Cluster::wired(3, None).with_table(1, "--replicas 3");
    cluster.write(0, 0..100);
    cluster.settled(0, 3);
    cluster.wires[0].kafka.hold(RECORDS);
    cluster.write(0, 100..1000);
    (1..3).for_each(|node| cluster.wait_for_replica(0, node, |replica| replica["position"] == 1000));
    (1..3).for_each(|node| cluster.nodes[node].signal(Signal::STOP));
    cluster.wait_for_nodes(1);
    cluster.site.run("table set t --segment-age 10ms").ok();
    wait_until("the slow one to seal", || listed(&cluster.site, "segments", "end state") == json!([[100, "online"]]));
    cluster.site.run("table set t --segment-age 1h").ok();
    (1..3).for_each(|node| cluster.nodes[node].signal(Signal::CONT));
    wait_until("the others to agree", || {
        (1..3).for_each(|node| assert_eq!(cluster.tally(node, json!({})).0, tally_of(0..1000)));
        listed(&cluster.site, "segments", "end replicas")[0]
            == json!([100, {"n0": "uploaded", "n1": "kept", "n2": "kept"}])
    });
    cluster.wires[0].kafka.hold(Hold::Nothing);
    cluster.all_have(3, 0..1000);
}

#[test]
#[ignore = "needs Kafka"]
fn a_replica_that_lost_records_leaves_their_segment_to_one_that_has_them() {
    for on_loss in ["stop", "continue"] {
        let mut cluster = Cluster::wired(2, None).with_table(1, &format!("--replicas 2 --upsert --on-loss {on_loss}"));
        cluster.write(0, 0..100);
        cluster.settled(0, 2);
        cluster.site.kafka().delete_records(90);
        cluster.restart(0);
        assert_eq!(sources(&cluster, 0, 2)[1], "uploaded");
        assert_eq!(fields(&cluster.site.json("table show t"), "rows lost"), json!([100, 0]));
        cluster.all_have(2, 0..100);
    }
}

#[test]
#[ignore = "needs Kafka"]
fn a_replica_does_not_leave_with_rows_that_only_it_has() {
    let mut cluster = Cluster::wired(1, None).with_table(1, "");
    cluster.write(0, 0..100);
    cluster.settled(0, 1);
    cluster.site.kafka().delete_records(90);
    cluster.add_node();
    cluster.wait_for_nodes(2);
    cluster.nodes[0].signal(Signal::TERM);
    wait_until("it to stop", || cluster.nodes[0].has_ended());
    assert_eq!(cluster.tally(1, json!({})), (tally_of(0..100), vec![1]));
}

#[test]
#[ignore = "needs Kafka"]
fn a_stop_stores_rows_whose_records_were_deleted_from_a_topic_with_no_limits() {
    let mut cluster = Cluster::wired(1, None);
    cluster.site.kafka().create("s", 1, &[("retention.ms", "-1")]);
    cluster.site.create_table("t --stream s", "n BIGINT").ok();
    cluster.write(0, 0..100);
    cluster.settled(0, 1);
    cluster.site.kafka().delete_records(90);
    cluster.nodes[0].signal(Signal::TERM);
    wait_until("it to stop", || cluster.nodes[0].has_ended());
    cluster.restart(0);
    cluster.all_have(1, 0..100);
}

#[test]
#[ignore = "needs Kafka and S3"]
fn a_seek_skips_nothing_and_counts_once_if_its_replica_stalls() {
    let cluster = Cluster::wired(3, Some(S3::start())).with_table(1, "--replicas 2");
    let [ahead, behind, router] = cluster.two_and_a_router();
    [behind, router].iter().for_each(|node| cluster.wires[*node].kafka.hold(RECORDS));
    cluster.write(0, 0..1000);
    cluster.wait_for_replica(router, ahead, |replica| replica["position"] == 1000);
    let upload = cluster.wires[ahead].s3.as_ref().unwrap();
    upload.hold(Hold::Requests("PUT "));
    let seek = cluster.site.start(&format!("table seek t --to 997 --format json {}", cluster.from(router)));
    wait_until("it to seal", || upload.state.holding.load(Relaxed) > 0);
    cluster.nodes[ahead].signal(Signal::STOP);
    // By now the seek has gone to the one that has read nothing.
    cluster.wait_until_it_sees(router, 2);
    cluster.wires.iter().for_each(|wires| wires.kafka.hold(Hold::Nothing));
    assert_eq!(fields(&seek.wait().ok().json_lines()[0], "from skipped"), json!([1000, 0]));
    assert_eq!(cluster.tally(router, json!({})).0, tally_of(0..1000));

    cluster.site.run(&format!("table pause t {}", cluster.from(router))).ok();
    cluster.site.run(&format!("table seek t --to 10 {}", cluster.from(router))).ok();
    upload.hold(Hold::Nothing);
    cluster.nodes[ahead].signal(Signal::CONT);
    cluster.wait_for_replica(router, ahead, |replica| replica["position"] == 10);
    wait_for_one_file_each(&cluster);
    assert_eq!(listed(&cluster.site, "segments", "start end state"), json!([[0, 10, "online"]]));
}

#[test]
#[ignore = "needs Kafka"]
fn a_copy_that_is_damaged_or_gone_is_fetched_again() {
    let mut cluster = Cluster::wired(1, None).with_table(1, "");
    cluster.write(0, 0..1000);
    cluster.site.run("table seal t").ok();
    let list = |folder: std::path::PathBuf| {
        std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
    };
    let copy = list(cluster.site.path("n0/copies")).flat_map(list).flat_map(list).next().unwrap();
    let mut bytes = std::fs::read(&copy).unwrap();
    bytes[100] ^= 1;
    std::fs::write(&copy, bytes).unwrap();
    cluster.restart(0);
    cluster.all_have(1, 0..1000);
    std::fs::remove_dir_all(copy.parent().unwrap()).unwrap();
    assert_eq!(cluster.site.rows("SELECT count(*) FROM t"), json!([[1000]]));
    std::fs::remove_file(&copy).unwrap();
    cluster.all_have(1, 0..1000);
}

#[test]
#[ignore = "needs S3"]
fn one_node_on_its_own_log_can_keep_its_files_in_s3() {
    let (s3, mut site) = (S3::start(), Site::without_server());
    let line = format!("--data data --store {S3_STORE} --listen {}:0", own_host());
    let doctor = |secret| {
        Process::start(
            s3.give_to(&mut site.command(&format!("doctor {}", &line[12..])), &s3.address)
                .env("AWS_SECRET_ACCESS_KEY", secret),
        )
        .wait()
    };
    assert!(doctor("weirgate-secret").ok().stdout.contains("can be written, read"));
    let refusal = doctor("wrong-secret").exits(1, "").stdout;
    assert!(
        refusal.contains("AWS_SECRET_ACCESS_KEY") && !refusal.contains("<Code>") && !refusal.contains("wrong-secret"),
        "{refusal}"
    );
    for has_table in [false, true] {
        site.kill_server();
        let _ = std::fs::remove_dir_all(site.path("data/copies"));
        let mut serve = std::process::Command::new(BINARY);
        serve.arg("serve").args(line.split(' ')).current_dir(site.path(""));
        site.address = Some(site.server.insert(Process::start(s3.give_to(&mut serve, &s3.address))).address());
        if !has_table {
            crate::tables::write_numbers(&site, "", 0..250);
            site.run("table create t --stream s").ok();
            site.run("table seal t").ok();
        }
        assert_eq!(
            (crate::tables::tally(&site), listed(&site, "segments", "file")),
            (tally_of(0..250), json!([s3.files()]))
        );
    }
}

#[test]
#[ignore = "needs Kafka and S3"]
fn a_store_that_does_not_answer_fails_a_seal() {
    let cluster = Cluster::wired(1, Some(S3::start())).with_table(12, "");
    (0..12).for_each(|partition| cluster.write(partition, 10 * partition as u32..10 * partition as u32 + 10));
    let store = cluster.wires[0].s3.as_ref().unwrap();
    store.hold(Hold::Requests("PUT "));
    cluster.site.run("table seal t").exits(1, "does not answer in time");
    store.hold(Hold::Nothing);
    cluster.site.run("table seal t").ok();
    assert_eq!(cluster.tally(0, json!({})).0, tally_of(0..120));
}

#[test]
#[ignore = "needs Kafka and S3"]
fn lag_tells_of_a_replica_that_fails_while_another_is_well() {
    let mut cluster = Cluster::wired(2, Some(S3::start())).with_table(1, "--replicas 1");
    cluster.write(0, 0..100);
    cluster.site.run("table seal t").ok();
    let (_, holder) = cluster.settled(0, 1).pop_first().unwrap();
    cluster.wires[1 - holder].s3.as_ref().unwrap().hold(Hold::Requests(".parquet"));
    cluster.site.run(&format!("table set t --replicas 2 {}", cluster.from(holder))).ok();
    wait_until("the lag to say so", || {
        let lag = cluster.site.json("lag s");
        lag["status"] == "retrying" && lag["reason"].as_str().unwrap().starts_with(&format!("on node n{}", 1 - holder))
    });
    cluster.nodes[1 - holder].kill();
    wait_until("it to be well", || cluster.site.json("lag s")["status"] == "ok");
}

#[test]
#[ignore = "needs Kafka"]
fn a_file_that_the_store_has_damaged_is_put_back_from_another_replica_s_copy() {
    let cluster = Cluster::wired(2, None).with_table(1, "--replicas 1");
    cluster.write(0, 0..100);
    cluster.site.run("table seal t").ok();
    cluster.site.kafka().delete_records(100);
    crate::tables::files(&cluster.site).iter().for_each(|file| std::fs::write(file, "damaged").unwrap());
    cluster.site.run("table set t --replicas 2").ok();
    cluster.all_have(2, 0..100);
}
