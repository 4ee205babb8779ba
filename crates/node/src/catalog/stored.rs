//! The catalog's commits, and functions that encode them.
//!
//! They are Protocol Buffers messages, so their tags must never be reused.

use prost::Message;
use weirgate_api::Alias;
use weirgate_log::{StreamId, StreamInfo};

use super::definitions::{GroupDef, GroupKey, TableDef};

/// This is the payload of one commit to the catalog.
#[derive(Clone, PartialEq, Message)]
pub struct Change {
    /// Only a snapshot has the number of shards, so this field also marks a commit that replaces all earlier ones.
    #[prost(uint32, optional, tag = "1")]
    pub shards: Option<u32>,
    /// These are the groups that the commit makes, changes or deletes.
    #[prost(message, repeated, tag = "2")]
    pub entries: Vec<GroupDefEntry>,
    #[prost(message, repeated, tag = "3")]
    pub streams: Vec<StreamEntry>,
    #[prost(message, repeated, tag = "4")]
    pub tables: Vec<TableDefEntry>,
    /// An alias that has no targets is deleted.
    #[prost(message, repeated, tag = "5")]
    pub aliases: Vec<Alias>,
}

/// This entry sets or deletes the definition of one group.
#[derive(Clone, PartialEq, Message)]
pub struct GroupDefEntry {
    #[prost(bytes, tag = "1")]
    pub stream_id: Vec<u8>,
    #[prost(string, tag = "2")]
    pub name: String,
    /// This is `None` if the group was deleted.
    #[prost(message, optional, tag = "3")]
    pub group: Option<GroupDef>,
}

impl GroupDefEntry {
    pub fn new(key: &GroupKey, group: Option<&GroupDef>) -> Self {
        Self { stream_id: key.stream_id_bytes(), name: key.name.to_string(), group: group.cloned() }
    }
}

/// This entry sets or deletes the definition of one table.
#[derive(Clone, PartialEq, Message)]
pub struct TableDefEntry {
    #[prost(string, tag = "1")]
    pub name: String,
    /// This is `None` if the table was deleted.
    #[prost(message, optional, tag = "2")]
    pub table: Option<TableDef>,
}

impl TableDefEntry {
    pub fn new(name: &str, table: Option<&TableDef>) -> Self {
        Self { name: name.into(), table: table.cloned() }
    }
}

/// This entry turns `--retention interest` on or off for one stream. The log itself keeps a stream's other settings.
#[derive(Clone, PartialEq, Message)]
pub struct StreamEntry {
    #[prost(bytes, tag = "1")]
    pub stream_id: Vec<u8>,
    #[prost(bool, tag = "2")]
    pub follows_interest: bool,
    #[prost(string, tag = "3")]
    pub name: String,
}

impl StreamEntry {
    pub fn new(id: StreamId, name: &str, follows_interest: bool) -> Self {
        Self { stream_id: id.0.to_be_bytes().into(), follows_interest, name: name.into() }
    }
}

/// Encodes a commit that sets the definitions of these groups. It deletes each group whose definition is `None`.
pub fn change_of_groups<'a>(groups: impl Iterator<Item = (&'a GroupKey, Option<&'a GroupDef>)>) -> Vec<u8> {
    let entries = groups.map(|(key, group)| GroupDefEntry::new(key, group)).collect();
    Change { entries, ..Change::default() }.encode_to_vec()
}

/// Encodes a commit that sets a table's definition, or deletes the table if `table` is `None`.
pub fn change_of_table(name: &str, table: Option<&TableDef>) -> Vec<u8> {
    Change { tables: vec![TableDefEntry::new(name, table)], ..Change::default() }.encode_to_vec()
}

/// Encodes a commit that sets an alias, or deletes the alias if it has no targets.
pub fn change_of_alias(alias: &Alias) -> Vec<u8> {
    Change { aliases: vec![alias.clone()], ..Change::default() }.encode_to_vec()
}

/// Encodes a commit that turns a stream's retention by interest on or off.
pub fn change_of_interest(stream: &StreamInfo, follows_interest: bool) -> Vec<u8> {
    let entry = StreamEntry::new(stream.id, &stream.name, follows_interest);
    Change { streams: vec![entry], ..Change::default() }.encode_to_vec()
}

#[test]
fn a_table_s_stored_bytes_are_pinned() {
    use weirgate_api::TableSettings;

    use super::definitions::{Nulls, TableDecoding};

    let settings = TableSettings {
        segment_rows: Some(1),
        segment_bytes: Some(2),
        segment_age_ms: Some(3),
        max_age_ms: Some(4),
        staleness: Some("s".into()),
        on_loss: 2,
        replicas: Some(3),
        on_reject: 0,
        evolve: None,
    };
    let def = TableDef {
        stored_id: 9,
        name: "T".into(),
        stream: "s".into(),
        stream_id_bytes: vec![7],
        columns: "c".into(),
        is_upsert: true,
        primary_key: vec!["k".into()],
        version_column: Some("v".into()),
        settings,
        paused: true,
        starts: vec![5],
        seeks: 6,
        ..TableDef::default()
    };
    #[rustfmt::skip]
    let pinned = [
        34, 58,  10, 1, b'T',  18, 53,  9, 9, 0, 0, 0, 0, 0, 0, 0,  18, 1, b'T',  26, 1, b's',  34, 1, 7,  42, 1, b'c',
        48, 1,  58, 1, b'k',  66, 1, b'v',  74, 15, 8, 1, 16, 2, 24, 3, 32, 4, 42, 1, b's', 48, 2, 56, 3,
        80, 1,  90, 1, 5,  96, 6,
    ];
    assert_eq!(change_of_table("T", Some(&def)), pinned);
    let of_level_2 = TableDef {
        settings: TableSettings { on_reject: 2, ..TableSettings::default() },
        nulls: Some(Nulls { markers: vec!["-".into()] }),
        ..TableDef::default()
    };
    assert_eq!(of_level_2.encode_to_vec(), [74, 2, 64, 2, 106, 3, 10, 1, b'-']);
    let schema_files = vec![weirgate_api::SchemaFile { name: "n".into(), text: "t".into() }];
    let chosen = weirgate_api::Decoding { schema_files, message: "m".into(), envelope: 3 };
    let decoding_and_changed = TableDef {
        settings: TableSettings { evolve: Some(true), ..TableSettings::default() },
        decoding: Some(TableDecoding {
            chosen,
            are_keys_framed: Some(false),
            uses_registry: true,
            uses_protobuf: true,
        }),
        column_changes: 4,
        first_columns: Some("c".into()),
        is_copy: true,
        ..TableDef::default()
    };
    #[rustfmt::skip]
    let pinned = [
        74, 2, 72, 1,  114, 21,  10, 13, 10, 6, 10, 1, b'n', 18, 1, b't', 18, 1, b'm', 24, 3,  16, 0,  24, 1,  32, 1,
        120, 4,  130, 1, 1, b'c',  136, 1, 1,
    ];
    assert_eq!(decoding_and_changed.encode_to_vec(), pinned);
    let targets = vec![weirgate_api::AliasTarget { table: "T".into(), percent: Some(100) }];
    assert_eq!(
        change_of_alias(&Alias { name: "a".into(), targets, ..Alias::default() }),
        [42, 10, 10, 1, b'a', 18, 5, 10, 1, b'T', 16, 100]
    );
}
