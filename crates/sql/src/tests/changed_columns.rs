//! Queries tables whose files were written with different columns.

use super::{Table, schema};

#[tokio::test]
async fn numbers_that_became_text_are_filtered_and_sorted_as_text() {
    let table = Table::with_history(&[
        ("x INTEGER", "{\"x\":12}\n{\"x\":100}"),
        ("x BIGINT", "{\"x\":95}\n{\"x\":null}"),
        ("x TEXT", r#"{"x":"twelve"}"#),
    ])
    .await;
    table
        .check(&[
            ("SELECT x FROM t WHERE x = '12'", r#""12""#),
            ("SELECT x FROM t WHERE x = '012'", ""),
            ("SELECT x FROM t WHERE x < '9' ORDER BY x", r#""100" "12""#),
            ("SELECT x FROM t WHERE x IN ('95', 'twelve', 'a', 'b') ORDER BY x", r#""95" "twelve""#),
            ("SELECT x FROM t WHERE x LIKE '1%' ORDER BY x", r#""100" "12""#),
            ("SELECT x FROM t ORDER BY x LIMIT 1", r#""100""#),
            ("SELECT min(x), max(x), count(x), count(*) FROM t", r#""100","twelve",4,5"#),
            ("SELECT count(*) FROM t WHERE x IS NULL", "1"),
            ("SELECT t.x FROM (VALUES ('100'), ('95')) v(x) JOIN t ON t.x = v.x ORDER BY 1", r#""100" "95""#),
        ])
        .await;
}

#[tokio::test]
async fn widened_columns_keep_their_values() {
    let table = Table::with_history(&[
        ("n BIGINT, d DECIMAL(4,1), at DATE, z NULL", r#"{"n":2,"d":1.5,"at":"2026-01-31"}"#),
        ("n DOUBLE, d DECIMAL(8,3), at TIMESTAMP, z NULL", r#"{"n":2.5,"d":1.125,"at":"2026-02-01T10:00:00Z"}"#),
        ("n DOUBLE, d DECIMAL(8,3), at TIMESTAMP(6), z BIGINT", r#"{"at":"2026-02-01T10:00:00.000001Z","z":7}"#),
    ])
    .await;
    table
        .check(&[
            ("SELECT sum(n), sum(d), sum(z) FROM t", "4.5,2.625,7"),
            ("SELECT n FROM t WHERE n < 2.25", "2.0"),
            ("SELECT d FROM t WHERE d > 1.2", "1.5"),
            ("SELECT n FROM t WHERE at = '2026-01-31'", "2.0"),
            ("SELECT n FROM t WHERE at = '2026-02-01T10:00:00Z'", "2.5"),
            ("SELECT count(*) FROM t WHERE z IS NULL", "2"),
        ])
        .await;
}

#[tokio::test]
async fn text_that_became_json_is_a_json_string() {
    let table = Table::with_history(&[
        ("a TEXT, b STRUCT(n BIGINT)", r#"{"a":"12","b":{"n":1}}"#),
        ("a JSON, b JSON", r#"{"a":12,"b":[2]}"#),
    ])
    .await;
    table
        .check(&[
            ("SELECT a, b FROM t ORDER BY _partition", r#""12",{"n":1} 12,[2]"#),
            (r#"SELECT _partition FROM t WHERE a = '"12"'"#, "0"),
            ("SELECT _partition FROM t WHERE a = '12'", "1"),
            ("SELECT _partition FROM t WHERE json_text(b, 'n') = '1'", "0"),
            ("SELECT b FROM t ORDER BY b DESC LIMIT 1", r#"{"n":1}"#),
        ])
        .await;
}

#[tokio::test]
async fn nested_columns_gain_fields_and_change_types() {
    let table = Table::with_history(&[
        (
            "ship STRUCT(no BIGINT), items STRUCT(n BIGINT)[], m MAP(TEXT, BIGINT)",
            r#"{"ship":{"no":12},"items":[{"n":1}],"m":{"k":1}}"#,
        ),
        (
            "ship STRUCT(no TEXT, zip TEXT, floor BIGINT DEFAULT '1'),
             items STRUCT(n DOUBLE, s TEXT)[], m MAP(TEXT, DOUBLE)",
            r#"{"ship":{"no":"9a","zip":"N1","floor":3},"items":[{"n":0.5,"s":"x"}],"m":{"k":0.5}}"#,
        ),
    ])
    .await;
    table
        .check(&[
            ("SELECT ship.no, ship.zip, ship.floor FROM t ORDER BY 1", r#""12",null,1 "9a","N1",3"#),
            ("SELECT ship.no FROM t WHERE ship.no < '9'", r#""12""#),
            ("SELECT ship.no FROM t WHERE ship.zip IS NULL AND ship.floor = 1", r#""12""#),
            ("SELECT items[1].n, items[1].s, m['k'] FROM t ORDER BY 1", r#"0.5,"x",0.5 1.0,null,1.0"#),
        ])
        .await;
}

#[tokio::test]
async fn a_column_has_its_default_only_in_files_from_before_it_was_added() {
    let added = r#"n BIGINT, tier TEXT DEFAULT '"free"', tags TEXT[] DEFAULT '["a"]', note TEXT"#;
    let table = Table::with_files(vec![
        (schema("n BIGINT", None), r#"{"n":1}"#),
        (schema(added, None), r#"{"n":2,"tier":null,"tags":[],"note":"x"}"#),
    ])
    .await;
    table
        .check(&[
            ("SELECT * FROM t ORDER BY n", r#"1,"free",["a"],null 2,null,[],"x""#),
            ("SELECT n FROM t WHERE tier = 'free'", "1"),
            ("SELECT n FROM t WHERE tier IS NULL", "2"),
            ("SELECT count(tier) FROM t", "1"),
        ])
        .await;
}

#[tokio::test]
async fn a_node_refuses_a_fragment_that_was_planned_for_other_columns() {
    let table = Table::with_history(&[("n BIGINT, at TIMESTAMP, s TEXT", r#"{"n":1,"at":5,"s":"x"}"#)]).await;
    let later = schema("n BIGINT, at TIMESTAMP(6), s JSON, added TEXT", None);
    for column in ["at", "s", "added"] {
        let answer = table.run(table.seen_from_afar(later.clone()), &format!("SELECT {column} FROM t"), &[]).await;
        let refusal = answer.unwrap_err();
        assert!(refusal.is_transient() && refusal.to_string().contains("is being changed"), "{refusal}");
    }
    assert_eq!(super::show(table.run(table.seen_from_afar(later), "SELECT n FROM t", &[]).await), "1");
}
