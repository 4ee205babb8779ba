//! Tests the client against mock registries.

mod mock;
mod tls;

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;
use weirgate_formats::{Format, MAX_SCHEMA_BYTES};

use self::mock::{Mock, SILENCE};
use super::*;

const GUID: &str = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
/// This is `me:hunter2` in base64.
const BASIC: &str = "bWU6aHVudGVyMg==";

fn document(text: &str, references: &[&str]) -> (u16, String) {
    let references: Vec<_> =
        references.iter().map(|name| json!({"name": name, "subject": format!("a/{name}"), "version": 1})).collect();
    (200, json!({"schema": text, "references": references}).to_string())
}

/// Answers with an Avro record that has a field of each type that it refers to.
fn record(name: &str, references: &[&str]) -> (u16, String) {
    let fields: Vec<_> = references.iter().map(|name| json!({"name": name, "type": name})).collect();
    document(&json!({"type": "record", "name": name, "fields": fields}).to_string(), references)
}

fn not_found(code: u32) -> (u16, String) {
    (404, json!({"error_code": code, "message": "hunter2"}).to_string())
}

fn healthy(path: &str) -> (u16, String) {
    match path {
        "/schemas/ids/1" | "/schemas/ids/2" => record("A", &[]),
        "/schemas/types" => (200, r#"["AVRO"]"#.into()),
        _ if path.starts_with("/schemas/ids/") => not_found(40403),
        _ => not_found(0),
    }
}

fn registry_at(urls: &str) -> Registry {
    Registry::new(RegistrySettings::at(urls.replace("://", "://me:hunter2@"))).unwrap()
}

async fn schema(registry: &Registry, id: u32) -> Arc<Schema> {
    registry.fetch(SchemaId::Number(id)).await.unwrap().unwrap()
}

async fn refusal(registry: &Registry, id: u32) -> String {
    registry.fetch(SchemaId::Number(id)).await.unwrap().err().unwrap()
}

async fn outage(registry: &Registry, id: u32) -> String {
    let error = registry.fetch(SchemaId::Number(id)).await.err().unwrap();
    assert_eq!(error.reason(), Reason::Unavailable);
    error.to_string()
}

/// Asserts that a message has `part`, and no secret.
#[track_caller]
fn assert_has(message: &str, part: &str) {
    assert!(message.contains(part) && !message.contains("hunter2") && !message.contains(BASIC), "{message}");
}

#[tokio::test]
async fn each_login_is_sent() {
    let mock = Mock::start(healthy).await;
    let plain = RegistrySettings::at(&mock.url);
    let in_url = RegistrySettings::at(mock.url.replace("://", "://me:hunter%32@"));
    let basic = RegistrySettings { login: Some(Login::Basic("me:hunter2".into())), ..plain.clone() };
    let bearer = RegistrySettings {
        login: Some(Login::Bearer("hunter2".into())),
        logical_cluster: Some("lsrc-1".into()),
        identity_pool: Some("pool-1".into()),
        ..in_url.clone()
    };
    let basic_header = &*format!("authorization: Basic {BASIC}");
    for (settings, header) in [
        (&in_url, basic_header),
        (&basic, basic_header),
        (&bearer, "authorization: Bearer hunter2"),
        (&bearer, "target-sr-cluster: lsrc-1"),
        (&bearer, "confluent-identity-pool-id: pool-1"),
    ] {
        assert_has(&format!("{settings:?}"), &mock.url);
        let registry = Registry::new(settings.clone()).unwrap();
        assert_eq!(registry.address(), mock.url);
        registry.check().await.unwrap();
        assert!(mock.last_request().contains(header), "{}", mock.last_request());
    }
    Registry::new(plain).unwrap().check().await.unwrap();
    assert!(!mock.last_request().contains("authorization"));
}

#[test]
fn a_bad_url_is_refused_and_not_quoted() {
    for url in ["", "me:hunter2@a", "http://me:1/hunter2@a", "http://me:1,hunter2@a", "http://a?hunter2", "a:8081"] {
        assert_has(&Registry::new(RegistrySettings::at(url)).err().unwrap().to_string(), "URL is not valid");
        assert_has(&format!("{:?}", RegistrySettings::at(url)), "[]");
    }
}

#[tokio::test]
async fn references_are_fetched_once_and_come_before_their_users() {
    let mock = Mock::start(|path| match path.strip_prefix("/apis/ccompat/v6").unwrap() {
        "/subjects/a%2FB/versions/1" => record("B", &["D"]),
        "/subjects/a%2FC/versions/1" => record("C", &["D"]),
        "/subjects/a%2FD/versions/1" => record("D", &[]),
        path if path == format!("/schemas/guids/{GUID}") => record("A", &["B", "C"]),
        _ => not_found(0),
    })
    .await;
    let registry = registry_at(&format!("{}/apis/ccompat/v6/", mock.url));
    let schema = registry.fetch(SchemaId::Guid(GUID.parse().unwrap())).await.unwrap().unwrap();
    assert_eq!(schema.source.format, Format::Avro);
    assert_eq!(schema.source.references.iter().map(|file| &file.name).collect::<Vec<_>>(), ["D", "B", "C"]);
    assert_eq!(mock.paths().len(), 4);
}

#[tokio::test]
async fn a_schema_that_is_missing_or_unusable_is_a_refusal() {
    let mock = Mock::start(|path| match path {
        "/schemas/ids/3" => document("{", &[]),
        "/schemas/ids/4" => record("A", &["Gone"]),
        "/schemas/ids/5" => (200, json!({"schema": "", "schemaType": "XML"}).to_string()),
        "/schemas/ids/6" => document(&"a".repeat(MAX_SCHEMA_BYTES + 1), &[]),
        "/schemas/ids/7" => (200, format!("{{{}", " ".repeat(client::MAX_BODY_BYTES))),
        "/schemas/ids/8" => record("A", &["N"]),
        "/schemas/ids/9" => not_found(0),
        "/schemas/ids/10" => record("A", &["Loop"]),
        "/schemas/ids/11" => record("A", &["Deleted"]),
        "/subjects/a%2FLoop/versions/1" => record("Loop", &["Loop"]),
        "/subjects/a%2FDeleted/versions/1?deleted=true" => record("Deleted", &[]),
        _ if path.starts_with("/subjects/a%2FN") => record("N", &[&"N".repeat(path.matches('N').count() + 1)]),
        _ => healthy(path),
    })
    .await;
    let registry = registry_at(&mock.url);
    for (id, reason) in [
        (9, "no such schema"),
        (99, "no such schema"),
        (3, "Avro schema cannot be used"),
        (4, "version 1 of the subject a/Gone"),
        (5, "type is XML"),
        (6, "over 4 MiB"),
        (7, "over 4 MiB"),
        (8, "more than 256"),
    ] {
        assert_has(&refusal(&registry, id).await, reason);
    }
    assert!(registry.fetch(SchemaId::Number(10)).await.is_ok());
    schema(&registry, 11).await;
}

#[tokio::test]
async fn any_other_failure_is_an_outage() {
    for (status, body, advice) in [
        (401, "hunter2", "check the login"),
        (403, "", "the right to read"),
        (429, "", "limit on requests"),
        (500, r#"{"error_code":40403}"#, "its health"),
        (200, "<html>hunter2</html>", "proxy"),
        (200, "{}", "proxy"),
        (404, "<html></html>", "path"),
        (404, r#"{"error_code":404}"#, "path"),
        (307, "/again", "redirects"),
    ] {
        let mock = Mock::start(move |_| (status, body.into())).await;
        let registry = registry_at(&mock.url);
        let message = outage(&registry, 1).await;
        assert_has(&message, advice);
        assert_has(&message, &mock.url);
        assert_has(&registry.check().await.unwrap_err().to_string(), advice);
    }
}

#[tokio::test]
async fn a_silent_registry_times_out_and_gets_few_requests() {
    let mock = Mock::start(|_| (SILENCE, String::new())).await;
    let registry = Arc::new(registry_at(&mock.url));
    let mut fetches = tokio::task::JoinSet::new();
    for id in 0..3 * MAX_FETCHES as u32 {
        let registry = registry.clone();
        fetches.spawn(async move { outage(&registry, id).await });
    }
    for message in fetches.join_all().await {
        assert_has(&message, "did not answer in time");
    }
    assert_eq!(mock.paths().len(), MAX_FETCHES);
}

#[tokio::test]
async fn a_404_is_believed_only_from_a_registry_that_is_up() {
    let has_started = AtomicBool::new(false);
    let starting = Mock::start(move |path| {
        if has_started.swap(true, Ordering::Relaxed) { healthy(path) } else { (404, "<html></html>".into()) }
    });
    schema(&registry_at(&starting.await.url), 1).await;

    let without_types = Mock::start(|path| if path == "/schemas/ids/1" { healthy(path) } else { not_found(0) }).await;
    let registry = registry_at(&without_types.url);
    schema(&registry, 1).await;
    assert_has(&refusal(&registry, 3).await, "no such schema");
}

#[tokio::test]
async fn a_redirect_is_followed_only_within_the_server() {
    let other = Mock::start(healthy).await;
    let elsewhere = format!("{}/schemas/ids/1", other.url);
    let mock = Mock::start(move |path| match path {
        "/schemas/ids/3" => (307, "/schemas/ids/1".into()),
        "/schemas/ids/4" => (307, elsewhere.clone()),
        _ => healthy(path),
    })
    .await;
    let registry = registry_at(&mock.url);
    schema(&registry, 3).await;
    assert_has(&outage(&registry, 4).await, "redirects");
    assert!(other.paths().is_empty());
}

#[tokio::test]
async fn the_url_that_worked_is_tried_first() {
    let broken = Mock::start(|_| (503, String::new())).await;
    let working = Mock::start(healthy).await;
    let registry = registry_at(&format!("{}, {}", broken.url, working.url));
    schema(&registry, 1).await;
    schema(&registry, 2).await;
    assert_eq!((broken.paths().len(), working.paths().len()), (1, 2));
}

#[tokio::test]
async fn fetches_are_shared_and_a_failure_is_soon_forgotten() {
    let has_failed = AtomicBool::new(false);
    let mock = Mock::start(move |path| {
        let fails = path == "/schemas/ids/2" && !has_failed.swap(true, Ordering::Relaxed);
        if fails { (503, String::new()) } else { healthy(path) }
    })
    .await;
    let registry = registry_at(&mock.url);
    let (one, other) = tokio::join!(schema(&registry, 1), schema(&registry, 1));
    assert!(Arc::ptr_eq(&one, &other));
    assert_eq!(outage(&registry, 2).await, outage(&registry, 3).await);
    schema(&registry, 1).await;
    assert_eq!(mock.paths(), ["/schemas/ids/1", "/schemas/ids/2"]);
    tokio::time::sleep(FAIL_FAST_PERIOD).await;
    schema(&registry, 2).await;
}
