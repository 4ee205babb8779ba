//! Three nodes hold one partition of a table. They crash, their messages come late or twice, and their store fails.
//! Each runs the shipped [`weirgate_replica::PartitionReplica`], on a model of its rows. One seed decides everything.
//!
//! `WEIRGATE_SEED=N` replays one seed and prints its story. `WEIRGATE_SEEDS=N` runs that many.

mod checks;
mod io;
mod node;
mod rows;
mod script;
mod simulation;
mod world;

use std::collections::BTreeMap;
use std::panic::catch_unwind;

const SEEDS: u64 = 3000;

/// A run of all the seeds must reach each of these, or it would prove less than it seems to.
const TO_REACH: &[&str] = &[
    "a cut is taken",
    "a cut is taken over",
    "a cut is left to others",
    "a segment is stored",
    "an offer is refused",
    "segments are merged",
    "segments expire",
    "a seek goes back",
    "a seek skips",
    "a seek is given up",
    "a seek splits a segment",
    "a replica keeps its own rows",
    "a replica catches up",
    "a replica downloads",
    "a download finds its file gone",
    "a replica counts a loss",
    "a replica lets its rows go",
    "an upsert table is loaded again",
    "a change lands after its call has failed",
    "a rewind is marked",
    "damage is marked",
    "a segment is rebuilt",
    "a sweep deletes a file",
];

fn number_in(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().expect("a whole number"))
}

#[test]
fn replicas_keep_their_promises_under_faults() {
    if let Some(seed) = number_in("WEIRGATE_SEED") {
        script::run(seed, true);
        return;
    }
    let mut reached = BTreeMap::<&str, u64>::new();
    for seed in 0..number_in("WEIRGATE_SEEDS").unwrap_or(SEEDS) {
        let Ok(counts) = catch_unwind(|| script::run(seed, false)) else {
            panic!("replay it with WEIRGATE_SEED={seed} cargo test -p weirgate-replica -- --nocapture");
        };
        for (name, count) in counts {
            *reached.entry(name).or_default() += count;
        }
    }
    println!("{reached:#?}");
    let missed = Vec::from_iter(TO_REACH.iter().filter(|name| !reached.contains_key(*name)));
    assert!(missed.is_empty(), "no seed reached {missed:?}");
}
