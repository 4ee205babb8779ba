//! `work --url`, against endpoints that are slow, busy or behind a proxy.

use std::io::{BufRead, BufReader, Write};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::harness::*;

/// `status` is given each record and its `Idempotency-Key`.
fn endpoint(status: impl Fn(Value, String) -> &'static str + Send + Clone + 'static) -> String {
    serve_connections(move |connection| {
        let mut input = BufReader::new(&connection);
        let key = head_of(&mut input).iter().find_map(|line| line.strip_prefix("idempotency-key: ").map(String::from));
        let record = serde_json::from_str(&input.lines().next().unwrap().unwrap()).unwrap();
        let status = status(record, key.unwrap());
        let _ = write!(&connection, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
    })
}

#[test]
fn a_key_waits_for_its_open_request_and_other_keys_do_not() {
    let (site, applied) = (Site::with_server(), Arc::new(Mutex::new(Vec::new())));
    site.produce(["a", "a", "b"]);
    let log = applied.clone();
    let address = endpoint(move |record, key| {
        let offset = record["offset"].as_u64().unwrap();
        if offset == 0 && record["attempt"] == 1 {
            // With one worker, that comes only after the timeout.
            wait_until("the other key", || !log.lock().unwrap().is_empty());
            std::thread::sleep(std::time::Duration::from_millis(500));
        }
        log.lock().unwrap().push((offset, key));
        "200 OK"
    });
    site.run(&format!("work s --url http://{address} --workers 1 --timeout 2s --backoff 1ms --drain")).ok();
    let (offsets, keys): (Vec<_>, Vec<_>) = applied.lock().unwrap().iter().cloned().unzip();
    assert_eq!(offsets, [2, 0, 0, 1]);
    assert!(keys[1] == keys[2] && keys[0] != keys[1] && keys[1] != keys[3], "{keys:?}");
}

#[test]
fn retry_after_never_shortens_the_backoff() {
    let site = Site::with_server();
    site.produce(["a", "b"]);
    let address = endpoint(|record, _| match record["key"].as_str() {
        Some("a") => "503 Busy\r\nRetry-After: 0",
        _ => "503 Busy\r\nRetry-After: Thu, 01 Jan 2015 00:00:00 GMT",
    });
    let _work = site.start(&format!("work s --group g --url http://{address} --backoff 5m"));
    let status = site.wait_for_status("both to wait", |status| status["delayed"] == 2);
    let waits_long = |key: &Value| key["attempt"] == 1 && key["retry_in_ms"].as_u64() > Some(60_000);
    assert!(status["top_keys"].as_array().unwrap().iter().all(waits_long), "{status}");
}

#[test]
fn an_https_url_is_reached_through_https_proxy() {
    let (site, asked) = (Site::with_server(), Arc::new(Mutex::new(Vec::new())));
    site.produce(["a"]);
    let log = asked.clone();
    let proxy =
        serve_connections(move |connection| log.lock().unwrap().extend(head_of(&mut BufReader::new(connection))));
    let target = format!("{}:8443", own_host());
    let mut work = site.command(&format!("work s --url https://{target}/hook --attempts 1 --drain"));
    work.env("HTTPS_PROXY", format!("http://me:secret@{proxy}")).env_remove("NO_PROXY").env_remove("no_proxy");
    Process::start(&mut work).wait().exits(3, "1 key held");
    let asked = asked.lock().unwrap();
    assert_eq!(asked[0], format!("CONNECT {target} HTTP/1.1"));
    assert!(asked.iter().any(|line| line.ends_with("Basic bWU6c2VjcmV0")), "{asked:?}");
}

#[test]
fn each_redrive_has_a_new_idempotency_key() {
    let (site, keys) = (Site::with_server(), Arc::new(Mutex::new(std::collections::BTreeSet::new())));
    site.produce(["a"]);
    let seen = keys.clone();
    let address = endpoint(move |_, key| {
        seen.lock().unwrap().insert(key);
        "422 No"
    });
    for _ in 0..3 {
        site.run(&format!("work s --group g --url http://{address} --drain")).exits(3, "1 new dead letter");
        site.run("group redrive s g").ok();
    }
    assert_eq!(keys.lock().unwrap().len(), 3);
}

#[test]
fn a_key_waits_for_a_request_that_was_open_when_its_pool_stopped() {
    let site = Site::with_server();
    site.produce(["a", "a"]);
    let (arrived, arrivals) = std::sync::mpsc::channel();
    let address = serve_connections(move |mut connection| {
        let _ = arrived.send(());
        let _ = std::io::copy(&mut connection, &mut std::io::sink());
    });
    let work = site.start(&format!("work s --group g --url http://{address} --grace 100ms"));
    wait_until("the request", || arrivals.try_recv().is_ok());
    work.signal(rustix::process::Signal::TERM);
    work.wait().exits(0, "the URL had not answered");
    assert_eq!(fields(&site.status(), "lag delayed"), serde_json::json!([2, 1]));
}
