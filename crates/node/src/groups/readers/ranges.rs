//! Fetches the ranges that owners grant to this node's reader, and passes their records on as its credit allows.
//!
//! A range is a grant of offsets that the owner has not read. So the records go from Kafka to the reader's own node,
//! and never through the owner.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, timeout_at};
use weirgate_api::{Error, Grant, NO_KEY_ID, SeatResponse, limits, seat_response};
use weirgate_dispatch::{Credit, RECORD_OVERHEAD, push_record};
use weirgate_log::READ_BYTES;
use weirgate_peers::{Loan, Offsets, Range, RangeReport, RelayRequest};
use weirgate_record::RecordRef;

use super::relay_out::Relays;
use super::{RESPONSE_BYTES, Session, rerouted};
use crate::error::Result;
use crate::shard::{CreditWaiter, Outgoing};

/// One range is fetched while the next is on its way.
const RANGES_AT_ONCE: u32 = 2;
/// Ranges grow until one takes the reader about this long, or has this many bytes.
const RANGE_TIME: Duration = Duration::from_millis(400);
const RANGE_BYTES: u64 = 16 << 20;
/// A range is at most so many times as long as the one before.
const MAX_GROWTH: f64 = 8.0;
/// What is left of a range goes back to its owner after the time that the owner has set, and after this at the latest.
const LONGEST_PATIENCE: Duration = Duration::from_secs(60);
/// If fewer offsets than this are left of a range, a read asks for fewer bytes.
const SHORT_RANGE: u64 = 64;

/// These are the ranges to fetch, each with the time when it came. The reader's credit bounds their number.
pub type RangeQueue = mpsc::UnboundedReceiver<(Range, Instant)>;

/// This passes the records of one range to the reader.
struct RangeFetcher<'a> {
    session: &'a Session,
    relays: &'a Relays,
    has_credit: Arc<Notify>,
    range: Range,
    /// The offsets that have not been passed on yet.
    rest: Offsets,
    granted_bytes: u64,
}

/// This says that the rest of a range is to go back to its owner, which knows what to do about the cause.
struct GiveBack;

/// Fetches ranges for as long as the call lasts. It returns only if a relay breaks.
pub async fn fetch_all(session: &Session, relays: &Relays, mut queue: RangeQueue) -> Error {
    let has_credit = Arc::new(Notify::new());
    session.add_credit(Loan { credit: None, ranges: RANGES_AT_ONCE, range_length: 1 }).await;
    while let Some((range, came_at)) = queue.recv().await {
        let began = Instant::now();
        let all = range.offsets.unwrap_or_default();
        let deadline = came_at + Duration::from_millis(range.patience_ms).min(LONGEST_PATIENCE);
        let has_credit = has_credit.clone();
        let mut fetcher = RangeFetcher { session, relays, has_credit, range, rest: all, granted_bytes: 0 };
        // However this ends, `fetcher.rest` has what was not passed on.
        let _ = timeout_at(deadline, fetcher.pass_on()).await;
        if fetcher.rest.from < all.end
            && let Err(error) = fetcher.report(Vec::new(), Some(fetcher.rest)).await
        {
            return error;
        }
        let range_length = next_length(fetcher.rest.from - all.from, began.elapsed(), fetcher.granted_bytes);
        session.add_credit(Loan { credit: None, ranges: 1, range_length }).await;
    }
    std::future::pending().await
}

/// Chooses the next range's length, from the time and the bytes that the last one took for so many offsets.
fn next_length(offsets: u64, time: Duration, bytes: u64) -> u64 {
    let growth_by_time = RANGE_TIME.div_duration_f64(time);
    let growth_by_bytes = RANGE_BYTES as f64 / bytes.max(1) as f64;
    let growth = growth_by_time.min(growth_by_bytes).min(MAX_GROWTH);
    ((offsets as f64 * growth) as u64).max(1)
}

/// Returns the stretches of `offsets` in which `records` has no record.
fn gaps(offsets: Offsets, records: &[RecordRef<'_>]) -> Vec<Offsets> {
    let mut gaps = Vec::new();
    let mut next = offsets.from;
    for offset in records.iter().map(|record| record.offset).chain([offsets.end]) {
        if next < offset {
            gaps.push(Offsets { from: next, end: offset });
        }
        next = offset + 1;
    }
    gaps
}

impl RangeFetcher<'_> {
    /// Reads the range and grants its records. It is cancel-safe.
    async fn pass_on(&mut self) -> Result<(), GiveBack> {
        let cache = &self.session.readers.log.cache;
        let partition = self.session.found.stream.partition(self.range.partition);
        while self.rest.from < self.rest.end {
            let from = self.rest.from;
            let max_bytes = if self.rest.end - from < SHORT_RANGE { READ_BYTES / 16 } else { READ_BYTES };
            let fetch = cache.read(&partition, from, max_bytes).await.map_err(|_| GiveBack)?;
            let end = self.rest.end.min(fetch.next);
            let records = Vec::from_iter(fetch.records(from).take_while(|record| record.offset < end));
            if end <= from || records.iter().any(|record| record.body.0.len() > limits::SENT_RECORD_BYTES) {
                return Err(GiveBack);
            }
            let gaps = gaps(Offsets { from, end }, &records);
            if !gaps.is_empty() {
                self.report(gaps, None).await.map_err(|_| GiveBack)?;
            }
            let mut records = records.into_iter();
            while !records.as_slice().is_empty() {
                self.grant_some(&mut records).await?;
            }
            self.rest.from = end;
        }
        Ok(())
    }

    fn is_paused(&self) -> bool {
        self.session.readers.catalog.group(&self.session.found.key).is_some_and(|def| def.paused)
    }

    /// Waits for credit, and grants as many of `records` as it allows. It is cancel-safe.
    async fn grant_some(&mut self, records: &mut std::vec::IntoIter<RecordRef<'_>>) -> Result<(), GiveBack> {
        let link = &self.session.link;
        let waiter = CreditWaiter::Task(self.has_credit.clone());
        let mut grant = Grant::default();
        let mut fill = |credit: Credit| {
            while (grant.records.len() as u64) < credit.runs
                && (grant.bytes as usize) < credit.bytes.min(RESPONSE_BYTES)
                && let Some(record) = records.next()
            {
                grant.bytes += (record.body.0.len() + RECORD_OVERHEAD) as u64;
                push_record(&mut grant.records, record);
            }
            Some(Credit { runs: grant.records.len() as u64, bytes: grant.bytes as usize, ..Credit::default() })
        };
        loop {
            if self.is_paused() {
                return Err(GiveBack);
            }
            if link.spend(&waiter, &mut fill) {
                break;
            }
            self.has_credit.notified().await;
        }
        grant.more = true;
        grant.key_ids = vec![NO_KEY_ID; grant.records.len()];
        if let Some(last) = grant.records.len().checked_sub(1) {
            self.rest.from = grant.records.offset(last) + 1;
        }
        self.granted_bytes += grant.bytes;
        let Range { partition, seat, epoch, .. } = self.range;
        let message = Some(seat_response::Message::Grant(grant));
        link.send(Outgoing::Response(SeatResponse { partition, seat, epoch, message }));
        Ok(())
    }

    /// Tells the range's owner of offsets that have no record, and of those that are given back.
    async fn report(&self, gaps: Vec<Offsets>, unused: Option<Offsets>) -> Result<()> {
        let report = RangeReport { partition: self.range.partition, seat: self.range.seat, gaps, unused };
        let Some(node) = self.session.other_owner_of(report.partition) else {
            self.session.readers.shards.send_range_report(&self.session.link, report).await;
            return Ok(());
        };
        let request = RelayRequest { reports: vec![report], ..RelayRequest::default() };
        self.relays[&node].send(request).await.map_err(|_| rerouted())
    }
}
