//! What the catalog knows of streams.
//!
//! It stores only which streams have `--retention interest`, under which records are removed once every consumer has
//! finished them. It also keeps in memory each stream that this node has seen in the log, for the shards to look at.

use std::collections::BTreeSet;
use std::sync::Arc;

use weirgate_log::{StreamId, StreamInfo};

use super::content::{ChangedPart, Content};
use super::{Catalog, CommitKind, stored};
use crate::error::Result;

impl Content {
    /// Returns true if this node has seen `stream` before, with at least as many partitions as it has now.
    fn has_seen(&self, stream: &StreamInfo) -> bool {
        self.seen_streams.get(&stream.id).is_some_and(|seen| seen.layout.partitions >= stream.layout.partitions)
    }
}

impl Catalog {
    /// Turns a stream's retention by interest on or off. It commits nothing if the stream has that setting already.
    pub async fn set_interest(&self, stream: &StreamInfo, follows_interest: bool) -> Result<()> {
        let make_payload = |content: &Content| -> Result<Option<Vec<u8>>> {
            if content.interest_streams.contains_key(&stream.id) == follows_interest {
                return Ok(None);
            }
            Ok(Some(stored::change_of_interest(stream, follows_interest)))
        };
        self.commit(CommitKind::Change, make_payload).await?;
        Ok(())
    }

    /// Returns true if the stream has `--retention interest`.
    pub fn follows_interest(&self, stream: StreamId) -> bool {
        self.content.read().interest_streams.contains_key(&stream)
    }

    /// Notes a stream that this node has found in the log, and tells the shards if the stream is new or has grown.
    ///
    /// In that case it also returns the stream that had the same name before, if this node has seen one.
    pub fn note_stream(&self, stream: &StreamInfo) -> Option<StreamInfo> {
        if self.content.read().has_seen(stream) {
            return None;
        }
        let mut content = self.content.write();
        let earlier =
            content.seen_streams.values().find(|seen| seen.name == stream.name && seen.id != stream.id).cloned();
        // Another task may have noted the stream between the two locks.
        if !content.has_seen(stream) {
            content.seen_streams.insert(stream.id, stream.clone());
            content.note_change(ChangedPart::Stream(stream.id));
            self.version.send_replace(content.version);
        }
        earlier
    }

    /// Undoes [`Self::note_stream`] for a stream that has been deleted or replaced.
    pub fn forget_seen_stream(&self, stream: StreamId) {
        self.content.write().seen_streams.remove(&stream);
    }

    /// Returns a stream as [`Self::note_stream`] last noted it, or `None` if this node has not seen the stream.
    pub fn seen_stream(&self, stream: StreamId) -> Option<StreamInfo> {
        self.content.read().seen_streams.get(&stream).cloned()
    }

    pub fn seen_stream_ids(&self) -> Vec<StreamId> {
        self.content.read().seen_streams.keys().copied().collect()
    }

    /// Returns the names of the streams that have a group, a table, or retention by interest.
    pub fn streams_in_use(&self) -> BTreeSet<Arc<str>> {
        let content = self.content.read();
        content
            .groups
            .values()
            .map(|def| def.stream.as_str().into())
            .chain(content.tables.values().map(|def| def.stream.as_str().into()))
            .chain(content.interest_streams.values().cloned())
            .collect()
    }
}
