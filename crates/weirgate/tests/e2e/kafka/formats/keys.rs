//! Keys that have a schema. The sample has key 7 under three schema ids, the last with an optional field, then key 8.

use serde_json::json;

use super::*;

/// Returns each way to type key 7.
fn forms_of_key(registry: &Registry) -> Vec<String> {
    let framed = &registry.samples["keyed steps"].as_array().unwrap()[..3];
    let mut forms = Vec::from_iter(["7", r#"{"id":7}"#, r#"{"id":7,"region":null}"#].map(String::from));
    for record in framed {
        let form = format!("base64:{}", record["key"]["base64"].as_str().unwrap());
        assert!(!forms.contains(&form), "two of the key's schemas have one id");
        forms.push(form);
    }
    forms
}

/// Drains group `g` with a worker that holds offset 0 and acks the rest.
fn hold_first_record(site: &Site, flags: &str) -> Output {
    let script = worker(r#"if [ "$offset" = 0 ]; then verdict=hold; else echo $offset >> acked; fi"#);
    site.work(&format!("s --group g --drain {flags}"), &script).wait().exits(3, r#"key {"id":7} is held"#)
}

#[test]
#[ignore = "needs a registry"]
fn an_upsert_table_and_consume_find_one_key_under_all_its_schemas() {
    let registry = Registry::shared();
    let site = site_with_registry(&registry.url);
    registry.write(&site, "s", "keyed steps");
    site.run("table create s --upsert").ok();
    assert_eq!(site.rows("SELECT _key, n FROM s ORDER BY n"), json!([[r#"{"id":7}"#, 2], [r#"{"id":8}"#, 3]]));

    for key in forms_of_key(&registry) {
        assert_eq!(site.json(&format!("get s {key}")), json!({"n": 2}), "{key}");
        for flags in ["", "--decode"] {
            let records = site.run(&format!("consume s --drain --format json --key {key} {flags}")).ok().json_lines();
            assert_eq!(Vec::from_iter(records.iter().map(|record| &record["offset"])), [0, 1, 2], "{key}");
        }
    }
    site.run("get s 9").exits(1, "has no row");
    assert_eq!(site.run("consume s --drain --key 9").ok().stdout, "");
}

#[test]
#[ignore = "needs a registry"]
fn a_group_holds_one_key_under_all_its_schemas() {
    let registry = Registry::shared();
    let site = site_with_registry(&registry.url);
    registry.write(&site, "s", "keyed steps");
    hold_first_record(&site, "");
    assert_eq!(site.numbers("acked"), [3]);
    assert_eq!(fields(&site.status()["top_keys"][0], "key_text waiting"), json!([r#"{"id":7}"#, 2]));
    assert!(site.run("group show s g").ok().stdout.contains("\n{\"id\":7} "));

    site.run("group retry s g --key 8").exits(1, "no such record is held");
    for key in forms_of_key(&registry) {
        assert_eq!(site.json(&format!("group retry s g --key {key}"))["records"], 1, "{key}");
        hold_first_record(&site, "--decode");
    }
    assert_eq!(site.numbers("acked"), [3]);

    site.run("group retry s g --key 7").ok();
    site.work("s --group g --drain", &worker("echo $offset >> acked")).wait().ok();
    assert_eq!(site.numbers("acked"), [3, 0, 1, 2]);
}

#[test]
#[ignore = "needs a registry"]
fn a_key_is_skipped_and_redriven_in_each_form() {
    let registry = Registry::shared();
    let site = site_with_registry(&registry.url);
    registry.write(&site, "s", "keyed steps");
    // In no order, all three records of the key are held at once.
    let hold_all = || site.work("s --group g --order none --drain", &worker("verdict=hold")).wait().exits(3, "held");
    for key in forms_of_key(&registry) {
        hold_all();
        assert_eq!(site.json(&format!("group skip s g --key {key}"))["records"], 3, "{key}");
        assert_eq!(site.json("group redrive s g --key 8")["records"], 0);
        assert_eq!(site.json(&format!("group redrive s g --key {key}"))["records"], 3, "{key}");
    }
}
