"""Encodes the tests' records with Confluent's serializers, which register their schemas.

Usage: samples.py REGISTRY_URL. It prints an object of named lists of records, as `produce --input records` takes them.
"""

import base64
import datetime
import decimal
import io
import json
import sys
import uuid

import fastavro
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    topic_subject_name_strategy,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, timestamp_pb2

REGISTRY = SchemaRegistryClient({"url": sys.argv[1]})
SETTINGS = {"subject.name.strategy": topic_subject_name_strategy}
NOON = datetime.datetime(2024, 2, 29, 12, tzinfo=datetime.UTC)

# These are the descriptors that protoc makes of money.proto and order.proto, which `files.rs` has as text.
MONEY_PROTO = """
    name: "money.proto" package: "shop" syntax: "proto3"
    message_type {
        name: "Money"
        field { name: "currency" number: 1 label: LABEL_OPTIONAL type: TYPE_STRING }
        field { name: "cents" number: 2 label: LABEL_OPTIONAL type: TYPE_SINT64 }
    }"""
ORDER_PROTO = """
    name: "order.proto" package: "shop" syntax: "proto3"
    dependency: ["money.proto", "google/protobuf/timestamp.proto"]
    message_type { name: "Refund" field { name: "reason" number: 1 label: LABEL_OPTIONAL type: TYPE_STRING } }
    message_type {
        name: "Order"
        field { name: "id" number: 1 label: LABEL_OPTIONAL type: TYPE_INT64 }
        field { name: "total" number: 2 label: LABEL_OPTIONAL type: TYPE_MESSAGE type_name: ".shop.Money" }
        field { name: "at" number: 3 label: LABEL_OPTIONAL type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
        field { name: "items" number: 4 label: LABEL_REPEATED type: TYPE_STRING }
        field { name: "paid" number: 5 label: LABEL_OPTIONAL type: TYPE_BOOL }
    }"""


def record_schema(name, optional=(), **types):
    fields = [{"name": field, "type": kind} for field, kind in types.items()]
    fields += [{"name": field, "type": ["null", "string"], "default": None} for field in optional]
    return json.dumps({"type": "record", "name": name, "namespace": "shop", "fields": fields})


def avro(subject, schema, value):
    return AvroSerializer(REGISTRY, schema, conf=SETTINGS)(value, SerializationContext(subject, "value"))


def record(value, key=None):
    def as_json(data):
        return None if data is None else {"base64": base64.b64encode(data).decode()}

    return {"key": as_json(key), "value": as_json(value)}


def avro_order():
    """Returns an order whose schema has logical types, and refers to another schema."""
    REGISTRY.register_schema("money", Schema(record_schema("Money", currency="string", cents="long"), "AVRO"))
    text = record_schema(
        "Order",
        id="long",
        total="shop.Money",
        at={"type": "long", "logicalType": "timestamp-micros"},
        day={"type": "int", "logicalType": "date"},
        tax={"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 2},
        token={"type": "string", "logicalType": "uuid"},
        state={"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]},
        tags={"type": "map", "values": "string"},
        items={"type": "array", "items": "string"},
        raw="bytes",
        optional=["note"],
    )
    order = {
        "id": 7,
        "total": {"currency": "EUR", "cents": -1234},
        "at": NOON,
        "day": NOON.date(),
        "tax": decimal.Decimal("-12.34"),
        "token": uuid.UUID(int=1),
        "state": "PAID",
        "tags": {"gift": "yes"},
        "items": ["lamp", "café"],
        "raw": b"\x00\xff",
    }
    return avro("avro", Schema(text, "AVRO", [SchemaReference("shop.Money", "money", 1)]), order)


def protobuf_order():
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    for text in (MONEY_PROTO, ORDER_PROTO):
        pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    order = message_factory.GetMessageClass(pool.FindMessageTypeByName("shop.Order"))
    at = {"seconds": int(NOON.timestamp())}
    return order(id=7, total={"currency": "EUR", "cents": -1234}, at=at, items=["lamp", "café"])


def framed_protobuf(message):
    serialize = ProtobufSerializer(type(message), REGISTRY, SETTINGS)
    return serialize(message, SerializationContext("protobuf", "value"))


def json_order():
    properties = {"id": {"type": "integer"}, "item": {"type": "string"}}
    schema = json.dumps({"title": "Order", "type": "object", "properties": properties})
    serialize = JSONSerializer(schema, REGISTRY, conf=SETTINGS)
    return serialize({"id": 7, "item": "café"}, SerializationContext("json", "value"))


def step(number):
    return avro("steps", record_schema("Step", n="long"), {"n": number})


def keyed_steps():
    """Returns steps 0 to 2 of key 7, each under another key schema, and then step 3 of key 8."""
    first = record_schema("Key", id="long")
    renamed = record_schema("RenamedKey", id="long")
    wider = record_schema("Key", id="long", optional=["region"])
    keys = [(first, 7), (renamed, 7), (wider, 7), (first, 8)]
    return [record(step(n), avro("keys", schema, {"id": key})) for n, (schema, key) in enumerate(keys)]


def bare_avro(schema, value):
    out = io.BytesIO()
    fastavro.schemaless_writer(out, json.loads(schema), value)
    return out.getvalue()


def main():
    wider_step = avro("steps", record_schema("Step", n="long", optional=["note"]), {"n": 1, "note": "new"})
    unknown_id = b"\x00" + (999_999).to_bytes(4) + step(1)[5:]
    samples = {
        "avro": [record(avro_order())],
        "protobuf": [record(framed_protobuf(protobuf_order()))],
        "json": [record(json_order())],
        "step": [record(step(0))],
        "wider step": [record(wider_step)],
        "keyed steps": keyed_steps(),
        "damaged steps": [record(unknown_id), record(wider_step[:-1]), record(step(3))],
        "bare avro": [record(bare_avro(record_schema("Step", n="long"), {"n": -5}))],
        "bare protobuf": [record(protobuf_order().SerializeToString())],
    }
    print(json.dumps(samples))


main()
