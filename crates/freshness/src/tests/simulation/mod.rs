//! Simulates a cluster whose nodes place, read, report, prove and route, while they are added, removed, killed, frozen
//! and disconnected. A checker that knows the log at every moment judges each answer.
//!
//! Time goes in ticks. `WEIRGATE_SEED` runs one seed, and `WEIRGATE_SEEDS` sets how many are run.

mod queries;
mod world;

use self::queries::QUERY_WAIT_TICKS;
use self::world::{StreamGrowth, World};

/// Faults and queries begin at this tick, when the first replicas have had time to load.
const FIRST_QUERY_TICK: usize = 100;
/// No fault or query begins from this tick on, and the run ends once the open queries have.
const END_TICK: usize = 700;
const INITIAL_NODES: usize = 3;

/// How the queries of a run ended.
#[derive(Clone, Copy, Default)]
struct QueryCounts {
    answered: usize,
    refused: usize,
}

/// Runs one simulation. `disturb` is called at each tick in which a query may begin, and can inject faults.
fn run(seed: u64, replicas: u32, growth: StreamGrowth, mut disturb: impl FnMut(&mut World)) -> QueryCounts {
    let mut world = World::new(seed, replicas);
    for _ in 0..INITIAL_NODES {
        world.add_node();
    }
    let mut queries = Vec::new();
    while world.tick() < END_TICK || !queries.is_empty() {
        world.advance_log(growth);
        for node in 0..world.nodes.len() {
            if world.is_running(node) {
                world.run_node(node);
            }
            world.send_reports(node);
        }
        if (FIRST_QUERY_TICK..END_TICK).contains(&world.tick()) {
            disturb(&mut world);
            let router = world.random.usize(..world.nodes.len());
            if world.is_running(router) {
                queries.push(world.new_query(router));
            }
        }
        queries.retain_mut(|query| world.advance_query(query));
        assert!(world.tick() < END_TICK + 10 * QUERY_WAIT_TICKS, "seed {seed}: a query never ends");
    }
    world.query_counts
}

fn seeds() -> std::ops::Range<u64> {
    let number_in = |variable: &str| std::env::var(variable).ok().map(|number| number.parse::<u64>().unwrap());
    match number_in("WEIRGATE_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number_in("WEIRGATE_SEEDS").unwrap_or(100),
    }
}

#[test]
fn under_any_faults_no_answer_is_stale_or_partial() {
    let disturb = |world: &mut World| {
        if world.random.u8(..50) == 0 {
            world.inject_random_fault();
        }
    };
    let mut answered = 0;
    let mut refused = 0;
    for seed in seeds() {
        let counts = run(seed, 1 + seed as u32 % 3, StreamGrowth::MayGainPartitions, disturb);
        answered += counts.answered;
        refused += counts.refused;
    }
    assert!(answered > 10 * refused, "{answered} were answered, and {refused} refused");
}

#[test]
fn with_two_replicas_the_loss_of_one_node_fails_no_query() {
    for seed in seeds() {
        let disturb = |world: &mut World| match (world.tick(), seed % 3) {
            (200, 0) => world.nodes[0].is_dead = true,
            (200, 1) => world.nodes[0].frozen_until = 450,
            (200, _) => world.nodes[0].no_log_until = 450,
            _ => {}
        };
        let QueryCounts { answered, refused } = run(seed, 2, StreamGrowth::MayGainPartitions, disturb);
        assert!(answered > 300 && refused == 0, "seed {seed}: {refused} were refused");
    }
}

#[test]
fn while_nodes_come_and_go_some_replica_always_serves() {
    for seed in seeds() {
        let disturb = |world: &mut World| {
            let is_served = |partition: u32| world.nodes.iter().any(|node| node.position(partition).is_some());
            assert!((0..world.known_partitions()).all(is_served) || world.tick() < 200, "seed {seed}");
            match world.tick() {
                200 | 400 => world.add_node(),
                300 | 500 => world.nodes[seed as usize % 3].is_leaving = true,
                _ => {}
            }
        };
        assert_eq!(run(seed, 1, StreamGrowth::FixedPartitions, disturb).refused, 0, "seed {seed}");
    }
}
