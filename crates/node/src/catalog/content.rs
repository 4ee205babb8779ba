//! The catalog's content in memory, which is built by applying its commits in order. It does no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use prost::Message;
use weirgate_api::Alias;
use weirgate_log::{StreamId, StreamInfo};

use super::definitions::{GroupDef, GroupKey, TableDef, decode_stream_id};
use super::stored::{Change, GroupDefEntry, StreamEntry, TableDefEntry};

/// The content remembers this many recent changes. A shard that has missed more is told that everything has changed.
const CHANGES_KEPT: usize = 1024;

/// This names the part of the catalog that has changed, so that a shard need not look at the rest.
#[derive(Clone)]
pub enum ChangedPart {
    /// The group was made, changed or deleted.
    Group(GroupKey),
    /// The stream is new or has grown, or its retention or one of its tables has changed.
    Stream(StreamId),
    /// Anything may have changed.
    All,
}

/// This is what the catalog's commits add up to, with a few things that only this node knows.
#[derive(Default)]
pub struct Content {
    /// The cluster has this many shards. The number is 0 until the first snapshot has been read.
    pub shards: u32,
    pub groups: BTreeMap<GroupKey, Arc<GroupDef>>,
    /// The key is the table's name in lower case.
    pub tables: BTreeMap<String, Arc<TableDef>>,
    /// The key is the alias's name in lower case.
    pub aliases: BTreeMap<String, Arc<Alias>>,
    /// These are the streams that have `--retention interest`, each with its name.
    pub interest_streams: BTreeMap<StreamId, Arc<str>>,

    // The fields below are not stored, so they differ from one node to the next.
    /// These are the streams as this node last saw them in the log.
    pub seen_streams: BTreeMap<StreamId, StreamInfo>,
    /// The version counts the calls of [`Self::note_change`].
    pub version: u64,
    /// The last of these changes is the one that led to the present version.
    recent_changes: VecDeque<ChangedPart>,
}

impl Content {
    /// Applies the payload of one commit. It fails, with the cause, if the payload cannot be decoded.
    pub fn apply(&mut self, payload: &[u8]) -> Result<(), String> {
        let change = Change::decode(payload).map_err(|error| error.to_string())?;
        if let Some(shards) = change.shards {
            self.clear_for_snapshot(shards);
        }
        for entry in change.streams {
            self.apply_stream(entry)?;
        }
        for entry in change.tables {
            self.apply_table(entry);
        }
        for alias in change.aliases {
            self.apply_alias(alias);
        }
        for entry in change.entries {
            self.apply_group(entry)?;
        }
        Ok(())
    }

    /// Drops all that earlier commits have stored, because the snapshot that is being applied replaces it.
    fn clear_for_snapshot(&mut self, shards: u32) {
        self.shards = shards;
        self.groups.clear();
        self.tables.clear();
        self.aliases.clear();
        self.interest_streams.clear();
        self.note_change(ChangedPart::All);
    }

    fn apply_stream(&mut self, entry: StreamEntry) -> Result<(), String> {
        let id = decode_stream_id(&entry.stream_id)?;
        if entry.follows_interest {
            self.interest_streams.insert(id, entry.name.into());
        } else {
            self.interest_streams.remove(&id);
        }
        self.note_change(ChangedPart::Stream(id));
        Ok(())
    }

    fn apply_table(&mut self, entry: TableDefEntry) {
        let name = entry.name.to_ascii_lowercase();
        if let Some(old) = self.tables.remove(&name) {
            self.note_change(ChangedPart::Stream(old.stream_id()));
        }
        if let Some(new) = entry.table {
            self.note_change(ChangedPart::Stream(new.stream_id()));
            self.tables.insert(name, Arc::new(new));
        }
    }

    fn apply_alias(&mut self, alias: Alias) {
        let name = alias.name.to_ascii_lowercase();
        if alias.targets.is_empty() {
            self.aliases.remove(&name);
        } else {
            self.aliases.insert(name, Arc::new(alias));
        }
    }

    fn apply_group(&mut self, entry: GroupDefEntry) -> Result<(), String> {
        let key = GroupKey::decode(&entry.stream_id, &entry.name)?;
        if let Some(group) = entry.group {
            self.groups.insert(key.clone(), Arc::new(group));
        } else {
            self.groups.remove(&key);
        }
        self.note_change(ChangedPart::Group(key));
        Ok(())
    }

    /// Raises the version by one, and remembers what changed for [`Self::changes_since`].
    pub fn note_change(&mut self, changed: ChangedPart) {
        self.version += 1;
        self.recent_changes.push_back(changed);
        if self.recent_changes.len() > CHANGES_KEPT {
            self.recent_changes.pop_front();
        }
    }

    /// Lists what has changed after `version`, oldest first.
    ///
    /// The list is only [`ChangedPart::All`] if that is among the changes, or if some of them are no longer remembered.
    pub fn changes_since(&self, version: u64) -> Vec<ChangedPart> {
        let missed_count = (self.version - version) as usize;
        let Some(first_missed) = self.recent_changes.len().checked_sub(missed_count) else {
            return vec![ChangedPart::All];
        };
        let missed = self.recent_changes.range(first_missed..);
        if missed.clone().any(|changed| matches!(changed, ChangedPart::All)) {
            return vec![ChangedPart::All];
        }
        missed.cloned().collect()
    }

    /// Encodes all the stored content as one commit, which replaces every commit before it.
    ///
    /// The number of shards is a parameter because it is a cluster's first snapshot that fixes that number.
    pub fn snapshot(&self, shards: u32) -> Vec<u8> {
        let entries = self.groups.iter().map(|(key, def)| GroupDefEntry::new(key, Some(def.as_ref()))).collect();
        let streams = self.interest_streams.iter().map(|(id, name)| StreamEntry::new(*id, name, true)).collect();
        let tables = self.tables.values().map(|def| TableDefEntry::new(&def.name, Some(def.as_ref()))).collect();
        let aliases = self.aliases.values().map(|alias| Alias::clone(alias)).collect();
        Change { shards: Some(shards), entries, streams, tables, aliases }.encode_to_vec()
    }
}

#[test]
fn stored_bytes_are_pinned() {
    use weirgate_api::GroupSettings;

    let settings = GroupSettings { attempts: Some(3), ..GroupSettings::default() };
    let dead_letter_streams = vec!["d".into()];
    let group = GroupDef {
        stored_id: 9,
        settings,
        paused: true,
        starts: vec![4],
        dead_letter_streams,
        stream: "s".into(),
        key_comparison: 0,
    };
    #[rustfmt::skip]
    let pinned = [
        8, 2,  18, 47,  10, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7,  18, 1, b'g',
        26, 24,  9, 9, 0, 0, 0, 0, 0, 0, 0,  18, 2, 16, 3,  24, 1,  34, 1, 4,  42, 1, b'd',  50, 1, b's',
        26, 23,  10, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7,  16, 1,  26, 1, b's',
    ];
    let mut content = Content::default();
    content.apply(&pinned).unwrap();
    assert_eq!(*content.groups[&GroupKey { stream_id: StreamId(7), name: "g".into() }], group);
    assert_eq!(&*content.interest_streams[&StreamId(7)], "s");
    assert_eq!(content.snapshot(content.shards), pinned);
}
