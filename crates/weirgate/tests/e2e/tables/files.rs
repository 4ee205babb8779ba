//! Files as people save them, through `produce`, `table create` and a query.

use super::*;

/// Loads a file into stream and table `t`. Gives the site, and what `table create` said.
fn load(name: &str, content: &str, flags: &str) -> (Site, Output) {
    let site = Site::embedded();
    site.write(name, content);
    site.run(&format!("produce t {name}")).ok();
    let made = site.run(&format!("table create t {flags}")).ok();
    (site, made)
}

fn types(site: &Site) -> Value {
    site.json("table show t")["columns"].as_array().unwrap().iter().map(|column| column["type"].clone()).collect()
}

#[test]
fn na_is_null_only_in_a_column_that_is_not_text_unless_it_is_chosen() {
    let (site, _) = load("a.csv", "code,people\nNA,NA\nNO,5\n-,7\n", "");
    assert_eq!(site.rows("SELECT * FROM t ORDER BY _offset"), json!([["NA", null], ["NO", 5], ["-", 7]]));
    site.run("table create chosen --stream t --null -,NA").ok();
    assert_eq!(site.rows("SELECT code FROM chosen ORDER BY _offset"), json!([[null], ["NO"], [null]]));
}

#[test]
fn dates_as_people_write_them_sort_as_dates() {
    for (last, first) in [
        ("31/01/2026", "09/12/2025"),
        ("1/31/2026", "12/9/2025"),
        ("2026/01/31", "2025/12/09"),
        ("31 Jan 2026", "9 Dec 2025"),
    ] {
        let (site, _) = load("a.csv", &format!("id,day\n1,{last}\n2,{first}\n"), "");
        assert_eq!(site.rows("SELECT day FROM t ORDER BY day"), json!([["2025-12-09"], ["2026-01-31"]]), "{last}");
    }
}

#[test]
fn dates_whose_day_and_month_cannot_be_told_apart_need_a_format() {
    let (site, made) = load("a.csv", "id,day\n1,01/02/2026\n2,03/01/2026\n", "");
    made.exits(0, "column day").exits(0, "DATE FORMAT '%d/%m/%Y'");
    site.create_table("u --stream t", "day DATE FORMAT '%d/%m/%Y'").ok();
    assert_eq!(site.rows("SELECT max(day) FROM u"), json!([["2026-02-01"]]));
}

#[test]
fn a_time_is_a_row_or_its_reject_names_the_type_that_fits() {
    let site = site_with_table(1, "", "at TIMESTAMP");
    site.feed("produce s", r#"[{"at":"2026-03-01 10:00:00 UTC"},{"at":"2026-03-01T10:00:00.403862Z"},{"at":1772359200.403862},{"at":1772359200403862}]"#).ok();
    assert_eq!(site.rows("SELECT at FROM t"), json!([["2026-03-01T10:00:00Z"]]));
    let reasons = listed(&site, "rejects", "reason");
    for (reason, hint) in
        reasons.as_array().unwrap().iter().zip(["TIMESTAMP(6)", "TIMESTAMP(6) FORMAT '%s'", "TIMESTAMP(6)"])
    {
        assert!(reason[0].as_str().unwrap().contains(hint), "{reason}");
    }
    site.create_table("u --stream s", "at TIMESTAMP(6) FORMAT '%s'").ok();
    assert_eq!(site.rows("SELECT at FROM u WHERE _offset = 2"), json!([["2026-03-01T10:00:00.403862Z"]]));
}

#[test]
fn nan_is_a_number_and_the_cell_that_makes_a_column_text_is_named() {
    let (site, made) = load("a.csv", "a,b\n1.5,1\nNaN,#DIV/0!\n-inf,3\n", "");
    made.exits(0, r##""#DIV/0!" at offset 1"##);
    assert_eq!(types(&site), json!(["DOUBLE", "TEXT"]));
    assert_eq!(site.rows("SELECT a FROM t ORDER BY a"), json!([["-Infinity"], [1.5], ["NaN"]]));
}

#[test]
fn cells_that_become_one_number_and_text_that_could_be_typed_get_a_hint() {
    let (_, made) = load("a.csv", "version,price,paid\n\"1.10\",£2.50,yes\n\"1.1\",£3.00,no\n", "");
    made.exits(0, r#""1.10" and "1.1" become one value"#).exits(0, "DECIMAL").exits(0, "BOOLEAN");
    let (site, _) = load("a.csv", "price,paid\n£2.50,yes\n£3.00,no\n", "");
    site.create_table("u --stream t", "price DECIMAL(9,2), paid BOOLEAN").ok();
    assert_eq!(site.rows("SELECT sum(price) FROM u WHERE paid"), json!([[2.5]]));
}

#[test]
fn serial_dates_and_numbers_in_strings_get_a_hint() {
    load("a.csv", "order date,units\n46027,46000\n46053,46001\n", "").1.exits(0, "serial dates");
    load("a.jsonl", r#"{"price":"19.99"}"#, "").1.exits(0, "numbers written as text");
}

#[test]
fn text_with_spaces_around_it_is_kept_and_named() {
    for (file, content) in
        [("a.csv", "n,city\n1,Oslo\n2,Oslo \n"), ("a.jsonl", "{\"city\":\"Oslo\"}\n{\"city\":\"Oslo \"}\n")]
    {
        let (site, made) = load(file, content, "");
        made.exits(0, r#"in column city, "Oslo " at offset 1 has spaces around it"#);
        assert_eq!(site.rows("SELECT count(DISTINCT city), count(DISTINCT trim(city)) FROM t"), json!([[2, 1]]));
    }
}

#[test]
fn json_as_python_and_javascript_write_it_gives_rows() {
    let (site, made) = load("a.jsonl", "{\"x\":NaN,\"s\":\"cut \\ud83d\",\"_key\":\"mine\"}\n{\"x\":1.5}\n", "");
    made.exits(0, "_key_field");
    site.feed("produce t --input lines", r#"{"x":Infinity}"#).ok();
    let expected = json!([["NaN", "cut \u{fffd}", "mine"], [1.5, null, null], ["Infinity", null, null]]);
    assert_eq!(site.rows("SELECT x, s, _key_field FROM t ORDER BY _offset"), expected);
}

#[test]
fn a_total_row_is_named_before_anything_is_written() {
    let site = Site::embedded();
    let content = "item,city,price\npen,Oslo,1200.50\nink,Rome,2159.24\nTotal,,3359.74\n";
    site.write("a.csv", content);
    site.run("produce t a.csv").exits(1, "line 4").exits(1, "--total-row skip").exits(1, "Nothing was written");
    site.run("produce t a.csv --total-row skip").exits(0, "line 4 is a total");
    assert_eq!(site.http("POST /v1/streams/t/records?input=csv", content).0, 400);
    assert_eq!(site.http("POST /v1/streams/t/records?input=csv&total_row=skip", content).0, 200);
    site.run("table create t").ok();
    assert_eq!(site.rows("SELECT count(*), sum(price) FROM t"), json!([[4, 6719.48]]));
}

#[test]
fn csv_for_a_program_can_leave_out_the_guard_against_formulas() {
    let site = Site::embedded();
    let printed = |flags| site.sql("SELECT '@amy' AS who", flags).ok().stdout;
    assert_eq!([printed("--format csv"), printed("--format csv --raw")], ["who\n'@amy\n", "who\n@amy\n"]);
}

#[test]
fn a_header_that_changes_its_letter_case_is_named() {
    let (site, _) = load("jan.csv", "id,amount\n1,10\n", "");
    site.run("table create fixed --stream t --evolve false").ok();
    site.write("feb.csv", "id,Amount\n2,30\n");
    site.run("produce t feb.csv").ok();
    assert_eq!(site.rows("SELECT * FROM t ORDER BY id"), json!([[1, 10, null], [2, null, 30]]));
    assert!(site.run("table show t").ok().stdout.contains("amount and Amount are two columns"));
    site.run("table delete t --yes").ok();
    site.rows("SELECT * FROM fixed");
    let lag = site.json("lag t");
    assert!(lag["reason"].as_str().unwrap().contains("Amount, which is not read into the column amount"), "{lag}");
    site.run("table create both --stream t").exits(0, "amount and Amount are two columns");
}

#[test]
fn an_accountants_negatives_are_numbers_in_a_declared_column() {
    let (site, made) = load("a.csv", "id,n\n1,\"$1,234.50\"\n2,($45.10)\n3, $-  \n4,4.40-\n", "");
    made.exits(0, "declare it DECIMAL");
    site.create_table("u --stream t", "n DECIMAL(18,2)").ok();
    assert_eq!(site.rows("SELECT sum(n)::TEXT, count(n) FROM u"), json!([["1185.00", 4]]));
}

#[test]
fn a_table_goes_on_saying_which_offsets_it_was_made_without() {
    let (site, _) = load("a.csv", "id,n\n1,10\n2,20\n3,30\n", "--from 2");
    assert_eq!(site.json("table show t")["notes"], json!(["it was made without offsets 0 to 1 of partition 0"]));
}
