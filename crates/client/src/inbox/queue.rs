//! Hands waiting records to handlers, takes their outcomes, and gives back the records that will not run here.

use super::span::{RunOutcome, Span};
use super::{Inbox, Millis, QueuePosition, WaitingSpan};

impl Inbox {
    /// Adds `span` to the waiting records, as if it had waited from `since`. An empty span is ignored.
    pub(super) fn enqueue(&mut self, since: Millis, span: Span) {
        if span.range.is_empty() {
            return;
        }
        self.waiting_bytes += span.credit_bytes();
        let first_offset = span.first_offset();
        let position = QueuePosition {
            partition: span.batch.partition,
            rank: first_offset.max(span.batch.min_rank),
            grant_number: span.batch.grant_number,
            first_offset,
        };
        self.waiting.insert(position, WaitingSpan { span, since });
    }

    /// Returns true if [`Self::take`] may have something to return.
    pub fn has_work(&self) -> bool {
        if self.is_solo_running {
            false
        } else if self.solo_queue.is_empty() {
            !self.waiting.is_empty()
        } else {
            // A solo record is next, and it can start only when nothing else is running.
            self.taken_records == 0
        }
    }

    /// Takes the oldest run of the partition whose turn it is, or returns `None` if no record may start now.
    ///
    /// With `many`, it takes as many neighbouring runs as a handler is likely to finish in a moment. Records whose
    /// lease has ended are given back, and never returned.
    pub fn take(&mut self, now: Millis, many: bool) -> Option<Span> {
        loop {
            if self.is_solo_running {
                return None;
            }
            let span = if self.solo_queue.is_empty() {
                let max_runs = if many { self.pace.runs_per_job() } else { 1 };
                self.take_waiting(max_runs)?
            } else {
                self.take_solo()?
            };
            self.taken_records += span.range.len();
            if now < span.deadline() {
                return Some(span);
            }
            self.settle(span, RunOutcome::Untried);
        }
    }

    /// Takes up to `max_runs` runs from the first waiting span of the partition whose turn it is.
    fn take_waiting(&mut self, max_runs: usize) -> Option<Span> {
        let turn_starts_at = QueuePosition { partition: self.next_partition, ..QueuePosition::default() };
        // If no later partition has records, the turn wraps round to the first partition that has.
        let (&position, _) = self.waiting.range(turn_starts_at..).chain(&self.waiting).next()?;
        let WaitingSpan { span: mut rest, since } = self.waiting.remove(&position)?;
        self.next_partition = position.partition.wrapping_add(1);
        self.waiting_bytes -= rest.credit_bytes();
        let span = rest.split_runs(max_runs);
        self.enqueue(since, rest);
        Some(span)
    }

    /// Takes the first solo record, if the server has confirmed the announcement that it is about to start.
    fn take_solo(&mut self) -> Option<Span> {
        let seat_key = self.solo_queue.front()?.span.seat_key();
        let seat = self.seats.get(&seat_key)?;
        let announced_in = self.solo_announced_in?;
        if !seat.is_confirmed(announced_in) {
            return None;
        }
        self.solo_announced_in = None;
        self.is_solo_running = true;
        self.solo_queue.pop_front().map(|solo| solo.span)
    }

    /// Puts whole runs that were taken and not started back in the queue, for another handler.
    ///
    /// They are given back to the server instead if they can no longer wait here, or if they must run alone.
    pub fn requeue(&mut self, now: Millis, span: Span) {
        let must_give_back = self.is_closing
            || self.is_solo_running
            || span.is_withdrawn()
            || !self.seats.contains_key(&span.seat_key());
        if must_give_back {
            self.settle(span, RunOutcome::Untried);
        } else {
            self.taken_records -= span.range.len();
            self.enqueue(now, span);
        }
    }

    /// Records the outcome of a span that was taken. The verdicts go to the server in a later request.
    pub fn settle(&mut self, span: Span, outcome: RunOutcome) {
        if span.range.is_empty() {
            return;
        }
        self.taken_records -= span.range.len();
        self.held_runs -= span.run_count();
        if self.taken_records == 0 {
            self.is_solo_running = false;
        }
        if let Some(seat) = self.seats.get_mut(&span.seat_key()) {
            seat.settle(&span.batch, span.range, outcome);
        }
    }

    /// Gives every record that has not been taken back to the server, untried.
    pub(super) fn give_back_all(&mut self) {
        self.give_back(|_, _| true);
    }

    /// Gives the untaken spans that `is_unwanted` picks back to the server, untried. Returns true if it picked any.
    ///
    /// `is_unwanted` gets each span with the time since which that span has waited. For the first solo record the time
    /// is `None`, because that record waits for the others to finish, as it would have to on any reader.
    pub(super) fn give_back(&mut self, is_unwanted: impl Fn(&Span, Option<Millis>) -> bool) -> bool {
        let removed = self.waiting.extract_if(.., |_, waiting| is_unwanted(&waiting.span, Some(waiting.since)));
        let mut unwanted: Vec<Span> = removed.map(|(_, waiting)| waiting.span).collect();
        self.waiting_bytes -= unwanted.iter().map(Span::credit_bytes).sum::<i64>();

        for (index, solo) in std::mem::take(&mut self.solo_queue).into_iter().enumerate() {
            let is_first = index == 0;
            let waiting_since = if is_first { None } else { Some(solo.since) };
            if is_unwanted(&solo.span, waiting_since) {
                if is_first {
                    self.solo_announced_in = None;
                }
                unwanted.push(solo.span);
            } else {
                self.solo_queue.push_back(solo);
            }
        }

        let has_any = !unwanted.is_empty();
        for span in unwanted {
            // Only records that count as taken can be settled.
            self.taken_records += span.range.len();
            self.settle(span, RunOutcome::Untried);
        }
        has_any
    }
}
