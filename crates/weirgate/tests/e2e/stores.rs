//! What an S3 store lacks, or is given in vain, is named before a table needs it.

use std::io::{BufReader, Write};
use std::sync::{Arc, Mutex};

use crate::harness::*;

/// Runs `doctor` on a store at `address`. It is always given that endpoint, and `variables` besides.
fn doctor(address: &str, variables: &[(&str, &str)]) -> Output {
    let site = Site::without_server();
    let mut command = site.command("doctor --listen 127.0.0.1:0 --store s3://bucket");
    command
        .env_clear()
        .env("AWS_ENDPOINT_URL", format!("http://{address}"))
        .env("AWS_METADATA_ENDPOINT", format!("http://{address}"));
    Process::start(command.envs(variables.iter().copied())).wait()
}

/// Gives the address of a store of empty files that has neither conditional puts nor bulk deletes, and its requests.
fn plain_store() -> (String, Arc<Mutex<Vec<String>>>) {
    let requests = Arc::new(Mutex::new(Vec::new()));
    let seen = requests.clone();
    let address = serve_connections(move |connection| {
        let head = head_of(&mut BufReader::new(&connection));
        let is_lacking = head[0].starts_with("POST") || head.iter().any(|line| line.starts_with("if-none-match"));
        let status = if is_lacking { "501 Not Implemented" } else { "200 OK" };
        seen.lock().unwrap().push(head[0].clone());
        let _ =
            write!(&connection, "HTTP/1.1 {status}\r\nETag: \"1\"\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
    });
    (address, requests)
}

#[test]
fn a_store_needs_no_bulk_deletes_and_doctor_names_a_lack_of_conditional_puts() {
    let (address, requests) = plain_store();
    let report =
        doctor(&address, &[("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "secret")]).exits(1, "to fix");
    assert!(report.stdout.contains("conditional put"), "{report:?}");
    assert!(requests.lock().unwrap().last().unwrap().starts_with("DELETE"));
}

#[test]
fn a_profile_is_refused_rather_than_ignored() {
    let (address, requests) = plain_store();
    assert!(doctor(&address, &[("AWS_PROFILE", "work")]).exits(1, "to fix").stdout.contains("AWS_PROFILE is set"));
    assert!(requests.lock().unwrap().is_empty());
}
