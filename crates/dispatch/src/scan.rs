//! Tracks how far the scan has come. The scan is the read that takes in each offset for the first time.

use weirgate_ids::Offset;

use crate::DeliveryState;
use crate::offsets::{self, Offsets};

/// The offsets that this owner has yet to read for the first time: some holes, and everything from the frontier on.
#[derive(Debug, Default)]
pub struct Scan {
    /// Unread offsets below the frontier. They are records that an earlier owner had in memory, so they are neither
    /// finished nor parked.
    holes: Offsets,
    /// The offset after the highest one that the dispatcher knows anything about.
    frontier: Offset,
}

impl Scan {
    pub fn new(state: &DeliveryState) -> Self {
        let frontier = state.known_end();
        let holes = offsets::from_range(state.head.floor..frontier) - &*state.finished - &*state.parked;
        Self { holes, frontier }
    }

    /// Returns the lowest offset that has yet to be read, which is where the next scan starts.
    pub fn position(&self) -> Offset {
        self.holes.min().unwrap_or(self.frontier)
    }

    /// Returns the offset from which every record has yet to be read.
    pub fn frontier(&self) -> Offset {
        self.frontier
    }

    /// Returns true if some offset below the frontier has yet to be read.
    pub fn has_holes(&self) -> bool {
        !self.holes.is_empty()
    }

    /// Returns true if `offset` has yet to be read.
    #[inline]
    pub fn wants(&self, offset: Offset) -> bool {
        offset >= self.frontier || self.holes.contains(offset)
    }

    /// Returns how many offsets before `end` have yet to be read.
    pub fn count_below(&self, end: Offset) -> u64 {
        self.holes.range_cardinality(..end) + end.saturating_sub(self.frontier)
    }

    /// Marks all offsets before `end` as read, and returns those of them that had not been.
    pub fn advance_to(&mut self, end: Offset) -> Offsets {
        let new_frontier = self.frontier.max(end);
        let passed = offsets::within(&self.holes, 0..end) | offsets::from_range(self.frontier..new_frontier);
        self.holes.remove_range(..end);
        self.frontier = new_frontier;
        passed
    }

    /// Marks just `offsets` as read, because a reader already holds them or they are parked. If that moves the
    /// frontier, the other offsets that it passes become holes.
    pub fn skip(&mut self, offsets: &Offsets) {
        if let Some(last) = offsets.max()
            && last >= self.frontier
        {
            self.holes.insert_range(self.frontier..last);
            self.frontier = last + 1;
        }
        self.holes -= offsets;
    }
}
