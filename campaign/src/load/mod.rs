//! The clients that put load on the nodes: writers, readers, cursors and queries.
//!
//! They make their calls at a fixed rate, whether or not earlier calls have been answered, and note each result in the
//! history.

mod answers;
mod jobs;
mod reading;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::{MissedTickBehavior, interval, timeout};
use weirgate_api::{GetGroupRequest, Mark};
use weirgate_client::{Client, Cursor, Error, NewRecord, Reason};

pub use self::answers::Table;
use crate::history::{Event, Group, History, PARTITIONS, Positions, STREAM, WriteOutcome, key_of, now};
use crate::world::{PROBE_STREAM, World};

/// A call of the steady load is abandoned after this long.
const CALL_TIMEOUT: Duration = Duration::from_secs(8);
const PROBES_AT_ONCE: u64 = 60;
/// Each payment is padded by a length in this range.
const PADDING_BYTES: Range<u64> = 0..600;
/// The name of the cursor that is set and read through all nodes at once.
const CONTESTED_CURSOR: &str = "contested";

/// Says which nodes a call may go to. A node is given by its index.
#[derive(Clone, Copy)]
pub enum Route {
    /// The call goes to this node and no other.
    Only(usize),
    /// The call is made by a client that starts with this node, and may fail over to another.
    StartingAt(usize),
}

/// The campaign's clients, and what they share.
pub struct Load {
    history: Arc<History>,
    /// Each node's client for [`Route::Only`].
    pinned_clients: Vec<Client>,
    /// Each node's client for [`Route::StartingAt`].
    failover_clients: Vec<Client>,
    /// The client for jobs, probes and subscriptions, which uses whichever node answers.
    any_node: Client,
    state: Mutex<LoadState>,
    /// A task holds this lock while it writes jobs or manages their group, so that only one does so at a time.
    operator: tokio::sync::Mutex<jobs::Operator>,
}

struct LoadState {
    random: Rng,
    /// The id of the next record. Payments, jobs and probes all take their ids from it.
    next_id: u64,
    /// How far writes to the main stream have been acknowledged.
    written: Positions,
    /// How far the subscription has read the main stream.
    followed: Positions,
    /// The names of the reasons for which calls have failed so far.
    seen_reasons: BTreeSet<&'static str>,
}

/// Converts a mark, which has the last offset of some partitions, to the next offset of all. The others get 0.
fn positions_after(mark: &str) -> Result<Positions, Error> {
    let mut positions = Positions::default();
    for (.., partition, last) in mark.parse::<Mark>()?.places() {
        positions[partition as usize] = last + 1;
    }
    Ok(positions)
}

impl Load {
    /// Starts the tasks that make calls. They run until the process ends.
    pub fn start(world: &World, random: Rng) -> Result<Arc<Self>> {
        let load = Arc::new(Self::new(world, random)?);
        load.call_every(Duration::from_millis(40), async |load, route| load.write_at_random(route).await);
        load.call_every(Duration::from_millis(25), async |load, route| load.use_cursor_at_random(route).await);
        load.call_every(Duration::from_millis(300), async |load, route| {
            load.get_floors(route, Group::Ordered).await.map(drop)
        });
        load.call_every(Duration::from_millis(500), async |load, route| {
            load.get_floors(route, Group::Unordered).await.map(drop)
        });
        load.call_every(Duration::from_millis(110), async |load, route| load.look_up_at_random(route).await);
        load.call_every(Duration::from_millis(450), async |load, route| load.query_at_random(route).await);
        tokio::spawn(load.clone().follow());
        tokio::spawn(load.clone().act_as_operator());
        tokio::spawn(load.clone().drain_jobs());
        Ok(load)
    }

    fn new(world: &World, random: Rng) -> Result<Self> {
        let pinned_clients = world.nodes.iter().map(|node| Client::new(&node.url));
        let failover_clients = (0..world.nodes.len()).map(|first| Client::new(&world.urls(first)));
        let state = LoadState {
            random,
            next_id: 1,
            written: Positions::default(),
            followed: Positions::default(),
            seen_reasons: BTreeSet::new(),
        };
        Ok(Self {
            history: world.history.clone(),
            pinned_clients: pinned_clients.collect::<Result<_, _>>()?,
            failover_clients: failover_clients.collect::<Result<_, _>>()?,
            any_node: Client::new(&world.urls(0))?,
            state: Mutex::new(state),
            operator: Default::default(),
        })
    }

    fn client(&self, route: Route) -> &Client {
        match route {
            Route::Only(node) => &self.pinned_clients[node],
            Route::StartingAt(node) => &self.failover_clients[node],
        }
    }

    /// Starts a task that makes `call` to each node in turn. Each call gets a task of its own, so it delays no other.
    ///
    /// The time between calls is `period` times the number of nodes. So a cluster gets fewer calls in all than a single
    /// node does, and two cores can run its brokers too.
    fn call_every<F>(self: &Arc<Self>, period: Duration, call: impl Fn(Arc<Self>, Route) -> F + Send + 'static)
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let load = self.clone();
        let nodes = self.pinned_clients.len();
        let mut ticks = interval(period * nodes as u32);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        tokio::spawn(async move {
            for node in (0..nodes).cycle() {
                ticks.tick().await;
                let calling = timeout(CALL_TIMEOUT, call(load.clone(), Route::Only(node)));
                let load = load.clone();
                tokio::spawn(async move {
                    if let Ok(Err(error)) = calling.await {
                        load.check_error(&error);
                    }
                });
            }
        });
    }

    /// Notes a failure in the history if no fault can explain a call's error. Each reason is noted only once.
    ///
    /// No fault here damages what was synced, or removes what a consumer needs, so only a few reasons are expected.
    fn check_error(&self, error: &Error) {
        use Reason::*;
        let reason = error.reason();
        // A node whose clock has jumped gives records timestamps that Kafka refuses.
        if reason == InvalidArgument && error.to_string().contains("this machine's clock") {
            return;
        }
        let is_new = self.state.lock().seen_reasons.insert(reason.name());
        let is_expected = matches!(
            reason,
            Unavailable | Interrupted | PartlyWritten | DiskFull | StorageFailed | TooStale | TimedOut | NoStore
        );
        if is_new && !is_expected {
            self.history.note_failure(format!("a call failed with {}: {error}", reason.name()));
        }
    }

    /// Returns `count` ids that no record has yet.
    fn take_ids(&self, count: u64) -> Range<u64> {
        let mut state = self.state.lock();
        let first = state.next_id;
        state.next_id += count;
        first..state.next_id
    }

    /// Returns a random number in `range`.
    fn draw(&self, range: Range<u64>) -> u64 {
        self.state.lock().random.u64(range)
    }

    /// Returns true with a chance of one in `times`.
    fn one_in(&self, times: u64) -> bool {
        self.draw(0..times) == 0
    }

    /// Writes probes, each with a key of its own, and returns their ids. Workers fail all but a few of them.
    pub async fn write_probes(&self) -> Result<Range<u64>, Error> {
        let ids = self.take_ids(PROBES_AT_ONCE);
        let began = now();
        let record = |id: u64| NewRecord::new(format!(r#"{{"id":{id}}}"#)).key(id.to_string());
        self.any_node.produce(PROBE_STREAM, ids.clone().map(record)).await?;
        self.history.note(began, Event::Probed(ids.clone()));
        Ok(ids)
    }

    async fn write_at_random(&self, route: Route) -> Result<(), Error> {
        let count = self.draw(1..8);
        self.write(route, count).await?;
        Ok(())
    }

    /// Writes `count` new payments, and notes the outcome in the history. Returns the write's mark.
    pub async fn write(&self, route: Route, count: u64) -> Result<Positions, Error> {
        let ids = self.take_ids(count);
        let records: Vec<_> = ids.clone().map(|id| self.payment(id)).collect();
        let began = now();
        let produced = self.client(route).produce(STREAM, records).await;
        let mark = produced.and_then(|produced| positions_after(&produced.mark));
        let outcome = match &mark {
            Ok(mark) => {
                self.advance_written(mark);
                WriteOutcome::Acknowledged(*mark)
            }
            Err(error) => match error.reason() {
                Reason::Interrupted | Reason::PartlyWritten => WriteOutcome::InDoubt,
                _ => WriteOutcome::Refused(error.to_string()),
            },
        };
        self.history.note(began, Event::Wrote(ids, outcome));
        mark
    }

    /// Builds the payment with this id. Its account is also its key.
    fn payment(&self, id: u64) -> NewRecord {
        let account = key_of(id);
        let padding = "x".repeat(self.draw(PADDING_BYTES) as usize);
        NewRecord::new(format!(r#"{{"id":{id},"account":{account},"note":"{padding}"}}"#)).key(account.to_string())
    }

    fn advance_written(&self, mark: &Positions) {
        let mut state = self.state.lock();
        for (written, position) in state.written.iter_mut().zip(mark) {
            *written = u64::max(*written, *position);
        }
    }

    /// Either sets the cursor of a random partition to near that partition's end, or gets it.
    async fn use_cursor_at_random(&self, route: Route) -> Result<(), Error> {
        let partition = self.draw(0..PARTITIONS as u64) as usize;
        let end = self.state.lock().written[partition];
        if self.one_in(2) {
            let offset = end.saturating_sub(self.draw(0..8));
            self.set_cursor(route, partition, offset).await
        } else {
            self.get_cursor(route, partition).await
        }
    }

    fn contested_cursor(&self, route: Route, partition: usize) -> Cursor {
        self.client(route).cursor(STREAM, CONTESTED_CURSOR).partition(partition as u32)
    }

    /// Sets a partition's cursor. The offset is noted first, because a set that fails may still take effect.
    pub async fn set_cursor(&self, route: Route, partition: usize, offset: u64) -> Result<(), Error> {
        let cursor = self.contested_cursor(route, partition);
        let began = now();
        self.history.note(began, Event::Setting(partition, offset));
        let value = cursor.set(offset).await?;
        self.history.note(began, Event::Cursor { partition, set: Some(offset), value });
        Ok(())
    }

    /// Gets a partition's cursor, and notes its value in the history. A cursor that was never set counts as 0.
    async fn get_cursor(&self, route: Route, partition: usize) -> Result<(), Error> {
        let cursor = self.contested_cursor(route, partition);
        let began = now();
        let value = cursor.get().await?.unwrap_or(0);
        self.history.note(began, Event::Cursor { partition, set: None, value });
        Ok(())
    }

    /// Asks for a group's floors, notes them in the history, and returns them.
    pub async fn get_floors(&self, route: Route, group: Group) -> Result<Positions, Error> {
        let client = self.client(route);
        let began = now();
        let request =
            GetGroupRequest { stream: STREAM.into(), group: format!("{group:?}").to_lowercase(), ..Default::default() };
        let status = client.call(request, |request| async { client.groups().get_group(request).await }).await?;
        let mut floors = Positions::default();
        for partition in &status.partitions {
            floors[partition.partition as usize] = partition.floor;
        }
        self.history.note(began, Event::Floors(group, floors));
        Ok(floors)
    }

    /// Returns how far the subscription has read the main stream.
    pub fn followed(&self) -> Positions {
        self.state.lock().followed
    }
}
