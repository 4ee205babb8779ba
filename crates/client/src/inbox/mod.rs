//! The reader's side of `Groups.Read`, with no I/O and no clock. Start at [`Inbox`].
//!
//! Invariant: every granted record waits here, or is in a [`Span`] that was taken, until it is settled once.

mod forecast;
mod pace;
mod seat;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use weirgate_api::seat_response::Message;
use weirgate_api::{Failure, Grant, ReadRequest, SeatRequest, SeatResponse, seat_request};

pub use self::forecast::Forecast;
use self::forecast::{Expectation, WHEN_GIVEN_BACK};
use self::pace::Pace;
use self::seat::{Seat, State};
use crate::Record;
use crate::record::Batch;

/// On the reader's own clock, which never goes back.
pub type Millis = u64;
/// A partition and a seat there.
type SeatId = (u32, u64);

/// A record that has not started after this long is given back, for a reader that is free.
const STALE_AFTER: Millis = 500;
/// A request is closed after this many seats' messages, so that it fits in a message.
const MESSAGES_IN_A_REQUEST: usize = 16;

/// Neighbouring records of one grant.
#[derive(Clone, Debug)]
pub struct Span {
    pub(crate) batch: Arc<Batch>,
    pub(crate) range: Range<usize>,
}

impl Span {
    pub fn first(&self) -> Option<Record> {
        (!self.range.is_empty()).then(|| Record { batch: self.batch.clone(), index: self.range.start })
    }

    /// When work on these must have stopped. It moves on as the lease is renewed.
    #[inline]
    pub fn deadline(&self) -> Millis {
        self.batch.permission.deadline.load(Relaxed)
    }

    /// Whether a seek or a pause has taken these back, so that none of them may start.
    #[inline]
    pub fn is_withdrawn(&self) -> bool {
        self.batch.number <= self.batch.permission.withdrawn_to.load(Relaxed)
    }

    pub fn split_first(&mut self) -> Self {
        self.split_before(self.range.start + 1)
    }

    /// Takes the first record and the rest of its run.
    pub fn split_run(&mut self) -> Self {
        self.split_before(self.batch.run_end(self.range.start))
    }

    fn split_before(&mut self, end: usize) -> Self {
        let range = self.range.start..end.min(self.range.end);
        self.range.start = range.end;
        Self { batch: self.batch.clone(), range }
    }

    fn seat(&self) -> SeatId {
        (self.batch.partition, self.batch.seat)
    }

    fn offset(&self) -> u64 {
        self.batch.records.offset(self.range.start)
    }

    fn runs(&self) -> usize {
        self.range.clone().filter(|index| self.batch.ends_run(*index)).count()
    }

    fn cost(&self) -> i64 {
        self.batch.record_cost * self.range.len() as i64
    }
}

/// What became of a span. Unless it was acked, the span must reach to the end of its run.
#[derive(Clone, Debug)]
pub enum RunOutcome {
    Acked,
    /// Its first record failed.
    Failed(Failure),
    /// Its first record was with a worker that died of it, or of another.
    Lost,
    Untried,
}

pub struct Inbox {
    stream: Arc<str>,
    seats: BTreeMap<SeatId, Seat>,
    /// By partition, rank, grant and first offset, with the time when each began to wait.
    waiting: BTreeMap<(u32, u64, u64, u64), (Span, Millis)>,
    waiting_bytes: i64,
    next_partition: u32,
    next_check_at: Millis,
    stale_after: Millis,
    /// Records that must run alone. While there are any, nothing else starts.
    loners: VecDeque<(Span, Millis)>,
    /// The batch that announced the first of them.
    announced_in: Option<u64>,
    loner_is_running: bool,
    /// Records that are taken and not settled, and runs that are granted and not settled.
    taken: usize,
    held_runs: usize,
    grants: u64,
    pace: Pace,
    expectation: Expectation,
    is_closing: bool,
}

impl Inbox {
    pub fn new(stream: &str, concurrency: usize) -> Self {
        Self {
            stream: stream.into(),
            seats: BTreeMap::new(),
            waiting: BTreeMap::new(),
            waiting_bytes: 0,
            next_partition: 0,
            next_check_at: 0,
            stale_after: STALE_AFTER,
            loners: VecDeque::new(),
            announced_in: None,
            loner_is_running: false,
            taken: 0,
            held_runs: 0,
            grants: 0,
            pace: Pace::new(concurrency),
            expectation: Expectation::default(),
            is_closing: false,
        }
    }

    /// A batch may take `wait` to fill.
    pub fn set_batch(&mut self, records: usize, wait: Millis) {
        (self.pace.batch, self.stale_after) = (records, STALE_AFTER.saturating_add(wait));
    }

    /// Says how many runs are held that take up no handler, so that others are asked for in their place.
    pub fn set_aside(&mut self, runs: usize) {
        self.pace.set_aside = runs;
    }

    pub fn handle_connected(&mut self) {
        self.pace.reconnected();
        for seat in self.seats.values_mut().filter(|seat| seat.state != State::Ended) {
            seat.state = State::Away { has_knocked: false };
        }
    }

    pub fn handle_response(&mut self, now: Millis, response: SeatResponse) {
        let SeatResponse { partition, seat: id, epoch, message: Some(message) } = response else { return };
        if let Message::Grant(grant) = message {
            return self.accept(now, (partition, id), epoch, grant);
        }
        let seat = self.seats.entry((partition, id));
        let seat = seat.or_insert_with(|| {
            Seat::new(
                now,
                if matches!(message, Message::Ended(_)) { State::Ended } else { State::Away { has_knocked: false } },
            )
        });
        match message {
            _ if epoch < seat.epoch || seat.state == State::Ended => {}
            Message::Recall(recall) => seat.recall(epoch, recall.applied),
            Message::Confirm(confirm) => {
                if !confirm.refused.is_empty() {
                    tracing::warn!(
                        "the server refused verdicts on offsets {:?} of partition {partition}",
                        confirm.refused
                    );
                }
                seat.confirm(&confirm);
            }
            Message::Ended(_) | Message::GiveBack(_) => {
                if matches!(message, Message::Ended(_)) {
                    seat.state = State::Ended;
                }
                seat.permission.withdrawn_to.store(self.grants, Relaxed);
                self.give_back(|span, _| span.seat() == (partition, id));
            }
            Message::Grant(_) => {}
        }
    }

    fn accept(&mut self, now: Millis, id: SeatId, epoch: u64, grant: Grant) {
        let Grant { records, rest: weirgate_api::rest::Grant { mut key_ids, notes, bytes, more } } = grant;
        key_ids.resize(records.len(), weirgate_api::NO_KEY_ID);
        // For a seat that it does not know, the reader holds nothing, and leaves.
        let seat = self.seats.entry(id).or_insert_with(|| Seat::new(now, State::Ended));
        self.grants += 1;
        // Retries are old, and must not go before the untried records that are here already.
        let has_retries = notes.iter().any(|note| note.attempt > 1);
        let least_rank = if has_retries { seat.highest_offset } else { 0 };
        seat.highest_offset = records.offsets(0..records.len()).fold(seat.highest_offset, u64::max);
        let batch = Arc::new(Batch {
            stream: self.stream.clone(),
            partition: id.0,
            seat: id.1,
            number: self.grants,
            record_cost: (bytes / records.len().max(1) as u64).min(u32::MAX.into()) as i64,
            permission: seat.permission.clone(),
            least_rank,
            records,
            key_ids,
            notes,
        });
        let mut span = Span { range: 0..batch.records.len(), batch: batch.clone() };
        let runs = span.runs();
        self.pace.granted(runs, span.range.len(), bytes);
        self.expectation.granted(now, runs, more);
        if seat.epoch != epoch || matches!(seat.state, State::Ended | State::Away { .. }) || span.range.is_empty() {
            return;
        }
        seat.hold(batch.clone());
        self.held_runs += runs;
        for note in batch.notes.iter().filter(|note| note.alone) {
            if span.range.contains(&(note.index as usize)) {
                self.enqueue(now, span.split_before(note.index as usize));
                self.loners.push_back((span.split_run(), now));
            }
        }
        self.enqueue(now, span);
        if self.is_closing {
            self.give_back(|_, _| true);
        }
    }

    fn enqueue(&mut self, since: Millis, span: Span) {
        if !span.range.is_empty() {
            self.waiting_bytes += span.cost();
            let rank = span.offset().max(span.batch.least_rank);
            self.waiting.insert((span.batch.partition, rank, span.batch.number, span.offset()), (span, since));
        }
    }

    /// Whether [`Self::take`] may have something to give.
    pub fn has_work(&self) -> bool {
        !self.loner_is_running && if self.loners.is_empty() { !self.waiting.is_empty() } else { self.taken == 0 }
    }

    /// Takes the oldest run of the next partition in turn; with `many`, as many runs as take a moment.
    pub fn take(&mut self, now: Millis, many: bool) -> Option<Span> {
        loop {
            let span = match self.loners.is_empty() {
                _ if self.loner_is_running => None,
                true => self.take_waiting(if many { self.pace.runs_for_a_job() } else { 1 }),
                false => self.take_loner(),
            }?;
            self.taken += span.range.len();
            if now < span.deadline() {
                return Some(span);
            }
            self.settle(span, RunOutcome::Untried);
        }
    }

    fn take_waiting(&mut self, runs: usize) -> Option<Span> {
        let next = self.waiting.range((self.next_partition, 0, 0, 0)..).chain(&self.waiting).next();
        let (mut rest, since) = next.map(|(place, _)| *place).and_then(|place| self.waiting.remove(&place))?;
        self.next_partition = rest.batch.partition.wrapping_add(1);
        self.waiting_bytes -= rest.cost();
        let last = rest.range.clone().filter(|index| rest.batch.ends_run(*index)).nth(runs - 1);
        let span = rest.split_before(last.map_or(usize::MAX, |last| last + 1));
        self.enqueue(since, rest);
        Some(span)
    }

    fn take_loner(&mut self) -> Option<Span> {
        let seat = self.seats.get(&self.loners.front()?.0.seat())?;
        self.announced_in.take_if(|sequence| seat.is_confirmed(*sequence))?;
        self.loner_is_running = true;
        self.loners.pop_front().map(|(span, _)| span)
    }

    /// Returns whole runs that were taken and not started, for another handler.
    pub fn untake(&mut self, now: Millis, span: Span) {
        if self.is_closing || self.loner_is_running || span.is_withdrawn() || !self.seats.contains_key(&span.seat()) {
            return self.settle(span, RunOutcome::Untried);
        }
        self.taken -= span.range.len();
        self.enqueue(now, span);
    }

    pub fn settle(&mut self, span: Span, outcome: RunOutcome) {
        if span.range.is_empty() {
            return;
        }
        self.taken -= span.range.len();
        self.held_runs -= span.runs();
        self.loner_is_running &= self.taken > 0;
        if let Some(seat) = self.seats.get_mut(&span.seat()) {
            seat.settle(&span.batch, span.range, outcome);
        }
    }

    pub fn timed(&mut self, records: usize, took: Duration) {
        self.pace.timed(records, took);
    }

    /// Whether verdicts can wait a moment for others, with no handler going short.
    pub fn can_gather(&self) -> bool {
        self.pace.is_stocked(self.held_runs) && !self.is_closing
    }

    /// Whether taking has freed credit that the server should hear of soon.
    pub fn has_credit_to_give(&self) -> bool {
        self.pace.is_short_of_bytes()
    }

    /// Gives back the unstarted records that `unwanted` picks, and says whether there were any.
    fn give_back(&mut self, unwanted: impl Fn(&Span, Option<Millis>) -> bool) -> bool {
        let stale = self.waiting.extract_if(.., |_, (span, since)| unwanted(span, Some(*since)));
        let mut spans: Vec<_> = stale.map(|(_, (span, _))| span).collect();
        self.waiting_bytes -= spans.iter().map(Span::cost).sum::<i64>();
        for (index, (span, since)) in std::mem::take(&mut self.loners).into_iter().enumerate() {
            // The first waits for others to finish, and would have to on any reader.
            if unwanted(&span, (index > 0).then_some(since)) {
                self.announced_in.take_if(|_| index == 0);
                spans.push(span);
            } else {
                self.loners.push_back((span, since));
            }
        }
        let any = !spans.is_empty();
        for span in spans {
            self.taken += span.range.len();
            self.settle(span, RunOutcome::Untried);
        }
        any
    }

    /// Takes no more. Once what was taken is settled and confirmed, it leaves its seats.
    pub fn close(&mut self) {
        self.is_closing = true;
        self.give_back(|_, _| true);
    }

    pub fn has_left(&self) -> bool {
        self.is_closing && self.seats.is_empty()
    }

    /// Whether every granted record has a confirmed verdict, or was given back.
    pub fn is_settled(&self) -> bool {
        self.seats.values().all(|seat| seat.is_settled() || seat.state == State::Ended && seat.open == 0)
    }

    /// What to send now. Call it until it gives `None`.
    pub fn poll_request(&mut self, now: Millis) -> Option<ReadRequest> {
        if now >= self.next_check_at {
            self.next_check_at = now + STALE_AFTER / 4;
            let stale_after = self.stale_after;
            let is_stale = |since: &Millis| now >= since.saturating_add(stale_after);
            // The younger ones go too, or they would run first.
            let is_behind = self.waiting.values().any(|(_, since)| is_stale(since));
            if self.give_back(|_, since| since.is_some_and(|since| is_behind || is_stale(&since))) {
                self.pace.fell_behind();
                self.expect(now, usize::MAX, WHEN_GIVEN_BACK);
            }
            self.seats.retain(|_, seat| !seat.is_forgotten(now));
        }
        if let Some((span, _)) = self.loners.front().filter(|_| self.taken == 0 && self.announced_in.is_none()) {
            self.announced_in = self.seats.get_mut(&span.seat()).map(|seat| seat.announce(span.offset()));
        }

        let (mut seats, mut is_full) = (Vec::new(), false);
        self.seats.retain(|&(partition, id), seat| {
            let message = if is_full { None } else { seat.poll_message(now, self.is_closing) };
            let stays = !matches!(message, Some(seat_request::Message::Leave(_)));
            is_full |= matches!(&message, Some(seat_request::Message::Report(report)) if !report.claims.is_empty());
            seats.extend(message.map(|message| SeatRequest { partition, seat: id, message: Some(message) }));
            is_full |= seats.len() >= MESSAGES_IN_A_REQUEST;
            stays
        });
        let wants_more = !self.is_closing && self.loners.is_empty() && !self.loner_is_running;
        let credit = self.pace.top_up(self.held_runs, self.waiting_bytes, wants_more);
        (credit.is_some() || !seats.is_empty()).then_some(ReadRequest { join: None, credit, seats })
    }

    /// When to call [`Self::poll_request`] if nothing else happens.
    pub fn poll_deadline(&self) -> Option<Millis> {
        let check = (!self.waiting.is_empty() || self.loners.len() > 1).then_some(self.next_check_at);
        self.seats.values().filter_map(Seat::renewal_due_at).chain(check).min()
    }
}
