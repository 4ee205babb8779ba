//! Hands out an unordered backlog without reading it. A seat holds its range as it would any records.

use weirgate_api::Order;
use weirgate_ids::SeatId;
use weirgate_peers::{self as peers, Range, RangeReport};

use super::Dispatcher;
use crate::offsets::{self, Offsets};
use crate::{Action, Link, Millis};

/// So many offsets before the end are always read by the owner, and sent with their grants.
const NEAR_END: u64 = 1000;
const LONGEST_PATIENCE: Millis = 2000;

impl Dispatcher {
    /// How many offsets could go out as ranges. Only those that have never been granted can.
    pub(super) fn backlog_for_ranges(&self) -> u64 {
        let (work, frontier) = (&self.work, self.work.scan.frontier());
        let may_use = self.settings.has_ranges
            && self.settings.order == Order::None
            && !work.scan.has_holes()
            && self.left_to_watch == 0
            && self.state.lost_twice.max() < Some(frontier);
        if may_use { self.end().saturating_sub(frontier + NEAR_END) } else { 0 }
    }

    /// False if there is none to give.
    pub(super) fn send_range(&mut self, link: Link, id: SeatId, wanted: u64) -> bool {
        let share = self.settings.in_flight / (2 * self.seats.all().count() as u64);
        let length = wanted.min(self.backlog_for_ranges()).min(share.max(1)).min(self.room_in_flight());
        let Some(seat) = self.seats.get_mut(id).filter(|_| length > 0) else { return false };
        let from = self.work.scan.frontier();
        seat.unordered |= self.work.scan.pass(from + length);
        let (offsets, patience_ms) =
            (Some(peers::Offsets { from, end: from + length }), LONGEST_PATIENCE.min(self.settings.lease / 4));
        self.outbox.ready.push_back(Action::Range(
            link,
            Range { partition: 0, seat: id.0, epoch: self.epoch.0, offsets, patience_ms },
        ));
        true
    }

    pub fn handle_range_report(&mut self, now: Millis, link: Link, report: RangeReport) {
        let end = self.end();
        let id = SeatId(report.seat);
        let Some(seat) = self.seats.get_mut(id).filter(|seat| seat.link == Some(link)) else { return };
        let within =
            |span: &peers::Offsets| offsets::within(&seat.unordered, span.from..span.end.min(end).max(span.from));
        let gaps = report.gaps.iter().fold(Offsets::new(), |gaps, gap| gaps | within(gap));
        let unused = report.unused.as_ref().map(within).unwrap_or_default();
        seat.unordered -= &gaps;
        self.finish(&gaps);
        self.take_untried(now, id, &unused);
    }
}
