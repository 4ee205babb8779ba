//! A server's settings, its log, and what is made from its help.

use std::process::{Command, Stdio};

use serde_json::Value;

use crate::harness::*;

fn weirgate(site: &Site, line: &str, variables: &[(&str, &str)]) -> Process {
    let mut command = Command::new(BINARY);
    Process::start(
        command.args(line.split(' ')).envs(variables.iter().copied()).current_dir(site.path("")).stdin(Stdio::null()),
    )
}

#[test]
fn a_flag_wins_over_a_variable_and_that_over_the_file() {
    let site = Site::without_server();
    site.write(
        "server.toml",
        format!("listen = '{}:0'\ndata = 'file'\nnode = 'file'\nshards = 3\ninsecure = true", own_host()),
    );
    let variables = [
        ("WEIRGATE_CONFIG", "server.toml"),
        ("WEIRGATE_DATA", "variable"),
        ("WEIRGATE_NODE", "variable"),
        ("WEIRGATE_SHARD", "9"),
    ];
    let mut server = weirgate(&site, "--data flag serve", &variables);
    let nodes =
        weirgate(&site, &format!("nodes --format json --server {}", server.address()), &[]).wait().ok().json_lines();
    assert_eq!(fields(&nodes[0], "node shards"), serde_json::json!(["variable", 3]));
    assert_eq!(["flag", "variable", "file"].map(|folder| site.path(folder).exists()), [true, false, false]);
    assert!(server.stderr().contains("WEIRGATE_SHARD is not a setting; did you mean WEIRGATE_SHARDS?"));
}

#[test]
fn a_server_has_a_default_folder_and_stops_at_ctrl_c() {
    let site = Site::without_server();
    let mut server = weirgate(&site, &format!("serve --listen {}:0", own_host()), &[]);
    weirgate(&site, &format!("stream create s --server {}", server.address()), &[]).wait().ok();
    server.signal(rustix::process::Signal::INT);
    server.wait().exits(0, "stopped");
    weirgate(&site, "stream show s --data weirgate-data", &[]).wait().ok();
}

#[test]
fn a_mistaken_setting_is_named() {
    let site = Site::without_server();
    for (file, expected) in [
        ("\nlisen = 'x'", "server.toml, line 2: a server's config file has no key `lisen`; did you mean `listen`?"),
        ("query_memory = '1GiB'", "did you mean `query-memory`?"),
        ("[server]\nlisten = 'x'", "keys go at the top"),
        ("[pool]", "weirgate work --config"),
        ("data = '~/here'", "only a shell knows ~"),
        ("shards = 0", "`shards` cannot have that value"),
        ("insecure = 'yes'", "must be true or false"),
        ("kafka-setting = [['a']]", "must be a list"),
        ("config = 'server.toml'", "cannot name another"),
        ("cluster = 'a'", "--cluster is for a node on Kafka"),
        ("listen = '0.0.0.0:0'", "--tokens"),
    ] {
        site.write("server.toml", file);
        weirgate(&site, "serve --config server.toml", &[]).wait().exits(2, expected);
    }
    weirgate(&site, "doctor --config missing.toml", &[]).wait().exits(2, "cannot read missing.toml");
    weirgate(&site, "serve", &[("WEIRGATE_SHARDS", "many")]).wait().exits(2, "WEIRGATE_SHARDS cannot have that value");
    weirgate(&site, "serve", &[("WEIRGATE_INSECURE", "no")]).wait().exits(2, "give true or false");
}

#[test]
fn the_log_is_json_on_request() {
    let site = Site::without_server();
    site.fill("s", 1);
    let output =
        site.work("s --drain --log-format json", &worker(r#"printf 'a "quote"\033\n' >&2; verdict=hold"#)).wait();
    let lines: Vec<Value> = output.stderr.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    assert!(lines.iter().all(|line| line["time"].as_str().unwrap().ends_with('Z')));
    let has = |level: &str, source: &str, text: &str| {
        lines.iter().any(|line| {
            line["level"] == level && line["source"] == source && line["message"].as_str().unwrap().contains(text)
        })
    };
    assert!(has("info", "worker", r#"a "quote""#) && has("warn", "weirgate", "1 key held"), "{lines:?}");
    site.write("server.toml", "log-format = 'json'\nlisten = 'nowhere'");
    weirgate(&site, "serve --config server.toml", &[]).wait().exits(2, r#""level":"error""#);
}

#[test]
fn a_server_s_log_has_times_and_a_slow_query_without_its_text() {
    let site = Site::without_server();
    let start = |name: &str, flags: &str| {
        let mut server = weirgate(&site, &format!("serve --data {name} --listen {}:0{flags}", own_host()), &[]);
        let address = server.address().replace(r#""}"#, "");
        let query = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r) SELECT 'private', count(*) FROM r";
        let mut command = Command::new(BINARY);
        (server, Process::start(command.args(["sql", "--server", &address, "--timeout", "5100ms", query])))
    };
    let runs = [start("usual", ""), start("verbose", " --log-format json --log-level info,slow_query=debug")];
    let [usual, verbose] = runs.map(|(server, query)| {
        query.wait().exits(1, "did not end within");
        wait_until("the slow query to be logged", || server.stderr().contains("a query was slow"));
        server.signal(rustix::process::Signal::TERM);
        server.wait().ok().stderr
    });

    assert!(usual.lines().all(|line| line.starts_with("20") && line.contains("Z  ")), "{usual}");
    assert!(usual.contains(" WARN a query was slow tables=") && !usual.contains("private"), "{usual}");
    let lines: Vec<Value> = verbose.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    assert!(lines.iter().any(|line| line["fields"]["took_ms"].as_u64() >= Some(5000)), "{verbose}");
    assert!(lines.iter().any(|line| line["level"] == "debug" && line["fields"]["sql"].to_string().contains("private")));
}

#[test]
fn the_log_level_chooses_what_is_logged() {
    let site = Site::without_server();
    site.fill("s", 1);
    let log = |group: &str, filter: &str| {
        let line = format!("s --drain --group {group} --log-level {filter}");
        let log = site.work(&line, &worker("echo chatter >&2; verdict=hold")).wait().stderr;
        ["made group", "chatter", "1 key held"].map(|text| log.contains(text))
    };
    assert_eq!(log("a", "info"), [true, true, true]);
    assert_eq!(log("b", "warn"), [false, false, true]);
    assert_eq!(log("c", "error,worker=info"), [false, true, false]);
    weirgate(&site, "stream list", &[("WEIRGATE_LOG_LEVEL", "warning")]).wait().exits(2, "is not a level; give off");
}

#[test]
fn completions_and_man_pages_have_the_commands() {
    let site = Site::without_server();
    for shell in ["bash", "zsh", "fish"] {
        let script = site.run(&format!("completions {shell}")).ok().stdout;
        assert!(script.contains("redrive") && script.contains("staleness") && !script.contains("__guard"), "{shell}");
    }
    site.run("man pages").ok();
    assert!(
        site.read("pages/weirgate.1").contains("Examples")
            && site.read("pages/weirgate-group-retry.1").contains("offset")
    );
}
