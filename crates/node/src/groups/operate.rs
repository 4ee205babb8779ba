//! Retry, skip, redrive and seek.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use weirgate_api::{
    Condition, Error, Order, Reason, RedriveRequest, Seek, SeekGroupRequest, SelectRecords, select_records,
};
use weirgate_dispatch::{Letter, Selection, Status, Verb, key_hash};
use weirgate_journal::FeatureLevel;
use weirgate_log::{Bounds, Freshness, PartitionId};

use super::lookup::record_at;
use super::questions::{self, Intervene, SeekGroup, Select};
use super::status::Detail;
use super::{Found, dead_letters};
use crate::cluster::each;
use crate::streams::position::{self, Place};
use crate::{Core, Result, from_log};

/// How often a record that is running is looked at again.
const LOOK_EVERY: Duration = Duration::from_millis(20);
/// A pause waits this long for records that are running. Readers have heard of it well before then.
const PAUSE_WAIT: Duration = Duration::from_secs(2);

impl Core {
    /// Gives the number of records acted on. For one that is running it waits, and acts if it fails again.
    pub(super) async fn intervene(&self, verb: Verb, request: SelectRecords) -> Result<u64> {
        if verb == Verb::Drop {
            self.require_level(FeatureLevel::SECOND, "dropping records")?;
        }
        let found = self.find_group(&request.stream, &request.group).await?;
        let (mut left, mut count) = (self.select(&found, request).await?, 0);
        loop {
            left.retain(|(_, offsets)| !offsets.is_empty());
            let answers = self.ask(&found.stream, Intervene(found.key.clone(), verb), left).await?;
            if let Some(failure) = answers.iter().find_map(|(_, answer)| answer.failure.as_ref()) {
                return Err(Error::new(Reason::StorageFailed, failure));
            }
            count += answers.iter().map(|(_, answer)| answer.count).sum::<u64>();
            left = answers.into_iter().map(|(partition, answer)| (partition, answer.pending)).collect();
            if left.iter().all(|(_, pending)| pending.is_empty()) {
                return Ok(count);
            }
            self.wait_to_look_again().await?;
        }
    }

    async fn wait_to_look_again(&self) -> Result<()> {
        self.stopping.run_until_cancelled(tokio::time::sleep(LOOK_EVERY)).await.ok_or_else(crate::error::interrupted)
    }

    async fn wait_for_partitions(&self, found: &Found, is_settled: impl Fn(&Status) -> bool) -> Result<()> {
        while !self.statuses(found, Detail::LEAST, false).await?.iter().all(|(status, _)| is_settled(status)) {
            self.wait_to_look_again().await?;
        }
        Ok(())
    }

    /// Waits until a paused group's readers have given back what they had not started.
    pub(super) async fn wait_for_pause(&self, found: &Found) -> Result<()> {
        let is_idle = |status: &Status| status.partition.progress.unwrap_or_default().running == 0;
        tokio::time::timeout(PAUSE_WAIT, self.wait_for_partitions(found, is_idle)).await.unwrap_or(Ok(()))
    }

    /// Waits until every reader that had records from before a seek has stopped, or its lease has ended.
    async fn wait_for_earlier_readers(&self, found: &Found) -> Result<()> {
        let is_clear =
            |status: &Status| !status.has_revoked_seats && status.partition.condition() != Condition::Waiting;
        self.wait_for_partitions(found, is_clear).await.map_err(|error| {
            let message = format!("the group was moved, but records from before may still be running: {error}");
            Error::new(Reason::Interrupted, message)
        })
    }

    async fn select(&self, found: &Found, request: SelectRecords) -> Result<Vec<(u32, Vec<u64>)>> {
        let selection = match request.selection {
            Some(select_records::Selection::Key(key)) => Selection::Key(key),
            Some(select_records::Selection::All(true)) => Selection::All,
            Some(select_records::Selection::Offset(offset)) => {
                position::require_partition(&found.stream, request.partition, "an offset")?;
                Selection::Offsets(vec![offset])
            }
            _ => return Err(Error::invalid("say which records, with a key, an offset or all")),
        };
        let partitions = each(position::partitions(&found.stream, request.partition)?);
        let mut selected = self.ask(&found.stream, Select(found.key.clone(), selection.clone()), partitions).await?;
        if let (Selection::Key(key), false) = (&selection, found.def.resolved().order == Order::Key) {
            for (partition, offsets) in &mut selected {
                for offset in std::mem::take(offsets) {
                    let record = record_at(&self.resources, &found.stream.partition(*partition), offset)
                        .await
                        .map_err(from_log)?;
                    offsets.extend(record.is_some_and(|record| record.key.as_ref() == Some(key)).then_some(offset));
                }
            }
        }
        Ok(selected)
    }

    pub(super) async fn seek(self: Arc<Self>, request: SeekGroupRequest) -> Result<Vec<Seek>> {
        let SeekGroupRequest { stream, group, to, partition, dry_run } = request;
        position::require(&to)?;
        let stream = self.fresh_stream(&stream).await?;
        match self.find_group(&stream.name, &group).await {
            Ok(found) => {
                let places = self.resolve(&found.stream, partition, &to).await?;
                let places = places.into_iter().map(|place| (place.partition, place));
                let seeks = self.ask(&found.stream, SeekGroup { group: found.key.clone(), dry_run }, places).await?;
                if !dry_run {
                    self.wait_for_earlier_readers(&found).await?;
                }
                Ok(seeks)
            }
            Err(error) if error.reason() == Reason::StreamReplaced && partition.is_none() => {
                let places = self.resolve(&stream, None, &to).await?;
                if !dry_run {
                    self.adopt_group(&stream, &group, &places).await?;
                    self.group_status(&stream.name, &group, 0, Freshness::Flowing).await?;
                }
                let seek = |place: &Place| Seek {
                    partition: place.partition,
                    from: place.bounds.start,
                    to: place.offset,
                    skipped: place.offset.saturating_sub(place.bounds.start),
                    repeated: 0,
                };
                Ok(places.iter().map(seek).collect())
            }
            Err(error) => Err(error),
        }
    }

    pub(super) async fn redrive(&self, request: RedriveRequest) -> Result<u64> {
        let found = self.find_group(&request.stream, &request.group).await?;
        let mut redrive = Redrive {
            core: self,
            left: request.count.unwrap_or(u64::MAX),
            found: &found,
            request: &request,
            seen: HashSet::default(),
        };
        // The ends are fixed first, so that a record that dies again is not redriven twice.
        let mut sources = Vec::new();
        for stream in self.letter_streams(&found.def).await? {
            for partition in stream.partitions() {
                sources.push((self.log().bounds(&partition).await.map_err(from_log)?, partition));
            }
        }
        for (bounds, partition) in sources {
            redrive.take_from(&partition, bounds).await?;
        }
        // Compaction removes letters and moves no start, so only this finds that they are gone.
        if request.key.is_none() && redrive.left > 0 && !request.dry_run {
            let _ = self.audit_letters(&found).await;
        }
        Ok(request.count.unwrap_or(u64::MAX) - redrive.left)
    }
}

struct Redrive<'a> {
    core: &'a Core,
    found: &'a Found,
    request: &'a RedriveRequest,
    left: u64,
    /// The origins of the letters that were taken. A record can have several letters.
    seen: HashSet<(u32, u64)>,
}

impl Redrive<'_> {
    async fn take_from(&mut self, source: &PartitionId, bounds: Bounds) -> Result<()> {
        let mut unread = bounds.start..bounds.end;
        while !unread.is_empty() && self.left > 0 {
            let mut by_partition = BTreeMap::<u32, Vec<_>>::new();
            for record in self.core.read_letters(source, &mut unread).await? {
                let is_wanted = |origin: &_| {
                    !self.seen.contains(origin) && (self.request.key.is_none() || self.request.key == record.key)
                };
                if let Some((partition, offset)) = dead_letters::origin(&record, self.found.def.id).filter(is_wanted) {
                    let letter = Letter {
                        stream: source.stream.to_string(),
                        partition: source.index,
                        offset: record.offset,
                        key_hash: key_hash(record.key.as_deref()),
                        ..Letter::default()
                    };
                    by_partition.entry(partition).or_default().push((offset, letter));
                }
            }
            for letters in by_partition {
                self.offer(letters).await?;
            }
        }
        Ok(())
    }

    async fn offer(&mut self, (partition, letters): (u32, Vec<(u64, Letter)>)) -> Result<()> {
        let Found { stream, key, .. } = self.found;
        if partition < stream.layout.partitions {
            let redrive = questions::Redrive {
                group: key.clone(),
                limit: self.left.try_into().unwrap_or(usize::MAX),
                dry_run: self.request.dry_run,
            };
            let taken = self.core.ask_one(stream, partition, redrive, letters).await?;
            self.left -= taken.len() as u64;
            self.seen.extend(taken.into_iter().map(|offset| (partition, offset)));
        }
        Ok(())
    }
}
