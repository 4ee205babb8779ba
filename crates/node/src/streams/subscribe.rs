//! Reads a stream in order for one caller, at that caller's pace.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use weirgate_api::{Cursor, Error, Reason, Span, SubscribeRequest, SubscribeResponse, limits, rest, text};
use weirgate_dispatch::push_record;
use weirgate_formats::SchemaHeaders;
use weirgate_ids::Offset;
use weirgate_log::{Bounds, EndWatch, Fetch, NewEnds, PartitionId, READ_BYTES, StreamInfo};
use weirgate_record::{Chunk, RecordRef};

use super::Streams;
use crate::access::{Caller, Operation};
use crate::cursors::Placement;
use crate::decoding::{KeyHasher, RecordDecoder};
use crate::error::{Result, from_log, stopping};
use crate::node_log::position::out_of_reach;
use crate::node_log::{NodeLog, check_same_stream};
use crate::tasks;

const LOOK_FOR_PARTITIONS_EVERY: Duration = Duration::from_secs(1);
/// After a failure to renew a cursor, its time to live is taken to be this long.
const TTL_AFTER_FAILURE_MS: u64 = 3000;
const SHORTEST_RENEWAL_PAUSE: Duration = Duration::from_millis(10);
/// A response takes no further record once its decoded records have this many bytes.
const DECODED_RESPONSE_BYTES: usize = 4 << 20;

/// This is where a subscription begins.
struct Beginning {
    stream: StreamInfo,
    /// What there is to read in each partition.
    spans: Vec<Span>,
    /// Its cursor in each partition, if it has one.
    cursors: Vec<Cursor>,
}

/// This is one call that is under way. It reads its partitions in turn.
struct Subscription {
    log: Arc<NodeLog>,
    request: SubscribeRequest,
    /// This finds the request's key, and decodes the records if the request asks for that.
    decoder: RecordDecoder,
    stream: StreamInfo,
    spans: BTreeMap<u32, Span>,
    /// The partitions that may have records to read.
    unread: BTreeSet<u32>,
    new_ends: Arc<NewEnds<u32>>,
    end_watches: Vec<EndWatch>,
    next_partition: u32,
    next_look_at: Instant,
}

impl Streams {
    /// Serves one `Streams.Subscribe` call. Its first response has no records, and says where it begins.
    pub async fn subscribe(
        self: &Arc<Self>,
        caller: &Caller,
        request: SubscribeRequest,
    ) -> Result<impl Stream<Item = Result<SubscribeResponse>> + use<>> {
        caller.authorize(Operation::Subscribe, &request)?;
        let decoder = RecordDecoder::new(&request.decoding.clone().unwrap_or_default(), self.log.registry.clone())?;
        let Beginning { stream, spans, cursors } =
            self.log.contact.unless_cut_off(Reason::Unavailable, self.find_beginning(&request)).await?;
        // The cursor is renewed by a task of its own, since a slow caller leaves the call unpolled.
        let mut renewing = None;
        if !request.cursor.is_empty() {
            let task = tasks::spawn("renew a cursor", self.clone().keep_cursor_alive(request.clone()));
            renewing = Some(AbortOnDropHandle::new(task));
        }
        let mut subscription = Subscription::new(self.log.clone(), request, decoder, stream, spans)?;
        let first = rest::SubscribeResponse {
            stream_id: subscription.stream.id.to_string(),
            spans: subscription.spans.values().copied().collect(),
            decodes: subscription.request.decoding.is_some(),
            made_cursor: cursors.iter().any(|cursor| cursor.created),
            cursor_ttl_ms: shortest_ttl(&cursors).unwrap_or(0),
            ..Default::default()
        };
        let streams = self.clone();
        Ok(async_stream::try_stream! {
            let _for_as_long_as_the_call = renewing;
            yield first.into();
            loop {
                let next = tokio::select! {
                    next = subscription.next() => next,
                    () = streams.lifecycle.stopping.cancelled() => Err(stopping()),
                    error = streams.log.contact.cut_off() => Err(error),
                };
                let Some(response) = next? else { break };
                yield response;
            }
        })
    }

    async fn find_beginning(&self, request: &SubscribeRequest) -> Result<Beginning> {
        let stream = self.log.fresh_stream(&request.stream).await?;
        if !request.stream_id.is_empty() {
            self.resume(stream, request).await
        } else if request.cursor.is_empty() {
            self.begin_at_position(stream, request).await
        } else {
            self.begin_at_cursor(stream, request).await
        }
    }

    /// Goes on where an earlier call of the same reader was cut off.
    async fn resume(&self, stream: StreamInfo, request: &SubscribeRequest) -> Result<Beginning> {
        check_same_stream(&stream, &request.stream_id)?;
        let mut cursors = Vec::new();
        if !request.cursor.is_empty() {
            cursors = self.cursors.resume(&stream, request.partition, &request.cursor).await?;
        }
        Ok(Beginning { stream, spans: request.resume.clone(), cursors })
    }

    async fn begin_at_position(&self, stream: StreamInfo, request: &SubscribeRequest) -> Result<Beginning> {
        let mut spans = Vec::new();
        for position in self.log.resolve(&stream, request.partition, &request.from).await? {
            let end = request.drain.then_some(position.bounds.end);
            spans.push(Span { partition: position.partition, next: position.offset, end });
        }
        Ok(Beginning { stream, spans, cursors: Vec::new() })
    }

    /// Begins at the request's cursor, which is first made at the request's position if it does not exist.
    async fn begin_at_cursor(&self, stream: StreamInfo, request: &SubscribeRequest) -> Result<Beginning> {
        let placement = Placement { id: request.cursor.clone(), ttl_ms: request.cursor_ttl_ms, only_if_missing: true };
        let cursors = self.cursors.place(&stream, request.partition, &request.from, placement).await?;
        let starts = self.log.resolve(&stream, request.partition, "").await?;
        let mut spans = Vec::new();
        for (cursor, bounds) in cursors.iter().zip(starts.iter().map(|start| start.bounds)) {
            let next = cursor.offset as u64;
            if !(bounds.start..=bounds.end).contains(&next) {
                return Err(out_of_reach(&request.cursor, &stream.partition(cursor.partition), next, bounds));
            }
            spans.push(Span { partition: cursor.partition, next, end: request.drain.then_some(bounds.end) });
        }
        Ok(Beginning { stream, spans, cursors })
    }

    /// Keeps starting the cursor's time to live anew, if it has one.
    async fn keep_cursor_alive(self: Arc<Self>, request: SubscribeRequest) {
        let mut ttl = request.cursor_ttl_ms.filter(|ttl| *ttl > 0);
        loop {
            ttl = match self.renew_cursor(&request).await {
                Ok(cursors) => shortest_ttl(&cursors).or(ttl),
                Err(_) => Some(TTL_AFTER_FAILURE_MS),
            };
            let Some(ttl) = ttl else { return };
            tokio::time::sleep(Duration::from_millis(ttl / 3).max(SHORTEST_RENEWAL_PAUSE)).await;
        }
    }

    async fn renew_cursor(&self, request: &SubscribeRequest) -> Result<Vec<Cursor>> {
        let stream = self.log.stream(&request.stream).await?;
        self.cursors.renew(&stream, request.partition, &request.cursor).await
    }
}

fn shortest_ttl(cursors: &[Cursor]) -> Option<u64> {
    cursors.iter().filter_map(|cursor| cursor.ttl_ms).min()
}

fn too_large(cursor: &str, partition: &PartitionId, record: RecordRef<'_>) -> Error {
    let size = text::size(record.body.0.len() as u64);
    let limit = text::size(limits::SENT_RECORD_BYTES as u64);
    let offset = record.offset;
    let next = offset + 1;
    let PartitionId { stream, index, .. } = partition;
    let next_step = if cursor.is_empty() {
        format!("read on with --from {next} --partition {index}")
    } else {
        format!("to go on: weirgate cursor seek {stream} {cursor} --to {next} --partition {index}")
    };
    let message =
        format!("the record at offset {offset} of {partition} has {size}, over the limit of {limit}; {next_step}");
    Error::new(Reason::TooLarge, message)
}

impl Subscription {
    fn new(
        log: Arc<NodeLog>,
        request: SubscribeRequest,
        decoder: RecordDecoder,
        stream: StreamInfo,
        spans: Vec<Span>,
    ) -> Result<Self> {
        let mut subscription = Self {
            log,
            request,
            decoder,
            stream,
            spans: BTreeMap::new(),
            unread: BTreeSet::new(),
            new_ends: Arc::default(),
            end_watches: Vec::new(),
            next_partition: 0,
            next_look_at: Instant::now(),
        };
        for span in spans {
            subscription.add(span)?;
        }
        Ok(subscription)
    }

    fn add(&mut self, span: Span) -> Result<()> {
        let is_new = self.spans.insert(span.partition, span).is_none();
        if is_new {
            let partition = self.stream.partition(span.partition);
            let watch = self.new_ends.watch(&*self.log.engine, &partition, span.partition).map_err(from_log)?;
            self.end_watches.push(watch);
            self.unread.insert(span.partition);
        }
        Ok(())
    }

    /// Checks that the stream is still the same one, and takes up any partitions that it has gained.
    async fn look_for_partitions(&mut self) -> Result<()> {
        self.next_look_at = Instant::now() + LOOK_FOR_PARTITIONS_EVERY;
        let stream = self.log.stream(&self.request.stream).await?;
        check_same_stream(&stream, &self.stream.id.to_string())?;
        let follows_whole_stream = !self.request.drain && self.request.partition.is_none();
        if follows_whole_stream && self.spans.len() < stream.layout.partitions as usize {
            for partition in 0..stream.layout.partitions {
                if !self.spans.contains_key(&partition) {
                    self.add(Span { partition, next: 0, end: None })?;
                }
            }
        }
        Ok(())
    }

    /// Takes the next partition that may have records to read, going round them in order.
    fn take_next_in_turn(&mut self) -> Option<u32> {
        self.unread.extend(self.new_ends.take().into_keys());
        let partition = *self.unread.range(self.next_partition..).chain(&self.unread).next()?;
        self.next_partition = partition + 1;
        self.unread.take(&partition)
    }

    /// Waits for the next records. It returns `None` once a drain has read them all.
    async fn next(&mut self) -> Result<Option<SubscribeResponse>> {
        loop {
            if Instant::now() >= self.next_look_at {
                self.look_for_partitions().await?;
            }
            if let Some(partition) = self.take_next_in_turn() {
                if let Some(response) = self.read(partition).await? {
                    return Ok(Some(response));
                }
            } else if self.request.drain {
                return Ok(None);
            } else {
                let _ = timeout_at(self.next_look_at, self.new_ends.changed()).await;
            }
        }
    }

    async fn fetch(&self, partition: &PartitionId, from: Offset) -> Result<Fetch> {
        let cursor = &self.request.cursor;
        self.log.cache.read_and_prefetch(partition, from, READ_BYTES).await.map_err(|error| match error {
            weirgate_log::Error::Trimmed { start, .. } => {
                out_of_reach(cursor, partition, from, Bounds { start, end: start })
            }
            weirgate_log::Error::PastEnd { end, .. } => out_of_reach(cursor, partition, from, Bounds { start: 0, end }),
            error => from_log(error),
        })
    }

    /// Reads on in one partition. It returns `None` if that has nothing more for now.
    async fn read(&mut self, partition: u32) -> Result<Option<SubscribeResponse>> {
        let Some(&span) = self.spans.get(&partition) else { return Ok(None) };
        let from = span.next;
        let end = span.end.unwrap_or(u64::MAX);
        if from >= end {
            return Ok(None);
        }
        let partition_id = self.stream.partition(partition);
        let fetch = self.fetch(&partition_id, from).await?;
        let mut key = None;
        if let Some(typed) = &self.request.key {
            key = Some(self.decoder.read_typed_key(typed).await?);
            self.decoder.load(KeyHasher::ids_in(fetch.records(from))).await?;
        }
        let decoder = &mut self.decoder;
        let mut is_wanted = |record: &RecordRef<'_>| {
            key.as_ref()
                .is_none_or(|key| decoder.key_matches(key, record.body.key(), SchemaHeaders::of(record.body).key))
        };

        // The records before one that is too large are sent first, and the call then fails at that one.
        let mut next = fetch.next.min(end);
        let mut oversized = fetch.records_larger_than(limits::SENT_RECORD_BYTES);
        if let Some(record) = oversized.find(|record| record.offset >= from && is_wanted(record)) {
            if record.offset == from {
                return Err(too_large(&self.request.cursor, &partition_id, record));
            }
            next = next.min(record.offset);
        }
        if next == from {
            return Ok(None);
        }

        let mut response = SubscribeResponse::from(rest::SubscribeResponse { partition, next, ..Default::default() });
        if key.is_none() {
            let chunk_bytes: usize = fetch.chunks.iter().map(Chunk::size).sum();
            // An eighth is added, because records can take more room in a response than in a chunk.
            response.records.reserve(chunk_bytes * 9 / 8);
        }
        let wanted = fetch.records(from).filter(|record| record.offset < next && is_wanted(record));
        // Every record passes here, and `for_each` goes through nested iterators faster than a `for` loop does.
        wanted.for_each(|record| push_record(&mut response.records, record));
        drop(oversized);
        if self.request.decoding.is_some() {
            self.decode(&mut response).await?;
        }
        self.spans.insert(partition, Span { next: response.next, ..span });
        self.unread.insert(partition);
        Ok(Some(response))
    }

    /// Decodes a response's records. If they grow too large, it leaves the last of them for the next response.
    async fn decode(&mut self, response: &mut SubscribeResponse) -> Result<()> {
        let encoded = std::mem::take(&mut response.records);
        self.decoder.load_for(&encoded).await?;
        for record in encoded.iter() {
            if response.records.bytes() >= DECODED_RESPONSE_BYTES {
                response.next = record.offset;
                break;
            }
            self.decoder.decode(&record, &mut response.records, &mut response.rest.decode_errors);
        }
        Ok(())
    }
}
