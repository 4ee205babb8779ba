//! Keeps dead letters until they are redriven. They hold truncation back, and one that is removed anyway is counted.
//!
//! A group knows which records are dead, and not where their letters are. So both jobs read the stream of letters.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use weirgate_api::{Consumer, ConsumerKind, Reason, Record, text};
use weirgate_dispatch::{Offsets, to_record};
use weirgate_ids::{GroupId, Offset};
use weirgate_journal::FeatureLevel;
use weirgate_log::{Freshness, PartitionId, READ_BYTES, StreamId, StreamInfo};

use super::Groups;
use super::found::FoundGroup;
use super::requests::{DeadPage, LoseLetters, NeededLetters};
use crate::catalog::{GroupDef, GroupKey};
use crate::dead_letters;
use crate::error::{Result, from_log, interrupted};
use crate::tasks;

const OFFSETS_IN_A_REQUEST: usize = 100_000;
/// A status waits this long for an audit, which then goes on without it.
const AUDIT_WAIT: Duration = Duration::from_secs(1);
/// After an audit, the next one of that group waits so many times as long as the audit took.
const AUDIT_REST: u32 = 10;

/// This says where each partition of one stream of dead letters starts.
#[derive(Clone, PartialEq)]
struct StreamStarts {
    stream_id: StreamId,
    offsets: Vec<Offset>,
}

/// These are the starts of all of a group's streams of dead letters. Retention can have removed a letter only if these
/// have changed.
type Starts = Vec<StreamStarts>;

/// These are this node's audits, by group id. An audit looks for dead records whose letters are gone.
#[derive(Default)]
pub struct Audits {
    by_group: Mutex<HashMap<GroupId, Audit>>,
}

#[derive(Default)]
struct Audit {
    /// The starts as they were before the last audit that ended well.
    audited_starts: Option<Starts>,
    is_running: bool,
    not_before: Option<Instant>,
}

/// This is what a group's streams of dead letters hold now.
struct LetterStreams {
    starts: Starts,
    /// All the streams together still have this many offsets.
    kept_offsets: u64,
}

impl Groups {
    /// Reads the next records of a stream of dead letters, and moves `unread` past them.
    pub(super) async fn read_letters(&self, source: &PartitionId, unread: &mut Range<Offset>) -> Result<Vec<Record>> {
        let fetch = self.log.cache.read(source, unread.start, READ_BYTES).await.map_err(from_log)?;
        if fetch.next == unread.start {
            return Err(interrupted());
        }
        let mut letters = Vec::new();
        for chunk in fetch.chunks.iter() {
            let wanted = chunk.records().filter(|record| unread.contains(&record.offset));
            letters.extend(wanted.map(|record| to_record(chunk.bytes(), record)));
        }
        unread.start = fetch.next;
        Ok(letters)
    }

    /// Returns the streams that a group has written dead letters to, and that still exist.
    pub(super) async fn letter_streams(&self, def: &GroupDef) -> Result<Vec<StreamInfo>> {
        let mut streams = Vec::new();
        for name in &def.dead_letter_streams {
            match self.log.engine.stream(name).await {
                Ok(stream) => streams.push(stream),
                Err(weirgate_log::Error::NoSuchStream(_)) => {}
                Err(error) => return Err(from_log(error)),
            }
        }
        Ok(streams)
    }

    /// Finds the first dead letter at these offsets of `source` that its group still needs, and names that group.
    pub async fn first_needed_letter(
        &self,
        source: &PartitionId,
        mut unread: Range<Offset>,
    ) -> Result<Option<Consumer>> {
        let groups = self.catalog.groups_with_letters_in(&source.stream);
        while !unread.is_empty() {
            let letters = self.read_letters(source, &mut unread).await?;
            let mut holders = Vec::new();
            for (key, def) in &groups {
                if let Some(position) = self.first_letter_needed_by(key, def, &letters).await? {
                    let name = format!("{} {}", def.stream, key.name);
                    holders.push(Consumer { kind: ConsumerKind::DeadLetters.into(), name, position });
                }
            }
            if let Some(first) = holders.into_iter().min_by_key(|holder| holder.position) {
                return Ok(Some(first));
            }
        }
        Ok(None)
    }

    /// Returns the offset of the first of `letters` that this group needs.
    async fn first_letter_needed_by(
        &self,
        key: &GroupKey,
        def: &GroupDef,
        letters: &[Record],
    ) -> Result<Option<Offset>> {
        let with_origin = |letter: &Record| Some((letter.offset, dead_letters::origin(letter, def.id())?));
        let own_letters = Vec::from_iter(letters.iter().filter_map(with_origin));
        if own_letters.is_empty() {
            return Ok(None);
        }
        let stream = match self.log.stream(&def.stream).await {
            Ok(stream) if stream.id == key.stream_id => stream,
            Err(error) if error.reason() != Reason::NoSuchStream => return Err(error),
            // With its stream gone, nothing of the group can be redriven.
            _ => return Ok(None),
        };
        let mut origins = BTreeMap::<u32, Vec<Offset>>::new();
        for (_, origin) in own_letters.iter().filter(|(_, origin)| origin.partition < stream.layout.partitions) {
            origins.entry(origin.partition).or_default().push(origin.offset);
        }
        let mut needed = BTreeMap::<u32, Offsets>::new();
        for (partition, offsets) in self.router.call_each(&stream, NeededLetters(key.clone()), origins).await {
            needed.insert(partition, offsets?.into_iter().collect());
        }
        let first = own_letters
            .iter()
            .find(|(_, origin)| needed.get(&origin.partition).is_some_and(|offsets| offsets.contains(origin.offset)));
        Ok(first.map(|(offset, _)| *offset))
    }

    /// Audits a group that has dead letters, if some may have been removed since the last audit.
    ///
    /// Returns true if the audit has found a loss. It returns false if the audit takes longer than [`AUDIT_WAIT`], and
    /// the audit then goes on in the background.
    pub(super) async fn audit_letters_if_due(self: &Arc<Self>, found: &FoundGroup, letters_written: u64) -> bool {
        let Ok(streams) = self.look_at_letter_streams(&found.def).await else { return false };
        if !self.begin_audit_if_due(&found.def, &streams, letters_written) {
            return false;
        }
        let audit = self.clone().run_audit(found.clone(), streams.starts);
        let audit = tasks::spawn("audit dead letters", audit);
        matches!(tokio::time::timeout(AUDIT_WAIT, audit).await, Ok(Ok(true)))
    }

    /// Marks a group's audit as running if one is due, and returns true if it did. The caller must then run the audit.
    fn begin_audit_if_due(&self, def: &GroupDef, streams: &LetterStreams, letters_written: u64) -> bool {
        let mut audits = self.audits.by_group.lock();
        // Dropping those of deleted groups just before the map would grow costs little on average.
        if audits.len() == audits.capacity() {
            let existing = HashSet::from_iter(self.catalog.groups_where(|_, _| true).iter().map(|(_, def)| def.id()));
            audits.retain(|id, _| existing.contains(id));
        }
        let audit = audits.entry(def.id()).or_default();
        if audit.audited_starts.is_none() && self.clearly_has_every_letter(def, streams, letters_written) {
            audit.audited_starts = Some(streams.starts.clone());
        }
        let is_resting = audit.not_before.is_some_and(|time| time > Instant::now());
        let is_up_to_date = audit.audited_starts.as_ref() == Some(&streams.starts);
        if is_up_to_date || audit.is_running || is_resting {
            return false;
        }
        audit.is_running = true;
        true
    }

    /// Returns true if the streams are the group's alone, have never been truncated, and are long enough for its
    /// letters.
    fn clearly_has_every_letter(&self, def: &GroupDef, streams: &LetterStreams, letters_written: u64) -> bool {
        streams.starts.iter().flat_map(|stream| &stream.offsets).all(|start| *start == 0)
            && streams.kept_offsets >= letters_written
            && def.dead_letter_streams.iter().all(|name| self.catalog.groups_with_letters_in(name).len() == 1)
    }

    /// Runs an audit that has been begun, and returns true if it found a loss.
    async fn run_audit(self: Arc<Self>, found: FoundGroup, starts: Starts) -> bool {
        let began = Instant::now();
        let lost = tasks::catch_panic("audit dead letters", self.audit_letters(&found)).await.flatten();
        let mut audits = self.audits.by_group.lock();
        let audit = audits.entry(found.def.id()).or_default();
        audit.is_running = false;
        audit.not_before = Some(Instant::now() + AUDIT_REST * began.elapsed());
        if lost.is_ok() {
            audit.audited_starts = Some(starts);
        }
        lost.is_ok_and(|lost| lost > 0)
    }

    async fn look_at_letter_streams(&self, def: &GroupDef) -> Result<LetterStreams> {
        let mut streams = LetterStreams { starts: Starts::new(), kept_offsets: 0 };
        for stream in self.letter_streams(def).await? {
            let mut starts = Vec::new();
            let partitions = (0..stream.layout.partitions).collect();
            for usage in self.log.usages(&stream, partitions, Freshness::Reaching(0)).await {
                let bounds = usage?.bounds;
                starts.push(bounds.start);
                streams.kept_offsets += bounds.end - bounds.start;
            }
            streams.starts.push(StreamStarts { stream_id: stream.id, offsets: starts });
        }
        Ok(streams)
    }

    /// Counts as lost each dead record that has no letter left, and returns their number.
    pub(super) async fn audit_letters(&self, found: &FoundGroup) -> Result<u64> {
        self.cluster.require_level(FeatureLevel::SECOND, "counting lost dead letters")?;
        // These are asked for before any letter is read, since a record is dead only once its letter can be read.
        let mut missing = self.dead_records(found).await?;
        if missing.is_empty() {
            return Ok(0);
        }
        for stream in self.letter_streams(&found.def).await? {
            for partition in stream.partitions() {
                self.remove_those_with_letters(&partition, found.def.id(), &mut missing).await?;
            }
        }
        let mut lost = 0;
        for (partition, offsets) in missing {
            for page in Vec::from_iter(offsets).chunks(OFFSETS_IN_A_REQUEST) {
                lost +=
                    self.router.call_one(&found.stream, partition, LoseLetters(found.key.clone()), page.into()).await?;
            }
        }
        if lost > 0 {
            let letters = text::count(lost, "dead letter");
            let FoundGroup { key, stream, .. } = found;
            tracing::warn!(
                "{letters} of group {} of stream {} were removed before they were redriven",
                key.name,
                stream.name
            );
        }
        Ok(lost)
    }

    /// Reads all of `source`, and takes out of `dead` each record whose letter is there.
    async fn remove_those_with_letters(
        &self,
        source: &PartitionId,
        group_id: GroupId,
        dead: &mut BTreeMap<u32, Offsets>,
    ) -> Result<()> {
        let usage = self.log.engine.usage(source, Freshness::Exact).await.map_err(from_log)?;
        // An open transaction hides the letters that were written after it began.
        if usage.uncommitted > 0 {
            return Err(interrupted());
        }
        let mut unread = usage.bounds.start..usage.bounds.end;
        while !unread.is_empty() {
            for letter in self.read_letters(source, &mut unread).await? {
                if let Some(origin) = dead_letters::origin(&letter, group_id)
                    && let Some(offsets) = dead.get_mut(&origin.partition)
                {
                    offsets.remove(origin.offset);
                }
            }
        }
        Ok(())
    }

    /// Returns the offsets of a group's dead records, for each partition that has any.
    async fn dead_records(&self, found: &FoundGroup) -> Result<BTreeMap<u32, Offsets>> {
        let mut dead = BTreeMap::<u32, Offsets>::new();
        let mut next_pages = Vec::from_iter((0..found.stream.layout.partitions).map(|partition| (partition, 0)));
        while !next_pages.is_empty() {
            let request = DeadPage { group: found.key.clone(), most: OFFSETS_IN_A_REQUEST.div_ceil(next_pages.len()) };
            let pages = self.router.call_each(&found.stream, request, std::mem::take(&mut next_pages)).await;
            for (partition, page) in pages {
                let page = page?;
                if let Some(last) = page.last() {
                    next_pages.push((partition, last + 1));
                    dead.entry(partition).or_default().extend(page);
                }
            }
        }
        Ok(dead)
    }
}
