//! Tables on several nodes. The table is `t`, and its stream `s`.

mod evolution;
mod faults;
mod outages;
mod placement;
mod queries;
mod routing;
mod sealing;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::tables::send_rows;
use crate::harness::*;
use crate::tables::{listed, tally_of};

/// Keeps the table's records from a node, and lets the journal's through.
const RECORDS: Hold = Hold::Responses(r#"{"n":"#);
const TALLY: &str = "SELECT count(*), count(DISTINCT n), sum(n) FROM t";

macro_rules! again_on_three_nodes {
    ($($module:ident::$test:ident,)*) => {$(
        #[test]
        #[ignore = "needs Kafka"]
        fn $test() {
            on_three_nodes(crate::tables::$module::$test);
        }
    )*};
}

again_on_three_nodes! {
    completeness::a_reject_shows_everywhere_until_it_is_dismissed,
    completeness::a_lookup_fails_while_the_newest_record_of_its_key_is_a_reject,
    completeness::a_table_can_stop_at_a_reject_until_that_is_dismissed,
    copies::a_copy_has_the_rows_that_the_stream_has_lost_and_reads_on_with_no_gap_or_repeat,
    copies::an_upsert_copy_of_an_append_table_follows_its_tombstones,
    copies::a_copy_that_fails_leaves_no_table_and_no_file,
    evolution::a_word_among_numbers_is_a_reject_until_its_column_is_altered,
    evolution::a_narrowing_that_would_lose_a_value_is_refused_and_the_table_reads_on,
    evolution::a_column_that_changes_twice_has_the_same_values_in_old_and_new_files,
    upserts::steady_count,
    upserts::deleted_stays_deleted,
    upserts::a_primary_key_and_a_version_decide_across_partitions_and_filters_come_after,
    upserts::a_seek_back_uncovers_older_rows_unless_a_merge_has_dropped_them,
    segments::skipping_a_bad_stretch,
    segments::tiny_files,
    segments::seal_fails,
    freshness::quiet_is_fresh,
    freshness::each_bound_holds_for_every_table_of_a_query,
    freshness::new_partitions_are_read_from_their_start,
    freshness::a_write_is_always_seen_by_its_mark_and_by_default,
}

fn number_of(node: &Value) -> usize {
    node.as_str().unwrap()[1..].parse().unwrap()
}

impl Cluster {
    fn with_table(self, partitions: i32, flags: &str) -> Self {
        self.site.kafka().create("s", partitions, &[]);
        self.site.create_table(&format!("t --stream s {flags}"), "n BIGINT").ok();
        self
    }

    fn write(&self, partition: i32, numbers: Range<u32>) {
        send_rows(&self.site.kafka().client(&[]), partition, numbers);
    }

    /// `wishes` has the request's other fields.
    fn ask(&self, node: usize, sql: &str, mut wishes: Value) -> Value {
        wishes["sql"] = sql.into();
        serde_json::from_str(&http(&self.addresses[node], "POST /v1/sql", wishes.to_string()).1).unwrap()
    }

    /// The tally, and the nodes that gave it.
    #[track_caller]
    fn tally(&self, node: usize, wishes: Value) -> (Value, Vec<usize>) {
        let answer = self.ask(node, TALLY, wishes);
        let row = answer["rows"][0].as_object().unwrap_or_else(|| panic!("{answer}"));
        (
            row.values().cloned().collect(),
            answer["freshness"]["nodes"].as_array().unwrap().iter().map(number_of).collect(),
        )
    }

    #[track_caller]
    fn refuses(&self, node: usize, wishes: Value, saying: &str) {
        let answer = self.ask(node, TALLY, wishes);
        assert!(answer["reason"] == "TOO_STALE" && answer["error"].as_str().unwrap().contains(saying), "{answer}");
    }

    /// Gives what one node has heard. With a list of servers, the command would leave a node that is cut off.
    fn replicas(&self, by: usize) -> Vec<Value> {
        self.site.run(&format!("table replicas t --format json --server {}", self.addresses[by])).ok().json_lines()
    }

    /// Waits until there are just so many, all caught up. Gives each one's partition and node.
    fn settled(&self, by: usize, count: usize) -> BTreeSet<(u64, usize)> {
        let is_well = |replica: &Value| replica["state"] == "serving" && replica["lag"] == 0;
        let all = wait_for("the replicas to serve", || {
            Some(self.replicas(by)).filter(|all| all.len() == count && all.iter().all(is_well))
        });
        all.iter().map(|replica| (replica["partition"].as_u64().unwrap(), number_of(&replica["node"]))).collect()
    }

    fn wait_for_replica(&self, by: usize, node: usize, holds: impl Fn(&Value) -> bool) {
        wait_until("a replica's report", || {
            self.replicas(by).iter().any(|replica| number_of(&replica["node"]) == node && holds(replica))
        });
    }

    /// For a table of one partition on two of three nodes: those two, and the third.
    fn two_and_a_router(&self) -> [usize; 3] {
        let nodes = Vec::from_iter(self.settled(0, 2).into_iter().map(|(_, node)| node));
        [nodes[0], nodes[1], 3 - nodes[0] - nodes[1]]
    }

    /// For a table that each of so many nodes holds whole.
    fn all_have(&self, count: usize, numbers: Range<u64>) {
        let mut seen = BTreeSet::new();
        wait_until("each replica to answer", || {
            let (tally, nodes) = self.tally(0, json!({}));
            assert_eq!(tally, tally_of(numbers.clone()), "on {nodes:?}");
            seen.extend(nodes);
            seen.len() == count
        });
    }
}
