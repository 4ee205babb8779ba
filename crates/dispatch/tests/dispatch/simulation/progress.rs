//! Checks the promise of progress: while a worker is free, a record that has not been tried, and whose key is free,
//! does not wait for long.
//!
//! Nothing fails here but records, because the promise does not cover takeovers, pauses and other readers' leases.

use std::collections::BTreeMap;

use weirgate_api::{OnFailure, Order};
use weirgate_deadline::Deadline;
use weirgate_dispatch::{Budget, Millis};
use weirgate_ids::Offset;

use super::{EventCounts, OUTAGE_MS, Simulation, Verbosity, World};
use crate::stream::OffsetContent;

/// How long a record may wait, counting only the time in which a worker is free. A reader that is busy may keep a
/// record for half a second, and the rest is for reads, commits and messages.
const MAX_WAIT_MS: Millis = 1500;
const STEPS: u32 = 1200;

/// Returns true if the record has not been tried, and all earlier records of its key are durably finished.
fn is_untried_and_free(world: &World, offset: Offset) -> bool {
    let checker = &world.checker;
    let blocks = |earlier: Offset| world.are_ordered(offset, earlier) && !checker.durable.is_finished(earlier);
    !checker.tried.contains(&offset) && !world.records_before(offset).any(blocks)
}

/// Switches off the faults and the tight limits, and makes some share of the records always fail.
fn configure(world: &mut World) {
    world.is_stormy = false;
    world.settings.order = world.pick(&[Order::Key, Order::Key, Order::None]);
    world.settings.on_failure = world.pick(&[OnFailure::Hold, OnFailure::DeadLetter]);
    world.settings.backoff = world.pick(&[0, 200, 1000, 3_600_000]);
    world.settings.in_flight = 1000;
    world.settings.lease = 4000;
    world.budget = Budget { records: 1 << 20, keys: 1 << 20, errors: 1000 };
    world.stream.offsets_per_read = 40;
    world.bad_percent = world.pick(&[1, 50, 90]);
}

/// Runs one seed.
pub(super) fn run(seed: u64, verbosity: Verbosity) -> EventCounts {
    let _deadline = Deadline::start();
    let mut simulation = Simulation::new(seed, verbosity);
    configure(&mut simulation.world);
    simulation.nodes[0].claim(&mut simulation.world);

    // For each untried record, this has how long it has waited while its key and a worker were free.
    let mut waited_ms = BTreeMap::<Offset, Millis>::new();
    for _ in 0..STEPS {
        let world = &mut simulation.world;
        if world.one_in(80) {
            for _ in 0..world.random.u32(..25) {
                waited_ms.insert(world.stream.bounds().end, 0);
                let key = format!("k{}", world.random.u32(..300));
                world.stream.contents.push(OffsetContent::Keyed(key));
            }
        }
        if world.one_in(600) {
            world.note("outage begins");
            world.checker.outage_ends_at = world.now + OUTAGE_MS;
        }
        let before = world.now;
        simulation.step();

        let world = &simulation.world;
        waited_ms.retain(|offset, _| !world.checker.tried.contains(offset));
        if simulation.readers.iter().any(|reader| reader.has_free_handler()) {
            for (offset, time) in waited_ms.iter_mut().filter(|(offset, _)| is_untried_and_free(world, **offset)) {
                *time += world.now - before;
                assert!(*time <= MAX_WAIT_MS, "{offset} has not been tried, though its key and a worker are free");
            }
        }
    }
    simulation.world.event_counts
}
