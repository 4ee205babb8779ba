//! Shares a group's runnable records among its readers, as far as their credit goes.

use std::sync::Arc;

use weirgate_dispatch::{Credit, Millis};

use super::Owner;
use super::slots::Slot;
use crate::catalog::GroupKey;
use crate::shard::link::{CreditWaiter, ReaderLink};

impl Owner {
    /// Gives each of a group's slots that has work one turn to grant it.
    pub(super) fn grant(&mut self, now: Millis, key: &GroupKey) {
        let Some(group) = self.groups.get_mut(key).filter(|group| !group.with_work.is_empty()) else { return };
        let group_id = group.def.as_ref().map(|def| def.id());
        let mut links: Vec<_> = group.links.values().filter(|link| Some(link.group_id) == group_id).cloned().collect();
        for _ in 0..group.with_work.len() {
            links.retain(|link| link.has_credit_or_wake(self.shard));
            if links.is_empty() {
                break;
            }
            let Some(id) = group.with_work.pop_front() else { break };
            let Some(slot) = self.slots.get_mut(&id) else { continue };
            group.turn += 1;
            let favoured_link = slot.last_verdicts_from.take();
            let favoured_index = favoured_link.and_then(|favoured| links.iter().position(|link| link.id == favoured));
            grant_in_turn(now, self.shard, slot, &links, favoured_index.unwrap_or(group.turn));
            slot.has_work = slot.dispatcher.grantable() > 0;
            if slot.has_work {
                group.with_work.push_back(id);
            }
            self.touched.insert(id);
        }
        // Readers that have just run out of credit must still wake this shard when they have more.
        if !group.with_work.is_empty() {
            for link in links {
                link.has_credit_or_wake(self.shard);
            }
        }
    }
}

/// Offers each reader an equal share of a slot's work, until the work or the credit is used up.
///
/// Quicker readers come first. Among equals, the one at index `first` does.
fn grant_in_turn(now: Millis, shard: usize, slot: &mut Slot, links: &[Arc<ReaderLink>], first: usize) {
    let mut in_turn = Vec::from_iter(links.iter().cycle().skip(first % links.len()).take(links.len()));
    in_turn.sort_by_cached_key(|link| slot.dispatcher.slowness(link.id));
    loop {
        let mut has_granted = false;
        for (turn, link) in in_turn.iter().enumerate() {
            let grantable = slot.dispatcher.grantable();
            if grantable == 0 {
                return;
            }
            let share = grantable.div_ceil((links.len() - turn) as u64);
            has_granted |= link.spend(&CreditWaiter::Shard(shard), |credit| {
                slot.dispatcher.offer(now, link.id, Credit { runs: credit.runs.min(share), ..credit })
            });
        }
        if !has_granted {
            return;
        }
    }
}
