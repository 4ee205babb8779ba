//! Reads a stream in order for one caller, at that caller's pace.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use weirgate_api::{Cursor, Error, Reason, Span, SubscribeRequest, SubscribeResponse, limits, rest, text};
use weirgate_dispatch::push_record;
use weirgate_log::{Bounds, PartitionId, READ_BYTES, StreamInfo, Watcher};
use weirgate_record::{Chunk, RecordRef};

use super::check_same;
use super::position::{self, Place};
use crate::cluster::each;
use crate::cursors::questions::{OfCursor, PutCursor};
use crate::{Core, Result, from_log};

/// How often it looks for new partitions.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Partitions that may have records to read.
#[derive(Default)]
struct Unread {
    partitions: Mutex<BTreeSet<u32>>,
    news: Notify,
}

struct Bell(Arc<Unread>, u32);

impl Watcher for Bell {
    fn moved(&self, _: u64) {
        self.0.partitions.lock().insert(self.1);
        self.0.news.notify_one();
    }
}

struct Subscription {
    core: Arc<Core>,
    request: SubscribeRequest,
    stream: StreamInfo,
    spans: BTreeMap<u32, Span>,
    unread: Arc<Unread>,
    bells: Vec<Arc<dyn Watcher>>,
    next_partition: u32,
    next_look_at: Instant,
}

pub async fn start(
    core: Arc<Core>,
    mut request: SubscribeRequest,
) -> Result<impl Stream<Item = Result<SubscribeResponse>>> {
    let (stream, spans, cursors) = core.unless_cut_off(Reason::Unavailable, open(&core, &mut request)).await?;
    let made_cursor = cursors.iter().any(|cursor| cursor.created);
    let cursor_ttl_ms = cursors.iter().filter_map(|cursor| cursor.ttl_ms).min().unwrap_or(0);
    // A task of its own, since a slow caller leaves the call unpolled.
    let renewing = (!request.cursor.is_empty())
        .then(|| AbortOnDropHandle::new(tokio::spawn(keep_alive(core.clone(), request.clone()))));
    let mut subscription = Subscription {
        core,
        request,
        stream,
        spans: BTreeMap::new(),
        unread: Arc::default(),
        bells: Vec::new(),
        next_partition: 0,
        next_look_at: Instant::now(),
    };
    spans.into_iter().try_for_each(|span| subscription.add(span))?;
    Ok(async_stream::try_stream! {
        let _for_as_long_as_the_call = renewing;
        let (stream_id, spans) = (subscription.stream.id.to_string(), subscription.spans.values().copied().collect());
        yield rest::SubscribeResponse { stream_id, spans, made_cursor, cursor_ttl_ms, ..Default::default() }.into();
        let core = subscription.core.clone();
        loop {
            let next = tokio::select! {
                next = subscription.next() => next,
                () = core.stopping.cancelled() => Err(crate::stopping()),
                error = core.cut_off() => Err(error),
            };
            let Some(response) = next? else { break };
            yield response;
        }
    })
}

/// Gives what there is to read, and the cursor in each partition, if the request has one.
async fn open(core: &Core, request: &mut SubscribeRequest) -> Result<(StreamInfo, Vec<Span>, Vec<Cursor>)> {
    let stream = core.fresh_stream(&request.stream).await?;
    if request.stream_id.is_empty() {
        let (spans, cursors) = first_spans(core, &stream, request).await?;
        return Ok((stream, spans, cursors));
    }
    check_same(&stream, &request.stream_id)?;
    let mut cursors = Vec::new();
    if !request.cursor.is_empty() {
        let partitions = each(position::partitions(&stream, request.partition)?);
        cursors = core.ask(&stream, OfCursor::Resume(request.cursor.clone()), partitions).await?;
    }
    Ok((stream, std::mem::take(&mut request.resume), cursors))
}

/// Keeps starting the cursor's time to live anew, if it has one.
async fn keep_alive(core: Arc<Core>, request: SubscribeRequest) {
    let renew = async || {
        let stream = core.stream(&request.stream).await?;
        let partitions = each(position::partitions(&stream, request.partition)?);
        let cursors = core.ask(&stream, OfCursor::Renew(request.cursor.clone()), partitions).await?;
        Ok::<_, Error>(cursors.iter().filter_map(|cursor| cursor.ttl_ms).min())
    };
    let mut ttl = request.cursor_ttl_ms.filter(|ttl| *ttl > 0);
    loop {
        ttl = renew().await.unwrap_or(Some(3000)).or(ttl);
        let Some(ttl) = ttl else { return };
        tokio::time::sleep(Duration::from_millis((ttl / 3).max(10))).await;
    }
}

async fn first_spans(core: &Core, stream: &StreamInfo, request: &SubscribeRequest) -> Result<(Vec<Span>, Vec<Cursor>)> {
    let span = |partition, next, bounds: Bounds| Span { partition, next, end: request.drain.then_some(bounds.end) };
    if request.cursor.is_empty() {
        let places = core.resolve(stream, request.partition, &request.from).await?;
        let spans = places.into_iter().map(|place| span(place.partition, place.offset, place.bounds));
        return Ok((spans.collect(), Vec::new()));
    }
    let placing =
        PutCursor { id: request.cursor.clone(), ttl: request.cursor_ttl_ms, only_if_missing: true, covers: 0 };
    let mut spans = Vec::new();
    let cursors = core.place_cursor(stream, request.partition, &request.from, placing).await?;
    for (cursor, Place { bounds, .. }) in cursors.iter().zip(core.resolve(stream, request.partition, "").await?) {
        let (partition, next) = (stream.partition(cursor.partition), cursor.offset as u64);
        if !(bounds.start..=bounds.end).contains(&next) {
            return Err(out_of_reach(&request.cursor, &partition, next, bounds));
        }
        spans.push(span(cursor.partition, next, bounds));
    }
    Ok((spans, cursors))
}

/// The log no longer has `next`. Only the bound that it is beyond is used.
pub fn out_of_reach(cursor: &str, partition: &PartitionId, next: u64, Bounds { start, end }: Bounds) -> Error {
    let cause = match start.saturating_sub(next) {
        0 => format!("{partition} has gone back to offset {end}, from {next} or more"),
        lost => format!(
            "retention overtook the reader: {partition} now starts at offset {start}, so {} were lost",
            text::count(lost, "offset")
        ),
    };
    let next_step = match cursor {
        "" => "read on with --from".into(),
        id => format!(
            "to go on: weirgate cursor seek {} {id} --to start --partition {}",
            partition.stream, partition.index
        ),
    };
    Error::new(Reason::OffsetOutOfRange, format!("{cause}; {next_step}"))
}

fn too_large(cursor: &str, partition: &PartitionId, record: RecordRef<'_>) -> Error {
    let [size, limit] = [record.body.0.len(), limits::SENT_RECORD_BYTES].map(|bytes| text::size(bytes as u64));
    let (offset, next, index) = (record.offset, record.offset + 1, partition.index);
    let next_step = match cursor {
        "" => format!("read on with --from {next} --partition {index}"),
        id => format!("to go on: weirgate cursor seek {} {id} --to {next} --partition {index}", partition.stream),
    };
    let message =
        format!("the record at offset {offset} of {partition} has {size}, over the limit of {limit}; {next_step}");
    Error::new(Reason::TooLarge, message)
}

impl Subscription {
    fn add(&mut self, span: Span) -> Result<()> {
        if self.spans.insert(span.partition, span).is_none() {
            let bell: Arc<dyn Watcher> = Arc::new(Bell(self.unread.clone(), span.partition));
            self.core.log().watch(&self.stream.partition(span.partition), Arc::downgrade(&bell)).map_err(from_log)?;
            bell.moved(0);
            self.bells.push(bell);
        }
        Ok(())
    }

    async fn look_for_partitions(&mut self) -> Result<()> {
        self.next_look_at = Instant::now() + LOOK_EVERY;
        let stream = self.core.stream(&self.request.stream).await?;
        check_same(&stream, &self.stream.id.to_string())?;
        if !self.request.drain
            && self.request.partition.is_none()
            && self.spans.len() < stream.layout.partitions as usize
        {
            let new: Vec<_> = (0..stream.layout.partitions).filter(|index| !self.spans.contains_key(index)).collect();
            new.into_iter().try_for_each(|partition| self.add(Span { partition, next: 0, end: None }))?;
        }
        Ok(())
    }

    fn next_in_turn(&mut self) -> Option<u32> {
        let mut unread = self.unread.partitions.lock();
        let partition = *unread.range(self.next_partition..).chain(&*unread).next()?;
        self.next_partition = partition + 1;
        unread.take(&partition)
    }

    async fn next(&mut self) -> Result<Option<SubscribeResponse>> {
        loop {
            if Instant::now() >= self.next_look_at {
                self.look_for_partitions().await?;
            }
            match self.next_in_turn() {
                Some(partition) => {
                    if let Some(response) = self.read(partition).await? {
                        return Ok(Some(response));
                    }
                }
                None if self.request.drain => return Ok(None),
                None => _ = timeout_at(self.next_look_at, self.unread.news.notified()).await,
            }
        }
    }

    async fn read(&mut self, partition: u32) -> Result<Option<SubscribeResponse>> {
        let Some(span) = self.spans.get_mut(&partition).filter(|span| span.end.is_none_or(|end| span.next < end))
        else {
            return Ok(None);
        };
        let (from, id) = (span.next, self.stream.partition(partition));
        let fetch = self.core.resources.cache.read_on(&id, from, READ_BYTES).await.map_err(|error| match error {
            weirgate_log::Error::Trimmed { start, .. } => {
                out_of_reach(&self.request.cursor, &id, from, Bounds { start, end: start })
            }
            weirgate_log::Error::PastEnd { end, .. } => {
                out_of_reach(&self.request.cursor, &id, from, Bounds { start: 0, end })
            }
            error => from_log(error),
        })?;
        let key = self.request.key.as_deref();
        let is_wanted = |record: &RecordRef<'_>| key.is_none_or(|_| record.body.key() == key);
        let oversized = fetch
            .records_larger_than(limits::SENT_RECORD_BYTES)
            .find(|record| record.offset >= from && is_wanted(record));
        span.next = oversized.map_or(fetch.next, |record| record.offset).min(span.end.unwrap_or(u64::MAX));
        let next = span.next;
        if let Some(record) = oversized.filter(|record| record.offset == from) {
            return Err(too_large(&self.request.cursor, &id, record));
        }
        if next == from {
            return Ok(None);
        }
        self.unread.partitions.lock().insert(partition);
        let mut response = SubscribeResponse::from(rest::SubscribeResponse { partition, next, ..Default::default() });
        if key.is_none() {
            response.records.reserve(fetch.chunks.iter().map(Chunk::size).sum::<usize>() * 9 / 8);
        }
        let wanted = fetch.records(from).filter(|record| record.offset < next && is_wanted(record));
        wanted.for_each(|record| push_record(&mut response.records, record));
        Ok(Some(response))
    }
}
