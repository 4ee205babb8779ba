//! Lets the fuzzers in `fuzz/` reach the node's private parsers. Each function takes arbitrary bytes, and panics only
//! if it has found a fault.

use weirgate_dispatch::{Dispatcher, Settings};
use weirgate_ids::Epoch;
use weirgate_journal::State;

use crate::catalog::Content;
use crate::members::Members;
use crate::shard::Replayed;

/// Replays a shard's commits. It then starts a dispatcher from each delivery state that passes its check, and asks that
/// dispatcher for its status.
pub fn shard(commits: &[&[u8]]) {
    let mut replayed = Replayed::default();
    for commit in commits {
        if replayed.apply(commit).is_err() {
            return;
        }
    }
    let started_at = 1;
    let seed = 1;
    let partition = 0;
    let top_keys = 10;
    for state in replayed.groups.into_values().filter(|state| state.check().is_ok()) {
        let settings = Settings::new(&Default::default(), false);
        let dispatcher = Dispatcher::new(started_at, Epoch(1), state, settings, seed);
        dispatcher.status(started_at + 1, partition, top_keys);
    }
}

/// Replays the catalog's commits, and checks that a snapshot of the result has the same groups and streams.
pub fn catalog(commits: &[&[u8]]) {
    let mut content = Content::default();
    for commit in commits {
        if content.apply(commit).is_err() {
            return;
        }
    }
    for group in content.groups.values() {
        // No stored settings may make this panic.
        let _ = group.resolved_settings();
    }
    let mut restored = Content::default();
    restored.apply(&content.snapshot(content.shards)).expect("a snapshot can be read");
    assert!(restored.groups == content.groups && restored.interest_streams == content.interest_streams);
}

/// Works out a roster from these heartbeats, and checks that only nodes which are alive own shards.
pub fn heartbeats(heartbeats: &[&[u8]]) {
    const SHARDS: u32 = 5;
    let mut members = Members::default();
    members.set_shards(SHARDS);
    for (offset, heartbeat) in (0..).zip(heartbeats) {
        members.handle_heartbeat(offset, heartbeat);
    }
    let roster = members.take_roster().expect("the shards were set");
    for owner in (0..SHARDS as usize).filter_map(|shard| roster.owner(shard)) {
        assert!(roster.is_alive(owner.member.id()), "a dead node owns a shard");
    }
}
