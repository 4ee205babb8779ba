//! The clients: writers, readers, cursors and queries. They call at a fixed rate, answered or not, and note each result.

mod answers;
mod jobs;
mod reading;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::{MissedTickBehavior, interval, timeout};
use weirgate_api::{GetGroupRequest, Mark};
use weirgate_client::{Client, Error, NewRecord, Reason};

use crate::history::STREAM;
use crate::history::{Event, Group, History, Outcome, PARTITIONS, Positions, key_of, now};
use crate::world::{PROBES, World};

const PATIENCE: Duration = Duration::from_secs(8);
const PROBES_AT_ONCE: u64 = 60;
/// The cursor that all nodes are asked to set and get.
const CONTESTED: &str = "contested";

pub struct Load {
    history: Arc<History>,
    /// One for each node, and no other; and then for each node, one that starts with it and may leave it.
    clients: Vec<Client>,
    nodes: usize,
    /// It goes to whichever node answers.
    roaming: Client,
    state: Mutex<State>,
    /// Whoever has it writes jobs, or steers their group.
    desk: tokio::sync::Mutex<jobs::Desk>,
}

struct State {
    random: Rng,
    next_id: u64,
    written: Positions,
    followed: Positions,
    /// The kinds of error that calls have met.
    reasons: BTreeSet<&'static str>,
}

fn positions(mark: &str) -> Result<Positions, Error> {
    let mut positions = Positions::default();
    for (.., partition, last) in mark.parse::<Mark>()?.places() {
        positions[partition as usize] = last + 1;
    }
    Ok(positions)
}

impl Load {
    pub fn start(world: &World, random: Rng) -> Result<Arc<Self>> {
        let (written, followed, reasons) = Default::default();
        let nodes = world.nodes.len();
        let servers = world.nodes.iter().map(|node| node.url.clone()).chain((0..nodes).map(|first| world.urls(first)));
        let load = Arc::new(Self {
            history: world.history.clone(),
            clients: servers.map(|servers| Client::new(&servers)).collect::<Result<_, _>>()?,
            nodes,
            desk: Default::default(),
            roaming: Client::new(&world.urls(0))?,
            state: State { random, next_id: 1, written, followed, reasons }.into(),
        });
        load.every(40, async |load, node| load.write(node, load.draw(1..8)).await.map(drop));
        load.every(25, async |load, node| load.use_cursor(node).await);
        load.every(300, async |load, node| load.floors(node, Group::Ordered).await.map(drop));
        load.every(500, async |load, node| load.floors(node, Group::Unordered).await.map(drop));
        load.every(110, async |load, node| load.look_up(node, load.some_bound()).await);
        load.every(450, async |load, node| load.query(node, load.draw(0..3) == 0, load.some_bound()).await);
        tokio::spawn(load.clone().follow());
        tokio::spawn(load.clone().queue_and_steer_jobs());
        tokio::spawn(load.clone().drain_jobs());
        Ok(load)
    }

    /// Calls each node in turn. Several get fewer calls in all than one does, so that two cores can carry their brokers too.
    fn every<F>(self: &Arc<Self>, millis: u64, call: impl Fn(Arc<Self>, usize) -> F + Send + 'static)
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let (load, mut ticks) = (self.clone(), interval(Duration::from_millis(millis * self.nodes as u64)));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        tokio::spawn(async move {
            for node in (0..load.nodes).cycle() {
                ticks.tick().await;
                let (load, calling) = (load.clone(), timeout(PATIENCE, call(load.clone(), node)));
                tokio::spawn(async move { calling.await.map(|result| result.map_err(|error| load.weigh(&error))) });
            }
        });
    }

    /// No fault here damages what was synced, or removes what a consumer needs.
    fn weigh(&self, error: &Error) {
        use Reason::*;
        // A node whose clock has jumped stamps records that Kafka refuses.
        if error.reason() == InvalidArgument && error.to_string().contains("this machine's clock") {
            return;
        }
        let is_new = self.state.lock().reasons.insert(error.reason().name());
        let is_fair = matches!(
            error.reason(),
            Unavailable | Interrupted | PartlyWritten | DiskFull | StorageFailed | TooStale | TimedOut | NoStore
        );
        if is_new && !is_fair {
            self.history.broke(format!("a call failed with {}: {error}", error.reason().name()));
        }
    }

    /// Gives what to pass for a node, to have a client that may leave that node for another.
    pub fn starting_with(&self, node: usize) -> usize {
        self.nodes + node
    }

    fn take_ids(&self, count: u64) -> std::ops::Range<u64> {
        let next_id = &mut self.state.lock().next_id;
        *next_id += count;
        *next_id - count..*next_id
    }

    /// Writes many records that fail, each with a key of its own, and a few good ones among them. Gives their ids.
    pub async fn probe(&self) -> Result<std::ops::Range<u64>, Error> {
        let (ids, began) = (self.take_ids(PROBES_AT_ONCE), now());
        let record = |id: u64| NewRecord::new(format!(r#"{{"id":{id}}}"#)).key(id.to_string());
        self.roaming.produce(PROBES, ids.clone().map(record)).await?;
        self.history.note(began, Event::Probed(ids.clone()));
        Ok(ids)
    }

    fn draw(&self, range: std::ops::Range<u64>) -> u64 {
        self.state.lock().random.u64(range)
    }

    /// Gives its mark.
    pub async fn write(&self, node: usize, count: u64) -> Result<Positions, Error> {
        let ids = self.take_ids(count);
        let record = |id| {
            let (account, padding) = (key_of(id), "x".repeat(self.draw(0..600) as usize));
            NewRecord::new(format!(r#"{{"id":{id},"account":{account},"note":"{padding}"}}"#)).key(account.to_string())
        };
        let (records, began): (Vec<_>, _) = (ids.clone().map(record).collect(), now());
        let mark = self.clients[node].produce(STREAM, records).await.and_then(|produced| positions(&produced.mark));
        let outcome = match &mark {
            Ok(mark) => {
                self.state.lock().written.iter_mut().zip(mark).for_each(|(end, next)| *end = *next.max(end));
                Outcome::Acknowledged(*mark)
            }
            Err(error) if matches!(error.reason(), Reason::Interrupted | Reason::PartlyWritten) => Outcome::InDoubt,
            Err(error) => Outcome::Refused(error.to_string()),
        };
        self.history.note(began, Event::Wrote(ids, outcome));
        mark
    }

    async fn use_cursor(&self, node: usize) -> Result<(), Error> {
        let partition = self.draw(0..PARTITIONS as u64) as usize;
        let end = self.state.lock().written[partition];
        let set = (self.draw(0..2) == 0).then(|| end.saturating_sub(self.draw(0..8)));
        self.cursor(node, partition, set).await
    }

    /// Sets it, or else gets it.
    pub async fn cursor(&self, node: usize, partition: usize, set: Option<u64>) -> Result<(), Error> {
        let (cursor, began) = (self.clients[node].cursor(STREAM, CONTESTED).partition(partition as u32), now());
        let value = if let Some(offset) = set {
            self.history.note(began, Event::Setting(partition, offset));
            cursor.set(offset).await?
        } else {
            cursor.get().await?.unwrap_or(0)
        };
        self.history.note(began, Event::Cursor { partition, set, value });
        Ok(())
    }

    pub async fn floors(&self, node: usize, group: Group) -> Result<Positions, Error> {
        let (client, began) = (&self.clients[node], now());
        let request =
            GetGroupRequest { stream: STREAM.into(), group: format!("{group:?}").to_lowercase(), ..Default::default() };
        let status = client.call(request, |request| async { client.groups().get_group(request).await }).await?;
        let mut floors = Positions::default();
        status.partitions.iter().for_each(|partition| floors[partition.partition as usize] = partition.floor);
        self.history.note(began, Event::Floors(group, floors));
        Ok(floors)
    }

    pub fn followed(&self) -> Positions {
        self.state.lock().followed
    }
}
