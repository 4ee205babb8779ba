//! What happens while the registry does not answer.

use serde_json::json;

use super::*;

const COMPLAINT: &str = "did not answer in time";

#[test]
#[ignore = "needs a registry"]
fn everything_waits_for_the_registry_and_loses_nothing() {
    let registry = Registry::shared();
    let (proxy, url) = registry.behind_proxy();
    let site = site_with_registry(&url);
    registry.write(&site, "s", "step");
    site.run("table create s").ok();
    // One group needs the keys' schemas to order its records. Only the pool of the other needs any schema.
    site.run("group create s g --from start --attempts 1").ok();
    site.run("group create s unordered --from start --attempts 1 --order none").ok();

    proxy.hold(Hold::All);
    registry.write(&site, "s", "wider step");
    registry.write(&site, "s", "keyed steps");
    let report = "jq -c --unbuffered '{ack: .id, output: [.offset, .attempt]}'";
    let pools = ["g", "unordered --decode"].map(|group| site.work(&format!("s --drain --group {group}"), report));
    let reader = site.start("consume s --drain --decode");

    for process in pools.iter().chain([&reader]) {
        wait_until("a warning of the registry", || process.stderr().contains(COMPLAINT));
    }
    site.wait_for_status("the group to say why it waits", |status| {
        status["partitions"].to_string().contains(COMPLAINT)
    });
    wait_until("the table to say why it waits", || site.run("table show s").ok().stdout.contains(COMPLAINT));
    site.sql("SELECT * FROM s", "--wait 100ms").exits(4, "not fresh enough");

    proxy.hold(Hold::Nothing);
    for pool in pools {
        let mut runs = pool.wait().ok().json_lines();
        runs.sort_by_key(|run| run[0].as_u64());
        assert_eq!(runs, Vec::from_iter((0..6).map(|offset| json!([offset, 1]))));
    }
    let steps = [0, 1, 0, 1, 2, 3];
    assert_eq!(Vec::from_iter(reader.wait().ok().json_lines().iter().map(|value| &value["n"])), steps);
    assert_eq!(site.rows_with("SELECT n FROM s ORDER BY _offset", "--wait 1m"), json!(steps.map(|n| [n])));
    assert_eq!(site.json("table show s")["rejects"], 0);
}

#[test]
#[ignore = "needs a registry"]
fn a_restarted_node_reads_by_the_schemas_that_its_tables_kept() {
    let registry = Registry::shared();
    let (proxy, url) = registry.behind_proxy();
    let mut site = site_with_registry(&url);
    let tables = [("avro", "avro", ""), ("protobuf", "protobuf", ""), ("s", "keyed steps", "--upsert")];
    for (table, sample, flags) in tables {
        registry.write(&site, table, sample);
        site.run(&format!("table create {table} {flags}")).ok();
        site.sql(&format!("SELECT * FROM {table}"), "").ok();
    }

    drop(proxy);
    site.restart_server();
    for (table, sample, _) in tables {
        registry.write(&site, table, sample);
    }
    for table in ["avro", "protobuf"] {
        let totals = site.rows_with(&format!("SELECT total.cents FROM {table}"), "--wait 1m");
        assert_eq!(totals, json!([[-1234], [-1234]]));
    }
    assert_eq!(site.rows_with("SELECT _offset, n FROM s ORDER BY n", "--wait 1m"), json!([[6, 2], [7, 3]]));
    assert_eq!(site.json("get s 7"), json!({"n": 2}));
}
