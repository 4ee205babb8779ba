//! Shares a group's runnable records among its readers' credit.

use std::sync::Arc;

use weirgate_dispatch::{Credit, Millis};

use super::owner::Owner;
use super::slots::Slot;
use super::{ReaderLink, Taker};
use crate::catalog::GroupKey;

impl Owner {
    pub(super) fn grant(&mut self, now: Millis, key: &GroupKey) {
        let Some(group) = self.groups.get_mut(key).filter(|group| !group.with_work.is_empty()) else { return };
        let (shard, group_id) = (self.home.index, group.def.as_ref().map(|def| def.id));
        let mut links: Vec<_> = group.links.values().filter(|link| Some(link.group_id) == group_id).cloned().collect();
        for _ in 0..group.with_work.len() {
            links.retain(|link| link.has_credit(shard));
            let Some(id) = group.with_work.pop_front_if(|_| !links.is_empty()) else { break };
            let Some(slot) = self.slots.get_mut(&id) else { continue };
            group.turn += 1;
            let heard = slot.just_heard.take().and_then(|heard| links.iter().position(|link| link.id == heard));
            grant_in_turn(now, shard, slot, &links, heard.unwrap_or(group.turn));
            slot.has_work = slot.dispatcher.grantable() > 0;
            group.with_work.extend(slot.has_work.then_some(id));
            self.touched.insert(id);
        }
        // Those who have just run out must still say when they have more.
        links.iter().filter(|_| !group.with_work.is_empty()).for_each(|link| _ = link.has_credit(shard));
    }
}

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
            has_granted |= link.spend(&Taker::Shard(shard), |credit| {
                slot.dispatcher.offer(now, link.id, Credit { runs: credit.runs.min(share), ..credit })
            });
        }
        if !has_granted {
            return;
        }
    }
}
