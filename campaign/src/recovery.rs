//! Waits for work to resume after faults, and notes a failure in the history if it does not.
//!
//! After a round, everything must work again without help, on every node and in every pool. While one node is lost,
//! everything must work on the others.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::check::START_WITHIN;
use crate::faults::Round;
use crate::history::{Bound, Event, Group, PARTITIONS, Positions};
use crate::load::{Load, Route, Table};
use crate::worker::LINGER_FILE;
use crate::world::{Host, World};

/// Everything must work again within this time of a round's end.
const RECOVERY_LIMIT: Duration = Duration::from_secs(120);
/// Every kind of call must work within this time of a node's loss.
const FAILOVER_LIMIT: Duration = Duration::from_secs(45);
/// An attempt that takes longer than this is abandoned, and made again.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A write that is meant to reach every partition has this many records.
const SPREAD_RECORDS: u64 = 12;
/// This many records are written at once to give an idle pool work. The pools that are connected to a partition's owner
/// take all of a slow trickle, but a burst spills over to the others.
const BURST_RECORDS: u64 = 100;
/// A pool gets this long to run part of a burst before the next burst is written.
const BURST_WAIT: Duration = Duration::from_millis(500);

/// Repeats attempts until they succeed, and remembers what it is waiting for in case time runs out.
#[derive(Default)]
struct Retrier {
    /// Says what is being waited for, and how its last attempt failed.
    status: Mutex<String>,
}

impl Retrier {
    /// Repeats `attempt` until it succeeds, with no limit on the total time. `goal` names it in the status.
    async fn until_ok<T, E: ToString>(&self, goal: &str, attempt: impl AsyncFn() -> Result<T, E>) -> T {
        self.set_status(goal.into());
        loop {
            match timeout(ATTEMPT_TIMEOUT, attempt()).await {
                Ok(Ok(result)) => return result,
                Ok(Err(error)) => self.set_status(format!("{goal}: {}", error.to_string())),
                Err(_) => self.set_status(format!("{goal}: no answer")),
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    fn set_status(&self, status: String) {
        *self.status.lock() = status;
    }

    fn status(&self) -> String {
        self.status.lock().clone()
    }
}

/// A route by which calls must work, and its name in the report of a failure.
#[derive(Clone, Copy)]
struct NamedRoute<'a> {
    route: Route,
    name: &'a str,
}

/// Ends the round's faults, and waits until everything works again. Returns false if that did not happen in time.
pub async fn heal(round: Round<'_>, world: &World, load: &Load) -> Result<bool> {
    let retrier = Retrier::default();
    // A rolling restart is the only thing that `Round::heal` waits for.
    retrier.set_status("a rolling restart".into());
    let recovering = async {
        round.heal().await?;
        wait_until_all_works(world, load, &retrier).await
    };
    if let Ok(result) = timeout(RECOVERY_LIMIT, recovering).await {
        result?;
        return Ok(true);
    }
    let status = retrier.status();
    world.history.note_failure(format!("work did not resume in {RECOVERY_LIMIT:?}; it waited for {status}"));
    // The cause may be a lost record, which the checker can see only after an audit.
    let _ = timeout(ATTEMPT_TIMEOUT, load.audit()).await;
    Ok(false)
}

/// Waits until every kind of call works for a client whose first server is the lost node. Returns how long that took.
pub async fn wait_for_failover(lost_node: usize, world: &World, load: &Load) -> Duration {
    let retrier = Retrier::default();
    let started = Instant::now();
    // A record that lingers would keep its group's floor from moving.
    let _ = std::fs::remove_file(world.folder.join(LINGER_FILE));
    let routes = [NamedRoute { route: Route::StartingAt(lost_node), name: "the nodes that are left" }];
    if timeout(FAILOVER_LIMIT, wait_until_calls_work(&routes, load, &retrier)).await.is_err() {
        let status = retrier.status();
        world.history.note_failure(format!("calls kept failing for {FAILOVER_LIMIT:?} with one node lost: {status}"));
    }
    started.elapsed()
}

/// Waits until every program runs, every node serves calls and every pool runs records. Then lets the jobs finish,
/// writes probes and audits the stream, for the checker to judge.
async fn wait_until_all_works(world: &World, load: &Load, retrier: &Retrier) -> Result<()> {
    let since_byte = world.history.size_bytes()?;
    for host in world.hosts() {
        retrier.until_ok(&host.name, async || ensure_started(host)).await;
    }
    let mut routes = Vec::new();
    for (index, node) in world.nodes.iter().enumerate() {
        routes.push(NamedRoute { route: Route::Only(index), name: &node.host.name });
    }
    wait_until_calls_work(&routes, load, retrier).await;
    for pool in &world.pools {
        retrier.until_ok(&pool.name, async || ensure_pool_has_run(pool, since_byte, world, load).await).await;
    }
    retrier.until_ok("the jobs", async || load.settle_jobs().await).await;
    write_and_await_probes(world, load, retrier).await?;
    retrier.until_ok("the audit", async || load.audit().await).await;
    Ok(())
}

/// Waits until writes, cursors and queries work by each route, and the groups and the subscription have caught up.
async fn wait_until_calls_work(routes: &[NamedRoute<'_>], load: &Load, retrier: &Retrier) {
    let mut mark = Positions::default();
    for &NamedRoute { route, name } in routes {
        let goal = format!("a write to {name}");
        mark = retrier.until_ok(&goal, async || write_to_every_partition(route, load).await).await;
    }
    for &NamedRoute { route, name } in routes {
        for (partition, offset) in mark.into_iter().enumerate() {
            let goal = format!("a cursor on {name}");
            retrier.until_ok(&goal, async || load.set_cursor(route, partition, offset).await).await;
        }
        for table in [Table::Append, Table::Upsert] {
            let goal = format!("a query on {name}");
            retrier.until_ok(&goal, async || load.query(route, table, Bound::StalenessMs(0)).await).await;
        }
        for group in [Group::Ordered, Group::Unordered] {
            let goal = format!("{group:?} on {name}");
            retrier.until_ok(&goal, async || ensure_reached(load.get_floors(route, group).await?, mark)).await;
        }
    }
    retrier.until_ok("the subscription", async || ensure_reached(load.followed(), mark)).await;
}

/// Writes some payments and returns their mark. Fails if their keys happen to miss a partition.
async fn write_to_every_partition(route: Route, load: &Load) -> Result<Positions> {
    let mark = load.write(route, SPREAD_RECORDS).await?;
    ensure_reached(mark, [1; PARTITIONS])?;
    Ok(mark)
}

/// Fails unless `positions` has reached `mark` in every partition.
fn ensure_reached(positions: Positions, mark: Positions) -> Result<()> {
    ensure!(positions.iter().zip(mark).all(|(at, mark)| *at >= mark), "it is at {positions:?}, short of {mark:?}");
    Ok(())
}

fn ensure_started(host: &Host) -> Result<()> {
    ensure!(host.has_started(), "it has not started");
    Ok(())
}

/// Succeeds if the pool's current incarnation has worked on a payment since this byte of the history.
/// Otherwise it writes a burst of payments, so that a later attempt may succeed, and fails.
async fn ensure_pool_has_run(pool: &Host, since_byte: u64, world: &World, load: &Load) -> Result<()> {
    let incarnation = pool.incarnation();
    let entries = world.history.read(since_byte)?;
    if entries.iter().any(|entry| matches!(entry.event, Event::Ran(run, _) if Some(run.pool) == incarnation)) {
        return Ok(());
    }
    load.write(Route::Only(0), BURST_RECORDS).await?;
    sleep(BURST_WAIT).await;
    bail!("it runs nothing")
}

/// Writes probes, and waits until all of them have started.
///
/// The checker judges how long they took, so this gives up only a little after the checker's limit, and does not fail.
async fn write_and_await_probes(world: &World, load: &Load, retrier: &Retrier) -> Result<()> {
    let since_byte = world.history.size_bytes()?;
    let ids = retrier.until_ok("a write of probes", async || load.write_probes().await).await;
    let mut unstarted: HashSet<u64> = ids.collect();
    let written_at = Instant::now();
    let longest_wait = Duration::from_micros(START_WITHIN) + Duration::from_secs(1);
    while !unstarted.is_empty() && written_at.elapsed() < longest_wait {
        sleep(POLL_INTERVAL).await;
        for entry in world.history.read(since_byte)? {
            if let Event::ProbeStarted(id) = entry.event {
                unstarted.remove(&id);
            }
        }
    }
    Ok(())
}
