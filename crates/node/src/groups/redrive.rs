//! Has a group run its dead records again. It reads the dead letters, and offers each to its record's dispatcher.

use std::collections::BTreeMap;

use foldhash::HashSet;
use weirgate_api::{RecordCount, RedriveRequest};
use weirgate_dispatch::{Redrive, key_hash};
use weirgate_ids::Offset;
use weirgate_log::{Bounds, PartitionId};

use super::found::FoundGroup;
use super::{Groups, requests};
use crate::access::{Caller, Operation};
use crate::dead_letters::{self, Origin};
use crate::decoding::{KeyHasher, RecordDecoder, key_schema_id, schema_headers};
use crate::error::{Result, from_log};
use weirgate_formats::keys::TypedKey;

/// This is one redrive that is under way.
struct RedriveRun<'a> {
    groups: &'a Groups,
    found: &'a FoundGroup,
    only_key: Option<TypedKey>,
    decoder: RecordDecoder,
    dry_run: bool,
    /// How many more records it may take.
    left: u64,
    /// The records that it has taken. One record can have several letters.
    taken: HashSet<Origin>,
}

impl Groups {
    pub async fn redrive(&self, caller: &Caller, request: RedriveRequest) -> Result<RecordCount> {
        caller.authorize(Operation::Redrive, &request)?;
        let found = self.find(&request.stream, &request.group).await?;
        // The ends are fixed first, so that a record that dies again is not redriven twice.
        let mut sources = Vec::new();
        for stream in self.letter_streams(&found.def).await? {
            for partition in stream.partitions() {
                let bounds = self.log.engine.bounds(&partition).await.map_err(from_log)?;
                sources.push((partition, bounds));
            }
        }
        let limit = request.count.unwrap_or(u64::MAX);
        let mut decoder = RecordDecoder::for_keys(self.log.registry.clone());
        let only_key = match &request.key {
            Some(typed) => Some(decoder.read_typed_key(typed).await?),
            None => None,
        };
        let mut run = RedriveRun {
            groups: self,
            found: &found,
            only_key,
            decoder,
            dry_run: request.dry_run,
            left: limit,
            taken: HashSet::default(),
        };
        for (partition, bounds) in sources {
            run.take_from(&partition, bounds).await?;
        }
        // Compaction removes letters and moves no start, so only this audit finds that they are gone.
        let has_taken_all = run.only_key.is_none() && run.left > 0 && !run.dry_run;
        if has_taken_all {
            // The redrive itself has worked, whatever becomes of the audit.
            let _ = self.audit_letters(&found).await;
        }
        Ok(RecordCount { records: limit - run.left })
    }
}

impl RedriveRun<'_> {
    /// Reads the dead letters within `bounds` of `source`, and offers those of this group until the limit is reached.
    async fn take_from(&mut self, source: &PartitionId, bounds: Bounds) -> Result<()> {
        let mut unread = bounds.start..bounds.end;
        while !unread.is_empty() && self.left > 0 {
            let mut by_partition = BTreeMap::<u32, Vec<_>>::new();
            let letters = self.groups.read_letters(source, &mut unread).await?;
            let ids = || letters.iter().filter_map(key_schema_id).collect();
            let mut keys = KeyHasher::new(&self.found.def, &self.groups.log, ids).await?;
            for record in &letters {
                let Some(origin) = dead_letters::origin(record, self.found.def.id()) else { continue };
                if self.taken.contains(&origin) {
                    continue;
                }
                if let Some(only_key) = &self.only_key
                    && !self.decoder.has_key(record, only_key).await?
                {
                    continue;
                }
                let key = record.key.as_deref().map(|key| keys.comparable(key, schema_headers(record).key));
                let redrive = Redrive {
                    stream: source.stream.to_string(),
                    partition: source.index,
                    offset: record.offset,
                    key_hash: key_hash(key),
                    ..Redrive::default()
                };
                by_partition.entry(origin.partition).or_default().push((origin.offset, redrive));
            }
            for (partition, redrives) in by_partition {
                self.offer(partition, redrives).await?;
            }
        }
        Ok(())
    }

    /// Offers redrives, each with its record's offset, to one partition's dispatcher. The dispatcher takes those whose
    /// records are still dead.
    async fn offer(&mut self, partition: u32, redrives: Vec<(Offset, Redrive)>) -> Result<()> {
        let FoundGroup { stream, key, .. } = self.found;
        if partition >= stream.layout.partitions {
            return Ok(());
        }
        let limit = self.left.try_into().unwrap_or(usize::MAX);
        let request = requests::StartRedrive { group: key.clone(), limit, dry_run: self.dry_run };
        let taken = self.groups.router.call_one(stream, partition, request, redrives).await?;
        self.left -= taken.len() as u64;
        self.taken.extend(taken.into_iter().map(|offset| Origin { partition, offset }));
        Ok(())
    }
}
