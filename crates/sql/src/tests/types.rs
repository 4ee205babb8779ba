//! Queries columns of UUIDs, bytes, times of day and maps, and columns that have been null so far.

use super::{Table, show};

#[tokio::test]
async fn a_uuid_matches_however_it_is_spelled() {
    let upper = "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11";
    let quoted = format!("{:?}", upper.to_lowercase());
    let records = format!(
        r#"{{"n":1,"id":"{upper}","s":"{upper}","o":{{"id":"{upper}"}},"ids":["{upper}"]}}
           {{"n":2,"s":"other"}}"#
    );
    let table = Table::with_history(&[("n BIGINT, id UUID, s TEXT, o STRUCT(id UUID), ids UUID[]", &records)]).await;
    table
        .check(&[
            (&format!("SELECT id FROM t WHERE id = '{upper}'"), &quoted),
            (&format!("SELECT n FROM t WHERE id = '{upper}'::uuid"), "1"),
            (&format!("SELECT n FROM t WHERE o.id = '{upper}'"), "1"),
            (&format!("SELECT n FROM t WHERE id IN ('{}', NULL)", upper.replace('-', "")), "1"),
            (&format!("SELECT UUID '{upper}'"), &quoted),
            ("SELECT n FROM t WHERE s <> 'other' AND id = s", "1"),
            ("SELECT a.n FROM t a JOIN t b ON a.id = TRY_CAST(b.s AS UUID)", "1"),
            ("SELECT count(*) FROM t GROUP BY TRY_CAST(s AS UUID)", "1 1"),
            ("SELECT count(*) FROM t GROUP BY id::TEXT", "1 1"),
            ("SELECT n FROM t WHERE id::TEXT <> 'x' AND id LIKE 'a0%' AND substr(id, 1, 2) = 'a0'", "1"),
            ("SELECT n FROM t WHERE coalesce(id, 'none') = 'none'", "2"),
            ("SELECT count(*) FROM (SELECT id FROM t UNION ALL SELECT s FROM t) WHERE id = 'other'", "1"),
            ("SELECT count(*) FROM (SELECT id FROM t UNION SELECT s FROM t)", "4"),
            ("SELECT count(*) FROM (SELECT id FROM t UNION SELECT o.id FROM t)", "2"),
            (&format!("SELECT id, count(*) FROM t GROUP BY id HAVING id = '{upper}'"), &format!("{quoted},1")),
            (&format!("SELECT count(*) FROM t HAVING max(id) = '{upper}'"), "2"),
            (&format!("SELECT n FROM t WHERE coalesce(id, o.id) = '{upper}'"), "1"),
            (&format!("SELECT n FROM t WHERE nullif(id, '{upper}') IS NULL ORDER BY n"), "1 2"),
            (&format!("SELECT n FROM t WHERE ids[1] = '{upper}'"), "1"),
            (&format!("SELECT n FROM t WHERE array_has(ids, '{upper}')"), "1"),
            (&format!("SELECT n FROM t WHERE '{upper}' = ANY(ids)"), "1"),
            (&format!("SELECT count(*) FROM (SELECT unnest(ids) AS one FROM t) WHERE one = '{upper}'"), "1"),
            (&format!("SELECT n FROM t WHERE CASE WHEN n = 1 THEN id ELSE o.id END = '{upper}'"), "1"),
            ("SELECT n FROM t WHERE CASE WHEN n = 1 THEN id ELSE s END = 'other'", "2"),
            ("SELECT n FROM t WHERE id = ANY(ids) AND ids[1] LIKE 'a0%'", "1"),
            ("SELECT count(*) FROM t GROUP BY ids[1]", "1 1"),
            ("SELECT n FROM t WHERE id IN (SELECT s FROM t WHERE n = 1)", "1"),
            ("SELECT n FROM t WHERE id = 'a0'", "'a0' is not a UUID"),
        ])
        .await;
    assert_eq!(show(table.run_here("SELECT n FROM t WHERE id = $1", &[&format!("{upper:?}")]).await), "1");
    let types =
        table.types("SELECT id, o.id AS inner_id, s::UUID, id::TEXT, id || 'x', upper(id) FROM t WHERE n = 1").await;
    assert_eq!(types, "UUID, UUID, UUID, TEXT, TEXT, TEXT");
}

#[tokio::test]
async fn bytes_are_written_in_hexadecimal() {
    let table = Table::with_history(&[("b BYTES", "{\"b\":\"Af8=\"}\n{\"b\":\"aGk=\"}")]).await;
    table
        .check(&[
            (r"SELECT b FROM t WHERE b = '\x01ff'", r#""01ff""#),
            (r"SELECT b FROM t WHERE b IN ('\x01\xFF', 'hi') ORDER BY b", r#""01ff" "6869""#),
            (r"SELECT b FROM t WHERE b = '\x01ff'::bytea", r#""01ff""#),
            ("SELECT b FROM t WHERE b = X'01ff'", r#""01ff""#),
            ("SELECT encode(b, 'hex') FROM t WHERE b = decode('01ff', 'hex')", r#""01ff""#),
            ("SELECT max(b), count(DISTINCT b) FROM t", r#""6869",2"#),
            ("SELECT length(b), octet_length(b) FROM t", "2,2 2,2"),
            (r"SELECT TRY_CAST('\x1' AS BYTES)", "null"),
            (r"SELECT b FROM t WHERE b = '\x1'", r"'\x1' is not bytes; write two hex digits for each, as in '\x01ff'"),
        ])
        .await;
    assert_eq!(show(table.run_here("SELECT b FROM t WHERE b = $1", &[r#""\\x01ff""#]).await), r#""01ff""#);
    assert_eq!(table.types("SELECT b FROM t").await, "BYTES");
}

#[tokio::test]
async fn times_of_day_compare_with_text() {
    let table = Table::with_history(&[("at TIME(3)", "{\"at\":\"09:30:00.5\"}\n{\"at\":\"24:00:00\"}")]).await;
    table
        .check(&[
            ("SELECT at FROM t WHERE at > '12:00'", r#""24:00:00""#),
            ("SELECT extract(minute FROM at) FROM t WHERE at < TIME '12:00:00'", "30"),
            ("SELECT max(at) FROM t", r#""24:00:00""#),
        ])
        .await;
    assert_eq!(table.types("SELECT at FROM t").await, "TIME");
}

#[tokio::test]
async fn the_keys_of_a_map_keep_their_letter_case() {
    let records = r#"{"Env":1,"Tags":{"env":"a","Env":"b"},"parts":{"k":{"Size":2}},"extra":{"k":[1]}}
                     {"Env":2}"#;
    let columns = "Env BIGINT, Tags MAP(TEXT, TEXT), parts MAP(TEXT, STRUCT(Size BIGINT)), extra MAP(TEXT, JSON)";
    let table = Table::with_history(&[(columns, records)]).await;
    table
        .check(&[
            ("SELECT tags['env'], tags['Env'], tags['ENV'] FROM t WHERE env = 1", r#""a","b",null"#),
            ("SELECT tags.env AS one, t.TAGS.Env AS other FROM t WHERE env = 1", r#""a","b""#),
            ("SELECT env FROM t WHERE tags['env'] = 'a'", "1"),
            ("SELECT map_keys(tags) FROM t ORDER BY env", r#"["Env","env"] null"#),
            ("SELECT parts['k'].size, extra['k'], extra FROM t ORDER BY env", r#"2,[1],{"k":[1]} null,null,null"#),
            ("SELECT tags['env'], count(*) FROM t GROUP BY 1 ORDER BY 1", r#""a",1 null,1"#),
        ])
        .await;
    assert_eq!(table.types("SELECT tags, extra, extra['k'] FROM t").await, "MAP(TEXT, TEXT), MAP(TEXT, JSON), JSON");
}

#[tokio::test]
async fn a_column_that_has_been_null_so_far_can_be_used_as_any_type() {
    let table = Table::with_history(&[("n BIGINT, z NULL, o STRUCT(z NULL)", "{\"n\":1,\"z\":null}\n{\"n\":2}")]).await;
    table
        .check(&[
            ("SELECT * FROM t ORDER BY z, n LIMIT 1", "1,null,null"),
            ("SELECT sum(o.z::DOUBLE) FROM t", "null"),
            ("SELECT sum(z), avg(z), min(z), max(t.z), count(z), count(DISTINCT z) FROM t", "null,null,null,null,0,0"),
            ("SELECT n, sum(z), count(z), max(z) FROM t GROUP BY n ORDER BY n", "1,null,0,null 2,null,0,null"),
            ("SELECT n FROM t WHERE z > 5 OR z = 'a' OR z OR z > now() OR z LIKE 'a%' OR z IN (1, 2)", ""),
            ("SELECT count(*) FROM t WHERE z IS NULL", "2"),
            ("SELECT z + 1, z * 1.5, upper(z), z::BIGINT, coalesce(z, n) FROM t WHERE n = 1", "null,null,null,null,1"),
            ("SELECT json_text(z, 'a'), z.a, round(z, 2) FROM t WHERE n = 1", "null,null,null"),
            ("SELECT z, count(*) FROM t GROUP BY z", "null,2"),
            ("SELECT sum(n), sum(DISTINCT n), sum(n * 0.5), sum(n::DOUBLE) FILTER (WHERE n > 1) FROM t", "3,3,1.5,2.0"),
            ("SELECT (SELECT sum(n) FROM t), median(z), stddev(z), bool_or(z) FROM t", "3,null,null,null"),
            ("SELECT DISTINCT z FROM t", "null"),
            ("SELECT count(*) FROM t a JOIN t b ON a.z = b.z", "0"),
            ("SELECT count(*) FROM t a LEFT JOIN t b ON a.n = b.z", "2"),
            ("SELECT sum(z) OVER (PARTITION BY z ORDER BY n) FROM t", "null null"),
            ("DESCRIBE t", r#""n","BIGINT","YES" "z","JSON","YES" "o","STRUCT(z JSON)","YES""#),
        ])
        .await;
    assert_eq!(table.types("SELECT z, coalesce(z, n) FROM t").await, "JSON, BIGINT");
}
