//! Says in the log when a node joins, leaves or dies, and when shards move.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;

use crate::members::{Member, Roster, Stage};

pub async fn log_roster_changes(mut rosters: watch::Receiver<Arc<Roster>>) {
    let mut old = rosters.borrow_and_update().clone();
    while rosters.changed().await.is_ok() {
        let new = rosters.borrow_and_update().clone();
        log_nodes(&old, &new);
        log_shards(&old, &new);
        old = new;
    }
}

/// Lists the nodes that are live in `roster`, and not in `other`.
fn live_only_in<'a>(roster: &'a Roster, other: &'a Roster) -> impl Iterator<Item = &'a Arc<Member>> {
    let is_live = |member: &Arc<Member>| member.stage() == Stage::Live;
    roster.alive.iter().filter(move |member| is_live(member) && !other.find_alive(member.id()).is_some_and(is_live))
}

fn log_nodes(old: &Roster, new: &Roster) {
    for member in live_only_in(old, new) {
        if new.dead.iter().any(|dead| dead.id() == member.id()) {
            tracing::warn!(node = member.name, "a node is taken for dead, since its heartbeats have stopped");
        } else {
            tracing::info!(node = member.name, "a node has left");
        }
    }
    for member in live_only_in(new, old) {
        tracing::info!(node = member.name, "a node has joined");
    }
}

fn log_shards(old: &Roster, new: &Roster) {
    let mut moved_to = BTreeMap::<&str, Vec<String>>::new();
    for shard in 0..new.owners.len() {
        if let Some(owner) = new.owner(shard)
            && old.owner(shard).is_none_or(|old_owner| old_owner.member.id() != owner.member.id())
        {
            // Users know a shard by its partition of the journal, whose first partition is the catalog.
            moved_to.entry(&owner.member.name).or_default().push((shard + 1).to_string());
        }
    }
    for (node, shards) in moved_to {
        tracing::info!(node, shards = shards.join(","), "shards have moved to a node");
    }
}
