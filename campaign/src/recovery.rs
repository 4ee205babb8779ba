//! After a round, everything must work again with no help: on every node, and in every pool. With one node lost, it must
//! work on the others.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::check::START_WITHIN;
use crate::faults::Round;
use crate::history::{Bound, Event, Group, PARTITIONS, Positions};
use crate::load::Load;
use crate::worker::LINGER_FILE;
use crate::world::World;

const LIMIT: Duration = Duration::from_secs(120);
const FAILOVER_LIMIT: Duration = Duration::from_secs(45);
/// A call that takes longer is made again.
const TRY: Duration = Duration::from_secs(10);
/// The pools at a partition's owner take all of a trickle. So many records at once spill over to the others.
const BURST: u64 = 100;
const BURST_TIME: Duration = Duration::from_millis(500);

/// What is being waited for, and how it last failed.
#[derive(Default)]
struct Waiting(Mutex<String>);

impl Waiting {
    async fn until<T, E: ToString>(&self, what: &str, attempt: impl AsyncFn() -> Result<T, E>) -> T {
        *self.0.lock() = what.into();
        loop {
            match timeout(TRY, attempt()).await {
                Ok(Ok(result)) => return result,
                Ok(Err(error)) => *self.0.lock() = format!("{what}: {}", error.to_string()),
                Err(_) => *self.0.lock() = format!("{what}: no answer"),
            }
            sleep(Duration::from_millis(50)).await;
        }
    }
}

fn reaches(positions: Positions, mark: Positions) -> Result<()> {
    ensure!(positions.iter().zip(mark).all(|(at, mark)| *at >= mark), "it is at {positions:?}, short of {mark:?}");
    Ok(())
}

/// Ends the round's faults. Gives whether work resumed.
pub async fn heal(round: Round<'_>, world: &World, load: &Load) -> Result<bool> {
    let waiting = Waiting("a rolling restart".to_owned().into());
    let recovering = async {
        round.heal().await?;
        all_work(world, load, &waiting).await
    };
    let result = timeout(LIMIT, recovering).await;
    if result.is_err() {
        world.history.broke(format!("work did not resume in {LIMIT:?}; it waited for {}", waiting.0.lock()));
        // A lost record may be why.
        let _ = timeout(TRY, load.audit()).await;
    }
    result.map_or(Ok(false), |result| result.map(|()| true))
}

/// Expects every kind of call to work for a client whose first server is `lost`, while it is lost. Gives how long that took.
pub async fn work_without(lost: usize, world: &World, load: &Load) -> Duration {
    let (waiting, started) = (Waiting::default(), Instant::now());
    let _ = std::fs::remove_file(world.folder.join(LINGER_FILE));
    let client = [(load.starting_with(lost), "the nodes that are left")];
    if timeout(FAILOVER_LIMIT, calls_work(&client, load, &waiting)).await.is_err() {
        world
            .history
            .broke(format!("calls kept failing for {FAILOVER_LIMIT:?} with one node lost: {}", waiting.0.lock()));
    }
    started.elapsed()
}

/// Each of `clients` is what `load` knows it by, and its name.
async fn calls_work(clients: &[(usize, &str)], load: &Load, waiting: &Waiting) {
    let mut mark = Positions::default();
    for &(index, name) in clients {
        let write = async || load.write(index, 12).await.map_err(|error| anyhow!(error));
        let to_all = async || write().await.and_then(|mark| reaches(mark, [1; PARTITIONS]).map(|()| mark));
        mark = waiting.until(&format!("a write to {name}"), to_all).await;
    }
    for &(index, name) in clients {
        let on = |what: &str| format!("{what} on {name}");
        for (partition, next) in mark.into_iter().enumerate() {
            waiting.until(&on("a cursor"), async || load.cursor(index, partition, Some(next)).await).await;
        }
        for of_upserts in [false, true] {
            waiting.until(&on("a query"), async || load.query(index, of_upserts, Bound::StalenessMs(0)).await).await;
        }
        for group in [Group::Ordered, Group::Unordered] {
            waiting.until(&on(&format!("{group:?}")), async || reaches(load.floors(index, group).await?, mark)).await;
        }
    }
    waiting.until("the subscription", async || reaches(load.followed(), mark)).await;
}

/// The checker judges how long they took, so this waits only a little beyond its bound.
async fn wait_for_probes(world: &World, load: &Load, waiting: &Waiting) -> Result<()> {
    let since = world.history.len()?;
    let mut unstarted =
        HashSet::<u64>::from_iter(waiting.until("a write of probes", async || load.probe().await).await);
    let written_at = Instant::now();
    while !unstarted.is_empty() && written_at.elapsed() < Duration::from_micros(START_WITHIN) + Duration::from_secs(1) {
        sleep(Duration::from_millis(50)).await;
        for entry in world.history.read(since)? {
            if let Event::ProbeStarted(id) = entry.event {
                unstarted.remove(&id);
            }
        }
    }
    Ok(())
}

async fn all_work(world: &World, load: &Load, waiting: &Waiting) -> Result<()> {
    let since = world.history.len()?;
    for host in world.hosts() {
        waiting.until(&host.name, async || host.has_started().then_some(()).ok_or("it has not started")).await;
    }
    calls_work(&Vec::from_iter(world.nodes.iter().map(|node| &*node.host.name).enumerate()), load, waiting).await;
    for pool in &world.pools {
        let has_worked = async || {
            let (life, entries) = (pool.life(), world.history.read(since)?);
            if entries.iter().any(|entry| matches!(entry.event, Event::Ran(run, _) if Some(run.pool) == life)) {
                return Ok(());
            }
            load.write(0, BURST).await?;
            sleep(BURST_TIME).await;
            bail!("it runs nothing")
        };
        waiting.until(&pool.name, has_worked).await;
    }
    waiting.until("the jobs", async || load.settle_jobs().await).await;
    wait_for_probes(world, load, waiting).await?;
    waiting.until("the audit", async || load.audit().await).await;
    Ok(())
}
