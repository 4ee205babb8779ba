//! Keeps dead letters until they are redriven: they hold truncation back, and one that is removed anyway is counted.
//!
//! A group knows which records are dead, and not where their letters are. So both jobs read the stream of letters.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use weirgate_api::{Consumer, ConsumerKind, Reason, Record, text};
use weirgate_dispatch::{Offsets, to_record};
use weirgate_journal::FeatureLevel;
use weirgate_log::{Freshness, PartitionId, READ_BYTES, StreamId, StreamInfo};

use super::questions::{DeadPage, LoseLetters, NeededLetters};
use super::{Found, dead_letters};
use crate::catalog::{GroupDef, GroupKey};
use crate::cluster::each;
use crate::retention::questions::Earliest;
use crate::{Core, Result, from_log};

/// How many offsets go in one question.
const PAGE: usize = 100_000;
/// A status waits this long for an audit, which then goes on without it.
const AUDIT_WAIT: Duration = Duration::from_secs(1);
/// After an audit, the next of that group waits so many times as long as it took.
const AUDIT_REST: u32 = 10;

/// Each of a group's streams of dead letters, with the start of each partition. Letters go only when this changes.
type Starts = Vec<(StreamId, Vec<u64>)>;

/// These are this node's audits, by group id.
#[derive(Default)]
pub struct Audits(Mutex<HashMap<u64, Audit>>);

#[derive(Default)]
struct Audit {
    /// As they were before the last audit that ended.
    starts: Option<Starts>,
    is_running: bool,
    not_before: Option<Instant>,
}

impl Core {
    /// Reads the next records of a stream of dead letters, and moves `unread` past them.
    pub(super) async fn read_letters(&self, source: &PartitionId, unread: &mut Range<u64>) -> Result<Vec<Record>> {
        let fetch = self.resources.cache.read(source, unread.start, READ_BYTES).await.map_err(from_log)?;
        if fetch.next == unread.start {
            return Err(crate::error::interrupted());
        }
        let of_chunk = |chunk: &'_ weirgate_record::Chunk| {
            let wanted = chunk.records().filter(|record| unread.contains(&record.offset));
            Vec::from_iter(wanted.map(|record| to_record(chunk.bytes(), record)))
        };
        let records = fetch.chunks.iter().flat_map(of_chunk).collect();
        unread.start = fetch.next;
        Ok(records)
    }

    /// The streams that a group has written dead letters to, and that still exist.
    pub(super) async fn letter_streams(&self, def: &GroupDef) -> Result<Vec<StreamInfo>> {
        let mut streams = Vec::new();
        for name in &def.dead_letter_streams {
            match self.log().stream(name).await {
                Err(weirgate_log::Error::NoSuchStream(_)) => {}
                stream => streams.push(stream.map_err(from_log)?),
            }
        }
        Ok(streams)
    }

    /// Lowers `holders`, by partition, to the first dead letter in `stream` that its group still needs.
    pub(crate) async fn add_needed_letters(
        &self,
        stream: &StreamInfo,
        holders: &mut BTreeMap<u32, Consumer>,
    ) -> Result<()> {
        let groups = self.catalog.groups_with_letters_in(&stream.name);
        if groups.is_empty() {
            return Ok(());
        }
        self.require_level(FeatureLevel::SECOND, "truncating a stream of dead letters")?;
        let consumers = self.ask(stream, Earliest, each(0..stream.layout.partitions)).await?;
        for (partition, consumer) in stream.partitions().zip(consumers) {
            let bounds = self.log().bounds(&partition).await.map_err(from_log)?;
            let end = consumer.as_ref().map_or(bounds.end, |consumer| consumer.position.min(bounds.end));
            let letter = self.first_needed_letter(&groups, &partition, bounds.start..end).await?;
            // The consumer may move on before the truncation, past letters that were not looked at.
            let Some(holder) = letter.or(consumer) else { continue };
            if holders.get(&partition.index).is_none_or(|known| holder.position < known.position) {
                holders.insert(partition.index, holder);
            }
        }
        Ok(())
    }

    async fn first_needed_letter(
        &self,
        groups: &[(GroupKey, Arc<GroupDef>)],
        source: &PartitionId,
        mut unread: Range<u64>,
    ) -> Result<Option<Consumer>> {
        while !unread.is_empty() {
            let (letters, mut holders) = (self.read_letters(source, &mut unread).await?, Vec::new());
            for (key, def) in groups {
                holders.extend(self.first_needed_by(key, def, &letters).await?.map(|position| Consumer {
                    kind: ConsumerKind::DeadLetters.into(),
                    name: format!("{} {}", def.stream, key.name),
                    position,
                }));
            }
            if !holders.is_empty() {
                return Ok(holders.into_iter().min_by_key(|holder| holder.position));
            }
        }
        Ok(None)
    }

    /// The offset of the first of `letters` that this group needs.
    async fn first_needed_by(&self, key: &GroupKey, def: &GroupDef, letters: &[Record]) -> Result<Option<u64>> {
        let origins =
            || letters.iter().filter_map(|letter| Some((dead_letters::origin(letter, def.id)?, letter.offset)));
        let mut asked = BTreeMap::<u32, Vec<u64>>::new();
        origins().for_each(|((partition, offset), _)| asked.entry(partition).or_default().push(offset));
        if asked.is_empty() {
            return Ok(None);
        }
        let stream = match self.stream(&def.stream).await {
            Ok(stream) if stream.id == key.stream_id => stream,
            Err(error) if error.reason() != Reason::NoSuchStream => return Err(error),
            // With its stream gone, nothing of the group can be redriven.
            _ => return Ok(None),
        };
        asked.retain(|partition, _| *partition < stream.layout.partitions);
        let mut needed = BTreeMap::<u32, Offsets>::new();
        for (partition, answer) in self.ask_each(&stream, NeededLetters(key.clone()), asked).await {
            needed.insert(partition, answer?.into_iter().collect());
        }
        let is_needed = |partition, offset| needed.get(&partition).is_some_and(|offsets| offsets.contains(offset));
        Ok(origins().find(|((partition, offset), _)| is_needed(*partition, *offset)).map(|(_, at)| at))
    }

    /// Audits a group that has dead letters, if some may have been removed since the last time. True if it found a loss.
    pub(super) async fn audit_letters_if_due(self: &Arc<Self>, found: &Found, letters_written: u64) -> bool {
        let Ok((starts, letters_kept)) = self.starts_of_letters(&found.def).await else { return false };
        let has_own_streams =
            || found.def.dead_letter_streams.iter().all(|name| self.catalog.groups_with_letters_in(name).len() == 1);
        {
            let mut audits = self.letter_audits.0.lock();
            if audits.len() == audits.capacity() {
                let groups = self.catalog.groups_where(|_, _| true);
                let ids = foldhash::HashSet::from_iter(groups.iter().map(|(_, def)| def.id));
                audits.retain(|id, _| ids.contains(id));
            }
            let audit = audits.entry(found.def.id).or_default();
            let is_untouched = starts.iter().flat_map(|(_, starts)| starts).all(|start| *start == 0);
            if audit.starts.is_none() && is_untouched && letters_kept >= letters_written && has_own_streams() {
                audit.starts = Some(starts.clone());
            }
            if audit.starts.as_ref() == Some(&starts) || audit.is_running || audit.not_before > Some(Instant::now()) {
                return false;
            }
            audit.is_running = true;
        }
        let (core, found) = (self.clone(), found.clone());
        let auditing = tokio::spawn(async move {
            let began = Instant::now();
            let lost = core.audit_letters(&found).await;
            let mut audits = core.letter_audits.0.lock();
            let audit = audits.entry(found.def.id).or_default();
            audit.is_running = false;
            audit.not_before = Some(Instant::now() + AUDIT_REST * began.elapsed());
            audit.starts = lost.is_ok().then_some(starts).or(audit.starts.take());
            lost.is_ok_and(|lost| lost > 0)
        });
        matches!(tokio::time::timeout(AUDIT_WAIT, auditing).await, Ok(Ok(true)))
    }

    /// Also gives how many offsets the streams hold.
    async fn starts_of_letters(&self, def: &GroupDef) -> Result<(Starts, u64)> {
        let (mut all, mut kept) = (Starts::new(), 0);
        for stream in self.letter_streams(def).await? {
            let partitions = (0..stream.layout.partitions).collect();
            let usages = self.usages(&stream, partitions, Freshness::Reaching(0)).await;
            let bounds = usages.into_iter().map(|usage| Ok(usage?.bounds)).collect::<Result<Vec<_>>>()?;
            kept += bounds.iter().map(|bounds| bounds.end - bounds.start).sum::<u64>();
            all.push((stream.id, bounds.iter().map(|bounds| bounds.start).collect()));
        }
        Ok((all, kept))
    }

    /// Counts as lost each dead record that has no letter left, and gives their number.
    pub(super) async fn audit_letters(&self, found: &Found) -> Result<u64> {
        self.require_level(FeatureLevel::SECOND, "counting lost dead letters")?;
        // These come first, since a record is dead only once its letter can be read.
        let mut missing = self.dead_records(found).await?;
        if missing.is_empty() {
            return Ok(0);
        }
        for stream in self.letter_streams(&found.def).await? {
            for partition in stream.partitions() {
                let usage = self.log().usage(&partition, Freshness::Exact).await.map_err(from_log)?;
                if usage.uncommitted > 0 {
                    return Err(crate::error::interrupted());
                }
                let mut unread = usage.bounds.start..usage.bounds.end;
                while !unread.is_empty() {
                    let letters = self.read_letters(&partition, &mut unread).await?;
                    for (index, offset) in letters.iter().filter_map(|it| dead_letters::origin(it, found.def.id)) {
                        missing.get_mut(&index).map(|offsets| offsets.remove(offset));
                    }
                }
            }
        }
        let mut lost = 0;
        for (partition, offsets) in missing {
            for page in Vec::from_iter(offsets).chunks(PAGE) {
                lost += self.ask_one(&found.stream, partition, LoseLetters(found.key.clone()), page.into()).await?;
            }
        }
        if lost > 0 {
            let (letters, group, stream) = (text::count(lost, "dead letter"), &found.key.name, &found.stream.name);
            tracing::warn!("{letters} of group {group} of stream {stream} were removed before they were redriven");
        }
        Ok(lost)
    }

    /// By partition, where there are any.
    async fn dead_records(&self, found: &Found) -> Result<BTreeMap<u32, Offsets>> {
        let mut dead = BTreeMap::<u32, Offsets>::new();
        let mut next_pages = Vec::from_iter((0..found.stream.layout.partitions).map(|partition| (partition, 0)));
        while !next_pages.is_empty() {
            let question = DeadPage { group: found.key.clone(), most: PAGE.div_ceil(next_pages.len()) };
            for (partition, page) in self.ask_each(&found.stream, question, std::mem::take(&mut next_pages)).await {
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
