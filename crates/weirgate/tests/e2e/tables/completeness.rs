//! An answer is complete only if every record up to its mark is in it.

use super::*;

fn metric(site: &Site, name: &str) -> String {
    let (_, page) = site.http("GET /metrics", "");
    let line = page.lines().find(|line| line.starts_with(&format!("weirgate_{name}{{"))).expect(name);
    line.rsplit(' ').next().unwrap().into()
}

#[test]
pub fn a_reject_shows_everywhere_until_it_is_dismissed() {
    let mut site = site_with_table(1, "", "n BIGINT");
    site.feed("produce s", r#"[{"n":1},{"n":"many"},{"n":2}]"#).ok();
    at_every_stage(&mut site, |site| {
        let answer = site.sql("SELECT sum(n) FROM t", "").exits(0, "INCOMPLETE as of").exits(0, "1 record did not fit");
        assert!(!answer.stderr.contains("complete"), "{}", answer.stderr);
        assert_eq!(fields(&freshness(site), "complete rejected missing"), json!([false, 1, 0]));
        let lag = site.json("lag s");
        assert!(lag["rejected"] == 1 && lag["reason"].as_str().unwrap().contains("table rejects t"), "{lag}");
    });
    if site.others.is_empty() {
        assert_eq!(metric(&site, "table_rejected_records"), "1");
    }
    site.feed("produce s", r#"{"n":"more"}"#).ok();
    assert_eq!(listed(&site, "rejects", "offset"), json!([[1], [3]]));
    assert_eq!(site.json("table rejects t --dismiss")["dismissed"], 2);
    at_every_stage(&mut site, |site| {
        (0..=2 * site.others.len())
            .for_each(|_| assert_eq!(fields(&freshness(site), "complete rejected"), json!([true, 0])));
        assert_eq!(listed(site, "rejects", "offset"), json!([]));
    });
    site.feed("produce s", r#"{"n":"again"}"#).ok();
    assert_eq!(listed(&site, "rejects", "offset"), json!([[4]]));
    site.run("table seek t --to start").ok();
    assert_eq!(freshness(&site)["rejected"], 3, "what is read again is rejected again");
}

#[test]
pub fn a_lookup_fails_while_the_newest_record_of_its_key_is_a_reject() {
    for flags in ["--upsert", "--upsert --primary-key id"] {
        let mut site = site_with_table(1, flags, "id TEXT, n BIGINT");
        let write = |site: &Site, id: &str, n: Value| {
            site.feed("produce s --key-field id", json!({"id": id, "n": n}).to_string()).ok();
        };
        for (id, n) in
            [("a", json!(1)), ("b", json!(2)), ("a", json!("cancelled")), ("c", json!("ten")), ("c", json!(20))]
        {
            write(&site, id, n);
        }
        at_every_stage(&mut site, |site| {
            site.run("get t a").exits(1, r#"key "a", at offset 2 of partition 0, did not fit"#);
            let (status, body) = site.http("GET /v1/tables/t/rows/a", "");
            assert!(status == 409 && body.contains("REJECTED"), "{body}");
            assert_eq!([site.json("get t b")["n"].take(), site.json("get t c")["n"].take()], [2, 20]);
        });
        write(&site, "a", json!(3));
        write(&site, "b", json!("lost"));
        assert_eq!(site.json("get t a")["n"], 3);
        site.run("get t b").exits(1, "did not fit");
        site.run("table rejects t --dismiss").ok();
        assert_eq!(site.json("get t b")["n"], 2);
    }
}

#[test]
pub fn a_table_can_stop_at_a_reject_until_that_is_dismissed() {
    let mut site = site_with_table(1, "--on-reject stop", "n BIGINT");
    site.feed("produce s", r#"[{"n":0},{"n":"x"},{"n":1},{"n":"y"},{"n":2}]"#).ok();
    for (offset, rows) in [(1, 1), (3, 2)] {
        wait_until("it to stop", || fields(&site.json("lag s"), "status position") == json!(["stopped", offset]));
        site.sql("SELECT * FROM t", "--wait 300ms").exits(4, &format!("the record at offset {offset} does not fit"));
        assert_eq!(site.rows_with("SELECT count(*) FROM t", "--staleness any"), json!([[rows]]));
        assert_eq!(listed(&site, "rejects", "offset"), json!([[offset]]));
        assert_eq!(site.json("table rejects t --dismiss")["dismissed"], 1);
        site.restart_server();
    }
    assert_eq!((tally(&site), freshness(&site)["complete"].take()), (tally_of(0..3), json!(true)));
}

#[test]
fn a_delete_is_understood_as_programs_write_it_or_is_a_reject() {
    let mut site = site_with_table(1, "--upsert --primary-key id", "id TEXT");
    let rows = ["u1", "u2", "u3", "u4", "u5"].map(|id| json!({"id": id}).to_string());
    write_records(&site, "", &Vec::from_iter(rows.iter().map(|row| ("", Some(&**row), 1))));
    let deletes = [(r#""u1""#, None), ("u2", Some("null")), (r#"{"id":"u3"}"#, None), (r#"{"user":"u4"}"#, None)];
    write_records(&site, "", &deletes.map(|(key, value)| (key, value, 1)));
    at_every_stage(&mut site, |site| {
        assert_eq!(site.rows("SELECT id FROM t ORDER BY id"), json!([["u4"], ["u5"]]));
        assert_eq!(listed(site, "rejects", "offset"), json!([[8]]));
    });
}

#[test]
fn a_loss_stops_a_new_table_and_no_answer_with_one_is_complete() {
    if is_on_kafka() {
        return;
    }
    let site = site_with_table(1, "", "n BIGINT");
    site.create_table("lax --stream s --on-loss continue", "n BIGINT").ok();
    ["t", "lax"].iter().for_each(|table| drop(site.run(&format!("table pause {table}")).ok()));
    write_numbers(&site, "", 0..100);
    site.run("stream set s --max-age 1ms").ok();
    wait_until("the records to go", || site.partition()["start"] == 100);
    site.run("stream set s --max-age unlimited").ok();
    write_numbers(&site, "", 100..110);
    ["t", "lax"].iter().for_each(|table| drop(site.run(&format!("table resume {table}")).ok()));
    assert_eq!(fields(&site.json("table show lax"), "rows lost"), json!([10, 100]));
    site.sql("SELECT * FROM lax", "").exits(0, "INCOMPLETE").exits(0, "100 offsets lost or skipped");
    let ask = || site.sql("SELECT * FROM t", "--wait 300ms").exits(4, "");
    wait_until("the loss to be named", || ask().stderr.contains("100 offsets were lost"));
    ask().exits(4, "table seek t --to start");
    site.run("table seek t --to start").ok();
    assert_eq!(
        (tally(&site), fields(&freshness(&site), "complete missing")),
        (tally_of(100..110), json!([false, 100]))
    );
}

#[test]
fn a_table_that_began_after_a_truncation_says_so_and_joins_an_alias_only_by_force() {
    let site = site_with_table(1, "", "n BIGINT");
    write_numbers(&site, "", 0..1000);
    site.run("table seal t").ok();
    site.run("stream truncate s").ok();
    write_numbers(&site, "", 1000..1100);
    site.run("table create v2 --stream s").exits(0, "lacks offsets 0 to 999 of partition 0");
    for alias in ["both t v2", "t v2"] {
        site.run(&format!("table alias {alias}")).exits(1, "table v2 lacks offsets 0 to 999").exits(1, "--force");
    }
    site.run("table alias both t v2 --force").ok();
    site.run("table alias both t=10 v2").ok();
    site.run("table alias v2 t").ok();
}

#[test]
fn a_table_whose_columns_match_no_field_says_so() {
    let mut site = site_with_table(1, "", "id BIGINT");
    site.feed("produce s", r#"[{"ID":1},{"ID":2}]"#).ok();
    at_every_stage(&mut site, |site| {
        site.rows("SELECT * FROM t");
        let lag = site.json("lag s");
        assert!(
            lag["status"] == "unmatched" && lag["reason"].as_str().unwrap().contains("no field of 2 records"),
            "{lag}"
        );
    });
}

#[test]
fn rejects_are_dismissed_with_no_server() {
    for flags in ["", "--on-reject stop"] {
        let site = Site::without_server();
        site.feed("produce s", r#"[{"n":0},{"n":"x"},{"n":1}]"#).ok();
        site.create_table(&format!("t --stream s {flags}"), "n BIGINT").ok();
        assert_eq!(site.json("table rejects t --dismiss")["dismissed"], 1);
        site.sql("SELECT * FROM t", "").exits(0, "2 rows; complete");
    }
}
