use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::OptionFuture;
use tonic::Streaming;
use weirgate_api::{Span, SubscribeRequest, SubscribeResponse, rest, text};

use crate::channel::{ended_early, explain};
use crate::checkpoints::Checkpoints;
use crate::client::repeating;
use crate::dial::RETRY_BACKOFF;
use crate::record::Batch;
use crate::{Client, Cursor, Record, Result};

/// Says what to read. [`Subscribe::start`] begins.
#[must_use]
pub struct Subscribe {
    client: Client,
    request: SubscribeRequest,
}

impl Subscribe {
    pub(crate) fn new(client: Client, stream: &str) -> Self {
        Self { client, request: SubscribeRequest { stream: stream.into(), ..SubscribeRequest::default() } }
    }

    /// `start` (the default), `end`, `end-N`, an offset, `@2026-01-31T09:00:00Z`, `@-2h` or `kafka-group:NAME`.
    pub fn from(mut self, position: &str) -> Self {
        self.request.from = position.into();
        self
    }

    /// Only this partition.
    pub fn partition(mut self, partition: u32) -> Self {
        self.request.partition = Some(partition);
        self
    }

    /// Only records with this key.
    pub fn key(mut self, key: impl Into<Bytes>) -> Self {
        self.request.key = Some(key.into());
        self
    }

    /// Goes on from this cursor, and moves it past what is finished. Where it is missing, it is made at [`Self::from`].
    ///
    /// Records are finished when [`Subscription::next`] is called again, or [`Subscription::finished`] says so.
    pub fn cursor(mut self, id: &str) -> Self {
        self.request.cursor = id.into();
        self
    }

    /// The cursor is deleted once it has been neither read from nor set for this long. Zero is for ever.
    pub fn cursor_ttl(mut self, ttl: Duration) -> Self {
        self.request.cursor_ttl_ms = Some(text::millis(ttl));
        self
    }

    /// Ends after what the stream holds at the start, rather than following it.
    pub fn drain(mut self) -> Self {
        self.request.drain = true;
        self
    }

    /// Returns once the position is fixed, so a record written after that is not missed.
    pub async fn start(self) -> Result<Subscription> {
        let stream = self.request.stream.as_str().into();
        let mut subscription = Subscription {
            client: self.client,
            request: self.request,
            stream,
            call: None,
            checkpoints: None,
            given: None,
        };
        let asked_at = Instant::now();
        let (call, first) = repeating(|| open(&subscription.client, subscription.request.clone())).await?;
        let (made_cursor, ttl) =
            (first.made_cursor, Some(first.cursor_ttl_ms).filter(|ttl| *ttl > 0).map(Duration::from_millis));
        subscription.go_on_with(call, first);
        let SubscribeRequest { stream, cursor: id, stream_id, .. } = &subscription.request;
        if made_cursor {
            tracing::info!(
                "made cursor {} of stream {stream}, which was new or had expired",
                text::printable(id.as_bytes())
            );
        }
        if !id.is_empty() {
            let cursor = Cursor::new(subscription.client.clone(), stream, id, stream_id);
            // A set makes an expired cursor again, which must expire again too.
            let cursor = ttl.into_iter().fold(cursor, Cursor::ttl);
            let positions = subscription.request.resume.iter().map(|span| (span.partition, span.next)).collect();
            subscription.checkpoints = Some(Checkpoints::start(cursor, ttl, positions, asked_at));
        }
        Ok(subscription)
    }
}

/// Reads each partition in order. If the server goes away it waits, and goes on where it was.
pub struct Subscription {
    client: Client,
    /// Kept up to date, so that making it again resumes.
    request: SubscribeRequest,
    stream: Arc<str>,
    call: Option<Streaming<SubscribeResponse>>,
    checkpoints: Option<Checkpoints>,
    /// The partition of the last records given, and its position after them.
    given: Option<(u32, u64)>,
}

impl Subscription {
    /// The next records, all of one partition; or `None` when a drain has ended. Safe to cancel.
    ///
    /// With a cursor, this says that the earlier records are finished. When a drain ends, the cursor is durable.
    /// It follows a seek forward. If the cursor is moved back or deleted meanwhile, it fails with [`Reason::CursorMoved`].
    pub async fn next(&mut self) -> Result<Option<Vec<Record>>> {
        let mut backoff = RETRY_BACKOFF;
        loop {
            if let (Some(checkpoints), Some((partition, next))) = (&self.checkpoints, self.given.take()) {
                checkpoints.reach(partition, next);
            }
            self.follow_jumps();
            match self.receive().await {
                Ok(None) => return self.save().await.map(|()| None),
                Ok(Some(records)) if records.is_empty() => {}
                Err(error) if error.may_pass() => {
                    if backoff.pauses_taken() == 3 {
                        tracing::warn!("{error}. Trying again until it is back");
                    }
                    self.call = None;
                    backoff.wait_with_jitter().await;
                }
                result => return result,
            }
        }
    }

    /// Says that `record`, and all before it in its partition, are finished. The cursor follows in the background.
    pub fn finished(&self, record: &Record) {
        self.checkpoints.iter().for_each(|checkpoints| checkpoints.reach(record.partition(), record.offset() + 1));
    }

    /// Waits until the cursor is durably past all that is finished. Call it before you stop, or some may come again.
    pub async fn save(&mut self) -> Result<()> {
        OptionFuture::from(self.checkpoints.as_ref().map(Checkpoints::flush)).await.unwrap_or(Ok(()))
    }

    /// How many offsets are left of a drain.
    #[doc(hidden)]
    pub fn remaining(&self) -> u64 {
        self.request.resume.iter().map(|span| span.end().saturating_sub(span.next)).sum()
    }

    /// Goes on from where the cursor is, if a seek has moved it past what has been given.
    fn follow_jumps(&mut self) {
        let jumps = self.checkpoints.as_ref().map(Checkpoints::take_jumps).unwrap_or_default();
        for span in &mut self.request.resume {
            let target = jumps.get(&span.partition).map(|target| span.end.map_or(*target, |end| end.min(*target)));
            if let Some(target) = target.filter(|target| *target > span.next) {
                span.next = target;
                self.call = None;
            }
        }
    }

    fn go_on_with(&mut self, call: Streaming<SubscribeResponse>, first: rest::SubscribeResponse) {
        self.request.stream_id = first.stream_id;
        self.request.resume = first.spans;
        self.call = Some(call);
    }

    async fn receive(&mut self) -> Result<Option<Vec<Record>>> {
        let Some(call) = &mut self.call else {
            let (call, first) = open(&self.client, self.request.clone()).await?;
            self.go_on_with(call, first);
            return Ok(Some(Vec::new()));
        };
        let response = tokio::select! {
            biased;
            Some(error) = OptionFuture::from(self.checkpoints.as_ref().map(Checkpoints::failure)) => return Err(error),
            response = call.message() => response.map_err(explain)?,
        };
        let Some(SubscribeResponse { records, rest: rest::SubscribeResponse { partition, next, .. } }) = response
        else {
            return if self.request.drain && self.remaining() == 0 { Ok(None) } else { Err(ended_early()) };
        };
        self.given = Some((partition, next));
        let spans = &mut self.request.resume;
        match spans.binary_search_by_key(&partition, |span| span.partition) {
            Ok(at) => spans[at].next = next,
            Err(at) => spans.insert(at, Span { partition, next, end: None }),
        }
        let batch = Arc::new(Batch { stream: self.stream.clone(), partition, records, ..Batch::default() });
        Ok(Some((0..batch.records.len()).map(|index| Record { batch: batch.clone(), index }).collect()))
    }
}

/// Gives the call, and its first response.
async fn open(
    client: &Client,
    request: SubscribeRequest,
) -> Result<(Streaming<SubscribeResponse>, rest::SubscribeResponse)> {
    let mut call = client.call(request, |request| async { client.streams().subscribe(request).await }).await?;
    let first = call.message().await.map_err(explain)?.ok_or_else(ended_early)?;
    Ok((call, first.rest))
}

impl Client {
    /// Prepares to read a stream in order, by itself.
    pub fn subscribe(&self, stream: &str) -> Subscribe {
        Subscribe::new(self.clone(), stream)
    }
}
