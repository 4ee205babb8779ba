//! Carries out what dispatchers ask for.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use weirgate_dispatch::{Action, Dispatcher, Fault, Link, Millis};
use weirgate_log::READ_BYTES;
use weirgate_peers::Range;

use super::owner::Owner;
use super::slots::SlotId;
use super::{Outgoing, Resources};
use crate::error::to_fault;
use crate::groups::dead_letters;

/// Hands an errand's result to the dispatcher that asked.
pub type Outcome = Box<dyn FnOnce(&mut Dispatcher, Millis) + Send>;
pub type Running = BoxFuture<'static, (SlotId, Outcome)>;

fn start<F>(
    id: SlotId,
    resources: &Arc<Resources>,
    errand: impl FnOnce(Arc<Resources>) -> F + Send + 'static,
) -> Running
where
    F: Future<Output = Outcome> + Send,
{
    let resources = resources.clone();
    async move {
        let _turn = resources.errands.acquire().await;
        (id, errand(resources.clone()).await)
    }
    .boxed()
}

impl Owner {
    pub(super) fn carry_out(&mut self, id: SlotId) {
        let Some(slot) = self.slots.get_mut(&id) else { return };
        let (group, resources) = (self.groups.get(&slot.group), &self.home.resources);
        let send = |to: Link, outgoing| {
            let link = group.and_then(|group| group.links.get(&to.reader)).filter(|link| link.id == to);
            link.into_iter().zip([outgoing]).for_each(|(link, outgoing)| link.send(outgoing));
        };
        while let Some(action) = slot.dispatcher.poll_action() {
            let errand = match (action, slot.partition.clone(), group.and_then(|group| group.def.clone())) {
                (Action::Send(to, reply), ..) => {
                    send(to, Outgoing::Reply(slot.index, reply));
                    continue;
                }
                (Action::Range(to, range), ..) => {
                    send(to, Outgoing::Range(Range { partition: slot.index, ..range }));
                    continue;
                }
                // The group has been deleted since it asked.
                (_, None, _) | (_, _, None) => continue,
                (Action::FindBounds { errand, reached }, Some(partition), _) => {
                    start(id, resources, async move |resources| {
                        let bounds =
                            resources.log.bounds_for(&partition, reached).await.map_err(|error| Fault::from(&error));
                        Box::new(move |dispatcher: &mut Dispatcher, now| {
                            dispatcher.handle_found_bounds(now, errand, bounds)
                        }) as Outcome
                    })
                }
                (Action::Read(errand, from), Some(partition), _) => start(id, resources, async move |resources| {
                    let budget = resources.memory.budget(0);
                    let fetch = resources.cache.read_on(&partition, from, budget.records.min(READ_BYTES)).await;
                    Box::new(move |dispatcher: &mut Dispatcher, now| dispatcher.handle_read(now, errand, fetch, budget))
                        as Outcome
                }),
                (Action::FetchLetters(errand, letters), Some(partition), Some(def)) => {
                    start(id, resources, async move |resources| {
                        let found =
                            dead_letters::fetch(&resources, &partition, def.id, letters).await.map_err(to_fault);
                        Box::new(move |dispatcher: &mut Dispatcher, now| dispatcher.handle_letters(now, errand, found))
                            as Outcome
                    })
                }
                (Action::Bury(errand, burials), Some(partition), Some(def)) => {
                    let name = slot.group.name.clone();
                    start(id, resources, async move |resources| {
                        let buried =
                            dead_letters::bury(&resources, &partition, &name, &def, burials).await.map_err(to_fault);
                        Box::new(move |dispatcher: &mut Dispatcher, now| dispatcher.handle_buried(now, errand, buried))
                            as Outcome
                    })
                }
            };
            self.errands.push(errand);
        }
    }
}
