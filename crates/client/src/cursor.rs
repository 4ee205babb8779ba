use std::time::Duration;

use weirgate_api::{CursorName, SetCursorRequest, text};

use crate::{Client, Result};

/// A named position in one partition: the next offset to read. [`crate::Subscribe::cursor`] keeps one for you.
#[derive(Clone)]
#[must_use]
pub struct Cursor {
    client: Client,
    request: SetCursorRequest,
}

impl Cursor {
    pub(crate) fn new(client: Client, stream: &str, id: &str, stream_id: &str) -> Self {
        let (stream, id, stream_id) = (stream.into(), id.into(), stream_id.into());
        Self { client, request: SetCursorRequest { stream, id, stream_id, ..SetCursorRequest::default() } }
    }

    /// Needed if the stream has several.
    pub fn partition(mut self, partition: u32) -> Self {
        self.request.partition = Some(partition);
        self
    }

    /// From its next set on, the cursor is deleted once it has not been set for this long. Zero is for ever.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.request.ttl_ms = Some(text::millis(ttl));
        self
    }

    /// Makes it or moves it forward, and returns its value once that is durable. A lower offset changes nothing.
    pub async fn set(&self, offset: u64) -> Result<u64> {
        self.set_from(None, offset).await
    }

    /// It fails with `CursorMoved` if the cursor is now missing, or before `last_seen`.
    pub(crate) async fn set_from(&self, last_seen: Option<u64>, offset: u64) -> Result<u64> {
        let client = &self.client;
        let request =
            SetCursorRequest { offset: offset.try_into().unwrap_or(i64::MAX), last_seen, ..self.request.clone() };
        Ok(client.call_safely(request, |request| async { client.cursors().set_cursor(request).await }).await?.offset
            as u64)
    }

    /// `None` if there is no such cursor.
    pub async fn get(&self) -> Result<Option<u64>> {
        let client = &self.client;
        let cursor =
            client.call_safely(self.name(), |request| async { client.cursors().get_cursor(request).await }).await?;
        Ok(cursor.offset.try_into().ok())
    }

    /// In every partition, unless one was given.
    pub async fn delete(&self) -> Result<()> {
        let client = &self.client;
        client.call(self.name(), |request| async { client.cursors().delete_cursor(request).await }).await.map(drop)
    }

    fn name(&self) -> CursorName {
        let SetCursorRequest { stream, id, partition, .. } = self.request.clone();
        CursorName { stream, id, partition }
    }
}

impl Client {
    /// Names a cursor, to set, get or delete it.
    pub fn cursor(&self, stream: &str, id: &str) -> Cursor {
        Cursor::new(self.clone(), stream, id, "")
    }
}
