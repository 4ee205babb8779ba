//! Tables that start with another's rows, by `--from-table`. The old table is `t`, and the new one `u`.

use super::evolution::{columns_of, seal_and_truncate};
use super::*;

fn tally_of_copy(site: &Site) -> Value {
    site.rows("SELECT count(*), count(DISTINCT n), sum(n) FROM u")[0].take()
}

#[test]
pub fn a_copy_has_the_rows_that_the_stream_has_lost_and_reads_on_with_no_gap_or_repeat() {
    let mut site = site_with_table(3, "--segment-rows 100", "n BIGINT");
    write_numbers(&site, "", 0..1000);
    seal_and_truncate(&site);
    write_numbers(&site, "", 1000..1100);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for start in (1100..2000).step_by(50) {
                write_numbers(&site, "", start..start + 50);
            }
        });
        site.run("table create u --from-table t").ok();
    });
    assert_eq!(tally_of_copy(&site), tally_of(0..2000));
    let rows_of = |table: &str| site.rows(&format!("SELECT n, _key, _partition, _offset FROM {table} ORDER BY n"));
    assert_eq!(rows_of("u"), rows_of("t"));

    site.run("table delete t --yes").ok();
    site.restart_server();
    write_numbers(&site, "", 2000..2100);
    assert_eq!(tally_of_copy(&site), tally_of(0..2100));
}

#[test]
pub fn an_upsert_copy_of_an_append_table_follows_its_tombstones() {
    let mut site = site_with_table(2, "", "n BIGINT");
    write_numbers(&site, "", 0..1010);
    write_records(&site, "", &[("7", None, 1), ("20", Some("null"), 1)]);
    assert_eq!(site.json("table rejects t --dismiss")["dismissed"], 2);
    write_records(&site, "", &[("21", None, 1), ("22", None, 1), ("22", Some(r#"{"n":2022}"#), 1)]);
    seal_and_truncate(&site);
    site.run("table create u --from-table t --upsert").ok();
    write_records(&site, "", &[("23", None, 1)]);

    let latest = (10..1010).filter(|number| ![1007, 20, 21, 22, 23].contains(number)).chain([2022]);
    assert_eq!(tally_of_copy(&site), tally_of(latest.clone()));
    site.restart_server();
    assert_eq!(tally_of_copy(&site), tally_of(latest));
    assert_eq!(site.run("table rejects u --format json").ok().stdout, "");
    site.run("get u 7").exits(1, r#"no row with the key "7""#);
}

#[test]
fn a_copy_of_a_merged_upsert_table_keeps_its_deletes_and_refuses_the_same_seeks() {
    let site = site_with_table(1, "--upsert --segment-rows 500", "n BIGINT");
    write_numbers(&site, "", 0..10_000);
    write_records(&site, "", &[("7", None, 1)]);
    site.run("table seal t").ok();
    let stored_rows = || {
        listed(&site, "segments", "rows").as_array().unwrap().iter().map(|rows| rows[0].as_u64().unwrap()).sum::<u64>()
    };
    wait_until("merges to drop rows", || stored_rows() < 10_000);
    site.run("table create u --from-table t --primary-key n").exits(2, "leave out --primary-key");
    site.run("table create u --from-table t").ok();
    site.run("table seek u --to 500 --dry-run").exits(1, "or to start");

    site.run("stream truncate s").ok();
    write_numbers(&site, "", 10_000..10_005);
    assert_eq!(tally_of_copy(&site), tally_of((9005..10_005).filter(|number| *number != 9007)));
}

#[test]
fn a_copy_with_declared_columns_converts_the_rows_and_takes_back_the_rejects() {
    let site = site_with_table(1, "", "id BIGINT, total DOUBLE, note TEXT");
    let values = [r#"{"id":1,"total":2.5,"note":"a"}"#, r#"{"id":"x","total":0.1,"extra":true}"#];
    write_records(&site, "", &values.map(|value| ("k", Some(value), 1)));
    seal_and_truncate(&site);
    let columns = "total DECIMAL(12,2), id TEXT, extra BOOLEAN";
    site.create_table("u --from-table t", columns).ok();
    assert_eq!(columns_of(&site, "u"), columns);
    assert_eq!(site.rows("SELECT * FROM u ORDER BY _offset"), json!([[2.5, "1", null], [0.1, "x", true]]));
    assert_eq!(listed(&site, "rejects", "offset"), json!([[1]]), "the old table is as it was");
}

#[test]
fn a_copy_has_the_settings_of_the_old_table_unless_it_is_given_others() {
    let site = site_with_table(1, "--segment-rows 7 --on-loss continue --max-age 3d --evolve true", "n BIGINT");
    site.run("table create u --from-table t").ok();
    assert_eq!(site.json("table show u")["settings"], site.json("table show t")["settings"]);
    site.create_table("v --from-table t --upsert --segment-rows 9", "n TEXT").ok();
    let settings = site.json("table show v")["settings"].take();
    assert_eq!(fields(&settings, "segment_rows on_loss evolve"), json!([9, "continue", false]));
}

#[test]
pub fn a_copy_that_fails_leaves_no_table_and_no_file() {
    let site = site_with_table(1, "", "n DOUBLE, id TEXT");
    for value in [r#"{"n":1,"id":"a"}"#, r#"{"n":2.5}"#] {
        write_records(&site, "", &[("k", Some(value), 1)]);
        site.run("table seal t").ok();
    }
    let file_count = files(&site).len();
    site.create_table("u --from-table t", "n BIGINT").exits(2, "n: 2.5 does not fit BIGINT");
    site.run("table create u --from-table t --upsert --primary-key id").exits(2, "the row of offset 1 has no id");
    site.run("table create u --from-table t --from end").exits(2, "--from");
    site.run("stream create other").ok();
    site.run("table create u --from-table t --stream other").exits(2, "leave out --stream");
    assert_eq!(site.run("table list --format json").ok().json_lines().len(), 1);
    wait_until("the copied files to be deleted", || files(&site).len() == file_count);

    site.run("table create u --from-table t").ok();
    assert_eq!(site.rows("SELECT sum(n) FROM u"), json!([[3.5]]));
}
