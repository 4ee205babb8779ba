//! After a round, everything must work again with no help: on every node, and in every pool.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::faults::Round;
use crate::history::{Bound, Event, Group, PARTITIONS, Positions};
use crate::load::Load;
use crate::world::World;

const LIMIT: Duration = Duration::from_secs(120);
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

async fn all_work(world: &World, load: &Load, waiting: &Waiting) -> Result<()> {
    let since = world.history.len()?;
    for host in world.hosts() {
        waiting.until(&host.name, async || host.has_started().then_some(()).ok_or("it has not started")).await;
    }
    let mut mark = Positions::default();
    for (index, node) in world.nodes.iter().enumerate() {
        let write = async || load.write(index, 12).await.map_err(|error| anyhow!(error));
        let to_all = async || write().await.and_then(|mark| reaches(mark, [1; PARTITIONS]).map(|()| mark));
        mark = waiting.until(&format!("a write to {}", node.host.name), to_all).await;
    }
    for (index, node) in world.nodes.iter().enumerate() {
        let on = |what: &str| format!("{what} on {}", node.host.name);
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
    waiting.until("the audit", async || load.audit().await).await;
    Ok(())
}
