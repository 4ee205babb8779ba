//! What becomes a row, and what a reject.

use super::*;

fn feed_values(site: &Site, values: &[&str]) {
    site.feed("produce s --input lines", values.iter().map(|value| format!("{{\"v\":{value}}}\n")).collect::<String>())
        .ok();
}

#[test]
fn undecodable_record() {
    let mut site = site_with_table(1, "", "n BIGINT");
    write_numbers(&site, "", 0..40);
    let junk = json!({"key": "k", "value": {"base64": "/wAB"}, "headers": [["a", "1"], ["b", null]]});
    site.feed("produce s --input records", junk.to_string()).ok();
    write_numbers(&site, "", 40..99);
    at_every_stage(&mut site, |site| {
        assert_eq!(
            (tally(site), fields(&site.json("table show t"), "rows rejects")),
            (tally_of(0..99), json!([99, 1]))
        );
        let expected = json!([[0, 40, "k", junk["value"], junk["headers"], "the value is not UTF-8 text"]]);
        assert_eq!(listed(site, "rejects", "partition offset key value headers reason"), expected);
    });
}

#[test]
fn type_drift() {
    let mut site = site_with_table(1, "", "v BIGINT");
    feed_values(&site, &["1", "\"2\"", "3.5", "[4]", "null", "6"]);
    at_every_stage(&mut site, |site| {
        assert_eq!(site.rows("SELECT v FROM t ORDER BY _offset"), json!([[1], [2], [null], [6]]));
        let reasons = ["3.5", "[4]"].map(|value| [format!("v: {value} does not fit BIGINT")]);
        assert_eq!(listed(site, "rejects", "reason"), json!(reasons));
    });
}

#[test]
fn big_integers() {
    let mut site = site_with_table(1, "", "v BIGINT");
    feed_values(&site, &["9007199254740993", "-9223372036854775808", "9223372036854775807", "9223372036854775808"]);
    at_every_stage(&mut site, |site| {
        let expected = json!([[9007199254740993u64], [i64::MIN], [i64::MAX]]);
        assert_eq!(site.rows("SELECT v FROM t ORDER BY _offset"), expected);
        assert_eq!(listed(site, "rejects", "reason"), json!([["v: 9223372036854775808 does not fit BIGINT"]]));
    });
    assert!(site.sql("SELECT v FROM t", "").ok().stdout.contains(" 9007199254740993\n"));
}

#[test]
fn timestamp_spellings() {
    let mut site = site_with_table(1, "", "v TIMESTAMP");
    feed_values(
        &site,
        &[
            "86400000",
            "-1000",
            r#""2026-01-31T09:00:00Z""#,
            r#""2026-01-31T11:00:00+02:00""#,
            r#""2026-01-31 09:00:00""#,
        ],
    );
    let same = "2026-01-31T09:00:00Z";
    let expected = json!(["1970-01-02T00:00:00Z", "1969-12-31T23:59:59Z", same, same, same].map(|time| [time]));
    at_every_stage(&mut site, |site| assert_eq!(site.rows("SELECT v FROM t ORDER BY _offset"), expected));
}

#[test]
fn every_type_comes_back_and_a_record_that_fails_half_way_leaves_nothing() {
    let columns = "Ok BOOLEAN, i INT, f DOUBLE, d DECIMAL(6,2), s TEXT, day DATE, at TIMESTAMP(6), j JSON, p STRUCT(xs STRUCT(a INT, j JSON)[], t TIMESTAMP(0))";
    let mut site = site_with_table(1, "", columns);
    let whole = r#"{"Ok":true,"i":-7,"f":0.1,"d":1234.50,"s":"é\n","day":"2026-01-31","at":"2026-01-31T09:00:00.000001Z","j":{"a":[1,{"b":2.50}]},"p":{"xs":[{"a":1,"j":[]},null],"t":"1970-01-01T00:00:01Z"}}"#;
    let failing = r#"{"s":"gone","p":{"xs":[{"a":2},{"j":1,"a":"x"}]},"i":1}"#;
    site.feed("produce s --input lines", [failing, whole, failing, r#"{"p":{"more":1},"new":2}"#, ""].join("\n")).ok();
    let empty =
        r#"{"Ok":null,"i":null,"f":null,"d":null,"s":null,"day":null,"at":null,"j":null,"p":{"xs":null,"t":null}}"#;
    at_every_stage(&mut site, |site| {
        assert_eq!(
            site.sql("SELECT * FROM t ORDER BY _offset", "--format json").ok().stdout,
            format!("{whole}\n{empty}\n")
        );
        assert_eq!(fields(&site.json("table show t"), "rejects unknown_fields"), json!([2, {"new": 1, "p.more": 1}]));
    });
}

#[test]
fn a_spreadsheet_s_types_are_inferred() {
    let mut site = Site::with_server();
    let rows: String = (0..30_000).map(|number| format!("{number:03};{number};NA;;2026-01-31\n")).collect();
    site.feed("produce s --input csv", format!("Agent;Unit price;late;ok;day\n{rows}007;1,5;3;TRUE;\n")).ok();
    let table = site.json("table create t --stream s");
    let kinds = Value::from_iter(table["columns"].as_array().unwrap().iter().map(|column| column["type"].clone()));
    assert_eq!(kinds, json!(["TEXT", "DOUBLE", "BIGINT", "BOOLEAN", "DATE"]));
    at_every_stage(&mut site, |site| {
        let found = site.rows(r#"SELECT * FROM t WHERE Agent = '007' ORDER BY "Unit price""#);
        assert_eq!(found, json!([["007", 1.5, 3, true, null], ["007", 7.0, null, null, "2026-01-31"]]));
    });
}

#[test]
fn a_column_that_is_added_counts_from_then_on_until_a_seek() {
    for flags in ["", "--upsert"] {
        let mut site = site_with_table(1, flags, "a INT");
        write_records(&site, "", &[("one", Some(r#"{"a":1,"b":"x"}"#), 1)]);
        let add = |columns: &str| Process::start(site.command("table set t --add-columns").arg(columns)).wait();
        add("a TEXT").exits(2, "already");
        add("b TEXT").ok();
        write_records(&site, "", &[("two", Some(r#"{"a":2,"b":"y"}"#), 1)]);
        at_every_stage(&mut site, |site| {
            assert_eq!(site.rows("SELECT * FROM t ORDER BY a"), json!([[1, null], [2, "y"]]))
        });
        site.run("table seek t --to start").ok();
        assert_eq!(site.rows("SELECT * FROM t ORDER BY a"), json!([[1, "x"], [2, "y"]]));
    }
}

#[test]
fn slips_in_making_a_table_are_named_and_make_nothing() {
    let site = Site::any();
    site.run("stream create s").ok();
    site.run("table create t --stream s").exits(2, "--columns");
    site.run("table create t --stream typo").exits(1, "no stream named typo");
    for (flags, columns, cause) in [
        ("", "a INTT", "INTT is not a type"),
        ("", "_key TEXT", "already"),
        ("--upsert --primary-key b", "a INT", "the columns are: a"),
        ("--upsert --version-column a", "a TEXT", "must be an integer"),
        ("--upsert --max-age 1h", "a INT", "cannot have --max-age"),
        ("--segment-rows 0", "a INT", "at least one row"),
    ] {
        site.create_table(&format!("t --stream s {flags}"), columns).exits(2, cause);
    }
    assert_eq!(site.run("table list --format json").ok().stdout, "");
    site.create_table("t --stream s", "a INT").ok();
    site.create_table("T --stream s", "a INT").exits(1, "table t already exists");
    assert_eq!(fields(&site.json("table list"), "table stream upsert"), json!(["t", "s", false]));
    site.run("get t k").exits(2, "--upsert");
    site.run("stream delete s --yes").exits(1, "weirgate table delete t");
    site.run("stream list --format csv").exits(2, "for sql and get");
}
