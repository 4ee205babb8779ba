//! Retry, skip, redrive and seek.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use weirgate_api::{Error, Order, Reason, RedriveRequest, Seek, SeekGroupRequest, SelectRecords, select_records};
use weirgate_dispatch::{Letter, Selection, Verb, key_hash, to_record};
use weirgate_log::{Bounds, Freshness, PartitionId, READ_BYTES};

use super::lookup::record_at;
use super::questions::{self, Intervene, SeekGroup, Select};
use super::{Found, dead_letters};
use crate::cluster::each;
use crate::streams::position::{self, Place};
use crate::{Core, Result, from_log};

/// How often a record that is running is looked at again.
const LOOK_EVERY: Duration = Duration::from_millis(20);

impl Core {
    /// Gives the number of records acted on. For one that is running it waits, and acts if it fails again.
    pub(super) async fn intervene(&self, verb: Verb, request: SelectRecords) -> Result<u64> {
        let found = self.find_group(&request.stream, &request.group).await?;
        let (mut left, mut count) = (self.select(&found, request).await?, 0);
        loop {
            left.retain(|(_, offsets)| !offsets.is_empty());
            let answers = self.ask(&found.stream, Intervene(found.key.clone(), verb), left).await?;
            if let Some(failure) = answers.iter().find_map(|(_, answer)| answer.failure.as_ref()) {
                return Err(Error::new(
                    Reason::StorageFailed,
                    format!("{failure}. The record is held, and skipped as soon as it can be"),
                ));
            }
            count += answers.iter().map(|(_, answer)| answer.count).sum::<u64>();
            left = answers.into_iter().map(|(partition, answer)| (partition, answer.pending)).collect();
            if left.iter().all(|(_, pending)| pending.is_empty()) {
                return Ok(count);
            }
            self.stopping
                .run_until_cancelled(tokio::time::sleep(LOOK_EVERY))
                .await
                .ok_or_else(crate::error::interrupted)?;
        }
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
            Ok(Found { stream, key, .. }) => {
                let places =
                    self.resolve(&stream, partition, &to).await?.into_iter().map(|place| (place.partition, place));
                self.ask(&stream, SeekGroup { group: key, dry_run }, places).await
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
        for name in &found.def.dead_letter_streams {
            let stream = match self.log().stream(name).await {
                Err(weirgate_log::Error::NoSuchStream(_)) => continue,
                stream => stream.map_err(from_log)?,
            };
            for partition in stream.partitions() {
                sources.push((self.log().bounds(&partition).await.map_err(from_log)?, partition));
            }
        }
        for (bounds, partition) in sources {
            redrive.take_from(&partition, bounds).await?;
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
    async fn take_from(&mut self, source: &PartitionId, Bounds { mut start, end }: Bounds) -> Result<()> {
        while start < end && self.left > 0 {
            let fetch = self.core.resources.cache.read(source, start, READ_BYTES).await.map_err(from_log)?;
            let mut by_partition = BTreeMap::<u32, Vec<_>>::new();
            for chunk in &fetch.chunks {
                for record in chunk
                    .records()
                    .filter(|record| (start..end).contains(&record.offset))
                    .map(|record| to_record(chunk.bytes(), record))
                {
                    let is_wanted = |origin: &_| {
                        !self.seen.contains(origin) && (self.request.key.is_none() || self.request.key == record.key)
                    };
                    if let Some((partition, offset)) =
                        dead_letters::origin(&record, self.found.def.id).filter(is_wanted)
                    {
                        let key_hash = key_hash(record.key.as_deref());
                        let letter = Letter {
                            stream: source.stream.to_string(),
                            partition: source.index,
                            offset: record.offset,
                            key_hash,
                        };
                        by_partition.entry(partition).or_default().push((offset, letter));
                    }
                }
            }
            for letters in by_partition {
                self.offer(letters).await?;
            }
            start = fetch.next;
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
