//! Plans that are shipped give what one node gives.

use std::io::Read;
use std::process::Stdio;

use weirgate_deadline::Deadline;

use super::*;

#[test]
#[ignore = "needs Kafka"]
fn sql_behaves_as_the_files_say_with_all_rows_on_another_node() {
    let mut site = Site::beside(Kafka::shared()).serving();
    site.flags += " --store store";
    site.add_node();
    crate::tables::queries::run_the_files(site);
}

const COLUMNS: &str =
    "n BIGINT, city TEXT, total DECIMAL(9,2), day DATE, ship STRUCT(zip TEXT, kilos INT), tags TEXT[], extra JSON";
const QUERIES: [&str; 26] = [
    "SELECT count(*) FROM t",
    "SELECT count(*), count(city), min(day), max(total), sum(total), avg(n) FROM t WHERE n % 3 = 0",
    "SELECT count(*) FROM t WHERE n BETWEEN 100 AND 4000",
    "SELECT count(DISTINCT city), count(DISTINCT day) FROM t",
    "SELECT city, count(*), sum(total) FILTER (WHERE n > 500), median(n) FROM t GROUP BY 1 ORDER BY 1",
    "SELECT city, ship.kilos % 2, count(*) FROM t GROUP BY ROLLUP (city, ship.kilos % 2) ORDER BY 1, 2, 3",
    "SELECT city, max(n) AS m FROM t GROUP BY 1 ORDER BY m DESC LIMIT 3",
    "SELECT city, first_value(n ORDER BY total DESC, n), array_agg(n ORDER BY n) FROM t WHERE n < 60 GROUP BY 1 ORDER BY 1",
    "SELECT DISTINCT city FROM t ORDER BY 1",
    "SELECT count(*) FROM (SELECT DISTINCT day FROM t LIMIT 5)",
    "SELECT count(*) FROM (SELECT n FROM t WHERE n > 10 LIMIT 4321)",
    "SELECT count(*) FROM (SELECT n FROM t LIMIT 100000 OFFSET 5990)",
    "SELECT * FROM t ORDER BY total DESC, n LIMIT 7 OFFSET 3",
    "SELECT *, _partition, _offset, _key FROM t WHERE n % 1000 = 1 ORDER BY n",
    "SELECT n FROM t WHERE city = 'a city with a long name, 3' AND day IN ('2026-01-03', '2026-01-04') ORDER BY city, n",
    "SELECT n FROM t WHERE n < 0",
    "SELECT n, json_text(extra, 'a.0'), lpad(ship.zip, 30), upper(city) FROM t WHERE json_text(extra, 'a.0') = '77'",
    "SELECT tag, count(*) FROM (SELECT unnest(tags) AS tag FROM t) GROUP BY 1 ORDER BY 1",
    "SELECT count(*) FROM t WHERE total > (SELECT avg(total) FROM t) AND city LIKE '%2'",
    "SELECT count(*) FROM t WHERE n IN (SELECT n * 2 FROM u) AND NOT EXISTS (SELECT 1 FROM u WHERE u.n = t.n + 3000)",
    "SELECT a.city, count(*) FROM t a JOIN t b ON a.n = b.n + 1 LEFT JOIN u ON u.n = b.n WHERE u.n IS NULL GROUP BY 1 ORDER BY 1",
    "SELECT n FROM (SELECT n, rank() OVER (PARTITION BY city ORDER BY n DESC) AS r FROM t) WHERE r = 2 ORDER BY 1",
    "SELECT n FROM t WHERE n < 3 UNION ALL SELECT max(n) FROM u ORDER BY 1",
    "WITH RECURSIVE r(n) AS (SELECT 1::BIGINT UNION ALL SELECT t.n FROM t JOIN r ON t.n = r.n * 10) SELECT sum(n) FROM r",
    "SELECT count(*), min(n), count(DISTINCT _key) FROM u",
    "SELECT city, count(*) FROM u WHERE n % 2 = 0 GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 4",
];

fn fill(site: &Site, rows: u64) {
    let record = |n: u64| {
        let city = (!n.is_multiple_of(11)).then(|| format!("a city with a long name, {}", n % 7));
        let (ship, tags) = (
            json!({"zip": format!("{:x}", n.wrapping_mul(0x9e37_79b9_7f4a_7c15)), "kilos": n % 9}),
            ["x", "a longer tag than twelve"],
        );
        let (total, day) = (format!("{}.{}", n * 7919 % 1000, n % 100), format!("2026-01-{:02}", 1 + n % 28));
        let row = json!({"n": n, "city": city, "total": total, "day": day, "ship": ship, "tags": tags[..n as usize % 3], "extra": {"a": [n]}});
        format!("{}\n", json!({"key": (n % 2500).to_string(), "value": row.to_string()}))
    };
    site.run("stream create s --partitions 12").ok();
    site.feed("produce s --input records", (0..rows).map(record).collect::<String>()).ok();
    site.create_table(&format!("t --stream s --segment-rows {}", rows / 20), COLUMNS).ok();
}

#[test]
#[ignore = "needs Kafka"]
fn a_replica_pushes_no_condition_through_columns_that_would_multiply_it() {
    let cluster = Cluster::wired(3, None);
    let site = &cluster.site;
    fill(site, 6000);
    site.run("table seal t").ok();
    let quadrupling = crate::tables::with_chain("SELECT n AS s FROM t", "s + s + s + s");
    let greatest = 5999 * 4_i64.pow(14);
    for last in [
        format!("SELECT s FROM t14 WHERE s >= {greatest}"),
        "SELECT max(s) FROM t14".into(),
        "SELECT s FROM t14 ORDER BY s DESC LIMIT 1".into(),
    ] {
        let sql = format!("{quadrupling} {last}");
        assert_eq!(site.rows(&sql), json!([[greatest]]), "{last}");
    }
}

#[test]
#[ignore = "needs Kafka"]
fn a_query_across_nodes_gives_what_one_node_does() {
    let (cluster, alone) = (Cluster::wired(3, None), Site::embedded());
    for site in [&cluster.site, &alone] {
        fill(site, 6000);
        site.create_table("u --stream s --upsert --segment-rows 300", COLUMNS).ok();
    }
    for (at, query) in QUERIES.iter().enumerate() {
        let expected = alone.rows(query);
        (at..at + 2)
            .for_each(|node| assert_eq!(cluster.site.rows_with(query, &cluster.from(node % 3)), expected, "{query}"));
    }
    for (rest, shipped) in [("GROUP BY 1", "mode=Partial"), ("ORDER BY n LIMIT 3", "TopK")] {
        let plan = cluster.site.sql(&format!("EXPLAIN SELECT city FROM t WHERE n > 5 {rest}"), "").ok().stdout;
        let is_shipped = |rest: &str| [shipped, "FilterExec"].iter().all(|step| rest.contains(step));
        assert!(plan.split_once("GatherExec").is_some_and(|(_, rest)| is_shipped(rest)), "{plan}");
    }
}

#[test]
#[ignore = "needs Kafka"]
fn an_aggregate_moves_under_a_hundredth_of_the_table_and_a_query_outlives_a_node() {
    let cluster = Cluster::wired(3, None);
    fill(&cluster.site, 150_000);
    cluster.site.run("table set t --replicas 2").ok();
    let stored = cluster.site.json("table seal t")["bytes"].as_u64().unwrap();
    cluster.settled(0, 24);
    let moved = || cluster.wires.iter().map(|wires| wires.peers.state.bytes.load(Relaxed)).sum::<u64>();
    for query in ["SELECT count(*) FROM t WHERE total > 5", "SELECT city, count(*), sum(total) FROM t GROUP BY 1"] {
        let (before, answer) = (moved(), cluster.ask(0, query, json!({})));
        assert!(
            answer["freshness"]["nodes"] != json!(["n0"]) && 100 * (moved() - before) < stored,
            "{} of {stored}: {answer}",
            moved() - before
        );
    }

    // A node is stopped as it sends its rows.
    (1..3).for_each(|node| cluster.wires[node].peers.hold(Hold::Responses("a city with a long name")));
    std::thread::scope(|scope| {
        let asking = scope.spawn(|| cluster.ask(0, "SELECT city FROM t WHERE n % 10 = 0", json!({})));
        let victim =
            wait_for("rows to move", || (1..3).find(|node| cluster.wires[*node].peers.state.holding.load(Relaxed) > 0));
        cluster.nodes[victim].signal(Signal::KILL);
        cluster.wires[3 - victim].peers.hold(Hold::Nothing);
        let answer = asking.join().unwrap();
        assert_eq!(answer["rows"].as_array().map(Vec::len), Some(15_000), "{:.500}", answer.to_string());
    });
}

#[test]
#[ignore = "needs Kafka"]
fn answers_that_no_one_reads_hold_up_no_other_call() {
    let _deadline = Deadline::start();
    let mut site = Site::beside(Kafka::shared()).serving();
    site.flags += " --store store";
    site.add_node();
    crate::tables::write_numbers(&site, "", 0..100_000);
    site.run("table create t --stream s").ok();
    let stall = |_| {
        let mut query = site.command("sql --format csv");
        let query = query.arg("SELECT repeat(_key, 400) AS long FROM t").stdout(Stdio::piped()).stderr(Stdio::null());
        let mut query = query.spawn().unwrap();
        query.stdout.as_mut().unwrap().read_exact(&mut [0; 100]).unwrap();
        query
    };
    let stalled: Vec<_> = (0..8).map(stall).collect();
    (0..5).for_each(|_| assert_eq!(site.rows("SELECT count(*) FROM t"), json!([[100_000]])));
    stalled.into_iter().for_each(|mut query| _ = (query.kill(), query.wait()));
}
