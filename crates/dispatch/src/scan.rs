use crate::DeliveryState;
use crate::offsets::{self, Offsets};

/// The offsets that this owner has yet to read for the first time.
#[derive(Debug, Default)]
pub struct Scan {
    /// Those below the frontier: what the last owner had in memory.
    holes: Offsets,
    frontier: u64,
}

impl Scan {
    pub fn new(state: &DeliveryState) -> Self {
        let frontier = state.top();
        let holes = offsets::from_range(state.head.floor..frontier) - &*state.finished - &*state.parked;
        Self { holes, frontier }
    }

    pub fn position(&self) -> u64 {
        self.holes.min().unwrap_or(self.frontier)
    }

    pub fn frontier(&self) -> u64 {
        self.frontier
    }

    pub fn has_holes(&self) -> bool {
        !self.holes.is_empty()
    }

    #[inline]
    pub fn wants(&self, offset: u64) -> bool {
        offset >= self.frontier || self.holes.contains(offset)
    }

    pub fn count_below(&self, end: u64) -> u64 {
        self.holes.range_cardinality(..end) + end.saturating_sub(self.frontier)
    }

    /// Moves on to `end`, and gives the offsets that were wanted on the way.
    pub fn pass(&mut self, end: u64) -> Offsets {
        let passed = offsets::within(&self.holes, 0..end) | offsets::from_range(self.frontier..end.max(self.frontier));
        self.holes.remove_range(..end);
        self.frontier = self.frontier.max(end);
        passed
    }

    /// These need not be read, because a reader has them.
    pub fn skip(&mut self, offsets: &Offsets) {
        if let Some(last) = offsets.max().filter(|last| *last >= self.frontier) {
            self.holes.insert_range(self.frontier..last);
            self.frontier = last + 1;
        }
        self.holes -= offsets;
    }
}
