use std::process::Command;

use super::*;

/// Makes `NAME.pem` and `NAME.key`, signed by itself.
fn certify(site: &Site, name: &str, host: &str) {
    let line = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.pem -subj /CN={name} \
         -addext subjectAltName=IP:{host} -addext basicConstraints=critical,CA:FALSE"
    );
    Process::start(Command::new("openssl").args(line.split_whitespace()).current_dir(site.path(""))).wait().ok();
}

#[test]
fn with_tls_no_call_is_taken_in_the_clear_and_each_mistake_is_named() {
    if !machine_can("openssl version && curl -V") {
        return;
    }
    let (mut site, host) = (site_with_tokens(""), own_host());
    for (name, host) in [("own", &*host), ("other", &*host), ("elsewhere", "127.0.0.1")] {
        certify(&site, name, host);
    }
    let serve = |flags: &str| site.run(&format!("serve {flags}"));
    serve("--tls-cert own.pem").exits(2, "give both");
    serve("--tls-cert own.key --tls-key own.key").exits(2, "own.key has no certificate");
    serve("--tls-cert own.pem --tls-key own.pem").exits(2, "own.pem has no private key");
    serve("--tls-cert own.pem --tls-key other.key").exits(2, "other.key cannot be used with own.pem");

    site.flags += " --tls-cert own.pem --tls-key own.key";
    site.address = Some(format!("{host}:0"));
    let site = site.serving();
    let plain = site.address.as_ref().unwrap().strip_prefix("https://").unwrap();
    // One that never finishes its handshake holds up no other.
    let _stalled = std::net::TcpStream::connect(plain).unwrap();
    site.run_as("admin", "stream create s --tls-ca own.pem").ok();
    site.run_as("admin", "stream list").exits(1, "name its authority with --tls-ca");
    site.run_as("admin", "stream list --tls-ca other.pem").exits(1, "name its authority with --tls-ca");
    site.run_as("admin", "stream list --tls-ca own.key").exits(2, "is not a certificate");
    site.run_as("admin", &format!("stream list --server {plain}")).exits(2, "write its address with https://");
    site.run_as("admin", &format!("stream list --server https://{plain},{plain}")).exits(2, "would drop TLS");
    assert_eq!([http(plain, "GET /readyz", "").0, http(plain, "GET /metrics", "").0], [200, 400]);
    for version in ["--http1.1", "--http2"] {
        let line = format!(
            "-fsS --noproxy * {version} --cacert own.pem --oauth2-bearer {} https://{plain}/metrics",
            secret("read")
        );
        Process::start(Command::new("curl").args(line.split(' ')).current_dir(site.path(""))).wait().ok();
    }

    ["pem", "key"].iter().for_each(|kind| site.write(&format!("own.{kind}"), site.read(&format!("elsewhere.{kind}"))));
    site.server().signal(rustix::process::Signal::HUP);
    wait_until("it to read the files", || site.server().stderr().contains("again"));
    site.run_as("admin", "stream list --tls-ca elsewhere.pem").exits(1, "subjectAltName");

    let open = Site::embedded();
    open.run(&format!("stream list --server https://{}", open.address.as_ref().unwrap())).exits(1, "write http://");
}

#[test]
#[ignore = "needs Kafka"]
fn nodes_call_each_other_with_tls_and_their_own_token() {
    let (mut site, host) = (site_with_tokens(""), own_host());
    certify(&site, "own", &host);
    site.write("none.toml", token("admin", "admin", ""));
    site.write("other.toml", token("stranger", "node", ""));
    site.flags += " --tls-cert own.pem --tls-key own.key";
    site.address = Some(format!("{host}:0"));
    let mut site = site.serving();
    let node = format!("{} --listen {host}:0", site.flags);
    site.run(&format!("serve {}", node.replace("tokens.toml", "none.toml"))).exits(2, "nodes need a token");
    let stranger =
        site.run(&format!("serve {}", node.replace("tokens.toml", "other.toml"))).exits(1, "refuses this node's token");
    let mut second = site.start(&format!("serve {node}"));
    second.address();
    site.others.push(second);

    site.write("rows.jsonl", (0..100).map(|id| format!("{{\"id\":{id}}}\n")).collect::<String>());
    let run = |line: &str| site.run_as("admin", &format!("--tls-ca own.pem {line}")).ok();
    for line in ["stream create s --partitions 16", "produce s rows.jsonl --key-field id", "table create t --stream s"]
    {
        run(line);
    }
    let count =
        site.sql("SELECT count(*) FROM t", &format!("--tls-ca own.pem --token {} --format json", secret("read"))).ok();
    let nodes = serde_json::from_str::<Value>(&count.stderr).unwrap()["nodes"].as_array().unwrap().len();
    assert_eq!((&*count.stdout, nodes), ("{\"count(*)\":100}\n", 2));
    // It is a third node, and needs no token for its own calls.
    let own = site.run(&format!("work s {node} --drain --each -- true")).exits(0, "finished 100 records");
    assert!(![own.stderr, stranger.stderr, site.server().stderr(), site.others[0].stderr()].concat().contains(SECRET));
}
