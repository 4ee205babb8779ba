//! What the catalog holds, and how that is stored.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use prost::Message;
use serde::{Deserialize, Serialize};
use weirgate_api::{Alias, GroupSettings, TableSettings};
use weirgate_dispatch::Settings;
use weirgate_ids::{GroupId, TableId};
use weirgate_log::{StreamId, StreamInfo};

use crate::access::default_dead_letter;

/// A shard that is further behind than this looks at everything.
const CHANGES_KEPT: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupKey {
    pub stream_id: StreamId,
    pub name: Arc<str>,
}

pub fn stream_id(bytes: &[u8]) -> Result<StreamId, String> {
    Ok(StreamId(u128::from_be_bytes(bytes.try_into().map_err(|_| "a stream id is not 16 bytes long")?)))
}

impl GroupKey {
    pub fn decode(stream: &[u8], name: &str) -> Result<Self, String> {
        Ok(Self { stream_id: stream_id(stream)?, name: name.into() })
    }

    pub fn stream_id_bytes(&self) -> Vec<u8> {
        self.stream_id.0.to_be_bytes().into()
    }
}

/// This and the messages below are stored, so their tags must never be reused.
#[derive(Clone, PartialEq, Message)]
pub struct GroupDef {
    /// Tells a group from an earlier one of its name. Never 0.
    #[prost(fixed64, tag = "1")]
    pub stored_id: u64,
    #[prost(message, required, tag = "2")]
    pub settings: GroupSettings,
    #[prost(bool, tag = "3")]
    pub paused: bool,
    /// Where it starts in each partition that existed when it was made. In later ones it starts at 0.
    #[prost(uint64, repeated, tag = "4")]
    pub starts: Vec<u64>,
    /// Every stream that it has been set to write dead letters to. The last is the present one.
    #[prost(string, repeated, tag = "5")]
    pub dead_letter_streams: Vec<String>,
    /// The name that its stream had.
    #[prost(string, tag = "6")]
    pub stream: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct TableDef {
    /// Tells a table from an earlier one of its name.
    #[prost(fixed64, tag = "1")]
    pub stored_id: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub stream: String,
    #[prost(bytes, tag = "4")]
    pub stream_id_bytes: Vec<u8>,
    /// As `--columns` takes them.
    #[prost(string, tag = "5")]
    pub columns: String,
    #[prost(bool, tag = "6")]
    pub is_upsert: bool,
    #[prost(string, repeated, tag = "7")]
    pub primary_key: Vec<String>,
    #[prost(string, optional, tag = "8")]
    pub version_column: Option<String>,
    #[prost(message, required, tag = "9")]
    pub settings: TableSettings,
    #[prost(bool, tag = "10")]
    pub paused: bool,
    /// Where it began in each partition that it has found.
    #[prost(uint64, repeated, tag = "11")]
    pub starts: Vec<u64>,
    /// Each follows a seek. A replica that sees one more serves again only once it has read its ledgers.
    #[prost(uint64, tag = "12")]
    pub seeks: u64,
    /// A table that was made below feature level 2 has none, and keeps the markers of that level.
    #[prost(message, optional, tag = "13")]
    pub nulls: Option<Nulls>,
}

/// The cells of CSV that were chosen to be null. There are none in a table that has the usual markers.
#[derive(Clone, PartialEq, Message)]
pub struct Nulls {
    #[prost(string, repeated, tag = "1")]
    pub markers: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
struct TableEntry {
    #[prost(string, tag = "1")]
    name: String,
    /// None if it was deleted.
    #[prost(message, optional, tag = "2")]
    table: Option<TableDef>,
}

#[derive(Clone, PartialEq, Message)]
struct Entry {
    #[prost(bytes, tag = "1")]
    stream_id: Vec<u8>,
    #[prost(string, tag = "2")]
    name: String,
    /// None if it was deleted.
    #[prost(message, optional, tag = "3")]
    group: Option<GroupDef>,
}

#[derive(Clone, PartialEq, Message)]
struct StreamEntry {
    #[prost(bytes, tag = "1")]
    stream_id: Vec<u8>,
    #[prost(bool, tag = "2")]
    follows_interest: bool,
    #[prost(string, tag = "3")]
    name: String,
}

/// One commit.
#[derive(Clone, PartialEq, Message)]
struct Change {
    /// How many shards follow the catalog. Set in a snapshot, which replaces all before it.
    #[prost(uint32, optional, tag = "1")]
    shards: Option<u32>,
    #[prost(message, repeated, tag = "2")]
    entries: Vec<Entry>,
    #[prost(message, repeated, tag = "3")]
    streams: Vec<StreamEntry>,
    #[prost(message, repeated, tag = "4")]
    tables: Vec<TableEntry>,
    /// One with no targets is deleted.
    #[prost(message, repeated, tag = "5")]
    aliases: Vec<Alias>,
}

impl TableDef {
    pub fn id(&self) -> TableId {
        TableId(self.stored_id)
    }

    pub fn stream_id(&self) -> StreamId {
        stream_id(&self.stream_id_bytes).unwrap_or(StreamId(0))
    }
}

impl GroupDef {
    pub fn id(&self) -> GroupId {
        GroupId(self.stored_id)
    }

    pub fn resolved(&self) -> Settings {
        Settings::new(&self.settings, self.paused)
    }

    pub fn kafka_group(&self, cluster: &str, name: &str) -> String {
        self.settings.kafka_group.clone().unwrap_or_else(|| format!("{cluster}.{}.{name}", self.stream))
    }

    /// As its settings say. `dead_letter_streams` ends with this once they have been applied.
    pub fn dead_letter(&self, name: &str) -> String {
        self.settings.dead_letter.clone().unwrap_or_else(|| default_dead_letter(&self.stream, name))
    }

    pub fn dead_letter_stream(&self) -> &str {
        self.dead_letter_streams.last().map_or("", String::as_str)
    }
}

#[derive(Clone)]
pub enum Changed {
    Group(GroupKey),
    Stream(StreamId),
    All,
}

#[derive(Default)]
pub struct Content {
    pub shards: u32,
    pub groups: BTreeMap<GroupKey, Arc<GroupDef>>,
    /// Both by name, in small letters.
    pub tables: BTreeMap<String, Arc<TableDef>>,
    pub aliases: BTreeMap<String, Arc<Alias>>,
    /// With their names.
    pub by_interest: BTreeMap<StreamId, Arc<str>>,
    /// Not stored: streams as this node last saw them, and what has changed lately.
    pub seen: BTreeMap<StreamId, StreamInfo>,
    pub version: u64,
    changes: VecDeque<Changed>,
}

impl Content {
    pub fn apply(&mut self, payload: &[u8]) -> Result<(), String> {
        let change = Change::decode(payload).map_err(|error| error.to_string())?;
        if let Some(shards) = change.shards {
            (self.shards, (self.groups, self.tables, self.aliases, self.by_interest)) = (shards, Default::default());
            self.note(Changed::All);
        }
        for stream in change.streams {
            let id = stream_id(&stream.stream_id)?;
            _ = if stream.follows_interest {
                self.by_interest.insert(id, stream.name.into())
            } else {
                self.by_interest.remove(&id)
            };
            self.note(Changed::Stream(id));
        }
        for TableEntry { name, table } in change.tables {
            let (name, table) = (name.to_ascii_lowercase(), table.map(Arc::new));
            let old = self.tables.remove(&name);
            old.iter().chain(&table).for_each(|def| self.note(Changed::Stream(def.stream_id())));
            self.tables.extend(table.map(|def| (name, def)));
        }
        for alias in change.aliases {
            let name = alias.name.to_ascii_lowercase();
            _ = if alias.targets.is_empty() {
                self.aliases.remove(&name)
            } else {
                self.aliases.insert(name, alias.into())
            };
        }
        for Entry { stream_id, name, group } in change.entries {
            let key = GroupKey::decode(&stream_id, &name)?;
            match group {
                Some(group) => self.groups.insert(key.clone(), Arc::new(group)),
                None => self.groups.remove(&key),
            };
            self.note(Changed::Group(key));
        }
        Ok(())
    }

    pub fn note(&mut self, changed: Changed) {
        self.version += 1;
        self.changes.push_back(changed);
        self.changes.drain(..self.changes.len().saturating_sub(CHANGES_KEPT));
    }

    pub fn changes_since(&self, version: u64) -> Vec<Changed> {
        match self.changes.len().checked_sub((self.version - version) as usize) {
            Some(first) if !self.changes.range(first..).any(|changed| matches!(changed, Changed::All)) => {
                self.changes.range(first..).cloned().collect()
            }
            _ => vec![Changed::All],
        }
    }

    pub fn snapshot(&self, shards: u32) -> Vec<u8> {
        let entries = self.groups.iter().map(|(key, group)| entry(key, Some(GroupDef::clone(group)))).collect();
        let streams = self.by_interest.iter().map(|(id, name)| stream_entry(*id, name, true)).collect();
        let tables = self
            .tables
            .values()
            .map(|def| TableEntry { name: def.name.clone(), table: Some(TableDef::clone(def)) })
            .collect();
        let aliases = self.aliases.values().map(|alias| Alias::clone(alias)).collect();
        Change { shards: Some(shards), entries, streams, tables, aliases }.encode_to_vec()
    }
}

fn entry(key: &GroupKey, group: Option<GroupDef>) -> Entry {
    Entry { stream_id: key.stream_id_bytes(), name: key.name.to_string(), group }
}

fn stream_entry(id: StreamId, name: &str, follows_interest: bool) -> StreamEntry {
    StreamEntry { stream_id: id.0.to_be_bytes().into(), follows_interest, name: name.into() }
}

/// With `None`, a group is deleted.
pub fn change_of_groups<'a>(groups: impl Iterator<Item = (&'a GroupKey, Option<&'a GroupDef>)>) -> Vec<u8> {
    let entries = groups.map(|(key, group)| entry(key, group.cloned())).collect();
    Change { entries, ..Change::default() }.encode_to_vec()
}

/// With `None`, it is deleted.
pub fn change_of_table(name: &str, table: Option<&TableDef>) -> Vec<u8> {
    Change { tables: vec![TableEntry { name: name.into(), table: table.cloned() }], ..Change::default() }
        .encode_to_vec()
}

pub fn change_of_alias(alias: &Alias) -> Vec<u8> {
    Change { aliases: vec![alias.clone()], ..Change::default() }.encode_to_vec()
}

pub fn change_of_interest(stream: &StreamInfo, follows: bool) -> Vec<u8> {
    Change { streams: vec![stream_entry(stream.id, &stream.name, follows)], ..Change::default() }.encode_to_vec()
}

#[test]
fn stored_bytes_are_pinned() {
    let (settings, dead_letter_streams) =
        (GroupSettings { attempts: Some(3), ..GroupSettings::default() }, vec!["d".into()]);
    let group =
        GroupDef { stored_id: 9, settings, paused: true, starts: vec![4], dead_letter_streams, stream: "s".into() };
    #[rustfmt::skip]
    let pinned = [
        8, 2,  18, 47,  10, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7,  18, 1, b'g',
        26, 24,  9, 9, 0, 0, 0, 0, 0, 0, 0,  18, 2, 16, 3,  24, 1,  34, 1, 4,  42, 1, b'd',  50, 1, b's',
        26, 23,  10, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7,  16, 1,  26, 1, b's',
    ];
    let mut content = Content::default();
    content.apply(&pinned).unwrap();
    assert_eq!(*content.groups[&GroupKey { stream_id: StreamId(7), name: "g".into() }], group);
    assert_eq!((&*content.by_interest[&StreamId(7)], content.snapshot(content.shards)), ("s", pinned.into()));
}

#[test]
fn a_table_s_stored_bytes_are_pinned() {
    let settings = TableSettings {
        segment_rows: Some(1),
        segment_bytes: Some(2),
        segment_age_ms: Some(3),
        max_age_ms: Some(4),
        staleness: Some("s".into()),
        on_loss: 2,
        replicas: Some(3),
        on_reject: 0,
    };
    let [name, stream, columns, key, version] = ["T", "s", "c", "k", "v"].map(String::from);
    let (primary_key, version_column, starts) = (vec![key], Some(version), vec![5]);
    let def = TableDef {
        stored_id: 9,
        name,
        stream,
        stream_id_bytes: vec![7],
        columns,
        is_upsert: true,
        primary_key,
        version_column,
        settings,
        paused: true,
        starts,
        seeks: 6,
        nulls: None,
    };
    #[rustfmt::skip]
    let pinned = [
        34, 58,  10, 1, b'T',  18, 53,  9, 9, 0, 0, 0, 0, 0, 0, 0,  18, 1, b'T',  26, 1, b's',  34, 1, 7,  42, 1, b'c',
        48, 1,  58, 1, b'k',  66, 1, b'v',  74, 15, 8, 1, 16, 2, 24, 3, 32, 4, 42, 1, b's', 48, 2, 56, 3,  80, 1,  90, 1, 5,
        96, 6,
    ];
    assert_eq!(change_of_table("T", Some(&def)), pinned);
    let of_level_2 = TableDef {
        settings: TableSettings { on_reject: 2, ..TableSettings::default() },
        nulls: Some(Nulls { markers: vec!["-".into()] }),
        ..TableDef::default()
    };
    assert_eq!(of_level_2.encode_to_vec(), [74, 2, 64, 2, 106, 3, 10, 1, b'-']);
    let targets = vec![weirgate_api::AliasTarget { table: "T".into(), percent: Some(100) }];
    assert_eq!(
        change_of_alias(&Alias { name: "a".into(), targets, ..Alias::default() }),
        [42, 10, 10, 1, b'a', 18, 5, 10, 1, b'T', 16, 100]
    );
}
