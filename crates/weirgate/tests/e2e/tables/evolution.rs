//! Tables whose columns change: by themselves as the records need, and by `table set`.

use super::*;

/// Writes JSON records with no key to stream `s`.
pub fn write_lines(site: &Site, lines: &[&str]) {
    site.feed("produce s", lines.join("\n")).ok();
}

/// Returns a table's columns as `--columns` would declare them.
pub fn columns_of(site: &Site, table: &str) -> String {
    let shown = site.json(&format!("table show {table}"));
    let declare = |column: &Value| format!("{} {}", column["name"].as_str().unwrap(), column["type"].as_str().unwrap());
    Vec::from_iter(shown["columns"].as_array().unwrap().iter().map(declare)).join(", ")
}

/// Stores all the rows of table `t`, and removes their records from the stream.
pub fn seal_and_truncate(site: &Site) {
    site.run("table seal t").ok();
    site.run("stream truncate s").ok();
    assert_eq!(site.run("consume s --drain").ok().stdout, "");
}

fn site_with_inferred_table(flags: &str, first_record: &str) -> Site {
    let site = Site::with_server();
    write_lines(&site, &[first_record]);
    site.run(&format!("table create t --stream s {flags}")).ok();
    site
}

/// Returns the offsets of the rows that meet a condition.
fn offsets_where(site: &Site, condition: &str) -> Value {
    site.rows(&format!("SELECT array_agg(_offset ORDER BY _offset) FROM t WHERE {condition}"))[0][0].take()
}

#[test]
fn each_widening_keeps_sealed_and_unsealed_rows_and_filters_find_them() {
    let narrow = r#"{"n":2,"big":9007199254740993,"day":"2026-01-31","at":"2026-01-31T10:00:00.123Z","none":null}"#;
    let wide = r#"{"n":2.5,"big":0.5,"day":"2026-01-31T10:00:00Z","at":"2026-01-31T10:00:00.123456Z","none":[7]}"#;
    let wider = r#"{"big":0.125,"at":"2026-01-31T10:00:00.123456789Z"}"#;
    let mut site = site_with_inferred_table("", narrow);
    site.run("table seal t").ok();
    write_lines(&site, &[narrow]);
    assert_eq!(columns_of(&site, "t"), "n BIGINT, big BIGINT, day DATE, at TIMESTAMP(6), none JSON");
    write_lines(&site, &[wide]);
    site.run("table seal t").ok();
    write_lines(&site, &[wider]);

    at_every_stage(&mut site, |site| {
        let old = json!([2.0, "9007199254740993.000", "2026-01-31T00:00:00Z", "2026-01-31T10:00:00.123Z", null]);
        let rows = json!([
            old,
            old,
            [2.5, "0.500", "2026-01-31T10:00:00Z", "2026-01-31T10:00:00.123456Z", [7]],
            [null, "0.125", null, "2026-01-31T10:00:00.123456789Z", null],
        ]);
        assert_eq!(site.rows(r#"SELECT n, big::TEXT, day, "at", "none" FROM t ORDER BY _offset"#), rows);
        assert_eq!(
            columns_of(site, "t"),
            "n DOUBLE, big DECIMAL(38,3), day TIMESTAMP(6), at TIMESTAMP(9), none BIGINT[]"
        );
        for (condition, offsets) in [
            ("n = 2", json!([0, 1])),
            ("n > 1.5 AND n < 2.25", json!([0, 1])),
            ("n > 2.25", json!([2])),
            ("big = 9007199254740993", json!([0, 1])),
            ("big = 9007199254740992", json!(null)),
            ("big BETWEEN 0.2 AND 0.6", json!([2])),
            ("day = '2026-01-31T00:00:00Z'", json!([0, 1])),
            ("day > '2026-01-31T00:00:01Z'", json!([2])),
            (r#""at" < '2026-01-31T10:00:00.123001Z'"#, json!([0, 1])),
            (r#""at" > '2026-01-31T10:00:00.123456Z'"#, json!([3])),
            (r#""none" IS NULL"#, json!([0, 1, 3])),
        ] {
            assert_eq!(offsets_where(site, condition), offsets, "{condition}");
        }
    });
}

#[test]
fn a_new_field_becomes_a_column_at_any_depth() {
    let mut site = site_with_inferred_table("", r#"{"ship":{"city":"Leeds"},"lines":[{"n":1}]}"#);
    site.run("table seal t").ok();
    write_lines(&site, &[r#"{"ship":{"geo":{"lat":53.8}},"lines":[{"n":1.5,"sku":"a"}],"coupon":"x"}"#]);
    site.run("table seal t").ok();
    Process::start(site.command("table set t --add-columns").arg("ship.zip TEXT")).wait().ok();
    write_lines(&site, &[r#"{"ship":{"zip":12345}}"#]);
    at_every_stage(&mut site, |site| {
        assert_eq!(
            site.rows("SELECT ship.city, ship.geo.lat, ship.zip, lines, coupon FROM t ORDER BY _offset"),
            json!([
                ["Leeds", null, null, [{"n": 1.0, "sku": null}], null],
                [null, 53.8, null, [{"n": 1.5, "sku": "a"}], "x"],
                [null, null, "12345", null, null],
            ])
        );
        assert_eq!(offsets_where(site, "ship.geo.lat IS NULL AND coupon IS NULL"), json!([0, 2]));
    });
}

#[test]
fn an_integer_that_a_double_cannot_hold_makes_its_column_a_decimal() {
    let site = site_with_inferred_table("", r#"{"n":1}"#);
    write_lines(&site, &[r#"{"n":9007199254740993}"#, r#"{"n":0.5}"#, r#"{"n":99999999999999999999}"#]);
    assert_eq!(site.rows("SELECT sum(n)::TEXT FROM t"), json!([["100009007199254740993.5"]]));
    assert_eq!(columns_of(&site, "t"), "n DECIMAL(38,1)");
}

#[test]
fn an_upsert_table_keeps_its_keys_and_versions_when_their_columns_widen() {
    let flags = "--upsert --primary-key id --version-column v";
    let mut site = site_with_inferred_table(flags, r#"{"id":1,"v":"2026-01-02","n":1}"#);
    write_lines(&site, &[r#"{"id":2,"v":"2026-01-02","n":2}"#]);
    site.run("table seal t").ok();
    let older = r#"{"id":1,"v":"2026-01-01T10:00:00Z","n":3}"#;
    let newer = r#"{"id":2,"v":"2026-01-02T10:00:00Z","n":4}"#;
    write_lines(&site, &[older, r#"{"id":99999999999999999999,"v":"2026-01-02","n":5}"#, newer]);
    at_every_stage(&mut site, |site| {
        assert_eq!(site.rows("SELECT n FROM t ORDER BY id"), json!([[1], [4], [5]]));
        assert_eq!(site.json("get t 1")["n"], 1);
    });
}

fn alter(site: &Site, columns: &str) -> Output {
    Process::start(site.command("table set t --alter-columns").arg(columns)).wait()
}

#[test]
pub fn a_word_among_numbers_is_a_reject_until_its_column_is_altered() {
    for (flags, values) in [("", json!([["1"], ["twelve"], ["ten"], ["3"]])), ("--upsert", json!([["twelve"], ["3"]]))]
    {
        let mut site = site_with_table(1, &format!("--evolve true {flags}"), "n BIGINT");
        let records = [("a", r#"{"n":1}"#), ("a", r#"{"n":"twelve"}"#), ("b", r#"{"n":"ten"}"#), ("b", r#"{"n":3}"#)];
        write_records(&site, "", &records.map(|(key, value)| (key, Some(value), 1)));
        assert_eq!(listed(&site, "rejects", "offset"), json!([[1], [2]]));
        seal_and_truncate(&site);
        site.run("table rejects t --retry").ok();
        assert_eq!(freshness(&site)["rejected"], 2);
        assert_eq!(columns_of(&site, "t"), "n BIGINT");

        alter(&site, "n TEXT").ok();
        assert_eq!(site.rows("SELECT n FROM t ORDER BY _offset"), values);
        for node in site.others.iter().chain([site.server()]) {
            assert!(!node.stderr().contains("rows differ"), "{}", node.stderr());
        }
        at_every_stage(&mut site, |site| {
            assert_eq!(site.rows("SELECT n FROM t ORDER BY _offset"), values);
            assert_eq!(fields(&freshness(site), "rejected complete"), json!([0, true]));
        });
    }
}

#[test]
pub fn a_narrowing_that_would_lose_a_value_is_refused_and_the_table_reads_on() {
    let site = site_with_table(1, "", "n DOUBLE, m DOUBLE");
    write_lines(&site, &[r#"{"n":1,"m":1}"#]);
    site.run("table seal t").ok();
    write_lines(&site, &[r#"{"n":2.5,"m":2}"#]);
    alter(&site, "m INTEGER, n BIGINT").exits(2, "a stored value would be lost (n: 2.5 does not fit BIGINT)");
    alter(&site, "n DATE").exits(2, "make a new table with --from-table");
    assert_eq!(columns_of(&site, "t"), "n DOUBLE, m DOUBLE");
    write_lines(&site, &[r#"{"n":3.5,"m":3}"#]);
    assert_eq!(site.rows("SELECT sum(n), sum(m) FROM t"), json!([[7.0, 6.0]]));

    alter(&site, "m INTEGER, n DECIMAL(4,1)").ok();
    write_lines(&site, &[r#"{"n":0.1,"m":4}"#]);
    assert_eq!(site.rows("SELECT sum(n), sum(m) FROM t WHERE m > 1"), json!([[6.1, 9]]));
}

#[test]
pub fn a_column_that_changes_twice_has_the_same_values_in_old_and_new_files() {
    let mut site = site_with_table(1, "--upsert --primary-key id", "id BIGINT, n BIGINT");
    write_lines(&site, &[r#"{"id":1,"n":1}"#, r#"{"id":2,"n":2}"#, r#"{"id":3,"n":[]}"#]);
    alter(&site, "id DECIMAL(30,1)").ok();
    write_lines(&site, &[r#"{"id":1,"n":3}"#]);
    site.run("table seal t").ok();
    alter(&site, "id TEXT, n TEXT").ok();
    assert_eq!(site.rows("SELECT * FROM t ORDER BY id"), json!([["1.0", "3"], ["2.0", "2"]]));
    alter(&site, "n JSON").ok();
    at_every_stage(&mut site, |site| {
        assert_eq!(site.rows("SELECT * FROM t ORDER BY id"), json!([["1.0", "3"], ["2.0", "2"], ["3", []]]));
    });
}

#[test]
fn declared_columns_evolve_only_while_they_are_told_to() {
    let site = site_with_table(1, "", "n BIGINT");
    write_lines(&site, &[r#"{"n":1,"a":1}"#, r#"{"n":2.5}"#]);
    assert_eq!(listed(&site, "rejects", "offset"), json!([[1]]));
    site.run("table set t --evolve true").ok();
    write_lines(&site, &[r#"{"n":3,"b":1}"#]);
    assert_eq!(site.rows("SELECT sum(n)::DOUBLE, sum(b) FROM t"), json!([[6.5, 1]]));
    site.run("table set t --evolve false").ok();
    write_lines(&site, &[r#"{"n":4,"c":1}"#]);
    assert_eq!(site.rows("SELECT count(*) FROM t"), json!([[4]]));
    assert_eq!(columns_of(&site, "t"), "n DECIMAL(38,1), b BIGINT");
}

#[test]
fn a_query_may_name_a_column_that_a_record_has_only_just_brought() {
    let site = site_with_inferred_table("", r#"{"n":0}"#);
    for number in 1..=20 {
        write_lines(&site, &[&json!({format!("c{number}"): number}).to_string()]);
        assert_eq!(site.rows(&format!("SELECT count(*), sum(c{number}) FROM t")), json!([[number + 1, number]]));
    }
}
