//! Reads, sets and deletes cursors.

use std::time::Duration;

use weirgate_api::{CursorName, SetCursorRequest, text};
use weirgate_ids::Offset;

use crate::{Client, Result};

/// A handle to a *cursor*: a named position in one partition, which the server stores.
///
/// The position is the next offset to read. A program that reads a stream in order stores its progress in a cursor, so
/// that it can resume there. [`Subscribe::cursor`](crate::Subscribe::cursor) does that for you, so you need this type
/// only to read, set or delete a cursor yourself.
///
/// Created by [`Client::cursor`].
#[derive(Clone)]
#[must_use]
pub struct Cursor {
    client: Client,
    /// The fields that all calls on this cursor share. Each set fills in the rest.
    request: SetCursorRequest,
}

impl Cursor {
    /// Unless `stream_id` is empty, a set fails if the stream has been deleted and created again.
    pub(crate) fn new(client: Client, stream: &str, id: &str, stream_id: &str) -> Self {
        let request = SetCursorRequest {
            stream: stream.into(),
            id: id.into(),
            stream_id: stream_id.into(),
            ..SetCursorRequest::default()
        };
        Self { client, request }
    }

    /// Chooses the partition. [`set`](Self::set) and [`get`](Self::get) need one if the stream has several.
    pub fn partition(mut self, partition: u32) -> Self {
        self.request.partition = Some(partition);
        self
    }

    /// Gives the cursor a time to live, which takes effect with the next [`set`](Self::set).
    ///
    /// The server deletes the cursor once it has not been set for this long. Zero means that it never expires. By
    /// default, a cursor keeps the time to live that it has.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.request.ttl_ms = Some(text::millis(ttl));
        self
    }

    /// Moves the cursor forward to `offset`, and creates the cursor if it is missing.
    ///
    /// Returns the cursor's position once that is durable. A cursor never moves back through this call: if it is
    /// already past `offset`, it stays there, and that later position is returned.
    ///
    /// # Errors
    ///
    /// Fails with [`Reason::InvalidCursorOffset`](crate::Reason::InvalidCursorOffset) if the cursor would be put
    /// outside its partition.
    pub async fn set(&self, offset: u64) -> Result<u64> {
        self.set_from(None, offset).await
    }

    /// Sets the cursor as [`Self::set`] does. If `last_seen` is given, and the cursor is now missing or before that
    /// position, it fails with `CursorMoved` instead.
    pub(crate) async fn set_from(&self, last_seen: Option<Offset>, offset: Offset) -> Result<Offset> {
        let client = &self.client;
        let request =
            SetCursorRequest { offset: offset.try_into().unwrap_or(i64::MAX), last_seen, ..self.request.clone() };
        let cursor =
            client.call_idempotent(request, |request| async { client.cursors().set_cursor(request).await }).await?;
        Ok(cursor.offset as Offset)
    }

    /// Returns the cursor's position, or `None` if there is no such cursor.
    pub async fn get(&self) -> Result<Option<u64>> {
        let client = &self.client;
        let cursor =
            client.call_idempotent(self.name(), |request| async { client.cursors().get_cursor(request).await }).await?;
        // The server answers with the offset -1 if there is no such cursor.
        Ok(cursor.offset.try_into().ok())
    }

    /// Deletes the cursor from the chosen [partition](Self::partition), or from every partition if none was chosen.
    ///
    /// It is no error if there is no such cursor.
    pub async fn delete(&self) -> Result<()> {
        let client = &self.client;
        client.call(self.name(), |request| async { client.cursors().delete_cursor(request).await }).await?;
        Ok(())
    }

    fn name(&self) -> CursorName {
        let SetCursorRequest { stream, id, partition, .. } = self.request.clone();
        CursorName { stream, id, partition }
    }
}

impl Client {
    /// Returns a handle with which to set, get or delete the cursor named `id` in `stream`.
    ///
    /// This does not call the server, and the cursor need not exist.
    pub fn cursor(&self, stream: &str, id: &str) -> Cursor {
        Cursor::new(self.clone(), stream, id, "")
    }
}
