//! A node's life in its cluster: joining, writing heartbeats, following the catalog, and saying farewell.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::join_all;
use prost::Message;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use weirgate_api::{Error, Reason, text};
use weirgate_ids::Offset;
use weirgate_journal::{FeatureLevel, SharedJournal};
use weirgate_log::NewEnds;

use super::Cluster;
use super::roster_log::log_roster_changes;
use crate::error::{Result, from_log};
use crate::members::{MISSED_BEATS, Member, Roster, Stage};

const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);
/// Kafka is logged as away when a heartbeat has failed, or has not landed in this time.
const AWAY_AFTER: Duration = Duration::from_secs(5);
/// The streams that have consumers are looked at this often for new partitions, and the catalog for a due snapshot.
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// A call that comes before the node has joined waits this long for that.
const JOIN_WAIT: Duration = Duration::from_secs(15);

impl Cluster {
    /// Makes this node a live member, so that shards fall to it.
    pub async fn join(self: &Arc<Self>) -> Result<()> {
        if !self.can_have_peers() {
            return self.begin_alone().await;
        }
        self.lifecycle.spawn("follow the catalog", self.clone().follow_catalog());
        if let Err(error) = self.meet_the_others().await {
            self.say_farewell().await;
            return Err(error);
        }
        self.log.refresh_streams_in_use().await;
        self.beat_and_read_back(Stage::Live).await?;
        self.lifecycle.spawn("write heartbeats", self.clone().keep_beating());
        self.lifecycle.spawn("log changes of the roster", log_roster_changes(self.catalog.watch_roster()));
        self.lifecycle.spawn("finish an upgrade", self.clone().finish_upgrade());
        self.lifecycle.spawn("look at streams", self.clone().keep_looking_at_streams());
        self.lifecycle.spawn("take the catalog's snapshots", self.clone().keep_snapshotting_catalog());
        Ok(())
    }

    /// Makes this node a cluster of one. It needs no heartbeats, because the lock on the data folder shows that there
    /// is no other node.
    async fn begin_alone(&self) -> Result<()> {
        self.catalog.raise_level(FeatureLevel::LATEST).await?;
        for stream in self.log.user_streams().await? {
            self.catalog.note_stream(&stream);
        }
        self.catalog.change_members(|members| members.admit(0, self.me.clone()));
        Ok(())
    }

    /// Writes a heartbeat, and returns its offset once it has landed.
    async fn beat(&self, stage: Stage) -> Result<Offset> {
        let heartbeat = Member { stage: stage.into(), has_store: self.has_store.load(Relaxed), ..self.me.clone() };
        let payload = heartbeat.encode_to_vec();
        let sent_at = Instant::now();
        let offset =
            SharedJournal::note(&*self.log.engine, &self.catalog.partition, &payload).await.map_err(from_log)?;
        self.log.contact.note_heartbeat(sent_at, offset);
        Ok(offset)
    }

    async fn beat_and_read_back(&self, stage: Stage) -> Result<()> {
        let offset = self.beat(stage).await?;
        self.catalog.read_to(offset + 1).await
    }

    /// Checks that this node and each of the others can call one another. A node that does not answer is given time to
    /// be found dead.
    async fn meet_the_others(&self) -> Result<()> {
        let mut beats = 0;
        loop {
            let began = Instant::now();
            self.beat_and_read_back(Stage::Joining).await?;
            beats += 1;
            let others = self.nodes_to_greet();
            let greetings = join_all(others.iter().map(|other| self.greet(other))).await;
            let failure = others.iter().zip(greetings).find_map(|(other, greeting)| Some((other, greeting.err()?)));
            let Some((other, error)) = failure else { return self.check_name_is_free(&others) };
            if beats > MISSED_BEATS + 1 {
                return Err(self.cannot_meet(other, &error));
            }
            sleep_until(began + HEARTBEAT_EVERY).await;
        }
    }

    /// Lists the nodes that came before this one, and the later ones that are live. So of two nodes that join at once,
    /// only the later one greets the other.
    fn nodes_to_greet(&self) -> Vec<Arc<Member>> {
        let roster = self.catalog.roster();
        let mut earlier_and_later = roster.alive.splitn(2, |member| member.id() == self.me.id());
        let earlier = earlier_and_later.next().unwrap_or_default();
        let later = earlier_and_later.next().unwrap_or_default();
        earlier.iter().chain(later.iter().filter(|member| member.stage() == Stage::Live)).cloned().collect()
    }

    fn check_name_is_free(&self, others: &[Arc<Member>]) -> Result<()> {
        let name = &self.me.name;
        if others.iter().any(|other| other.name == *name) {
            return Err(Error::invalid(format!("a node named {name} is running; name this one with --node")));
        }
        Ok(())
    }

    fn cannot_meet(&self, Member { name, address, .. }: &Member, error: &Error) -> Error {
        let cluster = &self.name;
        let message = format!(
            "node {name} of cluster {cluster} is alive at {address}, and it and this one cannot reach each other ({error}). \
             Use it as a client, with --server; or give each node an address that the others can reach, with --listen and --advertise; \
             or keep this one apart, with --cluster"
        );
        Error::new(Reason::Unavailable, message)
    }

    /// Writes a heartbeat every second, and logs when Kafka stops taking them and when it takes them again.
    async fn keep_beating(self: Arc<Self>) {
        let mut began = Instant::now();
        let mut away_since = None;
        loop {
            sleep_until(began + HEARTBEAT_EVERY).await;
            began = Instant::now();
            let mut note_away = |cause: &dyn std::fmt::Display| {
                if away_since.is_none() {
                    tracing::error!("Kafka is away: this node cannot write its heartbeat, and tries again: {cause}");
                    away_since = Some(began);
                }
            };
            let mut beat = pin!(self.beat(Stage::Live));
            let result = match timeout(AWAY_AFTER, &mut beat).await {
                Ok(result) => result,
                Err(_) => {
                    note_away(&"no broker has acknowledged it");
                    beat.await
                }
            };
            if let Err(error) = result {
                note_away(&error);
            } else if let Some(since) = away_since.take() {
                tracing::info!(away_ms = text::millis(since.elapsed()), "Kafka is back");
            }
        }
    }

    async fn follow_catalog(self: Arc<Self>) {
        let new_ends = Arc::new(NewEnds::default());
        let _watch = new_ends.watch(&*self.log.engine, &self.catalog.partition, ());
        loop {
            new_ends.changed().await;
            let Some(end) = new_ends.take().into_values().next() else { continue };
            if let Err(error) = self.catalog.read_to(end).await {
                tracing::warn!("this node cannot read the catalog, and tries again: {error}");
                sleep(HEARTBEAT_EVERY).await;
            }
        }
    }

    async fn keep_looking_at_streams(self: Arc<Self>) {
        loop {
            sleep(LOOK_EVERY).await;
            self.log.refresh_streams_in_use().await;
        }
    }

    /// Takes each of the catalog's snapshots when it is due, but only while this is the node that has been alive
    /// longest.
    async fn keep_snapshotting_catalog(self: Arc<Self>) {
        loop {
            sleep(LOOK_EVERY).await;
            let is_oldest = self.catalog.roster().alive.first().is_some_and(|first| first.id() == self.me.id());
            if is_oldest && let Err(error) = self.catalog.snapshot_if_due().await {
                tracing::warn!("the catalog keeps its old records for now: {error}");
            }
        }
    }

    /// Writes a last heartbeat, on which the other nodes take this one's shards at once.
    pub async fn say_farewell(&self) {
        // If it does not land, they take them once they find this node dead.
        let _ = timeout(2 * HEARTBEAT_EVERY, self.beat(Stage::Farewell)).await;
    }

    /// Returns true if the other nodes may have taken this node for dead, and so may not have waited for it to see a
    /// change.
    pub fn has_been_away(&self) -> bool {
        self.has_missed_heartbeats(MISSED_BEATS - 1)
    }

    fn has_missed_heartbeats(&self, count: usize) -> bool {
        self.log.contact.silence().is_some_and(|silence| silence > HEARTBEAT_EVERY * count as u32)
    }

    fn is_live_in(&self, roster: &Roster) -> bool {
        roster.find_alive(self.me.id()).is_some_and(|me| me.stage() == Stage::Live)
    }

    /// Waits a while for this node to have joined. A node takes calls before that, when its roster may still show its
    /// own previous run as a live node.
    pub async fn wait_to_join(&self) {
        if self.can_have_peers() && !self.is_live_in(&self.catalog.roster()) {
            let mut roster = self.catalog.watch_roster();
            let _ = timeout(JOIN_WAIT, roster.wait_for(|roster| self.is_live_in(roster))).await;
        }
    }

    /// Fails unless this node has joined, and its heartbeats land.
    pub fn check_membership(&self) -> Result<()> {
        if !self.is_live_in(&self.catalog.roster()) {
            return Err(Error::new(Reason::Unavailable, "this node has not joined its cluster yet"));
        }
        if self.has_missed_heartbeats(MISSED_BEATS + 1) {
            return Err(Error::new(Reason::Unavailable, "this node's heartbeats do not reach Kafka"));
        }
        Ok(())
    }
}
