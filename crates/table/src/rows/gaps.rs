//! Counts what a table lacks of the records before its position. Answers, `lag` and the metrics all take it from here.

use std::iter::Sum;

use weirgate_manifest::{Manifest, Segment};

use super::Partition;

/// What keeps some partitions from having a row for every record that they have passed.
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
    /// Gives the offsets that were never read.
    pub fn missing(&self) -> u64 {
        self.lost + self.skipped
    }

    fn of_segment(segment: &Segment) -> Self {
        match segment.is_skipped {
            true => Self { skipped: segment.end - segment.start, ..Self::default() },
            false => {
                Self { lost: segment.lost, skipped: 0, rejected: segment.rejects.saturating_sub(segment.dismissed) }
            }
        }
    }

    pub(super) fn of_manifest(manifest: &Manifest) -> Self {
        manifest.segments.iter().map(Self::of_segment).sum()
    }
}

impl Sum for Gaps {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |total, one| Self {
            lost: total.lost + one.lost,
            skipped: total.skipped + one.skipped,
            rejected: total.rejected + one.rejected,
        })
    }
}

impl Partition {
    pub(super) fn gaps(&self) -> Gaps {
        let rejected = self.unsealed.rejects_in(&Manifest::ALL).len() as u64;
        [self.stored_gaps, Gaps { lost: self.unsealed.lost_in(&Manifest::ALL), skipped: 0, rejected }].into_iter().sum()
    }
}
