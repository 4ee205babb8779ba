//! Counts the records before a table's position for which it has no row. Answers, `lag` and the metrics all take their
//! counts from here.

use std::iter::Sum;

use weirgate_manifest::{Manifest, Segment};

use super::PartitionRows;

/// Counts the offsets that one or more partitions have passed without getting a row, by the cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gaps {
    /// Offsets that the log removed before they were read, or whose damaged files were given up.
    pub lost: u64,
    /// Offsets that a seek passed over.
    pub skipped: u64,
    /// Records that did not fit, and have not been dismissed.
    pub rejected: u64,
}

impl Gaps {
    /// Returns the number of offsets of which the table has nothing, not even a reject.
    pub fn missing(&self) -> u64 {
        self.lost + self.skipped
    }

    fn of_segment(segment: &Segment) -> Self {
        if segment.is_skipped {
            Self { lost: 0, skipped: segment.end - segment.start, rejected: 0 }
        } else {
            Self { lost: segment.lost, skipped: 0, rejected: segment.rejects.saturating_sub(segment.dismissed) }
        }
    }

    pub(super) fn of_manifest(manifest: &Manifest) -> Self {
        manifest.segments.iter().map(Self::of_segment).sum()
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            lost: self.lost + other.lost,
            skipped: self.skipped + other.skipped,
            rejected: self.rejected + other.rejected,
        }
    }
}

impl Sum for Gaps {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Self::plus)
    }
}

impl PartitionRows {
    /// Returns the gaps in both the stored and the unsealed offsets.
    pub(super) fn gaps(&self) -> Gaps {
        let lost = self.unsealed.lost_in(&Manifest::ALL);
        let rejected = self.unsealed.rejects_in(&Manifest::ALL).len() as u64;
        self.stored_gaps.plus(Gaps { lost, skipped: 0, rejected })
    }
}
