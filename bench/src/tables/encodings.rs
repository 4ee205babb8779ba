//! Writes the benchmarks' orders as Avro, as Protobuf, and as the JSON that Debezium writes by default.

use serde_json::{Value, json};

use crate::load::{self, Order};

pub const AVRO_SCHEMA: &str = r#"{"type":"record","name":"Order","fields":[
    {"name":"id","type":"long"}, {"name":"customer","type":"string"}, {"name":"product","type":"long"},
    {"name":"quantity","type":"long"}, {"name":"price","type":"double"}, {"name":"status","type":"string"},
    {"name":"placed","type":{"type":"long","logicalType":"timestamp-millis"}}]}"#;
pub const PROTOBUF_SCHEMA: &str = r#"syntax = "proto3";
import "google/protobuf/timestamp.proto";
message Order {
    int64 id = 1; string customer = 2; int64 product = 3; int64 quantity = 4; double price = 5; string status = 6;
    google.protobuf.Timestamp placed = 7;
}"#;
/// January 2026 began this many seconds after 1970 did.
const JANUARY_SECONDS: u64 = 1_767_225_600;
/// These bytes end each block of an Avro file. A writer may choose any.
const AVRO_SYNC_MARKER: &[u8; 16] = b"weirgate-orders.";
const ORDERS_IN_AVRO_BLOCK: usize = 1000;

// These are the wire types of Protobuf.
const VARINT: u8 = 0;
const FIXED_64: u8 = 1;
const WITH_LENGTH: u8 = 2;

fn push_varint(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// Appends a number that is not negative, as Avro writes a `long`.
fn push_long(out: &mut Vec<u8>, number: u64) {
    push_varint(out, 2 * number);
}

fn push_avro_bytes(out: &mut Vec<u8>, bytes: impl AsRef<[u8]>) {
    push_long(out, bytes.as_ref().len() as u64);
    out.extend_from_slice(bytes.as_ref());
}

pub fn avro(id: u64) -> Vec<u8> {
    let order = Order::with_id(id);
    let mut out = Vec::new();
    push_long(&mut out, order.id);
    push_avro_bytes(&mut out, order.customer);
    push_long(&mut out, order.product.into());
    push_long(&mut out, order.quantity.into());
    out.extend(order.price.to_le_bytes());
    push_avro_bytes(&mut out, order.status);
    push_long(&mut out, 1000 * (JANUARY_SECONDS + order.placed_second));
    out
}

/// Returns an Avro container file that has these orders, uncompressed.
pub fn avro_file(ids: &[u64]) -> Vec<u8> {
    let mut out = b"Obj\x01".to_vec();
    // The metadata is a map with one entry.
    push_long(&mut out, 1);
    push_avro_bytes(&mut out, "avro.schema");
    push_avro_bytes(&mut out, AVRO_SCHEMA);
    push_long(&mut out, 0);
    out.extend(AVRO_SYNC_MARKER);
    for block in ids.chunks(ORDERS_IN_AVRO_BLOCK) {
        push_long(&mut out, block.len() as u64);
        push_avro_bytes(&mut out, Vec::from_iter(block.iter().copied().flat_map(avro)));
        out.extend(AVRO_SYNC_MARKER);
    }
    out
}

fn push_number_field(out: &mut Vec<u8>, field: u8, number: u64) {
    out.push(field << 3 | VARINT);
    push_varint(out, number);
}

fn push_bytes_field(out: &mut Vec<u8>, field: u8, bytes: impl AsRef<[u8]>) {
    out.push(field << 3 | WITH_LENGTH);
    push_varint(out, bytes.as_ref().len() as u64);
    out.extend_from_slice(bytes.as_ref());
}

pub fn protobuf(id: u64) -> Vec<u8> {
    let order = Order::with_id(id);
    let mut placed = Vec::new();
    push_number_field(&mut placed, 1, JANUARY_SECONDS + order.placed_second);
    let mut out = Vec::new();
    push_number_field(&mut out, 1, order.id);
    push_bytes_field(&mut out, 2, order.customer);
    push_number_field(&mut out, 3, order.product.into());
    push_number_field(&mut out, 4, order.quantity.into());
    out.push(5 << 3 | FIXED_64);
    out.extend(order.price.to_le_bytes());
    push_bytes_field(&mut out, 6, order.status);
    push_bytes_field(&mut out, 7, placed);
    out
}

/// Writes orders as Debezium's inserts into a table of PostgreSQL. Each key and each value has its whole schema.
pub struct Debezium {
    key_schema: String,
    value_schema: String,
}

/// Returns one field of a schema of Kafka Connect.
fn field(name: &str, kind: &str) -> Value {
    json!({"type": kind, "optional": name != "id", "field": name})
}

fn struct_field(name: &str, type_name: &str, fields: &[Value]) -> Value {
    json!({"type": "struct", "fields": fields, "optional": true, "name": type_name, "field": name})
}

fn fields_of_type(kind: &str, names: &str) -> Vec<Value> {
    names.split(' ').map(|name| field(name, kind)).collect()
}

impl Debezium {
    pub fn new() -> Self {
        let mut placed = field("placed", "string");
        placed["name"] = "io.debezium.time.ZonedTimestamp".into();
        let row = [
            field("id", "int64"),
            field("customer", "string"),
            field("product", "int64"),
            field("quantity", "int64"),
            field("price", "double"),
            field("status", "string"),
            placed,
        ];
        let source = [
            fields_of_type("string", "version connector name snapshot db sequence schema table origin"),
            fields_of_type("int64", "ts_ms ts_us ts_ns txId lsn xmin origin_lsn"),
        ];
        let transaction =
            [fields_of_type("string", "id"), fields_of_type("int64", "total_order data_collection_order")];
        let mut envelope = vec![
            struct_field("before", "shop.public.orders.Value", &row),
            struct_field("after", "shop.public.orders.Value", &row),
            struct_field("source", "io.debezium.connector.postgresql.Source", &source.concat()),
            struct_field("transaction", "event.block", &transaction.concat()),
            field("op", "string"),
        ];
        envelope.extend(fields_of_type("int64", "ts_ms ts_us ts_ns"));
        let schema = |name: &str, fields: &[Value]| {
            json!({"type": "struct", "fields": fields, "optional": false, "name": name}).to_string()
        };
        Self {
            key_schema: schema("shop.public.orders.Key", &row[..1]),
            value_schema: schema("shop.public.orders.Envelope", &envelope),
        }
    }

    pub fn key(&self, id: u64) -> String {
        format!(r#"{{"schema":{},"payload":{{"id":{id}}}}}"#, self.key_schema)
    }

    pub fn value(&self, id: u64) -> String {
        let millis = 1000 * JANUARY_SECONDS + id;
        let times = format!(r#""ts_ms":{millis},"ts_us":{millis}000,"ts_ns":{millis}000000"#);
        let lsn = 20_000_000 + 200 * id;
        let source = format!(
            r#"{{"version":"3.7.1.Final","connector":"postgresql","name":"shop","snapshot":"false","db":"shop","sequence":"[\"{lsn}\",\"{lsn}\"]","schema":"public","table":"orders","origin":null,{times},"txId":{id},"lsn":{lsn},"xmin":null,"origin_lsn":null}}"#
        );
        let schema = &self.value_schema;
        let row = load::order(id);
        format!(
            r#"{{"schema":{schema},"payload":{{"before":null,"after":{row},"source":{source},"transaction":null,"op":"c",{times}}}}}"#
        )
    }
}
