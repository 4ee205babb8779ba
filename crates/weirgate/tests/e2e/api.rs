//! The port, as other clients see it.

use futures::StreamExt;
use serde_json::{Value, json};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::{ServerReflectionRequest, server_reflection_request::MessageRequest};

use crate::harness::*;

fn call(site: &Site, method_and_path: &str, body: &str) -> (u16, Value) {
    let (status, body) = site.http(method_and_path, body);
    (status, serde_json::from_str(&body).unwrap_or_else(|_| panic!("{method_and_path} gave {body:?}")))
}

#[test]
fn plain_routes() {
    let site = Site::with_server();
    site.run("stream create s").ok();
    assert_eq!([site.http("GET /healthz", "").0, site.http("GET /readyz", "").0], [200, 200]);
    for body in [r#"{"id":7}"#, r#"[{"id":7}]"#, "{\"id\":7}\n", "ID;x\r\n7;y\r\n"] {
        let (status, written) = call(&site, "POST /v1/streams/s/records?key_field=id", body);
        assert_eq!((status, &written["records"]), (200, &json!(1)), "{written}");
    }
    assert_eq!(site.run("consume s --key 7 --drain").ok().stdout.lines().count(), 4);

    site.run("group create s g").ok();
    let (status, mut group) = call(&site, "GET /v1/streams/s/groups/g", "");
    let mut shown = site.status();
    assert!(group["oldest_age_ms"].take().is_u64() && shown["oldest_age_ms"].take().is_u64());
    assert_eq!((status, &group, &group["runnable"]), (200, &shown, &json!(4)));

    for (request, body, expected) in [
        ("POST /v1/streams/s/records?key_field=id", "{\"id\":1}\n{}".into(), (400, "INVALID_ARGUMENT")),
        ("POST /v1/streams/s/records?keyfield=id", String::new(), (400, "INVALID_ARGUMENT")),
        ("POST /v1/streams/s/records", "\n".repeat(17 << 20), (413, "TOO_LARGE")),
        ("POST /v1/streams/s/records?input=lines", "\n".repeat(15 << 20), (413, "TOO_LARGE")),
        ("POST /v1/streams/__weirgate/records", "x".into(), (400, "INVALID_ARGUMENT")),
        ("GET /v1/streams/t/groups/g", String::new(), (404, "NO_SUCH_STREAM")),
        ("GET /v1/streams/s/groups/h", String::new(), (404, "NO_SUCH_GROUP")),
        ("POST /v1/streams/s/records?key_field=id", "id,x7,y".into(), (400, "INVALID_ARGUMENT")),
        ("GET /v1/streams/s/records", String::new(), (404, "NO_SUCH_CALL")),
        ("GET /nothing", String::new(), (404, "NO_SUCH_CALL")),
    ] {
        let (status, error) = call(&site, request, &body);
        assert_eq!((status, error["reason"].as_str().unwrap()), expected, "{request}: {error}");
    }
    assert_eq!(site.status()["lag"], 4, "a refused request writes nothing");
}

#[test]
fn every_call_is_served_as_json() {
    let site = Site::with_server();
    let group = r#""stream":"s","group":"g""#;
    let cursor = r#""stream":"s","id":"c","partition":0"#;
    let table = r#""table":"t""#;
    let mut calls = vec![
        ("Streams/CreateStream", r#""stream":"s""#.to_owned(), "/partitions/0/end", json!(0)),
        ("Streams/Produce", r#""stream":"s","records":[{"value":"aGk="}]"#.into(), "/records", json!(1)),
        (
            "Streams/UpdateStream",
            r#""stream":"s","settings":{"file_size":2097152}"#.into(),
            "/settings/file_size",
            json!(2 << 20),
        ),
        ("Streams/GrowStream", r#""stream":"s","partitions":2"#.into(), "/partitions/1/partition", json!(1)),
        ("Streams/GetStream", r#""stream":"s""#.into(), "/partitions/0/end", json!(1)),
        ("Streams/ListStreams", String::new(), "/streams/0/stream", json!("s")),
        ("Streams/Subscribe", r#""stream":"s","drain":true"#.into(), "/records/0/value", json!("aGk=")),
        ("Groups/CreateGroup", format!(r#"{group},"settings":{{"order":"ORDER_NONE"}}"#), "/progress/lag", json!(1)),
        (
            "Groups/UpdateGroup",
            format!(r#"{group},"settings":{{"attempts":0}}"#),
            "/settings/order",
            json!("ORDER_NONE"),
        ),
        ("Groups/PauseGroup", group.into(), "/paused", json!(true)),
        ("Groups/ResumeGroup", group.into(), "/paused", json!(false)),
        ("Groups/GetGroup", group.into(), "/settings/attempts", json!(0)),
        ("Groups/ListGroups", String::new(), "/groups/0/group", json!("g")),
        ("Groups/Read", format!(r#""join":{{{group},"reader":1}}"#), "/seats", json!([])),
        ("Groups/RetryRecords", format!(r#"{group},"all":true"#), "/records", json!(0)),
        ("Groups/SkipRecords", format!(r#"{group},"key":"aw==""#), "/records", json!(0)),
        ("Groups/Redrive", group.into(), "/records", json!(0)),
        ("Groups/SeekGroup", format!(r#"{group},"to":"end""#), "/partitions/0/skipped", json!(1)),
        ("Nodes/ListNodes", String::new(), "/nodes/0/alive", json!(true)),
        ("Streams/GetLag", String::new(), "/lags/0/consumer/name", json!("g")),
        ("Cursors/SetCursor", format!(r#"{cursor},"offset":1"#), "/offset", json!(1)),
        ("Cursors/GetCursor", cursor.into(), "/offset", json!(1)),
        ("Cursors/SeekCursor", format!(r#"{cursor},"to":"start""#), "/cursors/0/offset", json!(0)),
        ("Cursors/ListCursors", r#""stream":"s""#.into(), "/cursors/0/id", json!("c")),
        ("Cursors/QueryEarliestCursor", r#""stream":"s","partition":1"#.into(), "/offset", json!(-1)),
        ("Cursors/DeleteCursor", cursor.into(), "/deleted", json!(1)),
        ("Cursors/TruncateFromEarliestCursor", r#""stream":"s""#.into(), "/partitions/0/removed", json!(0)),
        ("Streams/TruncateStream", r#""stream":"s""#.into(), "/partitions/0/removed", json!(1)),
        (
            "Streams/Produce",
            r#""stream":"s","partition":0,"records":[{"key":"aw==","value":"eyJhIjoxfQ=="},{}]"#.into(),
            "/records",
            json!(2),
        ),
        ("Tables/CreateTable", format!(r#"{table},"stream":"s","upsert":true"#), "/columns/0/type", json!("BIGINT")),
        (
            "Tables/UpdateTable",
            format!(r#"{table},"settings":{{"segment_rows":9}}"#),
            "/settings/segment_rows",
            json!(9),
        ),
        ("Tables/ListReplicas", table.into(), "/replicas/0/state", json!("REPLICA_STATE_SERVING")),
        ("Tables/SetAlias", r#""name":"a","targets":[{"table":"t"}]"#.into(), "/targets/0/percent", json!(100)),
        ("Tables/ListAliases", String::new(), "/aliases/0/name", json!("a")),
        ("Tables/DeleteAlias", r#""name":"a""#.into(), "", json!({})),
        ("Tables/Query", r#""sql":"SELECT a + $1 AS b FROM t","params":["2"]"#.into(), "/rows", json!("{\"b\":3}\n")),
        ("Tables/Lookup", format!(r#"{table},"keys":["aw=="]"#), "/rows/0", json!(r#"{"a":1}"#)),
        ("Tables/ListRejects", table.into(), "/rejects/0/record/offset", json!(2)),
        ("Tables/DismissRejects", table.into(), "/dismissed", json!(1)),
        ("Tables/DropDamagedSegments", table.into(), "/rows", json!(1)),
        ("Tables/SealTable", table.into(), "/segments", json!(1)),
        ("Tables/ListSegments", table.into(), "/segments/0/state", json!("SEGMENT_STATE_ONLINE")),
        ("Tables/PauseTable", table.into(), "/paused", json!(true)),
        ("Tables/SeekTable", format!(r#"{table},"to":"start""#), "/partitions/0/repeated", json!(2)),
        ("Tables/GetTable", table.into(), "/rows", json!(0)),
        ("Tables/ResumeTable", table.into(), "/paused", json!(false)),
        ("Tables/ListTables", String::new(), "/tables/0/table", json!("t")),
        ("Tables/DeleteTable", table.into(), "", json!({})),
        ("Groups/DeleteGroup", group.into(), "", json!({})),
        ("Streams/DeleteStream", r#""stream":"s""#.into(), "", json!({})),
    ];
    for (name, fields, pointer, expected) in &calls {
        let (status, body) = site.http(&format!("POST /weirgate.v1.{name}"), format!("{{{fields}}}"));
        let has_it = |line| serde_json::from_str::<Value>(line).unwrap().pointer(pointer) == Some(expected);
        assert!(status == 200 && body.lines().any(has_it), "{name} gave {status} {body}");
        let (status, error) = call(&site, &format!("POST /weirgate.v1.{name}"), r#"{"misspelt":1}"#);
        assert_eq!((status, &error["reason"]), (400, &json!("INVALID_ARGUMENT")), "{name}");
    }
    for service in prost_reflect::DescriptorPool::decode(weirgate_api::DESCRIPTORS).unwrap().services() {
        for method in service.methods().map(|method| format!("{}/{}", service.name(), method.name())) {
            calls.swap_remove(
                calls.iter().position(|call| call.0 == method).unwrap_or_else(|| panic!("{method} is not tested")),
            );
        }
    }
}

#[test]
fn grpc_has_health_and_reflection() {
    let site = Site::with_server();
    block_on(async {
        let channel = tonic::transport::Endpoint::new(format!("http://{}", site.address.as_ref().unwrap()))
            .unwrap()
            .connect_lazy();
        let health = HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.unwrap();
        assert_eq!(health.get_ref().status(), ServingStatus::Serving);
        let request = ServerReflectionRequest {
            host: String::new(),
            message_request: Some(MessageRequest::ListServices(String::new())),
        };
        let responses =
            ServerReflectionClient::new(channel).server_reflection_info(futures::stream::iter([request])).await;
        let services = format!("{:?}", responses.unwrap().into_inner().next().await);
        assert!(services.contains("weirgate.v1.Streams") && services.contains("weirgate.v1.Groups"), "{services}");
    });
}

#[test]
fn a_request_of_countless_tiny_records_is_refused_before_it_fills_the_memory() {
    let site = Site::with_server();
    let records = std::iter::repeat_n(&weirgate_api::Record::default(), 1_100_000).collect();
    let request = weirgate_api::ProduceRequest {
        records,
        rest: weirgate_api::rest::ProduceRequest { stream: "s".into(), create: true, ..Default::default() },
    };
    let refusal = block_on(async { site.client().streams().produce(request).await }).unwrap_err();
    assert_eq!(weirgate_api::Error::from(refusal).reason().name(), "TOO_LARGE");
    let body = format!(r#"{{"stream":"s","records":[{}{{}}]}}"#, "{},".repeat(5_000_000));
    assert_eq!(site.http("POST /weirgate.v1.Streams/Produce", body).0, 413);
    assert!(site.server().peak_mib() < 100, "{} MiB", site.server().peak_mib());
}

#[test]
fn a_large_call_between_nodes_is_read_unless_it_has_countless_parts() {
    use weirgate_peers::peers_client::PeersClient;
    use weirgate_peers::{AskRequest, RelayRequest};

    let site = Site::with_server();
    let reason = |status| weirgate_api::Error::from(status).reason().name();
    block_on(async {
        let endpoint = tonic::transport::Endpoint::new(format!("http://{}", site.address.as_ref().unwrap())).unwrap();
        let mut peers = PeersClient::new(endpoint.connect().await.unwrap());
        // The call is addressed to no node, and that is found only once it has been decoded.
        let large = AskRequest { json: vec![b' '; 3 << 20].into(), ..AskRequest::default() };
        assert_eq!(reason(peers.ask(large).await.unwrap_err()), "UNAVAILABLE");
        let countless = RelayRequest { seats: vec![Default::default(); 1_100_000], ..RelayRequest::default() };
        assert_eq!(reason(peers.relay(futures::stream::iter([countless])).await.unwrap_err()), "TOO_LARGE");
    });
}
