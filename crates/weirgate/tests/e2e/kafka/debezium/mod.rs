//! Copies of PostgreSQL's tables, through real Debezium. Each copy is named after the schema of its source, `items`.

pub(super) mod partners;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use self::partners::{Database, Script, avro_settings};
use crate::harness::*;

/// These are the copies, each with its topic's partitions. Only `several` has all of Debezium's defaults.
const COPIES: [(&str, i32); 3] = [("one", 1), ("several", 4), ("avro", 3)];
/// A copy may take this long to become what it should be.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(90);

const ADD_COLUMNS: &str = "
    ALTER TABLE items ADD note text, ADD rank integer NOT NULL DEFAULT 7, ADD fee numeric(6,2) NOT NULL DEFAULT 1.5;
    UPDATE items SET note = some_text(), rank = id WHERE id % 3 = 0;";
const WIDEN_COLUMNS: &str = "
    ALTER TABLE items ALTER whole TYPE bigint, ALTER price TYPE numeric(16,4), ALTER coarse TYPE timestamp;
    UPDATE items SET whole = 5000000000 + id, price = 123456789012.3456, coarse = some_time() WHERE id % 4 = 0;";
/// Debezium's output does not tell rows 101, 102, 104 and 106, and no column holds the date of row 107.
const UNTOLD_CHANGES: &str = "
    ALTER TABLE items ALTER readings SET STORAGE EXTERNAL, ALTER shorts SET STORAGE EXTERNAL;
    INSERT INTO items (id, touches, shorts) VALUES (101, 0, array_fill(1, '{2000}'));
    INSERT INTO items (id, touches, readings) SELECT id, 0, array_fill(1.5, '{400}')
        FROM unnest('{102,103,105}'::int[]) id;
    UPDATE items SET touches = 1 WHERE id IN (101, 102, 105);
    UPDATE items SET touches = 2 WHERE id = 102;
    UPDATE items SET id = id + 1 WHERE id IN (103, 105);
    INSERT INTO items (id, touches, day) VALUES (107, 0, 'infinity');";
const UNTOLD_ROWS: [u32; 5] = [101, 102, 104, 106, 107];
const TELL_ALL: &str = "
    ALTER TABLE items REPLICA IDENTITY FULL;
    UPDATE items SET day = NULL WHERE id > 100;";

/// A cluster that copies a database. The database comes first, so that Debezium stops before its Kafka is given back.
struct Copying {
    database: Database,
    cluster: Cluster,
    _registry: Script,
}

fn topic_of(copy: &str) -> String {
    format!("db_{copy}.{copy}.items")
}

/// Waits until `look` finds nothing wrong, and otherwise fails with what it last found.
fn wait_until_right(what: &str, mut look: impl FnMut() -> Result<(), String>) {
    let started = Instant::now();
    wait_until(what, || {
        let Err(wrong) = look() else { return true };
        assert!(started.elapsed() < CATCH_UP_LIMIT, "gave up waiting for {what}: {wrong:.3000}");
        false
    });
}

impl Copying {
    fn start() -> Self {
        let kafka = Kafka::shared();
        let mut registry = Script::start("registry", &["--host", &own_host()]);
        let database = Database::start(&kafka);
        let registry_url = registry.wait_until_ready();
        database.run("public", include_str!("compare.sql"));
        for (copy, partitions) in COPIES {
            kafka.create(&topic_of(copy), partitions, &[]);
            database.run(copy, &format!("CREATE SCHEMA {copy};\n{}", include_str!("workload.sql")));
            let mut settings = if copy == "avro" { avro_settings(&registry_url) } else { json!({}) };
            if copy != "several" {
                settings["skipped.operations"] = "none".into();
            }
            database.connect(copy, settings);
        }
        let cluster = Cluster::start(kafka, 3, &format!(" --store store --schema-registry {registry_url}"));
        for (copy, partitions) in COPIES {
            let topic = topic_of(copy);
            wait_until("the snapshot", || cluster.site.kafka().ends(&topic, 0..partitions).iter().any(|end| *end > 0));
            cluster.site.run(&format!("table create {copy} --stream {topic} --replicas 2 --segment-rows 40")).ok();
        }
        Self { database, cluster, _registry: registry }
    }

    fn change_all(&self, statements: &str) {
        for (copy, _) in COPIES {
            self.database.run(copy, statements);
        }
    }

    /// Queries a copy. Returns the node that answered, and a line for each cell in which it differs from PostgreSQL.
    /// Each line begins with its row's key.
    fn differences(&self, copy: &str) -> Result<(String, String), String> {
        let answer = self.cluster.site.sql(&format!("SELECT * FROM {copy}"), "--format json");
        if answer.code != Some(0) {
            return Err(answer.stderr);
        }
        let freshness: Value = serde_json::from_str(answer.stderr.lines().last().unwrap()).unwrap();
        let rows = Vec::from_iter(answer.stdout.lines()).join(",");
        let lines = self.database.run(copy, &format!("SELECT * FROM differences($rows$[{rows}]$rows$)"));
        Ok((freshness["nodes"][0].as_str().unwrap().into(), lines))
    }

    fn replicas(&self, copy: &str) -> Result<BTreeSet<String>, String> {
        let listed = self.cluster.site.run(&format!("table replicas {copy} --format json")).json_lines();
        let nodes = BTreeSet::from_iter(listed.iter().filter_map(|replica| replica["node"].as_str().map(String::from)));
        if nodes.len() == 2 { Ok(nodes) } else { Err(format!("its replicas are {listed:?}")) }
    }

    /// Waits until both replicas equal PostgreSQL, but for the rows of `rejected`, whose lookups must fail.
    fn wait_until_equal(&self, copy: &str, rejected: &[u32]) {
        let site = &self.cluster.site;
        let is_rejected = |line: &str| rejected.iter().any(|key| line.starts_with(&format!("{key}|")));
        // Each query goes to a replica that is drawn at random.
        let mut equal_nodes = BTreeSet::new();
        wait_until_right(&format!("table {copy} to equal its source"), || {
            let (node, differences) = self.differences(copy)?;
            if !differences.lines().all(is_rejected) {
                equal_nodes.clear();
                return Err(format!("on {node}:\n{differences}\nThe rejects are {:?}", self.reasons(copy)));
            }
            equal_nodes.insert(node);
            if !self.replicas(copy)?.is_subset(&equal_nodes) {
                return Err(format!("only {equal_nodes:?} have answered rightly"));
            }
            for key in rejected {
                let lookup = site.run(&format!("get {copy} {key}"));
                if lookup.code == Some(0) || !lookup.stderr.contains("did not fit") {
                    return Err(format!("row {key} is not shown as rejected: {lookup:?}"));
                }
            }
            Ok(())
        });
    }

    fn reasons(&self, copy: &str) -> Vec<Value> {
        let rejects = self.cluster.site.run(&format!("table rejects {copy} --format json")).ok().json_lines();
        Vec::from_iter(rejects.iter().map(|reject| fields(reject, "partition offset reason")))
    }
}

#[test]
#[ignore = "needs Kafka"]
fn a_copy_equals_postgres_on_both_replicas_though_nodes_are_killed() {
    let mut copying = Copying::start();
    for (round, alteration) in ["", ADD_COLUMNS, WIDEN_COLUMNS, ""].into_iter().enumerate() {
        copying.change_all(&format!("CALL work(0.{round}1, 50); {alteration}"));
        let node = round % 3;
        copying.cluster.nodes[node].kill();
        if round == 1 {
            copying.database.run("one", "BEGIN; DELETE FROM items WHERE id < 9; TRUNCATE items; COMMIT;");
        }
        copying.change_all(&format!("CALL work(0.{round}2, 30);"));
        copying.cluster.restart(node);
        for (copy, _) in COPIES {
            copying.wait_until_equal(copy, &[]);
            assert_eq!(copying.reasons(copy), [] as [Value; 0], "{copy}");
        }
    }

    copying.change_all(UNTOLD_CHANGES);
    for (copy, _) in COPIES {
        copying.wait_until_equal(copy, &UNTOLD_ROWS);
    }
    copying.change_all(TELL_ALL);
    for (copy, _) in COPIES {
        copying.wait_until_equal(copy, &[]);
    }

    copying.database.run("avro", "TRUNCATE items");
    wait_until("a table of several partitions to stop at a truncate", || {
        let answer = copying.cluster.site.sql("SELECT count(*) FROM avro", "--wait 1s");
        answer.code == Some(4) && answer.stderr.contains("the source table was truncated")
    });
}

#[test]
#[ignore = "needs Kafka"]
fn the_manual_makes_a_live_copy_of_a_postgres_table() {
    let site = Site::with_server();
    let database = Database::start(site.kafka());
    let mut page = std::fs::read_to_string(project_root().join("docs/debezium.md")).unwrap();
    for address in ["PGHOST=127.0.0.1", "127.0.0.1:8083", r#""127.0.0.1""#] {
        page = page.replace(address, &address.replace("127.0.0.1", &database.host));
    }
    site.write("debezium.md", page);
    assert!(crate::docs::run_page(&site, &site.path("debezium.md"), &path_with_weirgate(), &[]) >= 3);
    let expected = json!([[1, "amy", 15.25, "none"], [3, "cy", 7.25, "SPRING"]]);
    wait_until("the copy to have the changes", || site.rows("SELECT * FROM orders ORDER BY id") == expected);
}
