//! No query hurts its node: all share one budget of memory, spill to disk, and stop when they are told to.

use std::io::Read;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use rustix::thread::sched_getcpu;

use super::*;

const ENDLESS: &str = "SELECT sum(value % 7) FROM range(1000000000000)";

fn site_with(flags: &str) -> Site {
    let mut site = Site::without_server();
    site.flags += &format!(" {flags}");
    site.serving()
}

/// Gives the processor time that each of the server's threads for queries has used.
fn sql_threads_ticks(site: &Site) -> Vec<u64> {
    let threads = std::fs::read_dir(format!("/proc/{}/task", site.server().child.id())).unwrap();
    let stats = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("stat")).ok());
    stats.filter_map(|stat| stat.split_once("(sql) ")?.1.split(' ').nth(11)?.parse().ok()).collect()
}

fn sql_ticks(site: &Site) -> u64 {
    sql_threads_ticks(site).iter().sum()
}

fn wait_until_no_query_runs(site: &Site) {
    wait_until("the queries to stop", || {
        let before = sql_ticks(site);
        std::thread::sleep(Duration::from_millis(200));
        sql_ticks(site) == before
    });
}

/// Gives a query that reads the last of a [`with_chain`] over 8,192 rows.
fn chain(first: &str, step: &str) -> String {
    with_chain(&format!("SELECT {first} AS s FROM range(8192)"), step) + " SELECT s FROM t14"
}

#[test]
fn a_query_that_is_too_large_to_plan_is_refused() {
    let site = Site::embedded();
    let cube = Vec::from_iter((0..30).map(|number| format!("value + {number}"))).join(", ");
    for (sql, status, saying) in [
        (format!("SELECT 1{}", "+1".repeat(60_000)), 2, "more than 256 deep"),
        (format!("SELECT 1{}", " UNION SELECT 1".repeat(8000)), 2, "simplify it"),
        (format!("VALUES (1){}", " UNION VALUES (1)".repeat(7000)), 2, "simplify it"),
        (format!("SELECT NULL::INT{} FROM typo", "[]".repeat(60_000)), 1, "shorten it"),
        (format!("SELECT {}1", "(".repeat(60_000)), 2, "about 50 deep"),
        (
            format!("SELECT {}NULLIF(value, 1){} FROM range(2)", "coalesce(".repeat(20), ", 1)".repeat(20)),
            2,
            "simplify it",
        ),
        (format!("SELECT count(*) FROM range(2) GROUP BY CUBE({cube})"), 2, "grouping sets"),
        (chain("value", "struct(s, s, s, s)"), 2, "structs of structs"),
        (chain("value", "[[[[[[[[[[s]]]]]]]]]]"), 2, "levels of lists"),
        (chain("value", &format!("s{}", " + 1".repeat(100))), 2, "300 deep"),
        (format!("SELECT {}1{}", "position(".repeat(40), ")".repeat(40)), 2, "use strpos"),
        (
            format!("SELECT 1 FROM range(2) WHERE (value, 1) NOT IN ((0, 0){})", ", (1, 2)".repeat(9000)),
            2,
            "conditions",
        ),
        (format!("SELECT {}true{}", "(true = ALL([".repeat(12), "]))".repeat(12)), 2, "written out"),
        (format!("SELECT 1 IN (1{0}) AS a GROUP BY 1{0}", ",1".repeat(20_000)), 2, "written out"),
    ] {
        site.sql(&sql, "").exits(status, saying);
    }
}

#[test]
fn a_condition_that_would_multiply_as_it_is_pushed_down_stays_where_it_is() {
    let site = Site::embedded();
    let quadrupling = chain("value", "s + s + s + s");
    let in_subquery = "SELECT 1 FROM range(2) WHERE value = q.s";
    for (from, count) in [
        (format!("({quadrupling}) WHERE s > 0"), 8191),
        (format!("(SELECT 1 AS n UNION ALL ({quadrupling})) WHERE n > 0"), 8192),
        (format!("range(2) WHERE value < 1 AND value IN ({quadrupling})"), 1),
        (format!("({quadrupling}) q WHERE EXISTS ({in_subquery})"), 1),
        (format!("range(2) JOIN ({quadrupling}) ON value = s"), 1),
    ] {
        assert_eq!(site.rows(&format!("SELECT count(*) FROM {from}")), json!([[count]]), "{from}");
    }
}

#[test]
fn a_long_list_is_not_copied_to_each_of_many_branches_or_joins() {
    let site = Site::embedded();
    let evens = Vec::from_iter((0..10_000).map(|half| (2 * half).to_string())).join(",");
    let branches = ["SELECT value FROM range(4)"; 50].join(" UNION ALL ");
    let joins = String::from_iter((0..30).map(|at| format!(" JOIN range(4) b{at} ON a.value = b{at}.value")));
    for (from, count) in [(format!("({branches}) a"), 100), (format!("range(4) a{joins}"), 2)] {
        let sql = format!("SELECT count(*) FROM {from} WHERE a.value IN ({evens})");
        assert_eq!(site.rows(&sql), json!([[count]]));
        let plans = site.rows(&format!("EXPLAIN {sql}")).to_string();
        assert_eq!(plans.matches("FilterExec").count(), 1, "{from}");
    }
}

#[test]
fn the_conditions_of_a_with_query_count_each_time_that_it_is_used() {
    let site = Site::embedded();
    let listed = format!("SELECT value FROM range(2) WHERE value IN (0{})", ", 1".repeat(10_000));
    let uses = ["SELECT * FROM listed"; 21].join(" UNION ALL ");
    site.sql(&format!("WITH listed AS ({listed}) {uses}"), "").exits(2, "conditions have more than 200000 parts");
    // The error advises this form.
    let listed =
        format!("SELECT value FROM range(2) WHERE value IN (SELECT * FROM (VALUES (0){}))", ",(1)".repeat(10_000));
    assert_eq!(site.rows(&format!("WITH listed AS ({listed}) SELECT count(*) FROM ({uses})")), json!([[42]]));
}

#[test]
fn the_bound_of_a_maximum_or_of_top_rows_is_not_pushed_through_columns_that_would_multiply_it() {
    let site = Site::embedded();
    let quadrupling = chain("value", "s + s + s + s");
    for sql in [format!("SELECT max(s) FROM ({quadrupling})"), format!("{quadrupling} ORDER BY s DESC LIMIT 1")] {
        assert_eq!(site.rows(&sql), json!([[8191 * 4_i64.pow(14)]]));
    }
}

#[test]
fn a_large_column_may_stand_beside_many_conditions_on_other_columns() {
    let site = Site::embedded();
    let cases = String::from_iter((0..250).map(|number| format!(" WHEN {number} THEN 'c{number}'")));
    let labelled = format!("SELECT value, value % 7 AS day, CASE value{cases} END AS label FROM range(100)");
    let pairs = Vec::from_iter((0..200).map(|number| format!("({number}, 1)"))).join(", ");
    for choice in ["WHERE label = 'c8' AND", "JOIN (VALUES ('c8')) v(wanted) ON label = wanted WHERE"] {
        let sql = format!("SELECT value FROM ({labelled}) {choice} (value, day) IN ({pairs})");
        assert_eq!(site.rows(&sql), json!([[8]]));
    }
}

#[test]
fn the_keys_of_a_sort_are_limited() {
    let site = Site::embedded();
    let keys = |count| Vec::from_iter((2..count + 2).map(|divisor| format!("value % {divisor}"))).join(", ");
    assert_eq!(site.rows(&format!("SELECT value FROM range(9) ORDER BY {} LIMIT 2", keys(128))), json!([[0], [6]]));
    let many_calls = Vec::from_iter((0..21).map(|at| format!("first_value(value + {at} ORDER BY {})", keys(100))));
    for sql in [
        format!("SELECT value FROM range(9) ORDER BY {} LIMIT 2", keys(129)),
        format!("SELECT rank() OVER (PARTITION BY {}) FROM range(9)", keys(129)),
        format!("SELECT first_value(value ORDER BY {}) FROM range(9)", keys(129)),
        format!("SELECT DISTINCT ON (value % 2) value FROM range(9) ORDER BY {}", keys(129)),
        format!("SELECT {} FROM range(9)", many_calls.join(", ")),
    ] {
        site.sql(&sql, "").exits(2, "128 keys in one place");
    }
}

#[test]
fn a_long_list_of_values_is_planned_without_comparing_each_pair() {
    let site = Site::embedded();
    let evens = Vec::from_iter((0..15_000).map(|half| (2 * half).to_string())).join(",");
    let sql = format!("SELECT count(*) FROM range(100) WHERE value IN ({evens})");
    assert_eq!(site.rows(&sql), json!([[50]]));
    assert!(site.rows(&format!("EXPLAIN {sql}")).to_string().contains("FilterExec: checkpoint("));
}

#[test]
fn a_query_that_needs_more_than_the_budget_is_refused_within_it() {
    let site = site_with("--query-memory 64MiB");
    for sql in [
        "SELECT count(*) OVER () FROM range(50000000)".into(),
        "SELECT max(cardinality(a)) FROM (SELECT array_agg(value) OVER (ORDER BY value) AS a FROM range(100000)) WHERE a[1] < 0".into(),
        "SELECT string_agg(repeat('x', 1000), ',') FROM range(5000000)".into(),
        "SELECT unnest(range(10000000)), repeat('x', 100000)".into(),
        "SELECT string_to_array(repeat('a', 20000000), NULL)".into(),
        "SELECT to_char(now(), repeat('%c', 5000000))".into(),
        "WITH RECURSIVE r(s) AS (SELECT 'x' UNION ALL SELECT s || s FROM r) SELECT count(*) FROM r".into(),
        chain("repeat('x', 1000) || value", "s || s || s || s"),
        format!("SELECT concat({}value) FROM range(10)", "repeat('x', 1900000), ".repeat(500)),
        chain("[value]", "array_concat(s, s, s, s)"),
        "SELECT repeat(chr(1), 20000000)".into(),
        format!("SELECT array_agg(named_struct('{}', value)) FROM range(2000)", "n".repeat(10_000)),
    ] {
        site.sql(&sql, "").exits(1, "more than the 64MiB of memory that queries share");
    }
    assert!(site.server().peak_mib() < 450, "{} MiB", site.server().peak_mib());
}

/// Starts a server whose `ulimit -d` leaves it so many MiB more than it has after its first query.
fn site_with_room(mib: u64) -> Site {
    let mut site = Site::without_server();
    site.flags += " --query-memory 4GiB";
    site.start_server_under(&["sh", "-c", r#"ulimit -d 100000000 && exec "$@""#, "-"]);
    site.rows("SELECT 1");
    let limit = Some((site.server().data_mib() + mib) << 20);
    let server = Pid::from_raw(site.server().child.id() as i32);
    prlimit(server, Resource::Data, Rlimit { current: limit, maximum: limit }).unwrap();
    site
}

#[test]
fn a_query_is_refused_before_it_meets_a_limit_on_the_process_and_gives_its_room_back() {
    let site = site_with_room(512);
    let idle_mib = site.server().data_mib();
    for greedy in ["string_agg(repeat('x', 1000), ',')", "cardinality(array_agg(repeat('x', 1000) || value))"] {
        site.sql(&format!("SELECT {greedy} FROM range(5000000)"), "").exits(1, "ulimit -d");
    }
    let large = "SELECT cardinality(array_agg(repeat('x', 1000) || value)) FROM range(40000)";
    assert_eq!(site.rows(large), json!([[40_000]]));
    wait_until("the memory to be given back", || {
        site.rows("SELECT 1") == json!([[1]]) && site.server().data_mib() < idle_mib + 128
    });
}

#[test]
fn stacks_and_compiled_patterns_count_against_a_limit_on_the_process() {
    for (room_mib, sql) in [
        (140, format!("SELECT 1{}+ 1", " ".repeat(5000))),
        (64, "SELECT count(*) FROM range(9) a JOIN range(9) b ON a.value + b.value < 0".into()),
        (120, r"SELECT value::TEXT ~ '(\w{50}){5}' FROM range(9)".into()),
    ] {
        let site = site_with_room(room_mib);
        site.sql(&sql, "").exits(1, "ulimit -d");
        assert_eq!(site.rows("SELECT 1"), json!([[1]]));
    }
}

/// The engine has so many workers on one core. An eighth of 2 GiB holds the stacks of so many stand-ins, in a debug build
/// and in a release build.
const WORKERS: usize = 3;
const STAND_INS: usize = if cfg!(debug_assertions) { 8 } else { 42 };

/// Starts a server on one core, with a `ulimit -d` of 2 GiB.
fn site_on_one_core() -> Site {
    let mut site = Site::without_server();
    let script = format!(r#"ulimit -d 2097152 && exec taskset --cpu-list {} "$@""#, sched_getcpu());
    site.start_server_under(&["sh", "-c", &script, "-"]);
    site
}

#[test]
fn the_stacks_of_threads_take_little_of_a_limit_on_the_process() {
    // On one core, a thread that is woken must wait for the one that woke it, so each short step starts another.
    let site = site_on_one_core();
    let short_steps = "SELECT count(*) FROM range(1000) a JOIN range(9000) b ON a.value < b.value";
    assert_eq!(site.rows(short_steps), json!([[8_499_500]]));
    let threads = sql_threads_ticks(&site).len();
    assert!(threads <= WORKERS + STAND_INS, "{threads} threads");
}

#[test]
fn more_heavy_queries_than_a_limit_on_the_process_has_threads_for_take_turns() {
    let site = site_on_one_core();
    let long_step = "SELECT count(*) FROM range(300) a JOIN range(9000) b ON a.value + b.value < 0";
    // A release build has more stand-ins than queries may run at once, so only a debug build's queries wait.
    for query in [(); 16].map(|()| Process::start(site.command("sql --format csv").arg(long_step))) {
        assert_eq!(query.wait().ok().stdout.lines().last(), Some("0"));
    }
}

#[test]
fn queries_share_one_budget() {
    let site = site_with("--query-memory 64MiB");
    let greedy = "SELECT cardinality(array_agg(repeat('x', 1000) || value)) FROM range(100000000)";
    for query in [(); 12].map(|()| Process::start(site.command("sql").arg(greedy))) {
        query.wait().exits(1, "64MiB of memory");
    }
    assert!(site.server().peak_mib() < 450, "{} MiB", site.server().peak_mib());
}

#[test]
fn sorts_and_groups_spill_up_to_a_stated_size() {
    let sorted = "SELECT value FROM range(1500000) ORDER BY value % 1000, value OFFSET 1499999";
    let grouped = "SELECT count(*) FROM (SELECT value % 1000000, count(*) FROM range(1500000) GROUP BY 1)";
    let site = site_with("--query-memory 16MiB");
    assert_eq!([site.rows(sorted), site.rows(grouped)], [json!([[1_499_999]]), json!([[1_000_000]])]);
    let cramped = site_with("--query-memory 16MiB --query-spill 64KiB");
    [sorted, grouped].iter().for_each(|sql| drop(cramped.sql(sql, "").exits(1, "--query-spill")));
}

#[test]
fn sorts_of_wide_rows_and_of_groups_lists_spill() {
    let site = site_with("--query-memory 64MiB");
    let wide = "SELECT value, repeat('x', 1000) || value AS s FROM range(50000) ORDER BY value % 1000, value";
    let lists = "SELECT value % 20000 AS k, array_agg(repeat('x', 50) || value) AS a FROM range(500000) GROUP BY k";
    let last_wide = format!("SELECT value, length(s) FROM ({wide} OFFSET 49999)");
    assert_eq!(site.rows(&last_wide), json!([[49_999, 1005]]));
    let last_list = format!("SELECT k, cardinality(a) FROM ({lists} ORDER BY k OFFSET 19999)");
    assert_eq!(site.rows(&last_list), json!([[19_999, 25]]));
}

#[test]
fn a_join_keeps_the_lists_of_groups_within_the_budget() {
    let site = site_with("--query-memory 128MiB");
    let lists = "SELECT value % 2000 AS k, array_agg(value) AS a FROM range(2000000) GROUP BY k";
    let joined = format!("SELECT count(*), sum(cardinality(a)) FROM ({lists}) LEFT JOIN range(2100000) ON k = value");
    assert_eq!(site.rows(&joined), json!([[2000, 2_000_000]]));
}

#[test]
fn a_few_large_groups_with_an_accumulator_each_may_use_the_budget() {
    let site = site_with("--query-memory 64MiB");
    let sql = "SELECT count(DISTINCT value::TEXT), sum(value), avg(value) FROM range(200000) GROUP BY value % 2";
    let counts = Vec::from_iter(site.rows(sql).as_array().unwrap().iter().map(|row| row[0].clone()));
    assert_eq!(counts, [100_000, 100_000]);
}

#[test]
fn spilled_files_that_are_slow_to_free_hold_up_no_other_query() {
    if !machine_can("strace -o /dev/null true") {
        return;
    }
    let site = site_with("--query-memory 16MiB --query-spill 64KiB");
    let strace = site.server().inject("ftruncate", "delay_enter=600000000", None);
    let sorted = "SELECT value FROM range(100000000) ORDER BY value % 1000";
    let more_than_the_threads = std::thread::available_parallelism().unwrap().get().min(30) + 3;
    let frozen_threads = || strace.stderr().matches("ftruncate(").count();
    wait_until("the files to be freed", || {
        site.sql(sorted, "").exits(1, "narrow it");
        frozen_threads() >= more_than_the_threads
    });
    assert_eq!(site.rows("SELECT 1"), json!([[1]]));
}

#[test]
fn the_large_results_of_an_aggregate_do_not_make_its_input_come_in_small_batches() {
    let site = site_with("--query-memory 128MiB");
    for rest in ["", "GROUP BY value % 3", "GROUP BY value % 3 ORDER BY value % 3"] {
        let lists = format!("SELECT cardinality(array_agg(value) || [1]) FROM range(819200) {rest}");
        let plan = site.rows(&format!("EXPLAIN ANALYZE {lists}")).to_string();
        let scan = plan.split_once("LazyMemoryExec").unwrap().1;
        assert!(scan.contains("batch_size=8192"), "{plan}");
    }
}

#[test]
fn many_groups_with_an_accumulator_each_spill_within_the_budget() {
    let site = site_with("--query-memory 64MiB");
    let medians = "SELECT approx_median(value) AS m FROM range(300000) GROUP BY value";
    assert_eq!(site.rows(&format!("SELECT count(m) FROM ({medians})")), json!([[300_000]]));
}

#[test]
fn the_top_rows_of_an_upsert_table_need_little_memory() {
    let site = site_with("--query-memory 4MiB");
    let record = |n: u32| {
        weirgate_client::NewRecord::new(json!({"n": n, "text": "x".repeat(100)}).to_string()).key(n.to_string())
    };
    site.run("stream create s").ok();
    site.produce_many((0..150_000).map(record));
    site.run("table create t --stream s --upsert").ok();
    site.run("table seal t").ok();
    let top = "SELECT n, length(text) FROM t ORDER BY n DESC LIMIT 3";
    assert_eq!(site.rows_with(top, "--wait 1m"), json!([[149_999, 100], [149_998, 100], [149_997, 100]]));
}

#[test]
fn the_unsealed_rows_of_all_tables_share_one_budget() {
    let site = site_with("--table-memory 1MiB");
    write_numbers(&site, "", 0..100_000);
    for table in ["t", "u"] {
        site.run(&format!("table create {table} --stream s")).ok();
    }
    assert_eq!(site.rows_with("SELECT count(*) FROM t JOIN u USING (n)", "--wait 1m"), json!([[100_000]]));
    assert!(site.json("table show t")["segments"].as_u64() > Some(0), "nothing else would have sealed them");
}

#[test]
fn a_query_stops_at_its_timeout_whatever_it_is_doing() {
    let site = Site::embedded();
    for sql in [
        ENDLESS,
        "SELECT sum(a.value * b.value + c.value) FROM range(20000) a, range(20000) b, range(20000) c",
        "SELECT count(*) FROM range(200000) a JOIN range(200000) b ON a.value + b.value < 0",
        "SELECT max(m) FROM (SELECT median(value) OVER (ORDER BY value ROWS 100000 PRECEDING) AS m FROM range(1000000))",
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r) SELECT count(*) FROM r",
        "SELECT regexp_count(repeat('A', 200000), '.*[^A-Z]|[A-Z]')",
        "SELECT count(*) FROM range(10000000) WHERE 'x' ILIKE '%é_' || value || repeat('é_', 500)",
        r"SELECT count(*) FROM range(1000) WHERE 'x' ~ ('\w{100}' || value)",
        "SELECT max(ltrim(repeat('é', 1000) || value, repeat('b', 1000) || 'é')) FROM range(10000000)",
        &format!("SELECT value{} FROM range(10)", " + 1 - 2".repeat(120)),
    ] {
        site.sql(sql, "--timeout 300ms").exits(1, "did not end within 300ms");
        wait_until_no_query_runs(&site);
    }
}

#[test]
fn one_row_that_could_not_be_stopped_in_time_is_refused() {
    let site = Site::embedded();
    for call in [
        "regexp_count(repeat('A', 200000), '.*[^A-Z]|[A-Z]')",
        "regexp_count('x' || repeat('A', 200000), '^x.*|.*[^A-Z]|[A-Z]', 2)",
        "repeat('a', 5000000) ~ '(.*a){200}b'",
        "repeat('a', 5000000) LIKE '%' || repeat('a_', 1000) || 'b%'",
        "ltrim(repeat('é', 1000000), repeat('b', 1000000) || 'é')",
        "position(repeat('a', 1000000) || 'b' IN repeat('a', 5000000))",
        "range(1000000) @> array_reverse(range(1000000))",
        "levenshtein(repeat('a', 1000000), repeat('b', 1000000))",
    ] {
        site.sql(&format!("SELECT {call}"), "").exits(2, "would take too long");
    }
    let ordinary = r"SELECT length(regexp_replace(repeat('ab ', 20000), '\s+', '', 'g'))";
    assert_eq!(site.rows(ordinary), json!([[40_000]]));
    assert_eq!(site.rows("SELECT regexp_count(repeat('a', 3000000), 'a')"), json!([[3_000_000]]));
}

#[test]
fn a_query_that_fails_late_does_not_pass_for_whole() {
    let sql = "SELECT 1 / (500000 - value) FROM range(600000)";
    let (status, body) = Site::embedded().http("POST /v1/sql", json!({"sql": sql}).to_string());
    assert!(status == 400 || !body.contains("freshness"));
}

#[test]
fn heavy_queries_stall_nothing_and_stop_with_their_callers() {
    let site = Site::embedded();
    let (idle, heavy) = (sql_ticks(&site), [(); 20].map(|()| Process::start(site.command("sql").arg(ENDLESS))));
    wait_until("them to run", || sql_ticks(&site) > idle + 50);
    write_numbers(&site, "", 0..200);
    site.run("table create t --stream s --upsert").ok();
    assert_eq!(site.json("get t 7"), json!({"n": 7}));
    site.work("s --group g --lease 5s --drain", &worker("echo $offset >> runs")).wait().ok();
    assert_eq!((site.numbers("runs").len(), tally(&site)), (200, tally_of(0..200)));
    for mut query in heavy {
        assert!(!query.has_ended(), "{}", query.stderr());
    }
    wait_until_no_query_runs(&site);
}

#[test]
fn wide_unions_hold_up_no_other_query() {
    let site = Site::embedded();
    let wide = ["SELECT value FROM range(1000000000000)"; 20].join(" UNION ALL ");
    let wider = ["SELECT value FROM wide"; 10].join(" UNION ALL ");
    let sql = format!("WITH wide AS ({wide}) SELECT sum(value % 7) FROM ({wider})");
    let idle = sql_ticks(&site);
    let heavy = [(); 8].map(|()| Process::start(site.command("sql").arg(&sql)));
    wait_until("them to run", || sql_ticks(&site) > idle + 500);
    // The wait is counted in their processor time, which other tests' load does not lengthen. One turn for each of their
    // 3,200 tasks would be 3,200 ticks.
    let before = sql_ticks(&site);
    assert_eq!(site.rows("SELECT count(DISTINCT value % 3) FROM range(9)"), json!([[3]]));
    let waited = sql_ticks(&site).saturating_sub(before);
    assert!(waited < 1500, "{waited} ticks");
    for mut query in heavy {
        assert!(!query.has_ended(), "{}", query.stderr());
    }
}

#[test]
fn callers_that_do_not_read_hold_up_no_other_query() {
    let site = Site::embedded();
    let deaf = [(); 24].map(|()| {
        let mut query = site.command("sql --format csv");
        query.arg("SELECT value, repeat('x', 100) FROM range(100000000)").stdout(Stdio::piped()).stderr(Stdio::null());
        query.spawn().unwrap()
    });
    let deaf = deaf.map(|mut query| {
        query.stdout.as_mut().unwrap().read_exact(&mut [0; 100]).unwrap();
        query
    });
    assert_eq!(site.rows("SELECT 1"), json!([[1]]));
    for mut query in deaf {
        assert!(query.try_wait().unwrap().is_none());
        query.kill().and_then(|()| query.wait()).unwrap();
    }
}
