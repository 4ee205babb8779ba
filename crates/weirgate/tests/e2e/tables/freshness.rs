use rdkafka::producer::{BaseRecord, Producer};
use weirgate_api::text::parse_staleness;

use super::*;

fn ask(site: &Site, body: Value) -> (u16, Value) {
    let (status, body) = site.http("POST /v1/sql", body.to_string());
    (status, serde_json::from_str(&body).unwrap())
}

#[test]
pub fn a_write_is_always_seen_by_its_mark_and_by_default() {
    let site = site_with_table(3, "--upsert --segment-rows 40", "n BIGINT");
    for n in 0..150 {
        let written =
            site.http(&format!("POST /v1/streams/s/records?key=k&partition={}", n / 50), json!({"n": n}).to_string()).1;
        let mark = serde_json::from_str::<Value>(&written).unwrap()["mark"].as_str().unwrap().to_owned();
        let wishes = if n % 2 == 0 { format!("staleness=any&after={mark}") } else { String::new() };
        let found: Value =
            serde_json::from_str(&site.http(&format!("GET /v1/tables/t/rows/k?{wishes}"), "").1).unwrap();
        assert!(found["row"]["n"] == n && found["freshness"]["mark"].as_str().unwrap().contains(&mark), "{found}");
    }
    let found = site.run("get t k --format json").ok();
    assert_eq!(found.json_lines(), [json!({"n": 149})]);
    assert_eq!(fields(&serde_json::from_str(&found.stderr).unwrap(), "table staleness_ms"), json!(["t", 0]));
    let mark = write_numbers(&site, "", 0..50_000);
    assert_eq!(site.rows_with("SELECT max(n) FROM t", &format!("--staleness any --after {mark}")), json!([[49_999]]));
    site.sql("SELECT * FROM t", "--after other:0:1").exits(2, "no table of this query reads");
    site.sql("SELECT * FROM t", "--after s@0:0:1").exits(1, "two streams");
    site.sql("SELECT * FROM t", "--after s:0:999999 --wait 0s").exits(4, "the mark is past its end");
}

#[test]
pub fn quiet_is_fresh() {
    let mut site = site_with_table(2, "", "n BIGINT");
    if let Some(kafka) = &site.kafka {
        let producer = kafka.transaction();
        producer.send(BaseRecord::to("s").partition(1).key("k").payload("{}").timestamp(1000)).unwrap();
        producer.flush(TIMEOUT).and_then(|()| producer.commit_transaction(TIMEOUT)).unwrap();
        wait_until("the commit's marker", || kafka.ends("s", 1..2) == [2]);
    } else {
        write_records(&site, "--partition 1", &[("k", Some("{}"), 1000)]);
    }
    site.restart_server();
    let (status, answer) = ask(&site, json!({"sql": "SELECT count(*) AS c FROM t", "staleness": "1s"}));
    assert_eq!(
        (status, fields(&answer, "columns rows")),
        (200, json!([[{"name": "c", "type": "BIGINT"}], [{"c": 1}]]))
    );
    let freshness = &answer["freshness"];
    assert_eq!(fields(freshness, "lag newest_record table"), json!([0, "1970-01-01T00:00:01Z", "t"]));
    // On Kafka, a node may already have a proof that meets the bound.
    let oldest_ms = if site.kafka.is_some() { 1000 } else { 0 };
    assert!(freshness["staleness_ms"].as_u64().is_some_and(|age| age <= oldest_ms), "{freshness}");
    assert!(
        freshness["complete_as_of"].as_str() > Some("2026")
            && (freshness["nodes"] == json!([site.address]) || !site.others.is_empty()),
        "{freshness}"
    );
}

#[test]
pub fn each_bound_holds_for_every_table_of_a_query() {
    let site = site_with_table(4, "--upsert", "n BIGINT");
    site.create_table("live --stream s", "n BIGINT").ok();
    let early = write_numbers(&site, "--partition 0", 0..10);
    site.run("table pause t").ok();
    let late = write_numbers(&site, "--partition 2", 10..15);
    let join = "SELECT count(*) FROM live JOIN t USING (n)";
    for flags in ["", "--staleness 1ms", "--max-lag 4", &format!("--staleness any --after {late}")] {
        let refusal = site.sql(join, &format!("--wait 300ms {flags}"));
        assert_eq!(
            refusal
                .exits(
                    4,
                    "table t is not fresh enough after 300ms: partition 2 is 5 offsets behind, at 0 (it is paused"
                )
                .stdout,
            ""
        );
    }
    site.run("get t 12 --wait 0s").exits(4, "partition 2");
    for body in [
        json!({"sql": join, "wait": "0s"}),
        json!({"sql": join, "wait": "0s", "staleness": "any", "max_lag": 4}),
        json!({"sql": join, "wait": "0s", "staleness": "any", "after": late}),
    ] {
        let (status, answer) = ask(&site, body);
        assert!(status == 503 && answer["reason"] == "TOO_STALE", "{status} {answer}");
    }
    assert_eq!(site.http("GET /v1/tables/t/rows/12?wait=0s", "").0, 503);
    for flags in ["--staleness 1h", "--max-lag 5", "--staleness any", &format!("--staleness any --after {early}")] {
        assert_eq!(site.rows_with(join, flags), json!([[10]]), "{flags}");
    }
    site.run("table set t --staleness any").ok();
    let freshness = ask(&site, json!({"sql": "SELECT * FROM t"})).1["freshness"].take();
    assert!(
        freshness["lag"] == 5 && freshness["staleness_ms"].as_u64() > Some(1000) && freshness["mark"] == early,
        "{freshness}"
    );
    let lags = site.run("lag s --format json").ok().json_lines();
    assert_eq!(fields(&lags[6], "kind name partition lag status"), json!(["table", "t", 2, 5, "paused"]));

    let waiting = Process::start(site.command("sql --staleness 0s --wait 2m --format csv").arg(join));
    site.run("table resume t").ok();
    assert_eq!(waiting.wait().ok().stdout, "count(*)\n15\n");
}

#[test]
fn a_query_waits_for_ten_seconds_and_a_staleness_may_be_a_name() {
    let seconds = |name: &str| parse_staleness(name).unwrap().unwrap().as_secs();
    assert_eq!(["low", "medium", "high"].map(seconds), [1, 10, 60]);

    let (site, count) = (site_with_table(1, "--staleness high", "n BIGINT"), "SELECT count(*) FROM t");
    write_numbers(&site, "", 0..10);
    assert_eq!(site.rows_with(count, "--staleness 0s"), json!([[10]]));
    site.run("table pause t").ok();
    write_numbers(&site, "", 10..15);
    site.sql(count, "--staleness 0s").exits(4, "not fresh enough after 10s");
    for name in ["low", "medium"] {
        site.sql(count, &format!("--staleness {name} --wait 0s")).exits(4, "partition 0");
    }
    assert_eq!([site.rows_with(count, "--staleness high"), site.rows(count)], [json!([[10]]), json!([[10]])]);
}

#[test]
pub fn new_partitions_are_read_from_their_start() {
    let mut site = Site::with_server();
    site.run("stream create s --partitions 2").ok();
    write_numbers(&site, "", 0..10);
    site.run("table create t --stream s --from end").ok();
    site.run("stream grow s --partitions 4").ok();
    write_numbers(&site, "--partition 3", 10..20);
    at_every_stage(&mut site, |site| assert_eq!(tally(site), tally_of(10..20)));
}
