//! Reads a stream in order, outside any group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::OptionFuture;
use tonic::Streaming;
use weirgate_api::{Span, SubscribeRequest, SubscribeResponse, rest, text};
use weirgate_ids::Offset;

use crate::channel::{ended_early, explain};
use crate::checkpoints::Checkpoints;
use crate::client::retry_if_interrupted;
use crate::dial::{PAUSES_BEFORE_WARNING, RETRY_BACKOFF};
use crate::record::RecordBatch;
use crate::{Client, Cursor, Record, Result};
use weirgate_api::{Decoding, Error, Reason};

/// A builder for a [`Subscription`].
///
/// Get one from [`Client::subscribe`], chain any options, and finish with [`start`](Self::start). By default, the
/// subscription reads every partition from its start, and then keeps waiting for new records.
#[must_use]
pub struct Subscribe {
    client: Client,
    request: SubscribeRequest,
}

impl Subscribe {
    pub(crate) fn new(client: Client, stream: &str) -> Self {
        Self { client, request: SubscribeRequest { stream: stream.into(), ..SubscribeRequest::default() } }
    }

    /// Sets the position at which reading begins in each partition.
    ///
    /// | position | reading begins at |
    /// |---|---|
    /// | `start` (the default) | the oldest record that the partition still has |
    /// | `end` | the next record to be written |
    /// | `end-N` | N offsets before the end |
    /// | a number, such as `1500` | that offset; choose a [`partition`](Self::partition) if there are several |
    /// | `@2026-01-31T09:00:00Z` | the first record with that timestamp or a later one |
    /// | `@-2h` | the same, for the time two hours ago |
    /// | `kafka-group:NAME` | the offset that this Kafka consumer group has committed |
    ///
    /// With a [`cursor`](Self::cursor), the position applies only to partitions in which the cursor does not exist yet.
    pub fn from(mut self, position: &str) -> Self {
        self.request.from = position.into();
        self
    }

    /// Reads only this partition.
    pub fn partition(mut self, partition: u32) -> Self {
        self.request.partition = Some(partition);
        self
    }

    /// Reads only the records that have this key.
    pub fn key(mut self, key: impl Into<Bytes>) -> Self {
        self.request.key = Some(key.into());
        self
    }

    /// Resumes from the [`Cursor`] named `id`, and keeps moving that cursor past the records that are finished.
    ///
    /// In a partition where the cursor is missing, it is created at the position given to [`from`](Self::from).
    ///
    /// Records count as finished when you call [`Subscription::next`] again, or earlier if you call
    /// [`Subscription::finished`]. The cursor is moved in the background, so call [`Subscription::save`] before you
    /// stop.
    pub fn cursor(mut self, id: &str) -> Self {
        self.request.cursor = id.into();
        self
    }

    /// Gives the [cursor](Self::cursor) a time to live.
    ///
    /// The server deletes the cursor once it has been neither read from nor set for this long. Zero means that it never
    /// expires. By default, a cursor keeps the time to live that it has.
    pub fn cursor_ttl(mut self, ttl: Duration) -> Self {
        self.request.cursor_ttl_ms = Some(text::millis(ttl));
        self
    }

    /// Ends the subscription after the records that the stream holds when it starts, and does not wait for new ones.
    pub fn drain(mut self) -> Self {
        self.request.drain = true;
        self
    }

    /// Has the server turn the keys and values that have schemas into JSON text.
    #[doc(hidden)]
    pub fn decode(mut self, decoding: Decoding) -> Self {
        self.request.decoding = Some(decoding);
        self
    }

    /// Starts the subscription.
    ///
    /// It returns once the server has fixed the starting position. So even a subscription from `end` misses no record
    /// that is written after this has returned.
    ///
    /// # Errors
    ///
    /// Fails if the server cannot be reached, if the stream or the partition does not exist, or if the position is
    /// invalid.
    pub async fn start(self) -> Result<Subscription> {
        let stream = self.request.stream.as_str().into();
        let mut subscription = Subscription {
            client: self.client,
            request: self.request,
            stream,
            call: None,
            checkpoints: None,
            last_returned: None,
        };
        let asked_at = Instant::now();
        let opened = retry_if_interrupted(|| open_call(&subscription.client, subscription.request.clone())).await?;
        let made_cursor = opened.first_response.made_cursor;
        let ttl_ms = opened.first_response.cursor_ttl_ms;
        subscription.use_call(opened);
        if made_cursor {
            tracing::info!(
                "made cursor {} of stream {}, which was new or had expired",
                text::printable(subscription.request.cursor.as_bytes()),
                subscription.request.stream
            );
        }
        if !subscription.request.cursor.is_empty() {
            // The server sends 0 for a cursor that never expires.
            let ttl = (ttl_ms > 0).then_some(Duration::from_millis(ttl_ms));
            subscription.start_checkpoints(ttl, asked_at);
        }
        Ok(subscription)
    }
}

/// Reads a stream's records, in order within each partition.
///
/// Call [`next`](Self::next) in a loop. If the server goes away, the subscription waits for it, and then resumes where
/// it was. A subscription reads all the records itself. To share them among several readers, or to have failures
/// retried, use a [`Group`](crate::Group).
///
/// Created by [`Subscribe::start`].
pub struct Subscription {
    client: Client,
    /// The request that began the call. Its positions are kept up to date, so that sending it again resumes reading.
    request: SubscribeRequest,
    stream: Arc<str>,
    /// The open call, or `None` if a new one must be opened before the next read.
    call: Option<Streaming<SubscribeResponse>>,
    /// This moves the subscription's cursor, if it has one.
    checkpoints: Option<Checkpoints>,
    /// The position after the records that were returned last. They are finished once the caller asks for more.
    last_returned: Option<PartitionPosition>,
}

/// The next offset to read in one partition.
struct PartitionPosition {
    partition: u32,
    next_offset: Offset,
}

/// A `Subscribe` call that has just begun.
struct OpenedCall {
    responses: Streaming<SubscribeResponse>,
    /// The first response has no records. It says where reading starts, and describes the cursor.
    first_response: rest::SubscribeResponse,
}

impl Subscription {
    /// Waits for the next records. The list is never empty, and all its records are from one partition.
    ///
    /// Returns `None` only at the end of a [drain](Subscribe::drain).
    ///
    /// If the subscription has a [cursor](Subscribe::cursor), calling this method marks all the records that it
    /// returned before as finished. When it returns `None`, the cursor's last position is durable. If a seek moves the
    /// cursor forward meanwhile, the subscription skips ahead to follow it.
    ///
    /// # Errors
    ///
    /// A lost connection is no error: the method waits until the server is back. It fails with
    /// [`Reason::CursorMoved`](crate::Reason::CursorMoved) if the cursor has been moved back or deleted, and on any
    /// other error that will not [pass by itself](crate::Error::may_pass). At the end of a drain it also saves the
    /// cursor, and can fail as [`save`](Self::save) does.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel-safe. If you use it in `tokio::select!` and another branch wins, no records are lost.
    pub async fn next(&mut self) -> Result<Option<Vec<Record>>> {
        let mut backoff = RETRY_BACKOFF;
        loop {
            self.finish_returned_records();
            self.follow_seeks();
            match self.receive().await {
                Ok(Some(records)) if records.is_empty() => {}
                Ok(Some(records)) => return Ok(Some(records)),
                Ok(None) => {
                    self.save().await?;
                    return Ok(None);
                }
                Err(error) if error.may_pass() => {
                    if backoff.pauses_taken() == PAUSES_BEFORE_WARNING {
                        tracing::warn!("{error}. Trying again until it is back");
                    }
                    self.call = None;
                    backoff.wait_with_jitter().await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Marks `record`, and all the records before it in its partition, as finished.
    ///
    /// Use this to record progress part of the way through a list from [`next`](Self::next). It returns at once, and
    /// the cursor is moved in the background. If the subscription has no cursor, it does nothing.
    pub fn finished(&self, record: &Record) {
        if let Some(checkpoints) = &self.checkpoints {
            checkpoints.advance(record.partition(), record.offset() + 1);
        }
    }

    /// Waits until the cursor is durably past all the records that are finished.
    ///
    /// Call this before you drop the subscription, or some finished records may be read again next time. The records
    /// from the latest call of [`next`](Self::next) are included only if you have marked them as
    /// [`finished`](Self::finished). If the subscription has no cursor, this does nothing.
    ///
    /// # Errors
    ///
    /// Fails with [`Reason::CursorMoved`](crate::Reason::CursorMoved) if the cursor has been moved back or deleted, and
    /// with [`Reason::Interrupted`](crate::Reason::Interrupted) if the server does not confirm within 10 seconds.
    pub async fn save(&mut self) -> Result<()> {
        let Some(checkpoints) = &self.checkpoints else { return Ok(()) };
        checkpoints.flush().await
    }

    /// Returns the number of offsets that a drain has yet to read.
    #[doc(hidden)]
    pub fn remaining(&self) -> u64 {
        self.request.resume.iter().map(|span| span.end().saturating_sub(span.next)).sum()
    }

    /// Starts to move the cursor in the background. The server reported its present positions after `asked_at`.
    fn start_checkpoints(&mut self, ttl: Option<Duration>, asked_at: Instant) {
        let request = &self.request;
        let mut cursor = Cursor::new(self.client.clone(), &request.stream, &request.cursor, &request.stream_id);
        // A set creates the cursor again if it has expired, and the new cursor must have the same time to live.
        if let Some(ttl) = ttl {
            cursor = cursor.ttl(ttl);
        }
        let positions = request.resume.iter().map(|span| (span.partition, span.next)).collect();
        self.checkpoints = Some(Checkpoints::start(cursor, ttl, positions, asked_at));
    }

    /// Lets the cursor move past the records that were returned last.
    fn finish_returned_records(&mut self) {
        let Some(position) = self.last_returned.take() else { return };
        if let Some(checkpoints) = &self.checkpoints {
            checkpoints.advance(position.partition, position.next_offset);
        }
    }

    /// Skips ahead in each partition where a seek has moved the cursor past the records that have been read.
    fn follow_seeks(&mut self) {
        let Some(checkpoints) = &self.checkpoints else { return };
        let seeks = checkpoints.take_seeks();
        for span in &mut self.request.resume {
            let Some(&cursor_position) = seeks.get(&span.partition) else { continue };
            // A drain does not go past its end.
            let target = span.end.map_or(cursor_position, |end| end.min(cursor_position));
            if target > span.next {
                span.next = target;
                // The open call would go on from the old position, so it must be replaced.
                self.call = None;
            }
        }
    }

    /// Reads from `opened` from now on, and remembers its stream and positions so that a later call can resume it.
    fn use_call(&mut self, opened: OpenedCall) {
        self.request.stream_id = opened.first_response.stream_id;
        self.request.resume = opened.first_response.spans;
        self.call = Some(opened.responses);
    }

    /// Returns the records of the next response, or `None` at the end of a drain.
    ///
    /// The list may be empty. If no call is open, this only opens one, and returns an empty list.
    async fn receive(&mut self) -> Result<Option<Vec<Record>>> {
        let Some(call) = &mut self.call else {
            let opened = open_call(&self.client, self.request.clone()).await?;
            self.use_call(opened);
            return Ok(Some(Vec::new()));
        };
        let response = tokio::select! {
            biased;
            Some(error) = OptionFuture::from(self.checkpoints.as_ref().map(Checkpoints::failure)) => return Err(error),
            response = call.message() => response.map_err(explain)?,
        };
        let Some(response) = response else {
            let is_drained = self.request.drain && self.remaining() == 0;
            return if is_drained { Ok(None) } else { Err(ended_early()) };
        };
        let SubscribeResponse { records, rest: rest::SubscribeResponse { partition, next, decode_errors, .. } } =
            response;
        self.last_returned = Some(PartitionPosition { partition, next_offset: next });
        self.set_resume_position(partition, next);
        let batch = Arc::new(RecordBatch {
            stream: self.stream.clone(),
            partition,
            records,
            decode_errors,
            ..RecordBatch::default()
        });
        Ok(Some((0..batch.records.len()).map(|index| Record { batch: batch.clone(), index }).collect()))
    }

    /// Records where a new call must resume in `partition`, which may have been added since this call began.
    fn set_resume_position(&mut self, partition: u32, next: Offset) {
        let spans = &mut self.request.resume;
        match spans.binary_search_by_key(&partition, |span| span.partition) {
            Ok(index) => spans[index].next = next,
            Err(index) => spans.insert(index, Span { partition, next, end: None }),
        }
    }
}

/// Begins a `Subscribe` call, and waits for its first response.
async fn open_call(client: &Client, request: SubscribeRequest) -> Result<OpenedCall> {
    let decoding = request.decoding.clone();
    let mut responses = client.call(request, |request| async { client.streams().subscribe(request).await }).await?;
    let first = responses.message().await.map_err(explain)?.ok_or_else(ended_early)?;
    check_decodes(decoding.as_ref(), first.decodes)?;
    Ok(OpenedCall { responses, first_response: first.rest })
}

/// Fails if a call has asked for decoded records, and its first response shows that the server does not decode.
pub(crate) fn check_decodes(asked: Option<&Decoding>, decodes: bool) -> Result<()> {
    if asked.is_some() && !decodes {
        return Err(Error::new(Reason::UpgradeNeeded, "the server cannot decode records; upgrade it"));
    }
    Ok(())
}

impl Client {
    /// Returns a builder for reading `stream` in order, without sharing its records with other readers.
    ///
    /// Nothing happens until you call [`Subscribe::start`].
    pub fn subscribe(&self, stream: &str) -> Subscribe {
        Subscribe::new(self.clone(), stream)
    }
}
