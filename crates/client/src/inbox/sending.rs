//! Decides what the inbox sends to the server, and when.

use weirgate_api::seat_request::Message;
use weirgate_api::{ReadRequest, SeatRequest};

use super::forecast::WAIT_AFTER_GIVING_BACK_MS;
use super::seat::Seat;
use super::{Inbox, Millis, STALE_AFTER_MS};

/// The inbox looks for stale records and forgotten seats this often.
const CHECK_INTERVAL_MS: Millis = STALE_AFTER_MS / 4;
/// A request holds the messages of at most this many seats, so that it stays within the limit on a message's size.
const MAX_SEATS_PER_REQUEST: usize = 16;

impl Inbox {
    /// Returns the next request to send to the server. Call it until it returns `None`.
    pub fn poll_request(&mut self, now: Millis) -> Option<ReadRequest> {
        if now >= self.next_check_at {
            self.next_check_at = now + CHECK_INTERVAL_MS;
            self.give_back_stale_records(now);
            self.seats.retain(|_, seat| !seat.is_forgotten(now));
        }
        self.announce_solo_if_due();
        let seats = self.poll_seats(now);
        let wants_more = !self.is_closing && self.solo_queue.is_empty() && !self.is_solo_running;
        let credit = self.pace.adjust_credit(self.held_runs, self.waiting_bytes, wants_more);
        let has_news = credit.is_some() || !seats.is_empty();
        has_news.then_some(ReadRequest { join: None, credit, seats })
    }

    /// Returns the time at which to call [`Self::poll_request`] if nothing else happens, or `None` if there is no need.
    pub fn poll_deadline(&self) -> Option<Millis> {
        // The first solo record never becomes stale.
        let may_become_stale = !self.waiting.is_empty() || self.solo_queue.len() > 1;
        let check_at = may_become_stale.then_some(self.next_check_at);
        self.seats.values().filter_map(Seat::renewal_due_at).chain(check_at).min()
    }

    /// Gives back the records that have waited too long for a handler, so that another reader can run them.
    fn give_back_stale_records(&mut self, now: Millis) {
        let stale_after_ms = self.stale_after_ms;
        let is_stale = |since: Millis| now >= since.saturating_add(stale_after_ms);
        // If one waiting span is stale, the younger ones go back too. Otherwise they would run before it.
        let is_behind = self.waiting.values().any(|waiting| is_stale(waiting.since));
        let has_given_back = self.give_back(|_, since| since.is_some_and(|since| is_behind || is_stale(since)));
        if has_given_back {
            self.pace.forget_timings();
            self.expect(now, usize::MAX, WAIT_AFTER_GIVING_BACK_MS);
        }
    }

    /// Tells the server that the first solo record is about to start, once nothing else is running.
    fn announce_solo_if_due(&mut self) {
        if self.taken_records == 0
            && self.solo_announced_in.is_none()
            && let Some(solo) = self.solo_queue.front()
            && let Some(seat) = self.seats.get_mut(&solo.span.seat_key())
        {
            let sequence = seat.announce_solo(solo.span.first_offset());
            self.solo_announced_in = Some(sequence);
        }
    }

    /// Collects as many of the seats' messages as fit in one request, and removes each seat that sends its `Leave`.
    fn poll_seats(&mut self, now: Millis) -> Vec<SeatRequest> {
        let is_closing = self.is_closing;
        let mut requests = Vec::new();
        let mut is_full = false;
        self.seats.retain(|key, seat| {
            if is_full {
                return true;
            }
            let Some(message) = seat.poll_message(now, is_closing) else { return true };
            let is_leaving = matches!(message, Message::Leave(_));
            // A report that lists held records can be large, so nothing follows it in its request.
            let has_claims = matches!(&message, Message::Report(report) if !report.claims.is_empty());
            requests.push(SeatRequest { partition: key.partition, seat: key.id.0, message: Some(message) });
            is_full = has_claims || requests.len() >= MAX_SEATS_PER_REQUEST;
            !is_leaving
        });
        requests
    }
}
