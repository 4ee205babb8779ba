//! What SQL gives, how it is printed, and what it may not do.

use std::io::Write;
use std::process::{Command, Stdio};

use sqllogictest::{DB, DBOutput, DefaultColumnType, Runner};

use super::*;

struct Sql<'a>(&'a Site);

impl DB for Sql<'_> {
    type Error = std::io::Error;
    type ColumnType = DefaultColumnType;

    fn run(&mut self, sql: &str) -> std::io::Result<DBOutput<DefaultColumnType>> {
        let answer: Value = serde_json::from_str(&self.0.http("POST /v1/sql", json!({"sql": sql}).to_string()).1)?;
        let rows = answer["rows"].as_array().ok_or_else(|| std::io::Error::other(answer["error"].as_str().unwrap()))?;
        let cell = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
        let rows = rows.iter().map(|row| row.as_object().unwrap().values().map(cell).collect()).collect();
        Ok(DBOutput::Rows { types: Vec::new(), rows })
    }
}

#[test]
fn sql_behaves_as_the_files_say() {
    run_the_files(Site::embedded());
}

/// Each runs on rows that are consuming, then partly stored, and then all stored.
pub fn run_the_files(site: Site) {
    let folder = project_root().join("crates/weirgate/tests/sql");
    Process::start(site.command("produce s --key-field Customer").arg(folder.join("orders.jsonl"))).wait().ok();
    site.run("table create latest --stream s --upsert").ok();
    site.run("stream create edges").ok();
    site.run("table create Orders --stream s").ok();
    Process::start(site.command("produce edges").arg(folder.join("edges.jsonl"))).wait().ok();
    let columns = "big BIGINT, q INTEGER, wide DECIMAL(38,0), price DECIMAL(9,2), x DOUBLE, d DATE, ts TIMESTAMP, items JSON[], doc JSON";
    site.create_table("edges --stream edges", columns).ok();
    for stage in [
        &["set Orders --segment-rows 4", "seek Orders --to start"][..],
        &["seal Orders", "seal latest", "seal edges"],
        &[],
    ] {
        for file in ["names.slt", "queries.slt", "refusals.slt", "exactness.slt", "first_steps.slt"] {
            let site = &site;
            Runner::new(|| async move { Ok(Sql(site)) })
                .run_file(folder.join(file))
                .unwrap_or_else(|error| panic!("{error}"));
        }
        stage.iter().for_each(|line| drop(site.run(&format!("table {line}")).ok()));
    }
}

#[test]
fn answers_are_printed_for_people_and_spreadsheets_and_take_parameters() {
    let site = site_with_table(1, "", "n DECIMAL(5,2), s TEXT, day DATE");
    site.feed(
        "produce s",
        r#"[{"n":-1.5,"s":"=1+1"},{"n":100,"s":"a,\"b\u001b","day":"2026-01-31"},{"s":"007"},{"s":"7"}]"#,
    )
    .ok();
    let all = "SELECT n, s FROM t WHERE n IS NOT NULL OR s = '007' ORDER BY _offset";
    let text = site.sql(all, "").exits(0, "3 rows; complete as of").stdout;
    assert_eq!(text, "     n  s\n -1.50  =1+1\n100.00  a,\"b\\u{1b}\n  NULL  007\n");
    assert_eq!(site.sql(all, "--format csv").ok().stdout, "n,s\n-1.50,'=1+1\n100.00,\"a,\"\"b\u{1b}\"\n,007\n");
    for (filter, value, offsets) in [
        ("s = $1", "007", json!([[2]])),
        ("s = $1", "7", json!([[3]])),
        ("n < $1", "-1.49", json!([[0]])),
        ("day = $1", "2026-01-31", json!([[1]])),
        ("day < $1", "2026-01-31T10:00:00", json!([[1]])),
        ("day = $1", "2026-01-31T10:00:00", json!([])),
        ("day = DATE '2026-02-02' - $1", "2", json!([[1]])),
        ("day = DATE '2026-02-02' - $1", "2days", json!([[1]])),
        ("n * (1 - $1) = 93", "0.07", json!([[1]])),
        ("s LIKE $1 || '%'", "00", json!([[2]])),
        ("_offset > $1", "2.5", json!([[3]])),
        ("s = $1", "'OR''='", json!([])),
    ] {
        assert_eq!(
            site.rows_with(&format!("SELECT _offset FROM t WHERE {filter}"), &format!("--param {value}")),
            offsets,
            "{filter}"
        );
    }
    let query = json!({"sql": "SELECT _offset FROM t WHERE s = $1 OR n = $2 ORDER BY 1", "params": ["007", 100]});
    let answer: Value = serde_json::from_str(&site.http("POST /v1/sql", query.to_string()).1).unwrap();
    assert_eq!(answer["rows"], json!([{"_offset": 1}, {"_offset": 2}]), "{answer}");
    site.sql("SELECT * FROM t WHERE day = $1", "--param soon").exits(2, "is no date");
    assert_eq!(
        site.rows_with("SELECT $1 = $2", "--param 18446744073709551615 --param 18446744073709551614"),
        json!([[false]])
    );
    site.sql("SELECT $1, $2", "--param 1").exits(2, "has 2 parameters and was given 1");
    assert_eq!(site.feed("sql --format csv", "SELECT ';' AS a;\n-- b\nSELECT 2 AS b").ok().stdout, "a\n;\nb\n2\n");
}

#[test]
fn the_shell_goes_on_after_an_error_and_keeps_its_history() {
    if !machine_can("script -V") {
        return;
    }
    let site = site_with_table(1, "", "n BIGINT");
    let mut script = Command::new("script");
    script.args(["-qec", &format!("{BINARY} sql --server {}", site.address.as_ref().unwrap()), "/dev/null"]);
    let mut shell =
        Process::start(script.env("XDG_STATE_HOME", site.path("state")).env("TERM", "xterm").stdin(Stdio::piped()));
    let mut keys = shell.child.stdin.take().unwrap();
    for (typed, shown) in [
        ("", "Ctrl-D"),
        ("SELECT typo FROM t;\r", "typo."),
        ("SELECT 6 *\r", "->"),
        ("7;\r", "42"),
        ("\\d\r", "append"),
    ] {
        keys.write_all(typed.as_bytes()).unwrap();
        wait_until(shown, || {
            shell.stdout().rsplit_once(shown).is_some_and(|(_, after)| shown == "->" || after.contains("sql> "))
        });
    }
    keys.write_all(b"\\q\r").unwrap();
    shell.wait().ok();
    assert!(site.read("state/weirgate/sql-history").contains("SELECT typo FROM t;"));
}

#[test]
fn filters_and_projections_reach_the_files() {
    let site = site_with_table(1, "--segment-rows 1000", "n BIGINT");
    write_numbers(&site, "", 0..4000);
    site.run("table seal t").ok();
    let no_plan = site.sql("SELECT 'a' || chr(10) || 'b' AS plan", "").ok().stdout;
    assert!(no_plan.contains(r"a\nb"), "only a real plan keeps its line breaks: {no_plan}");
    let plan = site.sql("EXPLAIN ANALYZE SELECT n FROM t WHERE n = 2500", "").ok().stdout;
    assert!(
        plan.contains("projection=[n]") && plan.contains("row_groups_pruned_statistics=4 total → 1 matched"),
        "{plan}"
    );

    site.run("table create latest --stream s --upsert --segment-rows 1000").ok();
    let some = "SELECT count(*) FROM latest WHERE";
    let plan = site.sql(&format!("EXPLAIN {some} n = 4000"), "").ok().stdout;
    assert!(!plan.contains("DataSourceExec"), "{plan}");
    for (filter, count) in
        [("n = 3000", 1), ("n <= 3000", 1), ("n < 3001", 1), ("n >= 3999", 1), ("3998 < n", 1), ("n = 2999", 0)]
    {
        assert_eq!(site.rows(&format!("{some} {filter}")), json!([[count]]), "{filter}");
    }
}

#[test]
fn decimals_are_compared_exactly() {
    let site = site_with_table(1, "", "price DECIMAL(12,2), id DECIMAL(38,0)");
    let row = |(price, id)| format!("{{\"price\":{price},\"id\":{id}}}\n");
    site.feed("produce s", [("8.03", "99999999999999999999"), ("8.04", "99999999999999999998")].map(row).concat()).ok();
    for (filter, flags) in [
        ("price = 8.03", ""),
        ("price <= 8.03 AND price IN (1.5, 8.03)", ""),
        ("price BETWEEN 8.025 AND 8.03", ""),
        ("price IN (SELECT max(price) FROM t WHERE price < 8.04 HAVING sum(price) = 8.03)", ""),
        ("id = 99999999999999999999", ""),
        ("price < $1", "--param 8.031"),
        ("id = $1", "--param 99999999999999999999"),
    ] {
        assert_eq!(site.rows_with(&format!("SELECT _offset FROM t WHERE {filter}"), flags), json!([[0]]), "{filter}");
    }
}

#[test]
fn files_are_skipped_by_their_doubles_but_never_for_nan_or_the_sign_of_a_zero() {
    let site = site_with_table(1, "", "id BIGINT, x DOUBLE");
    let files = [
        r#"[{"id":5,"x":0.0},{"id":6,"x":0.0}]"#,
        r#"[{"id":1,"x":-0.0},{"id":7,"x":-3}]"#,
        r#"[{"id":8,"x":-9},{"id":9,"x":"NaN"}]"#,
    ];
    for rows in files {
        site.feed("produce s", rows).ok();
        site.run("table seal t").ok();
    }
    assert_eq!(site.rows("SELECT id FROM t WHERE x > 100"), json!([[9]]));
    assert_eq!(site.rows("SELECT id FROM t WHERE x >= 0 ORDER BY id"), json!([[1], [5], [6], [9]]));
    assert_eq!(site.rows("SELECT id FROM t WHERE x = 0 ORDER BY id"), json!([[1], [5], [6]]));
    assert_eq!(site.rows("SELECT id FROM t ORDER BY x DESC, id LIMIT 2"), json!([[9], [1]]));
    assert_eq!(site.rows("SELECT id FROM t WHERE id < 8 ORDER BY x DESC, id LIMIT 1"), json!([[1]]));
}
