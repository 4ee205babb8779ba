//! The promise of progress: while a worker is free, no record that has not been tried, and whose key is free, waits
//! for long. Here nothing fails but records, since takeovers, pauses and other readers' leases are exempt.

use std::collections::BTreeMap;

use weirgate_api::{OnFailure, Order};
use weirgate_deadline::Deadline;
use weirgate_dispatch::{Budget, Millis};

use super::{Simulation, World};

/// A record may wait for this much time in which a worker is free. A reader that is busy keeps one for half a second,
/// and the rest is for reads, commits and messages.
const LONGEST_WAIT: Millis = 1500;
const STEPS: u32 = 1200;

/// Whether the record has not been tried, and all before it of its key are durably finished.
fn is_untried_and_free(world: &World, offset: u64) -> bool {
    let checker = &world.checker;
    let blocks = |earlier: u64| world.are_ordered(offset, earlier) && !checker.durable.is_finished(earlier);
    !checker.tried.contains(&offset) && !world.records_before(offset).any(blocks)
}

/// Runs one seed, and gives how often each kind of thing happened.
pub fn run(seed: u64, is_told: bool) -> BTreeMap<&'static str, u64> {
    let _deadline = Deadline::start();
    let mut simulation = Simulation::new(seed, is_told);
    let world = &mut simulation.world;
    world.is_stormy = false;
    world.settings.order = world.pick(&[Order::Key, Order::Key, Order::None]);
    world.settings.on_failure = world.pick(&[OnFailure::Hold, OnFailure::DeadLetter]);
    world.settings.backoff = world.pick(&[0, 200, 1000, 3_600_000]);
    (world.settings.in_flight, world.settings.lease) = (1000, 4000);
    world.budget = Budget { records: 1 << 20, keys: 1 << 20, errors: 1000 };
    world.stream.offsets_in_a_read = 40;
    world.bad_percent = world.pick(&[1, 50, 90]);
    simulation.nodes[0].claim(&mut simulation.world);

    let mut waited = BTreeMap::<u64, Millis>::new();
    for _ in 0..STEPS {
        let world = &mut simulation.world;
        if world.random.u32(..80) == 0 {
            for _ in 0..world.random.u32(..25) {
                waited.insert(world.stream.bounds().end, 0);
                world.stream.records.push(Some(Some(format!("k{}", world.random.u32(..300)))));
            }
        }
        if world.random.u32(..600) == 0 {
            world.note("outage begins", format_args!(""));
            world.checker.outage_ends_at = world.now + 3000;
        }
        let before = world.now;
        simulation.step();

        let world = &mut simulation.world;
        waited.retain(|offset, _| !world.checker.tried.contains(offset));
        if simulation.readers.iter().any(|reader| reader.has_free_handler()) {
            for (offset, time) in waited.iter_mut().filter(|(offset, _)| is_untried_and_free(world, **offset)) {
                *time += world.now - before;
                assert!(*time <= LONGEST_WAIT, "{offset} has not been tried, though its key and a worker are free");
            }
        }
    }
    simulation.world.seen
}
