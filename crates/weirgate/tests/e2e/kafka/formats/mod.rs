//! Avro, Protobuf and JSON Schema, as Confluent's serializers write them with a real registry.

mod files;
mod keys;
mod outages;
mod values;

use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use serde_json::Value;

use super::debezium::partners::Script;
use crate::harness::*;

/// This variable names a Python that has `confluent-kafka[avro,protobuf,json]`, if `python3` does not.
const PYTHON: &str = "WEIRGATE_TEST_PYTHON";
/// This worker acks each record, and gives its value as the output.
const ECHO: &str = "jq -c --unbuffered '{ack: .id, output: .value}'";

/// A running registry, with the records of `samples.py` that were written by it.
struct Registry {
    url: String,
    samples: Value,
    _script: Script,
}

impl Registry {
    /// Returns the registry that other tests are using, or starts one. It stops when the last of them ends.
    fn shared() -> Arc<Self> {
        static RUNNING: Mutex<Weak<Registry>> = Mutex::new(Weak::new());
        let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
        let registry = running.upgrade().unwrap_or_else(|| Arc::new(Self::start()));
        *running = Arc::downgrade(&registry);
        registry
    }

    fn start() -> Self {
        let mut script = Script::start("registry", &["--host", &own_host()]);
        let url = script.wait_until_ready();
        let mut python = Command::new(std::env::var_os(PYTHON).unwrap_or("python3".into()));
        python.args(["-c", include_str!("samples.py"), &url]).env("NO_PROXY", "*");
        let samples = Process::start(&mut python).wait().ok().json_lines().remove(0);
        Self { url, samples, _script: script }
    }

    /// Starts a proxy to the registry. Returns it with the registry's URL through it.
    fn behind_proxy(&self) -> (Proxy, String) {
        let address = self.url.split('/').nth(2).unwrap();
        let proxy = Proxy::to(address);
        let url = self.url.replace(address, &proxy.address);
        (proxy, url)
    }

    fn write(&self, site: &Site, stream: &str, sample: &str) {
        let lines: String = self.samples[sample].as_array().unwrap().iter().map(|line| format!("{line}\n")).collect();
        site.feed(&format!("produce {stream} --input records"), lines).ok();
    }
}

/// Starts a node that has the registry at `url`, on the engine that is being tested.
fn site_with_registry(url: &str) -> Site {
    let mut site = Site::without_server();
    if is_on_kafka() {
        site = Site::beside(Kafka::shared());
        site.flags += " --manage-topics --store store";
    }
    site.flags += &format!(" --schema-registry {url}");
    site.serving()
}

/// Checks that a stream's table, `consume` and a pool each decode its only record as `expected`.
#[track_caller]
fn assert_decoded(site: &Site, stream: &str, flags: &str, expected: &Value) {
    let expected = std::slice::from_ref(expected);
    assert_eq!(site.run(&format!("consume {stream} --drain --decode {flags}")).ok().json_lines(), expected);
    assert_eq!(site.work(&format!("{stream} --drain --decode {flags}"), ECHO).wait().ok().json_lines(), expected);
    site.run(&format!("table create {stream} {flags}")).ok();
    let mut rows = site.sql(&format!("SELECT * FROM {stream}"), "--format json").ok().json_lines();
    // A query shows bytes in hexadecimal, and a decoded record has them in base64.
    if let Some(raw) = rows[0].get_mut("raw") {
        assert_eq!(raw, "00ff");
        *raw = "AP8=".into();
    }
    assert_eq!(rows, expected);
}

fn protobuf_order() -> Value {
    serde_json::json!({
        "id": 7,
        "total": {"currency": "EUR", "cents": -1234},
        "at": "2024-02-29T12:00:00Z",
        "items": ["lamp", "café"],
        "paid": false,
    })
}

#[test]
#[ignore = "needs a registry"]
fn the_manual_reads_avro_and_protobuf() {
    // The page's records name the ids that a new registry gives.
    let mut registry = Script::start("registry", &["--host", &own_host()]);
    let url = registry.wait_until_ready();
    let site = site_with_registry(&url);
    let page = std::fs::read_to_string(project_root().join("docs/formats.md")).unwrap();
    site.write("formats.md", page.replace("http://127.0.0.1:8081/apis/ccompat/v6", &url));
    assert!(crate::docs::run_page(&site, &site.path("formats.md"), &path_with_weirgate(), &[]) >= 10);
    assert_eq!(
        site.rows("SELECT item, total FROM latest ORDER BY 1"),
        serde_json::json!([["desk", 80.0], ["mug", 6.25]])
    );
}
