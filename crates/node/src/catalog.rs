//! Shard 0: which groups exist, their settings, and which streams are kept by interest.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::RwLock;
use prost::Message;
use tokio::sync::{Mutex, MutexGuard};
use weirgate_api::GroupSettings;
use weirgate_dispatch::Settings;
use weirgate_journal::{Journal, State};
use weirgate_log::{Log, PartitionId, StreamId, StreamInfo};

use crate::Result;
use crate::error::from_journal;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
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
    pub id: u64,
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
}

impl GroupDef {
    pub fn resolved(&self) -> Settings {
        Settings::new(&self.settings, self.paused)
    }

    pub fn dead_letter_stream(&self) -> &str {
        self.dead_letter_streams.last().map_or("", String::as_str)
    }
}

#[derive(Default)]
struct Content {
    shards: u32,
    groups: BTreeMap<GroupKey, Arc<GroupDef>>,
    by_interest: BTreeSet<StreamId>,
}

impl State for Content {
    fn apply(&mut self, payload: &[u8]) -> Result<(), String> {
        let change = Change::decode(payload).map_err(|error| error.to_string())?;
        if let Some(shards) = change.shards {
            *self = Self { shards, ..Self::default() };
        }
        for stream in change.streams {
            let id = stream_id(&stream.stream_id)?;
            _ = if stream.follows_interest { self.by_interest.insert(id) } else { self.by_interest.remove(&id) };
        }
        for Entry { stream_id, name, group } in change.entries {
            let key = GroupKey::decode(&stream_id, &name)?;
            match group {
                Some(group) => self.groups.insert(key, Arc::new(group)),
                None => self.groups.remove(&key),
            };
        }
        Ok(())
    }
}

fn entry(key: &GroupKey, group: Option<GroupDef>) -> Entry {
    Entry { stream_id: key.stream_id_bytes(), name: key.name.to_string(), group }
}

fn stream_entry(id: StreamId, follows_interest: bool) -> StreamEntry {
    StreamEntry { stream_id: id.0.to_be_bytes().into(), follows_interest }
}

pub struct Catalog {
    log: Arc<dyn Log>,
    partition: PartitionId,
    /// Only what has counted.
    content: RwLock<Content>,
    /// `None` after a failed commit, until it is claimed again.
    journal: Mutex<Option<Journal>>,
}

/// The right to change the catalog, and the streams that it speaks of. One call has it at a time.
pub struct Editor<'a> {
    catalog: &'a Catalog,
    journal: MutexGuard<'a, Option<Journal>>,
}

impl Catalog {
    pub async fn open(log: Arc<dyn Log>, journal: &StreamInfo) -> Result<Self> {
        let catalog =
            Self { log, partition: journal.partition(0), content: RwLock::default(), journal: Mutex::new(None) };
        let mut editor = catalog.edit().await?;
        if catalog.shards() == 0 {
            editor
                .commit(Change {
                    shards: Some(journal.layout.partitions.saturating_sub(1).max(1)),
                    ..Change::default()
                })
                .await?;
        }
        editor.tidy().await;
        drop(editor);
        Ok(catalog)
    }

    pub fn shards(&self) -> u32 {
        self.content.read().shards
    }

    pub fn group(&self, key: &GroupKey) -> Option<Arc<GroupDef>> {
        self.content.read().groups.get(key).cloned()
    }

    pub fn follows_interest(&self, stream: StreamId) -> bool {
        self.content.read().by_interest.contains(&stream)
    }

    pub fn group_count(&self) -> usize {
        self.content.read().groups.len()
    }

    pub fn groups_of(&self, stream_id: StreamId) -> Vec<GroupKey> {
        let content = self.content.read();
        let from_first = content.groups.range(GroupKey { stream_id, name: "".into() }..).map(|(key, _)| key);
        from_first.take_while(|key| key.stream_id == stream_id).cloned().collect()
    }

    pub async fn edit(&self) -> Result<Editor<'_>> {
        let mut journal = self.journal.lock().await;
        if journal.is_none() {
            let (claimed, content) =
                Journal::claim(self.log.clone(), self.partition.clone()).await.map_err(from_journal)?;
            (*journal, *self.content.write()) = (Some(claimed), content);
        }
        Ok(Editor { catalog: self, journal })
    }
}

impl Editor<'_> {
    /// Makes, changes or, with `None`, deletes a group.
    pub async fn put(&mut self, key: &GroupKey, group: Option<GroupDef>) -> Result<()> {
        self.commit(Change { entries: vec![entry(key, group)], ..Change::default() }).await?;
        self.tidy().await;
        Ok(())
    }

    pub async fn set_interest(&mut self, stream: StreamId, follows: bool) -> Result<()> {
        if follows != self.catalog.follows_interest(stream) {
            self.commit(Change { streams: vec![stream_entry(stream, follows)], ..Change::default() }).await?;
            self.tidy().await;
        }
        Ok(())
    }

    async fn commit(&mut self, change: Change) -> Result<()> {
        let payload = change.encode_to_vec();
        let mut journal = self.journal.take().ok_or_else(crate::error::interrupted)?;
        journal.commit(&payload);
        journal.flush().await.map_err(from_journal)?;
        *self.journal = Some(journal);
        self.catalog.content.write().apply(&payload).map_err(weirgate_api::Error::invalid)
    }

    async fn tidy(&mut self) {
        let Some(mut journal) = self.journal.take_if(|journal| journal.wants_snapshot()) else { return };
        let snapshot = {
            let content = self.catalog.content.read();
            let entries = content.groups.iter().map(|(key, group)| entry(key, Some(GroupDef::clone(group))));
            let streams = content.by_interest.iter().map(|id| stream_entry(*id, true)).collect();
            Change { shards: Some(content.shards), entries: entries.collect(), streams }
        };
        journal.begin_snapshot();
        journal.end_snapshot(&snapshot.encode_to_vec());
        *self.journal = journal.flush().await.ok().map(|()| journal);
    }
}

#[test]
fn stored_bytes_are_pinned() {
    let settings = GroupSettings { attempts: Some(3), ..GroupSettings::default() };
    let group = GroupDef { id: 9, settings, paused: true, starts: vec![4], dead_letter_streams: vec!["d".into()] };
    let key = GroupKey { stream_id: StreamId(7), name: "g".into() };
    #[rustfmt::skip]
    let pinned = [
        8, 2,  18, 44,  10, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7,  18, 1, b'g',
        26, 21,  9, 9, 0, 0, 0, 0, 0, 0, 0,  18, 2, 16, 3,  24, 1,  34, 1, 4,  42, 1, b'd',
        26, 20,  10, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7,  16, 1,
    ];
    let streams = vec![stream_entry(key.stream_id, true)];
    assert_eq!(
        Change { shards: Some(2), entries: vec![entry(&key, Some(group.clone()))], streams }.encode_to_vec(),
        pinned
    );
    let mut content = Content::default();
    content.apply(&pinned).unwrap();
    assert_eq!((content.shards, &*content.groups[&key], content.by_interest), (2, &group, [key.stream_id].into()));
}
