//! Several pipelines in one pool, and the ways in which records reach workers.

use std::io::{BufRead, BufReader, Read, Write};

use serde_json::{Value, json};

use crate::harness::*;

/// `body` is as for [`worker`], and also sees `$stream`.
fn start_pool(site: &Site, flags: &str, config: &str, body: &str) -> Process {
    site.write_pool(config);
    site.work(
        &format!("--config pool.toml {flags}"),
        &worker(&format!(r#"stream=${{line#*\"stream\":\"}}; stream=${{stream%%\"*}}; {body}"#)),
    )
}

const URGENT_AND_LOW: &str = "[[pipeline]]\nstream = 'low'\n[[pipeline]]\nstream = 'urgent'\npriority = 1\n";

fn python(site: &Site, flags: &str, script: &str) -> Process {
    Process::start(
        site.command(&format!("work {flags} -- python3 -u -c")).arg(format!("import json, os, sys, time\n{script}")),
    )
}

#[test]
fn starved_by_urgency() {
    let site = Site::with_server();
    site.fill("urgent", 100_000);
    site.run("stream create low").ok();
    let mut pool =
        start_pool(&site, "--workers 2 --listen 127.0.0.1:0", URGENT_AND_LOW, "echo $stream >> runs; sleep 0.01");
    // The ten would rightly run at once if they reached the workers first.
    wait_until("urgent records to run", || site.read("runs").lines().count() > 10);
    site.fill("low", 10);
    wait_until("the ten to finish", || {
        site.run("group show low default --format json").stdout.contains(r#""lag":0,"runn"#)
    });
    let status: Value = serde_json::from_str(&http(&pool.address(), "GET /status", "").1).unwrap();
    assert!(status["pipelines"][0]["longest_wait_ms"].as_u64() > Some(50), "{status}");
    let runs = site.read("runs");
    let between = runs[runs.find("low").unwrap()..runs.rfind("low").unwrap()].matches("urgent").count();
    assert!((60..1000).contains(&between), "{between} urgent records ran among the ten");
}

#[test]
fn equal_priority() {
    let site = Site::with_server();
    site.fill("urgent", 200);
    site.fill("low", 1000);
    // Long enough that what waits is given back, and comes again.
    let body = "echo $offset >> $stream; case $stream$offset in urgent?0 | low500) sleep 0.2;; low300) sleep 1;; esac";
    start_pool(&site, "--workers 1 --drain", URGENT_AND_LOW, body).wait().ok();
    assert_eq!((site.numbers("urgent"), site.numbers("low")), ((0..200).collect(), (0..1000).collect()));

    site.run("stream create s --partitions 4").ok();
    site.produce((0..1000).map(|number| format!("k{number}")));
    let config = "[[pipeline]]\nstream = 's'\norder = 'partition'
        [[pipeline]]\nstream = 'urgent'\ngroup = 'again'\npriority = 1";
    let body = r#"part=${line#*\"partition\":}; part=${part%%,*}
        echo $offset >> $stream$part; sleep 0.002; echo $offset >> $stream$part"#;
    start_pool(&site, "--workers 8 --drain", config, body).wait().ok();
    let each = ["s0", "s1", "s2", "s3"].map(|file| site.numbers(file));
    assert_eq!(each.concat().len(), 2000);
    for runs in each {
        assert_eq!(runs, (0..runs.len() as u32).map(|line| line / 2).collect::<Vec<_>>());
    }
}

#[test]
fn a_strict_priority_holds_across_round_trips_and_writes() {
    let site = Site::with_server();
    site.fill("urgent", 40);
    site.fill("low", 40);
    let body = r#"sleep 0.02; echo "{\"ack\":$id,\"output\":\"$stream\"}"; continue"#;
    let order = start_pool(&site, "--workers 1 --min-share 0 --drain", URGENT_AND_LOW, body).wait().ok().stdout;
    // A grant is waited for only briefly, so on a busy machine a few get past.
    assert!(order.rsplit_once("urgent").unwrap().0.matches("low").count() < 10, "{order}");
}

#[test]
fn a_pipeline_that_always_fails_lets_the_others_drain() {
    let site = Site::with_server();
    site.fill("urgent", 100);
    site.fill("low", 100);
    let body = "[ $stream = low ] && sleep 0.03 || verdict=retry";
    start_pool(&site, "--workers 1 --drain", URGENT_AND_LOW, body)
        .wait()
        .exits(1, "of stream urgent, no record has succeeded");
    assert_eq!(site.json("group show low default")["lag"], 0);
}

#[test]
fn a_timeout_in_a_window_charges_only_its_cause() {
    let site = Site::with_server();
    site.fill("s", 4);
    // It answers only once it has been through all that has come.
    let script = r#"while lines=$(dd bs=64k count=1 2>/dev/null) && [ "$lines" ]; do
        case $lines in *'"offset":2,'*) sleep 600;; esac
        echo "$lines" | sed 's/."id":\([0-9]*\).*/{"ack":\1}/'
    done"#;
    site.work("s --group g --workers 1 --window 4 --timeout 1s --attempts 1 --drain", script)
        .wait()
        .exits(3, "1 key held");
    assert_eq!(site.status()["top_keys"][0]["offset"], 2);
    site.work("s --group h --timeout 100ms --drain", "sleep 600")
        .wait()
        .exits(1, "ran out of time before it read a record");
}

#[test]
fn partitions_stay_in_order_while_weights_share_the_time() {
    let site = Site::with_server();
    site.run("stream create s --partitions 3").ok();
    site.produce((0..300).map(|number| format!("k{number}")));
    site.fill("quick", 100_000);
    site.fill("slow", 100_000);
    let config = "[pool]\nworkers = 16\n[[pipeline]]\nstream = 's'\norder = 'partition'\npriority = 1
        [[pipeline]]\nstream = 'quick'\norder = 'none'\nweight = 3\n[[pipeline]]\nstream = 'slow'\norder = 'none'";
    let body = r#"case $stream in
        s) part=${line#*\"partition\":}; part=${part%%,*}; echo $offset >> p$part; sleep 0.01; echo $offset >> p$part;;
        quick) sleep 0.05;;
        slow) sleep 0.5;;
    esac"#;
    let mut pool = start_pool(&site, "--listen 127.0.0.1:0", config, body);
    let address = pool.address();
    let [quick, slow] = wait_for("enough work", || {
        let status: Value = serde_json::from_str(&http(&address, "GET /status", "").1).unwrap();
        let times = [1, 2].map(|index| status["pipelines"][index]["worker_ms"].as_f64().unwrap_or(0.0));
        (status["pipelines"][0]["acked"] == 300 && times[0] + times[1] > 120_000.0).then_some(times)
    });
    assert!((2.7..3.3).contains(&(quick / slow)), "{quick} ms against {slow} ms");
    for runs in ["p0", "p1", "p2"].map(|file| site.numbers(file)) {
        assert_eq!(runs, (0..runs.len() as u32).map(|line| line / 2).collect::<Vec<_>>());
    }
    assert!(
        http(&address, "GET /metrics", "").1.contains(r#"weirgate_pool_acked_total{stream="s",group="default"} 300"#)
    );
}

#[test]
fn a_pipeline_keeps_to_its_max_workers_and_timeout() {
    let site = Site::with_server();
    site.fill("few", 30);
    site.fill("hung", 1);
    let config =
        "[[pipeline]]\nstream = 'few'\nmax-workers = 2\n[[pipeline]]\nstream = 'hung'\ntimeout = '300ms'\nattempts = 1";
    let body = "[ $stream = few ] || sleep 600; echo 1 >> runs; sleep 0.05; echo 0 >> runs";
    start_pool(&site, "--workers 6 --drain", config, body).wait().exits(3, "within the timeout of 300ms");
    let at_once = site
        .numbers("runs")
        .into_iter()
        .scan(0, |running, starts| Some(*running + 2 * starts as i32 - 1).inspect(|now| *running = *now));
    assert_eq!(at_once.max(), Some(2));
}

#[test]
fn a_config_file_gives_the_command_and_one_pipeline_a_batch() {
    let site = Site::with_server();
    site.fill("single", 2);
    site.fill("batched", 2);
    site.write("worker.sh", worker(r#"printf '%s\n' "$line" >> lines"#));
    site.write_pool(
        "[pool]\ncommand = ['sh', 'worker.sh']\nworkers = 1\n[[pipeline]]\nstream = 'single'
        [[pipeline]]\nstream = 'batched'\nbatch = 2\nbatch-wait = '1h'",
    );
    let summary = site.json("work --config pool.toml --drain");
    assert_eq!(fields(&summary["pipelines"][0], "group priority weight"), json!(["default", 10, 1]));
    let size = |line: &str| serde_json::from_str::<Value>(line).unwrap()["records"].as_array().map(Vec::len);
    let mut sizes = Vec::from_iter(site.read("lines").lines().map(size));
    sizes.sort_unstable();
    assert_eq!(sizes, [None, None, Some(2)]);
}

#[test]
fn a_window_has_different_keys_and_takes_answers_in_any_order() {
    if !machine_can("python3 -V") {
        return;
    }
    let site = Site::with_server();
    site.produce(["a", "b", "c", "d"].repeat(20));
    let script = "while four := [json.loads(line) for _, line in zip(range(4), sys.stdin)]:
    assert len({record['key'] for record in four}) == 4
    for record in reversed(four): print(json.dumps({'ack': record['id']}))";
    let output = python(&site, "s --workers 1 --window 4 --attempts 1 --drain --format json", script).wait().ok();
    assert_eq!(fields(&output.json_lines()[0], "acked failed"), json!([80, 0]));
}

#[test]
fn only_the_killer_in_a_window_is_charged() {
    let site = Site::with_server();
    site.fill("s", 40);
    // Through `cat`, it has read more than it is working on.
    let script = format!("cat | {}", worker("echo $offset-$attempt >> runs; [ $offset != 7 ] || kill -9 0"));
    site.work("s --group g --workers 2 --window 8 --attempts 2 --backoff 10ms --drain", &script)
        .wait()
        .exits(3, "none uses up an attempt");
    assert_eq!(fields(&site.status(), "lag held"), json!([1, 1]));
    assert!(site.read("runs").lines().all(|run| run.ends_with("-1") || run == "7-2"), "{}", site.read("runs"));
}

#[test]
fn a_failed_batch_is_split_before_an_attempt_is_used() {
    if !machine_can("python3 -V") {
        return;
    }
    let site = Site::with_server();
    site.produce(["a", "b", "c"].repeat(20));
    for (group, failure) in [("said", "print(json.dumps({'retry': batch['id']}))"), ("died", "sys.exit(1)")] {
        let script = format!(
            "for batch in map(json.loads, sys.stdin):
    offsets = [record['offset'] for record in batch['records']]
    assert offsets == sorted(offsets) and len(offsets) <= 16 and all(record['attempt'] == 1 for record in batch['records'])
    if 13 in offsets: {failure}
    else: print(json.dumps({{'ack': batch['id'], 'output': [[offset, len(offsets)] for offset in offsets]}}))"
        );
        let flags =
            format!("s --group {group} --batch 16 --attempts 1 --on-failure dead-letter --output {group} --drain");
        python(&site, &flags, &script).wait().exits(3, "1 new dead letter");
        let done = site.run(&format!("consume {group} --drain")).json_lines();
        for key in 0..3 {
            let of_key = done.iter().map(|output| output[0].as_u64().unwrap()).filter(|offset| offset % 3 == key);
            assert!(of_key.eq((key..60).step_by(3).filter(|offset| *offset != 13)), "{done:?}");
        }
        assert!(done.iter().any(|output| output[1] == 16), "{done:?}");
    }
}

#[test]
fn a_batch_waits_until_it_is_full() {
    let site = Site::with_server();
    site.fill("s", 2);
    let _work = site.work("s --group g --batch 3 --batch-wait 1h", &worker(r#"echo "$line" >> lines"#));
    site.wait_for_status("the two to be granted", |status| status["running"] == 2);
    site.fill("s", 1);
    site.wait_for_status("the batch", |status| status["lag"] == 0);
    assert_eq!(serde_json::from_str::<Value>(&site.read("lines")).unwrap()["records"].as_array().unwrap().len(), 3);
}

#[test]
fn output_is_durable_before_its_ack_and_a_drain_follows_it() {
    let mut site = Site::with_server();
    site.produce((0..3000).map(|number| format!("k{}", number % 50)));
    site.write_pool("[[pipeline]]\nstream = 's'\ngroup = 'g'\noutput = 'next'\nlease = '2s'\n[[pipeline]]\nstream = 'next'\noutput = 'last'\nlease = '2s'");
    let script = worker(r#"echo "{\"ack\":$id,\"output\":\"$offset\"}"; continue"#);
    for done in [300, 600, 900] {
        let mut work = site.work("--config pool.toml", &script);
        site.wait_for_status("some work", |status| status["lag"].as_u64() < Some(3000 - done));
        work.kill();
        site.restart_server();
    }
    site.work("--config pool.toml --drain", &script).wait().ok();
    let outputs = site.run("consume next --drain --format json").json_lines();
    let distinct: std::collections::BTreeSet<u64> =
        outputs.iter().map(|output| output["value"].as_str().unwrap().parse().unwrap()).collect();
    assert!(distinct.into_iter().eq(0..3000));
    let first = outputs.iter().find(|output| output["value"] == "7").unwrap();
    assert_eq!(fields(first, "key headers"), json!(["k7", [["weirgate-origin", "s:0:7"]]]));
    assert_eq!(site.json("group show next default")["lag"], 0);

    site.fill("t", 1);
    site.work("t --each --output copy --drain", "cat; echo !").wait().ok();
    assert_eq!(site.json("consume copy --drain")["value"], "0!\n");
    site.work("t --output t", "cat").wait().exits(2, "its own stream");
}

#[test]
fn a_url_s_status_is_the_verdict() {
    let (site, listener) = (Site::with_server(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    site.produce(["ok", "bad", "busy", "moved", "silent"]);
    let url = format!("http://me:secret@{}/hook", listener.local_addr().unwrap());
    let answer = |connection: std::net::TcpStream| {
        let mut input = BufReader::new(&connection);
        let head: String = input.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        assert!(head.starts_with("POST /hook") && head.contains("Basic bWU6c2VjcmV0"), "{head}");
        let record: Value = serde_json::from_str(&input.by_ref().lines().next().unwrap().unwrap()).unwrap();
        let status = match record["key"].as_str().unwrap() {
            "ok" => "200 OK",
            "bad" => "422 No",
            "busy" => "503 Busy\r\nRetry-After: 7200",
            "moved" => "302 Found\r\nLocation: /hook",
            _ => return drop(input.read(&mut [0])),
        };
        write!(&connection, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: 4\r\n\r\nbody").unwrap();
    };
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|connection| _ = std::thread::spawn(move || answer(connection)))
    });
    let work = site.start(&format!("work s --group g --url {url} --timeout 1s --backoff 4m --output out"));
    let status =
        site.wait_for_status("all the answers", |status| fields(status, "lag delayed dead") == json!([3, 3, 1]));
    let waits = status["top_keys"]
        .as_array()
        .unwrap()
        .iter()
        .map(|key| (key["retry_in_ms"].as_u64() > Some(3_600_000), key["error"].as_str().unwrap()));
    assert!(
        waits.eq([
            (true, "the URL answered 503 Service Unavailable: body"),
            (false, "the URL answered 302 Found: body"),
            (false, "the worker gave no answer within the timeout of 1s"),
        ]),
        "{status}"
    );
    assert_eq!(site.run("consume out --drain").stdout, "body\n");
    assert!(!work.stderr().contains("secret"));
}

#[test]
fn the_example_workers_agree() {
    let site = Site::with_server();
    std::os::unix::fs::symlink(project_root().join("examples"), site.path("examples")).unwrap();
    site.feed(
        "produce s --key-field customer",
        r#"[{"customer":"a","total":"2.5"},{"customer":"b","total":"twelve"}]"#,
    )
    .ok();
    for (program, ending) in [("python3", "py"), ("node", "js"), ("php", "php"), ("sh", "sh")] {
        if machine_can(&format!("command -v {program}")) {
            let output = site
                .run(&format!("work s --group {ending} --drain -- {program} examples/worker.{ending}"))
                .exits(3, "1 key held");
            assert!(output.stderr.contains("billed a 2.50"), "{}", output.stderr);
        }
    }
}
