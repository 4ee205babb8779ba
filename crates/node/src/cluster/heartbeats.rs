//! A node's life among others on a shared log: joining, heartbeats, following the catalog, and a farewell.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use prost::Message;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use weirgate_api::{Error, Reason, text};
use weirgate_journal::SharedJournal;
use weirgate_log::Watcher;

use super::members::{MISSED_BEATS, Member, Roster, Stage};
use crate::{Core, Result, from_log};

const BEAT: Duration = Duration::from_secs(1);
/// How often streams that are in use are looked at for new partitions, and how many at once.
const LOOK_EVERY: Duration = Duration::from_secs(2);
const STREAMS_AT_ONCE: usize = 16;
/// Longer than Kafka takes to replace a broker that has died.
const CUT_OFF_AFTER: Duration = Duration::from_secs(15);
/// A heartbeat is late after this long. A write then waits so long for a sign that Kafka can be reached.
const LATE_AFTER: Duration = Duration::from_millis(1300);
const SIGN_WAIT: Duration = Duration::from_secs(4);

struct End(watch::Sender<u64>);

impl Watcher for End {
    fn moved(&self, end: u64) {
        self.0.send_replace(end);
    }
}

impl Core {
    /// Returns when it has landed.
    async fn beat(&self, stage: Stage) -> Result<u64> {
        let heartbeat =
            Member { stage: stage.into(), has_store: self.tables.takes_replicas(), ..self.me.clone() }.encode_to_vec();
        let sent_at = Instant::now();
        let offset = SharedJournal::note(self.log(), &self.catalog.partition, &heartbeat).await.map_err(from_log)?;
        *self.last_beat.lock() = Some(Instant::now());
        self.tables.lease.note_heartbeat(sent_at.into_std(), offset);
        Ok(offset)
    }

    pub(crate) async fn join(self: &Arc<Self>) -> Result<()> {
        self.spawn(self.clone().follow_catalog());
        if let Err(error) = self.meet_the_others().await {
            self.say_farewell().await;
            return Err(error);
        }
        self.look_at_streams().await;
        self.catalog.follow(self.beat(Stage::Live).await? + 1).await?;
        self.spawn(self.clone().keep_beating());
        self.spawn(self.clone().finish_upgrade());
        let core = self.clone();
        self.spawn(async move {
            loop {
                sleep(LOOK_EVERY).await;
                core.look_at_streams().await;
                core.forget_replaced_streams().await;
                let is_first = core.catalog.roster.borrow().alive.first().is_some_and(|first| first.id == core.me.id);
                if is_first && let Err(error) = core.catalog.tidy().await {
                    tracing::warn!("the catalog keeps its old records for now: {error}");
                }
            }
        });
        Ok(())
    }

    /// Those that do not answer are given time to be found dead.
    async fn meet_the_others(&self) -> Result<()> {
        for beats in 1.. {
            let began = Instant::now();
            self.catalog.follow(self.beat(Stage::Joining).await? + 1).await?;
            let mut others = self.catalog.roster.borrow().alive.clone();
            let mine = others.iter().position(|member| member.id == self.me.id).unwrap_or(others.len());
            // Of two that join at once, the later one asks.
            others = others
                .into_iter()
                .enumerate()
                .filter(|(at, other)| *at < mine || *at > mine && other.stage() == Stage::Live)
                .map(|(_, other)| other)
                .collect();
            let greetings = join_all(others.iter().map(|other| self.greet(other))).await;
            match others.iter().zip(greetings).find_map(|(other, greeting)| Some((other, greeting.err()?))) {
                None if others.iter().any(|other| other.name == self.me.name) => {
                    return Err(Error::invalid(format!(
                        "a node named {} is running; name this one with --node",
                        self.me.name
                    )));
                }
                None => break,
                Some(_) if beats <= MISSED_BEATS + 1 => sleep_until(began + BEAT).await,
                Some((other, error)) => {
                    let (cluster, Member { name, address, .. }) = (&self.resources.cluster, &**other);
                    let message = format!(
                        "node {name} of cluster {cluster} is alive at {address}, and it and this one cannot reach each other ({error}). \
                         Use it as a client, with --server; or give each node an address that the others can reach, with --listen and --advertise; \
                         or keep this one apart, with --cluster"
                    );
                    return Err(Error::new(Reason::Unavailable, message));
                }
            }
        }
        Ok(())
    }

    async fn keep_beating(self: Arc<Self>) {
        let (mut began, mut has_failed) = (Instant::now(), false);
        loop {
            sleep_until(began + BEAT).await;
            began = Instant::now();
            let failure = self.beat(Stage::Live).await.err();
            match (std::mem::replace(&mut has_failed, failure.is_some()), failure) {
                (false, Some(error)) => {
                    tracing::error!("this node cannot write its heartbeat, and tries again: {error}")
                }
                (true, None) => tracing::info!("this node writes its heartbeats again"),
                _ => {}
            }
        }
    }

    /// Whether others may have taken it for dead, and so not waited for it to see a change.
    pub(crate) fn has_been_away(&self) -> bool {
        self.last_beat.lock().is_some_and(|time| time.elapsed() > BEAT * (MISSED_BEATS as u32 - 1))
    }

    /// The others then take its shards at once.
    pub(crate) async fn say_farewell(&self) {
        let _ = tokio::time::timeout(2 * BEAT, self.beat(Stage::Farewell)).await;
    }

    fn is_live_in(&self, roster: &Roster) -> bool {
        roster.alive.iter().any(|member| member.id == self.me.id && member.stage() == Stage::Live)
    }

    /// A node is served before it joins, and until then may take its own last run for a live node.
    pub(crate) async fn wait_to_join(&self) {
        if self.is_shared() && !self.is_live_in(&self.catalog.roster.borrow()) {
            let mut roster = self.catalog.roster.subscribe();
            let _ = tokio::time::timeout(CUT_OFF_AFTER, roster.wait_for(|now| self.is_live_in(now))).await;
        }
    }

    pub(crate) fn check_heartbeat(&self) -> Result<()> {
        if !self.is_live_in(&self.catalog.roster.borrow()) {
            return Err(Error::new(Reason::Unavailable, "this node has not joined its cluster yet"));
        }
        match *self.last_beat.lock() {
            Some(time) if time.elapsed() > BEAT * (MISSED_BEATS as u32 + 1) => {
                Err(Error::new(Reason::Unavailable, "this node's heartbeats do not reach Kafka"))
            }
            _ => Ok(()),
        }
    }

    fn out_of_reach(&self, silence: Duration) -> Error {
        let (name, silence) = (&self.me.name, text::duration(1000 * silence.as_secs()));
        let message = format!("node {name} has not reached Kafka for {silence}; check the brokers, and the node's log");
        Error::new(Reason::Unavailable, message)
    }

    /// Ends once the node has not reached Kafka for a long time.
    pub(crate) async fn cut_off(&self) -> Error {
        loop {
            let last_beat = *self.last_beat.lock();
            match last_beat {
                Some(time) if time.elapsed() >= CUT_OFF_AFTER => return self.out_of_reach(time.elapsed()),
                Some(time) => sleep_until(time + CUT_OFF_AFTER).await,
                None => std::future::pending().await,
            }
        }
    }

    /// A call would otherwise sit through every timeout, and not say why. `reason` is for one that has begun.
    pub(crate) async fn unless_cut_off<T>(&self, reason: Reason, call: impl Future<Output = Result<T>>) -> Result<T> {
        if let Some(silence) = self.silence().filter(|silence| *silence >= CUT_OFF_AFTER) {
            return Err(self.out_of_reach(silence));
        }
        tokio::select! {
            biased;
            result = call => result,
            error = self.cut_off() => Err(Error::new(reason, error.to_string())),
        }
    }

    /// The time since the last heartbeat landed. `None` on a log that is not shared.
    fn silence(&self) -> Option<Duration> {
        self.last_beat.lock().map(|time| time.elapsed())
    }

    /// Fails before a write is queued that could not land. Once queued it would be in doubt, and could not be sent to
    /// another node. A late heartbeat alone shows little, since only the catalog's broker may be down.
    pub(crate) async fn check_reaches_log(&self, stream: &str) -> Result<()> {
        if self.silence().is_none_or(|silence| silence < LATE_AFTER) {
            return Ok(());
        }
        let sign = async {
            match timeout(SIGN_WAIT, self.log().fresh_stream(stream)).await {
                Ok(answer) => answer.map(drop).map_err(from_log),
                Err(_) => Err(self.out_of_reach(self.silence().unwrap_or_default())),
            }
        };
        self.unless_cut_off(Reason::Unavailable, sign).await
    }

    async fn follow_catalog(self: Arc<Self>) {
        let (end, mut moved) = watch::channel(0);
        let watcher: Arc<dyn Watcher> = Arc::new(End(end));
        let _ = self.log().watch(&self.catalog.partition, Arc::downgrade(&watcher));
        while moved.changed().await.is_ok() {
            let end = *moved.borrow_and_update();
            if let Err(error) = self.catalog.follow(end).await {
                tracing::warn!("this node cannot read the catalog, and tries again: {error}");
                sleep(BEAT).await;
            }
        }
    }

    async fn look_at_streams(self: &Arc<Self>) {
        let look = |name: Arc<str>| async move { _ = self.stream(&name).await };
        futures::stream::iter(self.catalog.streams_in_use()).for_each_concurrent(STREAMS_AT_ONCE, look).await;
    }
}
