//! Shard 0: the settings of groups, tables and streams, and the nodes' heartbeats. Every node follows it, and any may change it.

mod content;
mod edit;
mod tables;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use weirgate_api::{Error, Reason};
use weirgate_journal::{FeatureLevel, Observer, SharedJournal};
use weirgate_log::{Log, PartitionId, StreamId, StreamInfo};

pub use self::content::{Changed, Content, GroupDef, GroupKey, Nulls, TableDef, stream_id};
pub use self::edit::{EditError, EditResult, run_edit};
use crate::error::{Result, from_journal, from_log};
use crate::members::{Members, Roster};

/// How often a commit is tried, when other nodes keep coming first.
const TRIES: u64 = 50;
/// A starting node learns who is alive from the heartbeats that a trim leaves.
const TRIM_AFTER: Duration = Duration::from_secs(5);

pub struct Catalog {
    log: Arc<dyn Log>,
    pub partition: PartitionId,
    journal: tokio::sync::Mutex<SharedJournal>,
    position: AtomicU64,
    /// A position by which the last commit had been read. `u64::MAX` while that is under way.
    changed_by: AtomicU64,
    /// Only what has counted.
    content: RwLock<Content>,
    members: Mutex<Members>,
    version: watch::Sender<u64>,
    roster: watch::Sender<Arc<Roster>>,
    /// Held through a change of several steps, so that this node's own do not mix.
    pub editing: tokio::sync::Mutex<()>,
}

impl Observer for Catalog {
    fn commit(&self, payload: &[u8]) -> Result<(), String> {
        let mut content = self.content.write();
        self.changed_by.store(u64::MAX, Relaxed);
        content.apply(payload)?;
        self.version.send_replace(content.version);
        self.members.lock().set_shards(content.shards);
        Ok(())
    }

    fn note(&self, offset: u64, payload: &[u8]) {
        self.members.lock().hear(offset, payload);
    }
}

/// This is a change of one group. `None` stands for no group, so it can also make or delete one.
pub struct GroupChange<'a> {
    pub key: &'a GroupKey,
    /// The change is refused unless the catalog still has this.
    pub old: Option<&'a GroupDef>,
    pub new: Option<&'a GroupDef>,
}

impl Catalog {
    pub async fn read(log: Arc<dyn Log>, stream: &StreamInfo) -> Result<Self> {
        let catalog = Self {
            journal: SharedJournal::new(log.clone(), stream.partition(0)).into(),
            log,
            partition: stream.partition(0),
            position: AtomicU64::new(0),
            changed_by: AtomicU64::new(0),
            content: RwLock::default(),
            members: Mutex::default(),
            version: watch::Sender::new(0),
            roster: watch::Sender::default(),
            editing: Default::default(),
        };
        catalog.sync().await.map(|()| catalog)
    }

    /// Fixes the number of shards, unless that has been done. A new cluster begins at the latest level.
    pub async fn begin(&self, shards: u32) -> Result<()> {
        if self.shards() == 0 {
            self.raise_level(FeatureLevel::LATEST).await?;
        }
        let first_snapshot =
            |content: &Content| Ok::<_, Error>((content.shards == 0).then(|| content.snapshot(shards)));
        self.commit(true, first_snapshot).await.map(drop)
    }

    /// Gives the nodes that are alive, and the owner of each shard, as far as the catalog has been read.
    pub fn roster(&self) -> Arc<Roster> {
        self.roster.borrow().clone()
    }

    pub fn watch_roster(&self) -> watch::Receiver<Arc<Roster>> {
        self.roster.subscribe()
    }

    /// Watches the number that grows whenever a group, a table or a stream changes.
    pub fn watch_version(&self) -> watch::Receiver<u64> {
        self.version.subscribe()
    }

    /// Gives the feature level that the cluster runs at.
    pub fn level(&self) -> FeatureLevel {
        self.roster.borrow().level
    }

    /// Raises the cluster's level for good, unless it is there already. No node below `level` can then read the catalog.
    pub async fn raise_level(&self, level: FeatureLevel) -> Result<()> {
        let mut journal = self.journal.lock().await;
        if journal.level() >= level {
            return Ok(());
        }
        let raised = journal.raise(level, self).await;
        self.publish(&journal);
        raised.map_err(from_journal)
    }

    pub fn position(&self) -> u64 {
        self.position.load(Relaxed)
    }

    /// Unlike the position, this does not move with heartbeats. So a node that cannot read the log can still be that far.
    pub fn position_of_content(&self) -> u64 {
        self.changed_by.load(Relaxed).min(self.position())
    }

    /// Reads to a fresh end.
    pub async fn sync(&self) -> Result<()> {
        self.follow(self.log.bounds(&self.partition).await.map_err(from_log)?.end).await
    }

    pub async fn follow(&self, end: u64) -> Result<()> {
        if end <= self.position() {
            return Ok(());
        }
        let mut journal = self.journal.lock().await;
        let read = journal.read_to(end, self).await;
        self.publish(&journal);
        read.map_err(from_journal)
    }

    fn publish(&self, journal: &SharedJournal) {
        self.change_members(|members| members.raise_level(journal.level()));
        self.position.store(journal.position(), Relaxed);
        let _ = self.changed_by.compare_exchange(u64::MAX, journal.position(), Relaxed, Relaxed);
    }

    pub fn change_members(&self, change: impl FnOnce(&mut Members)) {
        let mut members = self.members.lock();
        change(&mut members);
        if let Some(roster) = members.take_roster() {
            self.roster.send_replace(Arc::new(roster));
        }
    }

    /// Commits what `change` gives, if anything. It is asked again if another node comes first.
    async fn commit<E: From<Error>>(
        &self,
        is_snapshot: bool,
        change: impl Fn(&Content) -> Result<Option<Vec<u8>>, E>,
    ) -> Result<Option<u64>, E> {
        for tries in 1..=TRIES {
            let mut journal = self.journal.lock().await;
            let Some(payload) = change(&self.content.read())? else { return Ok(None) };
            let committed = journal.commit(&payload, is_snapshot, self).await;
            self.publish(&journal);
            match committed {
                Err(weirgate_journal::Error::Fenced) => drop(journal),
                other => return Ok(Some(other.map_err(from_journal)?)),
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..10 * tries))).await;
        }
        Err(Error::new(Reason::Unavailable, "other nodes keep changing the catalog; try again").into())
    }

    /// Makes all these changes in one commit, or none of them.
    pub async fn put_groups(&self, changes: &[GroupChange<'_>]) -> EditResult<()> {
        let change = |content: &Content| {
            if changes.iter().any(|change| content.groups.get(change.key).map(Arc::as_ref) != change.old) {
                return Err(EditError::Conflict);
            }
            Ok(Some(content::change_of_groups(changes.iter().map(|change| (change.key, change.new)))))
        };
        self.commit(false, change).await.map(drop)
    }

    pub async fn set_interest(&self, stream: &StreamInfo, follows: bool) -> Result<()> {
        let change = |content: &Content| {
            Ok((follows != content.by_interest.contains_key(&stream.id))
                .then(|| content::change_of_interest(stream, follows)))
        };
        self.commit(false, change).await.map(drop)
    }

    /// Takes a snapshot if one is due.
    pub async fn tidy(&self) -> Result<()> {
        if !self.journal.lock().await.wants_snapshot() {
            return Ok(());
        }
        let snapshot = |content: &Content| Ok::<_, Error>(Some(content.snapshot(content.shards)));
        let Some(start) = self.commit(true, snapshot).await? else { return Ok(()) };
        if self.log.capabilities().has_many_nodes {
            tokio::time::sleep(TRIM_AFTER).await;
        }
        self.log.trim(&self.partition, start).await.map_err(from_log)
    }

    /// Tells shards of a stream that is new or has grown. Gives the stream that had its name before, if one was seen.
    pub fn see(&self, stream: &StreamInfo) -> Option<StreamInfo> {
        let is_known = |content: &Content| {
            content.seen.get(&stream.id).is_some_and(|seen| seen.layout.partitions >= stream.layout.partitions)
        };
        if is_known(&self.content.read()) {
            return None;
        }
        let mut content = self.content.write();
        let earlier = content.seen.values().find(|seen| seen.name == stream.name && seen.id != stream.id).cloned();
        if !is_known(&content) {
            content.seen.insert(stream.id, stream.clone());
            content.note(Changed::Stream(stream.id));
            self.version.send_replace(content.version);
        }
        earlier
    }

    pub fn unsee(&self, stream: StreamId) {
        self.content.write().seen.remove(&stream);
    }

    pub fn seen(&self, stream: StreamId) -> Option<StreamInfo> {
        self.content.read().seen.get(&stream).cloned()
    }

    pub fn all_seen(&self) -> Vec<StreamId> {
        self.content.read().seen.keys().copied().collect()
    }

    /// The streams that have groups or tables, or are kept by interest.
    pub fn streams_in_use(&self) -> std::collections::BTreeSet<Arc<str>> {
        let content = self.content.read();
        content
            .groups
            .values()
            .map(|def| def.stream.as_str().into())
            .chain(content.tables.values().map(|def| def.stream.as_str().into()))
            .chain(content.by_interest.values().cloned())
            .collect()
    }

    pub fn changes_since(&self, version: u64) -> (u64, Vec<Changed>) {
        let content = self.content.read();
        (content.version, content.changes_since(version))
    }

    pub fn shards(&self) -> u32 {
        self.content.read().shards
    }

    pub fn group(&self, key: &GroupKey) -> Option<Arc<GroupDef>> {
        self.content.read().groups.get(key).cloned()
    }

    pub fn follows_interest(&self, stream: StreamId) -> bool {
        self.content.read().by_interest.contains_key(&stream)
    }

    pub fn group_count(&self) -> usize {
        self.content.read().groups.len()
    }

    pub fn groups_of(&self, stream_id: StreamId) -> Vec<GroupKey> {
        let content = self.content.read();
        let from_first = content.groups.range(GroupKey { stream_id, name: "".into() }..).map(|(key, _)| key);
        from_first.take_while(|key| key.stream_id == stream_id).cloned().collect()
    }

    /// The groups that write their dead letters to this stream, or have.
    pub fn groups_with_letters_in(&self, stream: &str) -> Vec<(GroupKey, Arc<GroupDef>)> {
        self.groups_where(|_, def| def.dead_letter_streams.iter().any(|name| name == stream))
    }

    pub fn groups_where(&self, is_wanted: impl Fn(&GroupKey, &GroupDef) -> bool) -> Vec<(GroupKey, Arc<GroupDef>)> {
        let content = self.content.read();
        content
            .groups
            .iter()
            .filter(|(key, def)| is_wanted(key, def))
            .map(|(key, def)| (key.clone(), def.clone()))
            .collect()
    }
}
