use std::sync::atomic::AtomicBool;

use super::*;

#[test]
#[ignore = "needs Kafka"]
fn replicas_follow_the_nodes_and_partitions_with_no_downtime_and_move_little() {
    let mut cluster = Cluster::wired(2, None).with_table(12, "--segment-rows 80");
    (0..12).for_each(|partition| cluster.write(partition, 100 * partition as u32..100 * partition as u32 + 100));
    cluster.site.run("table seal t").ok();
    let (router, is_done) = (cluster.addresses[0].clone(), AtomicBool::new(false));
    let copies = |cluster: &Cluster, node: usize| {
        let list = |folder: std::path::PathBuf| {
            std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
        };
        list(cluster.site.path(&format!("n{node}/copies"))).flat_map(list).flat_map(list).count()
    };
    std::thread::scope(|scope| {
        let asking = scope.spawn(|| {
            while !is_done.load(Relaxed) {
                let body = http(&router, "POST /v1/sql", json!({"sql": "SELECT sum(n) AS n FROM t"}).to_string()).1;
                assert!(body.contains(r#"[{"n":719400}]"#), "{body}");
            }
        });
        let _however_it_ends = SetOnDrop(&is_done);
        let two = cluster.settled(0, 12);
        cluster.add_node();
        cluster.wait_for_nodes(3);
        let three = cluster.settled(0, 12);
        assert!(three.difference(&two).all(|(_, node)| *node == 2), "{two:?} {three:?}");
        let held = |node| three.iter().filter(|(_, holder)| *holder == node).count();
        wait_until("copies to follow", || (0..3).all(|node| copies(&cluster, node) == 2 * held(node)));

        cluster.site.run("table set t --replicas 2").ok();
        assert!(cluster.settled(0, 24).is_superset(&three));
        cluster.site.run("table set t --replicas 9").ok();
        cluster.settled(0, 36);
        cluster.site.run("table set t --replicas 1").ok();
        cluster.site.kafka().grow("s", 14);
        let grown = cluster.settled(0, 14);
        assert!(grown.is_superset(&three));

        cluster.nodes[1].signal(Signal::TERM);
        wait_until("it to stop", || cluster.nodes[1].has_ended());
        let heard: BTreeSet<_> = cluster
            .replicas(0)
            .into_iter()
            .filter(|replica| replica["position"].is_u64())
            .map(|replica| replica["partition"].as_u64())
            .collect();
        assert_eq!(heard.len(), 14, "it stopped before the others served");
        assert!(grown.difference(&cluster.settled(0, 14)).all(|(_, node)| *node == 1));
        is_done.store(true, Relaxed);
        asking.join().unwrap();
    });
}

#[test]
#[ignore = "needs Kafka"]
fn a_node_without_the_store_routes_and_holds_nothing() {
    let mut site = Site::beside(Kafka::shared()).serving();
    crate::tables::write_numbers(&site, "", 0..250);
    site.run("table create t --stream s").exits(1, "--store");
    site.flags += " --store store";
    site.add_node();
    let holder = site.others[0].address();
    site.run("table create t --stream s --replicas 3").exits(0, "it has 1 replica until more nodes");
    site.flags += "-of-its-own";
    site.add_node();
    wait_until("it to say so", || site.others[1].stderr().contains("is not the store that has the tables' files"));
    assert!(site.run(&format!("doctor {}", site.flags)).exits(1, "").stdout.contains("all nodes must share"));
    let stores = site.run("nodes --format json").json_lines().into_iter().filter(|node| node["has_store"] == true);
    assert_eq!(Vec::from_iter(stores.map(|node| node["node"].clone())), [json!(holder)]);
    Process::start(site.command("table set t --add-columns").arg("m BIGINT")).wait().ok();
    site.feed("produce s", r#"[{"n":250,"m":1}, {"n":"x"}]"#).ok();
    assert_eq!(site.rows("SELECT count(*), count(m) FROM t"), json!([[251, 1]]));
    assert_eq!(listed(&site, "rejects", "offset"), json!([[251]]));
    assert_eq!(listed(&site, "replicas", "node"), json!([[holder]]));
    site.others.clear();
    wait_until("it to say so", || site.sql(TALLY, "--wait 0s").stderr.contains("no live node has the store"));
    assert_eq!(fields(&site.json("lag s"), "kind status lag"), json!(["table", "unknown", null]));
    site.run("table replicas t").exits(1, "no node has it");
    site.run("table delete t --yes").ok();
}

#[test]
#[ignore = "needs Kafka"]
fn of_two_stores_that_are_not_shared_one_is_used() {
    let mut site = Site::with_server();
    site.flags += "-of-its-own";
    site.add_node();
    crate::tables::write_numbers(&site, "", 0..250);
    let second = site.others[0].address();
    site.run(&format!("table create t --stream s --replicas 2 --server {second}")).ok();
    assert_eq!(crate::tables::tally(&site), tally_of(0..250));
}
