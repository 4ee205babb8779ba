//! Hands out an unordered backlog without reading it, as *ranges* of offsets that each reader's own node fetches.
//!
//! A seat holds the offsets of a range as it would any unordered records. The reader's node reports those that turn out
//! to have no record, and those that it did not pass on.

use weirgate_api::Order;
use weirgate_ids::SeatId;
use weirgate_peers::{self as peers, Range, RangeReport};

use super::Dispatcher;
use crate::offsets::{self, Offsets};
use crate::{Action, Link, Millis};

/// This many offsets before the partition's end are always read by the owner, and sent with their grants.
const OFFSETS_NEAR_END: u64 = 1000;
/// The reader's node gives back what it has not passed on after this long, or after a quarter of a lease if sooner.
const MAX_RANGE_WAIT_MS: Millis = 2000;

impl Dispatcher {
    /// Returns how many offsets could go out as ranges. Only offsets from the scan's frontier on can, because those
    /// have never been granted.
    pub(super) fn backlog_for_ranges(&self) -> u64 {
        let frontier = self.work.scan.frontier();
        // A range is not journaled, and has no notes that could tell the reader to run a suspect alone.
        let may_use_ranges = self.settings.has_ranges
            && self.settings.order == Order::None
            && !self.work.scan.has_holes()
            && self.records_left_to_journal == 0
            && self.state.suspected_twice.max().is_none_or(|suspect| suspect < frontier);
        if may_use_ranges { self.end().saturating_sub(frontier + OFFSETS_NEAR_END) } else { 0 }
    }

    /// Gives a seat a range of up to `max_length` offsets. Returns false if there is none to give.
    pub(super) fn send_range(&mut self, link: Link, id: SeatId, max_length: u64) -> bool {
        // One range takes at most half of a seat's equal share of the limit on records in flight.
        let share = self.settings.in_flight / (2 * self.seats.count() as u64);
        let length = max_length.min(self.backlog_for_ranges()).min(share.max(1)).min(self.room_in_flight());
        if length == 0 {
            return false;
        }
        let Some(seat) = self.seats.get_mut(id) else { return false };
        let from = self.work.scan.frontier();
        let end = from + length;
        let granted = self.work.scan.advance_to(end);
        seat.unordered |= granted;
        let range = Range {
            // The node fills this in. A dispatcher does not know the number of its partition.
            partition: 0,
            seat: id.0,
            epoch: self.epoch.0,
            offsets: Some(peers::Offsets { from, end }),
            patience_ms: MAX_RANGE_WAIT_MS.min(self.settings.lease / 4),
        };
        self.outbox.push(Action::Range(link, range));
        true
    }

    /// Takes the report of a reader's node on a range. Offsets with no record are finished, and those that the node did
    /// not pass on are taken back untried. Offsets that the seat does not hold are ignored.
    pub fn handle_range_report(&mut self, now: Millis, link: Link, report: RangeReport) {
        let end = self.end();
        let id = SeatId(report.seat);
        let Some(seat) = self.seats.get_mut(id).filter(|seat| seat.link == Some(link)) else { return };
        let held_within =
            |span: &peers::Offsets| offsets::within(&seat.unordered, span.from..span.end.min(end).max(span.from));
        let gaps = report.gaps.iter().fold(Offsets::new(), |gaps, gap| gaps | held_within(gap));
        let unused = report.unused.as_ref().map(held_within).unwrap_or_default();
        seat.unordered -= &gaps;
        self.finish(&gaps);
        self.take_back_untried(now, id, &unused);
    }
}
