//! What `fuzz/` calls. It panics if a rule is broken.

use weirgate_dispatch::{Dispatcher, Settings};
use weirgate_ids::Epoch;
use weirgate_journal::State;

use crate::catalog::Content;
use crate::members::Members;
use crate::shard::Replayed;

/// Replays a shard's commits, and takes up its groups.
pub fn shard(commits: &[&[u8]]) {
    let mut replayed = Replayed::default();
    if commits.iter().all(|commit| replayed.apply(commit).is_ok()) {
        for ledger in replayed.groups.into_values().filter(|ledger| ledger.check().is_ok()) {
            Dispatcher::new(1, Epoch(1), ledger, Settings::new(&Default::default(), false), 1).status(2, 0, 10);
        }
    }
}

pub fn catalog(commits: &[&[u8]]) {
    let (mut content, mut again) = (Content::default(), Content::default());
    if commits.iter().all(|commit| content.apply(commit).is_ok()) {
        content.groups.values().for_each(|group| _ = group.resolved());
        again.apply(&content.snapshot(content.shards)).expect("a snapshot can be read");
        assert!(again.groups == content.groups && again.by_interest == content.by_interest);
    }
}

pub fn heartbeats(heartbeats: &[&[u8]]) {
    let mut members = Members::default();
    members.set_shards(5);
    (0..).zip(heartbeats).for_each(|(offset, heartbeat)| members.hear(offset, heartbeat));
    let roster = members.take_roster().expect("the shards were set");
    for owner in (0..5).filter_map(|shard| roster.owner(shard)) {
        assert!(roster.is_alive(owner.member.id()), "a dead node owns a shard");
    }
}
