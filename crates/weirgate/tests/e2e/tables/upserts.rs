use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::*;

#[test]
pub fn steady_count() {
    let (site, is_done) = (site_with_table(2, "--upsert --segment-rows 500", "n BIGINT"), AtomicBool::new(false));
    write_numbers(&site, "", 0..1000);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _however_it_ends = SetOnDrop(&is_done);
            (1..40).for_each(|round| drop(write_numbers(&site, "", round * 700 + 300..round * 700 + 1000)));
        });
        while !is_done.load(Relaxed) {
            assert_eq!(
                site.rows_with("SELECT count(*), count(DISTINCT _key) FROM t", "--staleness any"),
                json!([[1000, 1000]])
            );
            let (status, body) = site.http("GET /v1/tables/t/rows/7?staleness=any", "");
            assert!(status == 200 && body.contains("7},"), "{body}");
            assert_eq!(site.rows_with("SELECT count(*) FROM t WHERE _key = '7'", "--staleness any"), json!([[1]]));
        }
    });
    assert_eq!(tally(&site), tally_of(27_300..28_300));
    site.run("table seal t").ok();
    let stored = || {
        listed(&site, "segments", "rows").as_array().unwrap().iter().map(|rows| rows[0].as_u64().unwrap()).sum::<u64>()
    };
    wait_until("merges to drop most rows", || stored() < 12_000);
}

#[test]
pub fn deleted_stays_deleted() {
    let mut site = site_with_table(1, "--upsert", "n BIGINT");
    write_numbers(&site, "", 0..1000);
    site.run("table seal t").ok();
    write_records(&site, "", &[("7", None, 1), ("8", Some(""), 1), ("9", Some("\n"), 1)]);
    // These are merged with the delete, and the first segment is too large to be.
    for number in 1100..1108 {
        site.run("table seal t").ok();
        write_numbers(&site, "", number..number + 1);
    }
    let merged = json!([[0, "online"], [1000, "online"], [1010, "consuming"]]);
    wait_until("the merge", || listed(&site, "segments", "start state") == merged);
    at_every_stage(&mut site, |site| {
        // Each stage has one more replica, which reads only the files.
        let replicas = site.json("table show t")["settings"]["replicas"].as_u64().unwrap();
        site.run(&format!("table set t --replicas {}", replicas + 1)).ok();
        (0..4 * site.others.len()).for_each(|_| assert_eq!(site.rows("SELECT * FROM t WHERE _key = '7'"), json!([])));
        assert_eq!(
            site.run("get t 6 7 10 --format json").exits(1, r#"no row with the key "7""#).json_lines(),
            [json!({"n": 6}), json!({"n": 10})]
        );
        site.run("get t 8").exits(1, "at offset 1001 of partition 0, did not fit");
        assert_eq!(site.rows("SELECT count(*) FROM t"), json!([[999]]));
        let (status, body) = site.http("GET /v1/tables/t/rows/7", "");
        assert_eq!((status, &serde_json::from_str::<Value>(&body).unwrap()["freshness"]["lag"]), (404, &json!(0)));
    });
}

#[test]
pub fn a_primary_key_and_a_version_decide_across_partitions_and_filters_come_after() {
    let mut site =
        site_with_table(2, "--upsert --primary-key name,year --version-column v", "name TEXT, year INT, v BIGINT");
    let row = |name: &str, version: Value| json!({"name": name, "year": 2005, "v": version}).to_string();
    let [high, low, gone, none] =
        [row("a,b", json!(5)), row("a,b", json!(4)), row("c", json!(9)), row("d", Value::Null)];
    write_records(
        &site,
        "--partition 0",
        &[("x", Some(&high), 1), ("y", Some(&low), 2), ("z", Some(&gone), 3), ("w", Some(&none), 3)],
    );
    write_records(&site, "--partition 1", &[("x", Some(&low), 9), ("c,2005", None, 3), ("c", None, 3)]);
    at_every_stage(&mut site, |site| {
        assert_eq!(
            [site.rows("SELECT * FROM t"), site.rows("SELECT * FROM t WHERE v = 4")],
            [json!([["a,b", 2005, 5]]), json!([])]
        );
        let found = site.run(r#"get t "a,b",2005 {"year":2005,"name":"a,b"} --format json"#).ok().stdout;
        assert_eq!(found, format!("{high}\n{high}\n"));
        assert_eq!(listed(site, "rejects", "partition offset"), json!([[0, 3], [1, 2]]));
    });
    site.run("get t c").exits(2, "name and year");
}

#[test]
pub fn a_seek_back_uncovers_older_rows_unless_a_merge_has_dropped_them() {
    let site = site_with_table(1, "--upsert", "n BIGINT");
    write_numbers(&site, "", 0..2000);
    site.run("table pause t").ok();
    site.run("table seek t --to 1500").ok();
    assert_eq!(site.rows_with("SELECT count(*), min(n), max(n) FROM t", "--staleness any"), json!([[1000, 500, 1499]]));
    site.run("table resume t").ok();
    write_numbers(&site, "", 2000..10_000);
    site.run("table seal t").ok();
    site.run("table seek t --to 5000 --dry-run").exits(1, "seek to 10000 or later, or to start");
    site.run("table seek t --to start").ok();
    assert_eq!(tally(&site), tally_of(9000..10_000));
    // The start is no way to rebuild once the table has rows from before it.
    site.run("table seal t").ok();
    site.run("cursor set s c 5000").ok();
    site.run("stream truncate s").ok();
    site.run("table seek t --to start").exits(1, "or make a new table");
}
