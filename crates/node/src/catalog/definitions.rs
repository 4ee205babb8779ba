//! The definitions of groups and tables, as the catalog stores them.
//!
//! They are Protocol Buffers messages, so their tags must never be reused.

use std::sync::Arc;

use prost::Message;
use serde::{Deserialize, Serialize};
use weirgate_api::{GroupSettings, TableSettings};
use weirgate_dispatch::Settings;
use weirgate_ids::{GroupId, TableId};
use weirgate_log::StreamId;

use crate::access::default_dead_letter;

/// Reads a stream's id from its stored form, which is 16 big-endian bytes.
pub fn decode_stream_id(bytes: &[u8]) -> Result<StreamId, String> {
    let bytes: [u8; 16] = bytes.try_into().map_err(|_| "a stream id is not 16 bytes long")?;
    Ok(StreamId(u128::from_be_bytes(bytes)))
}

/// A group is known by its stream and its name. Keys sort by stream first, so a stream's groups are next to each other.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupKey {
    pub stream_id: StreamId,
    pub name: Arc<str>,
}

impl GroupKey {
    /// Builds a key from the stream id and the group name of a stored message.
    pub fn decode(stream_id_bytes: &[u8], name: &str) -> Result<Self, String> {
        Ok(Self { stream_id: decode_stream_id(stream_id_bytes)?, name: name.into() })
    }

    /// Returns the stream's id in its stored form.
    pub fn stream_id_bytes(&self) -> Vec<u8> {
        self.stream_id.0.to_be_bytes().into()
    }
}

/// A group's definition holds its settings and where it started. The group's progress is kept in the shards.
#[derive(Clone, PartialEq, Message)]
pub struct GroupDef {
    /// The id tells this group from an earlier one of the same name, and is never 0. Read it through [`Self::id`].
    #[prost(fixed64, tag = "1")]
    pub stored_id: u64,
    /// Only the settings that a user has given are set. [`Self::resolved_settings`] fills in the defaults.
    #[prost(message, required, tag = "2")]
    pub settings: GroupSettings,
    #[prost(bool, tag = "3")]
    pub paused: bool,
    /// The group starts at these offsets in the partitions that existed when it was made, and at 0 in later ones.
    #[prost(uint64, repeated, tag = "4")]
    pub starts: Vec<u64>,
    /// These are the streams that the group has been set to write dead letters to. The last is the present one.
    #[prost(string, repeated, tag = "5")]
    pub dead_letter_streams: Vec<String>,
    /// This is the name of the group's stream. If that stream has been deleted, another may have the name now.
    #[prost(string, tag = "6")]
    pub stream: String,
    #[prost(enumeration = "KeyComparison", tag = "7")]
    pub key_comparison: i32,
}

/// Says when two records of a group have the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum KeyComparison {
    /// Their keys have the same bytes. This also holds for every group that was made below feature level 2.
    Bytes = 0,
    /// Their keys have the same bytes once a registry's frame or Kafka Connect's wrapper is taken off.
    WithoutSchema = 1,
    /// Their keys decode to the same value. Keys that cannot be decoded are compared without their frames.
    Decoded = 2,
}

impl GroupDef {
    pub fn id(&self) -> GroupId {
        GroupId(self.stored_id)
    }

    /// Returns the settings as a dispatcher takes them, with a default for each that the user has not given.
    pub fn resolved_settings(&self) -> Settings {
        Settings::new(&self.settings, self.paused)
    }

    /// Returns the Kafka consumer group that the floors of this group, whose name is `name`, are mirrored to.
    pub fn kafka_group(&self, cluster: &str, name: &str) -> String {
        self.settings.kafka_group.clone().unwrap_or_else(|| format!("{cluster}.{}.{name}", self.stream))
    }

    /// Works out from the settings which stream the dead letters of this group, whose name is `name`, should go to.
    ///
    /// Once the settings have been applied, [`Self::dead_letter_stream`] returns the same stream.
    pub fn configured_dead_letter_stream(&self, name: &str) -> String {
        self.settings.dead_letter.clone().unwrap_or_else(|| default_dead_letter(&self.stream, name))
    }

    /// Returns the stream that the group writes its dead letters to now.
    pub fn dead_letter_stream(&self) -> &str {
        self.dead_letter_streams.last().map_or("", String::as_str)
    }
}

/// A table's definition holds its columns and settings. The lists of its segments are kept in the shards.
#[derive(Clone, PartialEq, Message)]
pub struct TableDef {
    /// The id tells this table from an earlier one of the same name. Read it through [`Self::id`].
    #[prost(fixed64, tag = "1")]
    pub stored_id: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub stream: String,
    /// This is the id of the stream that the table reads. Read it through [`Self::stream_id`].
    #[prost(bytes, tag = "4")]
    pub stream_id_bytes: Vec<u8>,
    /// The columns are stored as text, in the form that `--columns` takes.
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
    /// The table began at these offsets, one for each partition that it has found so far.
    #[prost(uint64, repeated, tag = "11")]
    pub starts: Vec<u64>,
    /// This count goes up after each seek of the table. A replica that sees it go up serves again only once it has
    /// fetched its manifests anew.
    #[prost(uint64, tag = "12")]
    pub seeks: u64,
    /// This is `None` for a table that was made below feature level 2, which keeps the null markers of that level.
    #[prost(message, optional, tag = "13")]
    pub nulls: Option<Nulls>,
    /// This is `None` for a table that reads only plain JSON, as those do that were made below feature level 2.
    #[prost(message, optional, tag = "14")]
    pub decoding: Option<TableDecoding>,
    /// This count goes up whenever the way in which records become rows changes, except by new columns at the end.
    #[prost(uint32, tag = "15")]
    pub column_changes: u32,
    /// Once the type of a column has changed, this has the columns as they were before the first such change.
    #[prost(string, optional, tag = "16")]
    pub first_columns: Option<String>,
    /// Whether the table began with another's rows, so that `starts` may be before the start of the stream.
    #[prost(bool, tag = "17")]
    pub is_copy: bool,
}

impl TableDef {
    pub fn id(&self) -> TableId {
        TableId(self.stored_id)
    }

    pub fn stream_id(&self) -> StreamId {
        decode_stream_id(&self.stream_id_bytes).unwrap_or(StreamId(0))
    }
}

/// A table reads a CSV cell as null if the cell has one of these texts.
#[derive(Clone, PartialEq, Message)]
pub struct Nulls {
    /// The list is empty if the user chose no markers, and the table then has the usual ones.
    #[prost(string, repeated, tag = "1")]
    pub markers: Vec<String>,
}

/// Says how a table decodes its stream's records.
#[derive(Clone, PartialEq, Message)]
pub struct TableDecoding {
    /// This has the schema that the user gave, if any, and the envelope that was given or found.
    #[prost(message, required, tag = "1")]
    pub chosen: weirgate_api::Decoding,
    /// Whether a key that seems to have a registry's frame really has one. This is `None` if no sample has shown it.
    #[prost(bool, optional, tag = "2")]
    pub are_keys_framed: Option<bool>,
    /// Whether a registry has ever given the table a schema. A node with no registry then waits at a schema id that it
    /// does not know, and otherwise it rejects the record.
    #[prost(bool, tag = "3")]
    pub uses_registry: bool,
    /// Whether one of those schemas was Protobuf's. A key that a user types may then have zeros that its text lacks.
    #[prost(bool, tag = "4")]
    pub uses_protobuf: bool,
}
