//! The catalog is partition 0 of the journal. It holds the settings of groups, tables and streams, and the nodes'
//! heartbeats. Every node follows it, and any node may change it.
//!
//! This file reads and writes that partition. `groups`, `streams` and `tables` add the methods for each kind of thing.

mod content;
mod definitions;
mod edit;
mod groups;
mod stored;
mod streams;
mod tables;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use weirgate_api::{Error, Reason};
use weirgate_ids::Offset;
use weirgate_journal::{FeatureLevel, Observer, SharedJournal};
use weirgate_log::{Log, PartitionId, StreamInfo};

pub use self::content::{ChangedPart, Content};
pub use self::definitions::{GroupDef, GroupKey, KeyComparison, Nulls, TableDecoding, TableDef, decode_stream_id};
pub use self::edit::{EditError, EditResult, run_edit};
pub use self::groups::GroupChange;
use crate::error::{Result, from_journal, from_log};
use crate::members::{Members, Roster};

/// A commit is tried at most this many times, if other nodes keep committing first.
const MAX_COMMIT_TRIES: u64 = 50;
/// After each try that another node has won, the longest random pause before the next try grows by this much.
const RETRY_PAUSE_STEP_MS: u64 = 10;
/// A trim waits this long after its snapshot, because a node that starts learns who is alive from the heartbeats that
/// the trim leaves.
const TRIM_AFTER: Duration = Duration::from_secs(5);
/// [`Catalog::content_position`] has this value from when a commit is applied until the read that found it ends.
const NOT_YET_KNOWN: Offset = Offset::MAX;

/// This is one node's copy of the catalog. Its getters do no I/O, so they answer as of the last record that was read.
pub struct Catalog {
    log: Arc<dyn Log>,
    pub partition: PartitionId,
    journal: tokio::sync::Mutex<SharedJournal>,
    /// Every record before this offset has been read. It is a copy of the journal's position that needs no lock.
    position: AtomicU64,
    /// The read that found the last commit ended at this offset, so the content is the same from there on.
    content_position: AtomicU64,
    /// A change gets here only once it is committed.
    content: RwLock<Content>,
    members: Mutex<Members>,
    version: watch::Sender<u64>,
    roster: watch::Sender<Arc<Roster>>,
    /// A change that takes several steps holds this lock, so that two such changes on this node do not interleave.
    pub editing: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy, PartialEq)]
enum CommitKind {
    /// The commit changes a part of the content.
    Change,
    /// The commit has all of the content, so the records before it can be trimmed.
    Snapshot,
}

impl Observer for Catalog {
    fn commit(&self, payload: &[u8]) -> Result<(), String> {
        let mut content = self.content.write();
        self.content_position.store(NOT_YET_KNOWN, Relaxed);
        content.apply(payload)?;
        self.version.send_replace(content.version);
        self.members.lock().set_shards(content.shards);
        Ok(())
    }

    /// Takes in a heartbeat, which is the only kind of note in the catalog.
    fn note(&self, offset: Offset, payload: &[u8]) {
        self.members.lock().handle_heartbeat(offset, payload);
    }
}

impl Catalog {
    /// Reads the catalog of the journal `stream` to its present end.
    pub async fn read(log: Arc<dyn Log>, stream: &StreamInfo) -> Result<Self> {
        let catalog = Self {
            journal: SharedJournal::new(log.clone(), stream.partition(0)).into(),
            log,
            partition: stream.partition(0),
            position: AtomicU64::new(0),
            content_position: AtomicU64::new(0),
            content: RwLock::default(),
            members: Mutex::default(),
            version: watch::Sender::new(0),
            roster: watch::Sender::default(),
            editing: Default::default(),
        };
        catalog.sync().await?;
        Ok(catalog)
    }

    /// Sets up a new cluster, at the latest feature level and with this many shards for good. It does nothing if the
    /// catalog has a number of shards already.
    pub async fn initialize(&self, shards: u32) -> Result<()> {
        if self.shards() == 0 {
            self.raise_level(FeatureLevel::LATEST).await?;
        }
        let first_snapshot = |content: &Content| -> Result<Option<Vec<u8>>> {
            let is_new_cluster = content.shards == 0;
            Ok(is_new_cluster.then(|| content.snapshot(shards)))
        };
        self.commit(CommitKind::Snapshot, first_snapshot).await?;
        Ok(())
    }

    /// Returns the number of shards, which is 0 until the cluster has been initialized.
    pub fn shards(&self) -> u32 {
        self.content.read().shards
    }

    /// Returns the nodes that are alive, and the owner of each shard, as far as the catalog has been read.
    pub fn roster(&self) -> Arc<Roster> {
        self.roster.borrow().clone()
    }

    pub fn watch_roster(&self) -> watch::Receiver<Arc<Roster>> {
        self.roster.subscribe()
    }

    /// Watches the content's version, a number that grows whenever a group, a table or a stream changes.
    pub fn watch_version(&self) -> watch::Receiver<u64> {
        self.version.subscribe()
    }

    /// Returns the content's present version, and what has changed after `version`.
    pub fn changes_since(&self, version: u64) -> (u64, Vec<ChangedPart>) {
        let content = self.content.read();
        (content.version, content.changes_since(version))
    }

    /// Returns the feature level that the cluster runs at.
    pub fn level(&self) -> FeatureLevel {
        self.roster.borrow().level
    }

    /// Raises the cluster's feature level for good, unless it is that high already. A node that does not know `level`
    /// can no longer read the catalog afterwards.
    pub async fn raise_level(&self, level: FeatureLevel) -> Result<()> {
        let mut journal = self.journal.lock().await;
        if journal.level() >= level {
            return Ok(());
        }
        let raised = journal.raise(level, self).await;
        self.publish(&journal);
        raised.map_err(from_journal)
    }

    /// Returns the offset of the first record in the catalog that this node has not read.
    pub fn position(&self) -> Offset {
        self.position.load(Relaxed)
    }

    /// Returns an offset by which the catalog had all of its present content.
    ///
    /// Unlike [`Self::position`], it does not move with heartbeats. So another node that has been cut off from the log
    /// may still have read that far.
    pub fn position_of_content(&self) -> Offset {
        self.content_position.load(Relaxed).min(self.position())
    }

    /// Asks the log where the catalog ends now, and reads that far.
    pub async fn sync(&self) -> Result<()> {
        let end = self.log.bounds(&self.partition).await.map_err(from_log)?.end;
        self.read_to(end).await
    }

    /// Reads and applies the records before `end`, unless they have been read already.
    pub async fn read_to(&self, end: Offset) -> Result<()> {
        if end <= self.position() {
            return Ok(());
        }
        let mut journal = self.journal.lock().await;
        let read = journal.read_to(end, self).await;
        self.publish(&journal);
        read.map_err(from_journal)
    }

    /// Makes the journal's level and position, and any new roster, visible to the rest of the node.
    ///
    /// Call it after every read or write of the journal, even a failed one, which may have applied some records.
    fn publish(&self, journal: &SharedJournal) {
        self.change_members(|members| members.raise_level(journal.level()));
        self.position.store(journal.position(), Relaxed);
        // The exchange fails if no commit has been applied since the last call, and the old position then still holds.
        let _ = self.content_position.compare_exchange(NOT_YET_KNOWN, journal.position(), Relaxed, Relaxed);
    }

    /// Runs `change` on the members, and then publishes a new roster if they have changed since the last one.
    pub fn change_members(&self, change: impl FnOnce(&mut Members)) {
        let mut members = self.members.lock();
        change(&mut members);
        if let Some(roster) = members.take_roster() {
            self.roster.send_replace(Arc::new(roster));
        }
    }

    /// Commits the payload that `make_payload` works out from the content, and returns the offset where it begins.
    ///
    /// If `make_payload` returns `None`, nothing is committed and this returns `None` too. If another node commits
    /// first, `make_payload` is called again with the newer content.
    async fn commit<E: From<Error>>(
        &self,
        kind: CommitKind,
        make_payload: impl Fn(&Content) -> Result<Option<Vec<u8>>, E>,
    ) -> Result<Option<Offset>, E> {
        let is_snapshot = kind == CommitKind::Snapshot;
        for tries in 1..=MAX_COMMIT_TRIES {
            let mut journal = self.journal.lock().await;
            let Some(payload) = make_payload(&self.content.read())? else { return Ok(None) };
            let committed = journal.commit(&payload, is_snapshot, self).await;
            self.publish(&journal);
            match committed {
                Ok(offset) => return Ok(Some(offset)),
                // Another node came first. The lock is released so that this node can follow the catalog meanwhile.
                Err(weirgate_journal::Error::Fenced) => drop(journal),
                Err(error) => return Err(from_journal(error).into()),
            }
            let pause_ms = fastrand::u64(..RETRY_PAUSE_STEP_MS * tries);
            tokio::time::sleep(Duration::from_millis(pause_ms)).await;
        }
        Err(Error::new(Reason::Unavailable, "other nodes keep changing the catalog; try again").into())
    }

    /// Commits a snapshot and trims the records before it, if the catalog has grown enough since its last snapshot.
    pub async fn snapshot_if_due(&self) -> Result<()> {
        if !self.journal.lock().await.wants_snapshot() {
            return Ok(());
        }
        let snapshot = |content: &Content| Ok::<_, Error>(Some(content.snapshot(content.shards)));
        let Some(start) = self.commit(CommitKind::Snapshot, snapshot).await? else { return Ok(()) };
        if self.log.capabilities().has_many_nodes {
            tokio::time::sleep(TRIM_AFTER).await;
        }
        self.log.trim(&self.partition, start).await.map_err(from_log)
    }
}
