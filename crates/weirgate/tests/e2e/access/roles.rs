use std::collections::BTreeMap;

use prost_reflect::{DescriptorPool, MethodDescriptor};
use weirgate_api::Error;

use super::*;

/// The roles that may make a call, by the manual. A call that it does not name fails the test.
fn allowed(method: &MethodDescriptor) -> Vec<&'static str> {
    if method.full_name().contains(".peers.") {
        return vec!["node"];
    }
    let page = std::fs::read_to_string(project_root().join("docs/access.md")).unwrap();
    let row = page.lines().find(|line| line.starts_with('|') && line.contains(&format!("`{}`", method.name())));
    match row.unwrap_or_else(|| panic!("the manual gives {} no role", method.name())).split('|').nth(1).unwrap().trim()
    {
        "every role except `node`" => vec!["read", "write", "work", "admin"],
        "`read`" => vec!["read", "work", "admin"],
        "`write`" => vec!["write", "admin"],
        "`work`" => vec!["work", "admin"],
        other => Vec::from_iter((other == "`admin`").then_some("admin")),
    }
}

fn methods(descriptors: &[u8]) -> Vec<(String, MethodDescriptor)> {
    let pool = DescriptorPool::decode(descriptors).unwrap();
    let of_service = |service: prost_reflect::ServiceDescriptor| Vec::from_iter(service.methods());
    let path =
        |method: MethodDescriptor| (format!("/{}/{}", method.parent_service().full_name(), method.name()), method);
    pool.services().flat_map(of_service).map(path).collect()
}

/// The reason that an empty request fails with, over gRPC.
fn call(site: &Site, path: &str, name: Option<&str>) -> Option<&'static str> {
    block_on(async {
        let channel = tonic::transport::Endpoint::new(format!("http://{}", site.address.as_ref().unwrap())).unwrap();
        let (mut client, mut request) = (
            tonic::client::Grpc::new(channel.connect().await.unwrap()),
            tonic::Request::new(futures::stream::iter([()])),
        );
        name.map(|name| {
            request.metadata_mut().insert("authorization", format!("Bearer {}", secret(name)).parse().unwrap())
        });
        client.ready().await.unwrap();
        let answer =
            client.streaming(request, path.parse().unwrap(), tonic_prost::ProstCodec::<(), ()>::default()).await;
        answer.err().map(|status| Error::from(status).reason().name())
    })
}

#[test]
fn every_call_of_the_api_and_between_nodes_needs_its_role() {
    let site = site_with_tokens("").serving();
    let all =
        BTreeMap::from_iter([weirgate_api::DESCRIPTORS, weirgate_peers::DESCRIPTORS].into_iter().flat_map(methods));
    assert!(all.len() > 50, "{}", all.len());
    for (path, method) in all {
        assert_eq!(
            [None, Some("unknown")].map(|name| call(&site, &path, name)),
            [Some("UNAUTHENTICATED"); 2],
            "{path}"
        );
        assert_eq!(
            [site.http(&format!("POST {path}"), "").0, site.http_as("unknown", &format!("POST {path}"), "").0],
            [401; 2]
        );
        for role in ROLES {
            let (reason, (status, _)) =
                (call(&site, &path, Some(role)), site.http_as(role, &format!("POST {path}"), "{}"));
            let is_denied = !allowed(&method).contains(&role);
            assert_eq!(
                [reason == Some("PERMISSION_DENIED"), status == 403],
                [is_denied; 2],
                "{role} {path}: {reason:?} {status}"
            );
            assert!(reason != Some("UNAUTHENTICATED") && status != 401, "{role} {path}");
        }
    }
    let reflection = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
    assert_eq!([None, Some("write")].map(|name| call(&site, reflection, name)), [Some("UNAUTHENTICATED"), None]);
    assert_eq!(call(&site, "/grpc.health.v1.Health/Check", None), None);
    assert!(!site.server().stderr().contains(SECRET));
}

#[test]
fn every_call_of_the_api_keeps_to_its_token_s_names() {
    let site = site_with_tokens(&token("limited", "admin", "streams = ['mine']\ntables = ['MINE*']")).serving();
    ["mine", "theirs"].iter().for_each(|name| site.furnish(name));
    site.run_as("admin", "table alias theirs2 theirs").ok();
    site.run_as("admin", "table alias mine2 mine").ok();
    let named = json!({"stream": "theirs", "table": "theirs", "name": "theirs2", "group": "g", "id": "c",
        "sql": "SELECT * FROM mine, theirs", "join": {"stream": "theirs", "group": "g", "reader": 1}});
    for (path, method) in methods(weirgate_api::DESCRIPTORS) {
        let mut request = named.as_object().unwrap().clone();
        request.retain(|field, _| method.input().get_field_by_name(field).is_some());
        if !request.is_empty() {
            let (status, body) =
                site.http_as("limited", &format!("POST {path}"), &Value::from(request.clone()).to_string());
            assert!(status == 403 && body.contains("has no right on"), "{path}: {status} {body}");
        }
        if method.name() != "ListNodes" && (request.is_empty() || ["ListGroups", "GetLag"].contains(&method.name())) {
            let (status, body) = site.http_as("limited", &format!("POST {path}"), "{}");
            assert!(status == 200 && body.contains("mine") && !body.contains("theirs"), "{path}: {status} {body}");
        }
    }
}

#[test]
fn the_plain_routes_need_their_role_and_their_names() {
    let site = site_with_tokens(&token("limited", "admin", "streams = ['mine']\ntables = ['mine']")).serving();
    site.furnish("s");
    for (route, body, roles) in [
        ("POST /v1/streams/s/records", "{}\n", "write admin"),
        ("GET /v1/streams/s/groups/g", "", "read work admin"),
        ("POST /v1/sql", r#"{"sql": "SELECT * FROM s"}"#, "read work admin"),
        ("GET /v1/tables/s/rows/k", "", "read work admin"),
        ("GET /metrics", "", "read work admin"),
    ] {
        assert_eq!([site.http(route, body).0, site.http_as("limited", route, body).0], [401, 403], "{route}");
        assert_eq!(
            ROLES.map(|role| site.http_as(role, route, body).0),
            ROLES.map(|role| if roles.contains(role) { 200 } else { 403 }),
            "{route}"
        );
    }
    assert_eq!(
        ["GET /healthz", "GET /readyz", "GET /", "GET /other"].map(|route| site.http(route, "").0),
        [200, 200, 200, 401]
    );
    for path in
        ["/console/../v1/tables/s/rows/k", "/console/%2e%2e/metrics", "//metrics", "/healthz/../metrics", "/%6detrics"]
    {
        assert!([401, 404].contains(&site.http(&format!("GET {path}"), "").0), "{path}");
    }
}

#[test]
fn a_table_needs_its_own_right_and_gives_none_on_its_stream() {
    let tokens = [token("streams", "admin", "streams = ['']"), token("tables", "admin", "tables = ['s*', 'other']")];
    let site = site_with_tokens(&tokens.concat()).serving();
    ["s", "hidden"].iter().for_each(|name| site.furnish(name));
    site.run_as("admin", "table alias s2 s hidden=0").ok();
    let sql = |name, query| site.http_as(name, "POST /v1/sql", &json!({"sql": query}).to_string()).0;
    assert_eq!([sql("streams", "SELECT * FROM s"), sql("tables", "SELECT * FROM S")], [403, 200]);
    for query in [
        "SELECT * FROM s2",
        "DESCRIBE hidden",
        "EXPLAIN SELECT * FROM hidden",
        "SELECT (SELECT max(id) FROM \"HIDDEN\") FROM s",
        "WITH s AS (SELECT * FROM hidden) SELECT * FROM s",
    ] {
        assert_eq!(sql("tables", query), 403, "{query}");
    }
    let kinds = |name| {
        Value::from_iter(site.run_as(name, "lag --format json").ok().json_lines().iter().map(|lag| lag["kind"].clone()))
    };
    assert_eq!([kinds("streams"), kinds("tables")], [json!(["group", "group"]), json!(["table"])]);
    site.run_as("streams", "table create other --stream s").exits(1, "no right on table other");
    site.run_as("tables", "table alias other hidden").exits(1, "no right on table hidden");
    site.run_as("tables", "table seal s").ok();
    assert!(!site.run_as("tables", "table alias").ok().stdout.contains("hidden"));
    for line in ["table alias s2 s", "table alias s2 --delete"] {
        assert!(!site.run_as("tables", line).exits(1, "no right on").stderr.contains("hidden"));
    }
    assert!(site.run_as("write", "stream show s").ok().stdout.contains("(hidden)"));
    for line in [
        "table create other --stream s",
        "table rejects s",
        "table seek s --to start",
        "table set s --add-columns x",
        "table set s --alter-columns x",
        "table set s --evolve true",
        "table rejects s --retry",
        "table create other --from-table s",
        "consume s",
    ] {
        site.run_as("tables", line).exits(1, "no right on stream s");
    }
}

#[test]
fn a_copy_needs_a_right_on_the_old_table() {
    let site = site_with_tokens(&token("limited", "admin", "streams = ['s']\ntables = ['mine*']")).serving();
    site.furnish("s");
    for flags in ["--from-table s", "--from-table s --stream s", "--from-table absent"] {
        site.run_as("limited", &format!("table create mine {flags}")).exits(1, "no right on table");
    }
    site.run_as("limited", "table create mine --stream s").ok();
    site.run_as("limited", "table create mine2 --from-table mine").ok();
}

#[test]
fn a_worker_s_token_can_work_and_write_nowhere() {
    let site = site_with_tokens(&token("billing", "work", "streams = ['s']")).serving();
    site.furnish("s");
    assert!(site.run_as("billing", "work s --group g --drain --each -- env").ok().stdout.contains("WEIRGATE_OFFSET"));
    site.run_as("billing", "consume s --cursor c --drain").ok();
    site.run_as("read", "consume s --cursor c --drain").exits(1, "lacks the role work");
    site.run_as("billing", "group create s h --dead-letter s2").exits(1, "lacks the role write");
    site.run_as("billing", "group create s h --kafka-group other").exits(1, "lacks the role admin");
    site.run_as("billing", "group create s h --dead-letter s.h.dead").ok();
    site.write("more.jsonl", "{}\n");
    site.run_as("write", "produce s more.jsonl").ok();
    site.run_as("billing", "work s --group g --drain --output s2 --each -- touch ran").exits(1, "lacks the role write");
    assert!(!site.path("ran").exists());
    let log = site.server().stderr();
    assert!(
        log.contains("token admin called Streams/CreateStream") && log.contains("Subscribe was denied to token read"),
        "{log}"
    );
    let mode = std::os::unix::fs::MetadataExt::mode(
        &std::fs::metadata(site.path(if is_on_kafka() { "weirgate-data" } else { "data" })).unwrap(),
    );
    assert_eq!(mode & 0o777, 0o700);

    let mut pool =
        site.command(&format!("work s --group g --listen {}:0 --tokens tokens.toml --each -- true", own_host()));
    let mut pool = Process::start(pool.env("WEIRGATE_TOKEN", secret("billing")));
    let (address, header) = (pool.address(), format!("Authorization: Bearer {}", secret("read")));
    assert_eq!(
        ["GET /healthz", "GET /status", "GET /metrics"].map(|route| http(&address, route, "").0),
        [200, 401, 401]
    );
    assert_eq!(http_with(&address, "GET /metrics", &[&header], "").0, 200);
}

#[test]
fn a_name_is_exact_unless_it_ends_in_a_star() {
    let tokens = [token("exact", "read", "streams = ['orders']"), token("prefix", "read", "streams = ['orders*']")];
    let site = site_with_tokens(&tokens.concat()).serving();
    for (stream, status_if_exact) in [("orders", 0), ("orders.billing.dead", 0), ("ordersecret", 1)] {
        site.run_as("admin", &format!("stream create {stream}")).ok();
        site.run_as("exact", &format!("consume {stream} --drain")).exits(status_if_exact, "");
        site.run_as("prefix", &format!("consume {stream} --drain")).ok();
    }
}

#[test]
fn the_calls_of_a_token_end_when_it_is_removed() {
    let site = site_with_tokens(&token("app", "work", "")).serving();
    site.furnish("s");
    let start = |name, line| Process::start(site.bare_command(line).env("WEIRGATE_TOKEN", secret(name)));
    let [alone, in_group] = ["consume s", "consume s --group g --ack"].map(|line| start("app", line));
    let mut other = start("read", "consume s");
    wait_until("all to read", || [&alone, &in_group, &other].iter().all(|reader| !reader.stdout().is_empty()));
    site.write("tokens.toml", ROLES.map(|role| token(role, role, "")).concat());
    site.server().signal(rustix::process::Signal::HUP);
    [alone, in_group].into_iter().for_each(|reader| drop(reader.wait().exits(1, "token")));
    site.run_as("write", "produce s rows.jsonl").ok();
    wait_until("the other to read on", || other.stdout().lines().count() == 2);
    assert!(!other.has_ended());
}

#[test]
fn no_role_reaches_further_by_way_of_a_group() {
    let tokens = [token("worker", "work", "streams = ['s']"), token("letters", "write", "streams = ['s.g.dead']")];
    let site = site_with_tokens(&tokens.concat()).serving();
    site.furnish("s");
    site.run_as("worker", "work s --group g --on-failure skip --drain --each -- true").exits(1, "admin");
    site.run_as("worker", "work s --group g --attempts 9 --drain --each -- true").ok();
    site.run_as("worker", "group create s new").ok();
    site.run_as("admin", "stream create s.g.dead");
    site.run_as("letters", "produce s.g.dead rows.jsonl").exits(1, "dead letters");
}
