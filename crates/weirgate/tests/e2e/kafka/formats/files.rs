//! Schemas that are given as files, to a node that has no registry.

use serde_json::json;

use super::*;

const STEP_AVSC: &str = r#"{"type": "record", "name": "Step", "fields": [{"name": "n", "type": "long"}]}"#;
const MONEY_PROTO: &str =
    r#"syntax = "proto3"; package shop; message Money { string currency = 1; sint64 cents = 2; }"#;
const ORDER_PROTO: &str = r#"
    syntax = "proto3";
    package shop;
    import "money.proto";
    import "google/protobuf/timestamp.proto";
    message Refund { string reason = 1; }
    message Order {
        int64 id = 1; Money total = 2; google.protobuf.Timestamp at = 3; repeated string items = 4; bool paid = 5;
    }"#;

#[test]
#[ignore = "needs a registry"]
fn schema_files_decode_values_with_a_frame_or_without() {
    let registry = Registry::shared();
    let site = Site::with_server();
    site.write("step.avsc", STEP_AVSC);
    site.write("order.proto", ORDER_PROTO);
    let order_flags = "--schema order.proto --message Order";
    for (stream, sample) in [("a", "bare avro"), ("b", "step"), ("c", "bare protobuf"), ("d", "protobuf")] {
        registry.write(&site, stream, sample);
    }

    site.run("table create b").exits(2, "the node has no schema registry");
    site.write("text.avsc", r#""string""#);
    site.run("stream create empty").ok();
    site.run("table create empty --schema text.avsc").exits(2, "text.avsc is no record with fields");
    site.run(&format!("table create c {order_flags}")).exits(2, "order.proto imports money.proto");
    site.write("money.proto", MONEY_PROTO);
    site.run("table create c --schema order.proto").exits(2, "give --message with one of shop.Refund, shop.Order");

    assert_decoded(&site, "a", "--schema step.avsc", &json!({"n": -5}));
    assert_decoded(&site, "b", "--schema step.avsc", &json!({"n": 0}));
    assert_decoded(&site, "c", order_flags, &protobuf_order());
    assert_decoded(&site, "d", order_flags, &protobuf_order());

    let pipeline = "[[pipeline]]\nstream = 'c'\ngroup = 'other'\nschema = 'order.proto'\nmessage = 'shop.Order'";
    site.write_pool(&format!("[pool]\ncommand = ['sh', '-c', \"{ECHO}\"]\n{pipeline}"));
    assert_eq!(site.run("work --config pool.toml --drain").ok().json_lines(), [protobuf_order()]);
}
