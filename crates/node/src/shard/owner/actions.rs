//! Carries out the actions that dispatchers ask for: messages to readers, reads of the log, and dead letters.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use weirgate_api::Error;
use weirgate_dispatch::{Action, Dispatcher, IoFailure, Link, Millis};
use weirgate_log::{PartitionId, READ_BYTES};
use weirgate_peers::Range;

use super::Owner;
use super::slots::{Group, SlotId};
use crate::catalog::GroupDef;
use crate::dead_letters;
use crate::decoding::KeyHasher;
use crate::shard::link::Outgoing;
use crate::shard::resources::ShardResources;
use weirgate_api::Order;

/// This hands the result of some I/O to the dispatcher that asked for it.
pub type Deliver = Box<dyn FnOnce(&mut Dispatcher, Millis) + Send>;
pub type PendingIo = BoxFuture<'static, (SlotId, Deliver)>;

/// This is what a dispatcher's I/O works on.
struct IoTarget {
    resources: Arc<ShardResources>,
    partition: PartitionId,
    group_name: Arc<str>,
    def: Arc<GroupDef>,
}

impl Owner {
    pub(super) fn carry_out_actions(&mut self, id: SlotId) {
        let Some(slot) = self.slots.get_mut(&id) else { return };
        let group = self.groups.get(&slot.group);
        while let Some(action) = slot.dispatcher.poll_action() {
            match action {
                Action::Send(to, reply) => send(group, to, Outgoing::Reply { partition: slot.index, reply }),
                Action::Range(to, range) => send(group, to, Outgoing::Range(Range { partition: slot.index, ..range })),
                io => {
                    // The group may have been deleted since its dispatcher asked.
                    let Some(partition) = slot.partition.clone() else { continue };
                    let Some(def) = group.and_then(|group| group.def.clone()) else { continue };
                    let group_name = slot.group.name.clone();
                    let target = IoTarget { resources: self.resources.clone(), partition, group_name, def };
                    self.pending_io.push(async move { (id, target.run(io).await) }.boxed());
                }
            }
        }
    }
}

/// Sends a message to a reader, unless its call has ended or been replaced.
fn send(group: Option<&Group>, to: Link, outgoing: Outgoing) {
    if let Some(link) = group.and_then(|group| group.links.get(&to.reader))
        && link.id == to
    {
        link.send(outgoing);
    }
}

fn to_io_failure(error: Error) -> IoFailure {
    IoFailure { may_pass: error.may_pass(), cause: error.to_string() }
}

impl IoTarget {
    async fn run(self, action: Action) -> Deliver {
        let Self { resources, partition, group_name, def } = &self;
        let log = &resources.log;
        let turn = resources.io_turns.acquire().await;
        match action {
            Action::FindBounds { token, reached } => {
                let bounds = log.engine.bounds_for(partition, reached).await.map_err(|error| IoFailure::from(&error));
                Box::new(move |dispatcher, now| dispatcher.handle_found_bounds(now, token, bounds))
            }
            Action::Read(token, from) => {
                let budget = resources.memory.budget(0);
                let fetch = log.cache.read_and_prefetch(partition, from, budget.records.min(READ_BYTES)).await;
                // A registry that is slow must not hold up other groups.
                drop(turn);
                let needs_keys = def.resolved_settings().order == Order::Key;
                let ids = || {
                    fetch.iter().filter(|_| needs_keys).flat_map(|fetch| KeyHasher::ids_in(fetch.records(0))).collect()
                };
                match KeyHasher::new(def, log, ids).boxed().await {
                    Ok(mut keys) => Box::new(move |dispatcher, now| {
                        dispatcher.handle_read(now, token, fetch, budget, &mut |record| keys.hash(record))
                    }),
                    Err(error) => Box::new(move |dispatcher, now| {
                        dispatcher.handle_read_failure(now, token, to_io_failure(error))
                    }),
                }
            }
            Action::FetchRedrives(token, redrives) => {
                let found =
                    dead_letters::fetch(log, partition, def.id(), redrives).boxed().await.map_err(to_io_failure);
                Box::new(move |dispatcher, now| dispatcher.handle_redrives_fetched(now, token, found))
            }
            Action::WriteDeadLetters(token, dead_letter_writes) => {
                let written = dead_letters::write(log, partition, group_name, def, dead_letter_writes)
                    .boxed()
                    .await
                    .map_err(to_io_failure);
                Box::new(move |dispatcher, now| dispatcher.handle_dead_letters_written(now, token, written))
            }
            Action::Send(..) | Action::Range(..) => unreachable!("messages to readers are sent at once"),
        }
    }
}
