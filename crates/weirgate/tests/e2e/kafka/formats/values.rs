//! The values that tables, `consume` and workers get from a registry's records.

use serde_json::json;

use super::*;

#[test]
#[ignore = "needs a registry"]
fn each_format_is_decoded_for_tables_readers_and_workers() {
    let registry = Registry::shared();
    let site = site_with_registry(&registry.url);
    let avro_order = json!({
        "id": 7,
        "total": {"currency": "EUR", "cents": -1234},
        "at": "2024-02-29T12:00:00Z",
        "day": "2024-02-29",
        "tax": -12.34,
        "token": "00000000-0000-0000-0000-000000000001",
        "state": "PAID",
        "tags": {"gift": "yes"},
        "items": ["lamp", "café"],
        "raw": "AP8=",
        "note": null,
    });
    // In Avro and in Protobuf, the type of `total` is in a schema that the order's refers to.
    let orders = [("avro", avro_order), ("protobuf", protobuf_order()), ("json", json!({"id": 7, "item": "café"}))];
    for (format, expected) in orders {
        registry.write(&site, format, format);
        assert_decoded(&site, format, "", &expected);
    }
    let columns = site.json("table show avro")["columns"].take();
    let types = Vec::from_iter(columns.as_array().unwrap().iter().map(|column| column["type"].as_str().unwrap()));
    assert_eq!(
        types.join("; "),
        "BIGINT; STRUCT(currency TEXT, cents BIGINT); TIMESTAMP(6); DATE; DECIMAL(12,2); UUID; TEXT; MAP(TEXT, TEXT); \
         TEXT[]; BYTES; TEXT"
    );
}

#[test]
#[ignore = "needs a registry"]
fn a_table_gains_the_field_that_its_schema_gains() {
    let registry = Registry::shared();
    let site = site_with_registry(&registry.url);
    registry.write(&site, "s", "step");
    site.run("table create s").ok();
    assert_eq!(site.rows("SELECT * FROM s"), json!([[0]]));

    registry.write(&site, "s", "wider step");
    assert_eq!(site.rows("SELECT n, note FROM s ORDER BY n"), json!([[0, null], [1, "new"]]));
    let values = site.run("consume s --drain --decode").ok().json_lines();
    assert_eq!(values, [json!({"n": 0}), json!({"n": 1, "note": "new"})]);
}

#[test]
#[ignore = "needs a registry"]
fn an_unknown_id_and_a_cut_record_are_one_reject_each() {
    let registry = Registry::shared();
    let site = site_with_registry(&registry.url);
    registry.write(&site, "s", "step");
    site.run("table create s").ok();
    registry.write(&site, "s", "damaged steps");
    let reasons = ["the schema id 999999, and the schema registry has no such schema", "note: it ends too soon"];

    assert_eq!(site.rows("SELECT n FROM s ORDER BY n"), json!([[0], [3]]));
    site.run("table rejects s --retry").ok();
    assert_eq!(site.rows("SELECT n FROM s ORDER BY n"), json!([[0], [3]]));
    let rejects = site.run("table rejects s --format json").ok().json_lines();
    assert_eq!(Vec::from_iter(rejects.iter().map(|reject| &reject["offset"])), [1, 2]);

    let consumed = site.run("consume s --drain --decode --format json").exits(1, "2 records could not be decoded");
    let as_written = site.run("consume s --drain --format json").ok().json_lines();
    let printed = consumed.json_lines();
    assert_eq!(printed[3]["value"], r#"{"n":3}"#);

    let worked = site.work("s --group g --drain --decode --workers 1", ECHO).wait().exits(3, "2 new dead letters");
    assert_eq!(worked.json_lines(), [json!({"n": 0}), json!({"n": 3})]);
    let letters = site.run("consume s.g.dead --drain --format json").ok().json_lines();
    assert_eq!(letters.len(), 2);

    for (index, reason) in reasons.into_iter().enumerate() {
        assert!(rejects[index]["reason"].as_str().unwrap().ends_with(reason), "{rejects:?}");
        assert_eq!(printed[1 + index]["value"], as_written[1 + index]["value"]);
        assert_eq!(printed[1 + index]["decode_error"], rejects[index]["reason"]);
        assert!(consumed.stderr.contains(reason), "{consumed:?}");
        assert!(worked.stderr.contains(reason), "{worked:?}");
        assert!(letters.iter().any(|letter| letter["value"] == as_written[1 + index]["value"]), "{letters:?}");
    }
}
