//! Fetches the ranges that owners give this node's reader, and passes their records on as its credit allows.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, timeout_at};
use weirgate_api::{Error, Grant, NO_KEY_ID, SeatResponse, limits, seat_response};
use weirgate_dispatch::{Credit, RECORD_OVERHEAD, push_record};
use weirgate_log::READ_BYTES;
use weirgate_peers::{Loan, Offsets, Range, RangeReport, RelayRequest};
use weirgate_record::RecordRef;

use super::{RESPONSE_BYTES, Relays, Session, rerouted};
use crate::Result;
use crate::shard::{Outgoing, Taker};

/// One is fetched while the next is on its way.
const RANGES_AT_ONCE: u32 = 2;
/// Ranges grow until one takes the reader about this long, or has this many bytes.
const RANGE_TIME: Duration = Duration::from_millis(400);
const RANGE_BYTES: u64 = 16 << 20;

/// Each with the time when it came. There are no more than the reader has had credit for.
pub type ToFetch = mpsc::UnboundedReceiver<(Range, Instant)>;

struct Fetcher<'a> {
    session: &'a Session,
    relays: &'a Relays,
    has_credit: Arc<Notify>,
    range: Range,
    /// What is left of the range, and the bytes that it has had.
    rest: Offsets,
    bytes: u64,
}

pub async fn fetch_all(session: &Session, relays: &Relays, mut ranges: ToFetch) -> Error {
    let (Session { core, link, .. }, has_credit) = (session, Arc::new(Notify::new()));
    let mut loan = Loan { credit: None, ranges: RANGES_AT_ONCE, range_length: 1 };
    loop {
        core.shards.offer_credit(&link.group, link.add_credit(loan)).await;
        let Some((range, came_at)) = ranges.recv().await else { return std::future::pending().await };
        let (all, began) = (range.offsets.unwrap_or_default(), Instant::now());
        let mut fetcher = Fetcher { session, relays, has_credit: has_credit.clone(), range, rest: all, bytes: 0 };
        // A read that fails, or a record that is too large, is left to the owner, which knows what to do with it.
        let _ = timeout_at(came_at + Duration::from_millis(range.patience_ms.min(60_000)), fetcher.pass_on()).await;
        if fetcher.rest.from < all.end
            && let Err(error) = fetcher.report(Vec::new(), Some(fetcher.rest)).await
        {
            return error;
        }
        let done = (fetcher.rest.from - all.from) as f64;
        let growth =
            RANGE_TIME.div_duration_f64(began.elapsed()).min(RANGE_BYTES as f64 / fetcher.bytes.max(1) as f64).min(8.0);
        loan = Loan { credit: None, ranges: 1, range_length: ((done * growth) as u64).max(1) };
    }
}

impl Fetcher<'_> {
    async fn pass_on(&mut self) -> Option<()> {
        let (core, partition) = (&self.session.core, self.session.found.stream.partition(self.range.partition));
        while self.rest.from < self.rest.end {
            let Offsets { from, end } = self.rest;
            let max_bytes = if end - from < 64 { READ_BYTES / 16 } else { READ_BYTES };
            let fetch =
                core.resources.cache.read(&partition, from, max_bytes).await.ok().filter(|fetch| fetch.next > from)?;
            let end = end.min(fetch.next);
            let records = Vec::from_iter(fetch.records(from).take_while(|record| record.offset < end));
            if records.iter().any(|record| record.body.0.len() > limits::SENT_RECORD_BYTES) {
                return None;
            }
            let (ends, starts) = (
                [from].into_iter().chain(records.iter().map(|record| record.offset + 1)),
                records.iter().map(|record| record.offset).chain([end]),
            );
            let gaps: Vec<_> =
                ends.zip(starts).filter(|(from, end)| from < end).map(|(from, end)| Offsets { from, end }).collect();
            if !gaps.is_empty() {
                self.report(gaps, None).await.ok()?;
            }
            let mut records = records.into_iter();
            while !records.as_slice().is_empty() {
                self.grant(&mut records).await?;
            }
            self.rest.from = end;
        }
        Some(())
    }

    fn is_paused(&self) -> bool {
        self.session.core.catalog.group(&self.session.found.key).is_some_and(|def| def.paused)
    }

    /// Safe to cancel. `None` if the group has been paused.
    async fn grant(&mut self, records: &mut std::vec::IntoIter<RecordRef<'_>>) -> Option<()> {
        let (link, taker, mut grant) = (&self.session.link, Taker::Task(self.has_credit.clone()), Grant::default());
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
                return None;
            } else if link.spend(&taker, &mut fill) {
                break;
            }
            self.has_credit.notified().await;
        }
        let count = grant.records.len();
        (grant.key_ids, grant.more) = (vec![NO_KEY_ID; count], true);
        self.rest.from = count.checked_sub(1).map_or(self.rest.from, |last| grant.records.offset(last) + 1);
        self.bytes += grant.bytes;
        let Range { partition, seat, epoch, .. } = self.range;
        link.send(Outgoing::Response(SeatResponse {
            partition,
            seat,
            epoch,
            message: Some(seat_response::Message::Grant(grant)),
        }));
        Some(())
    }

    async fn report(&self, gaps: Vec<Offsets>, unused: Option<Offsets>) -> Result<()> {
        let report = RangeReport { partition: self.range.partition, seat: self.range.seat, gaps, unused };
        match self.session.other_owner_of(report.partition) {
            None => self.session.core.shards.report(&self.session.link, report).await,
            Some(node) => self.relays[&node]
                .send(RelayRequest { reports: vec![report], ..RelayRequest::default() })
                .await
                .map_err(|_| rerouted())?,
        }
        Ok(())
    }
}
