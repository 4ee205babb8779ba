use std::time::Duration;

use weirgate_api::{GroupSettings, OnFailure, OnLoss, Order};
use weirgate_journal::FeatureLevel;
use weirgate_tasks::Backoff;

use crate::Millis;

const LONGEST_BACKOFF: Millis = 300_000;

/// A group's settings, with every default filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub order: Order,
    /// 0 is unlimited.
    pub attempts: u32,
    pub backoff: Millis,
    pub lease: Millis,
    pub on_failure: OnFailure,
    pub on_loss: OnLoss,
    pub in_flight: u64,
    pub paused: bool,
    /// Whether readers' nodes can fetch for themselves, so that an unordered backlog goes out as ranges.
    pub has_ranges: bool,
    /// The level of the journal that the dispatcher commits to.
    pub level: FeatureLevel,
}

impl Settings {
    pub fn new(given: &GroupSettings, paused: bool) -> Self {
        let order = if given.order() == Order::Unspecified { Order::Key } else { given.order() };
        Self {
            order,
            attempts: given.attempts.unwrap_or(5),
            backoff: given.backoff_ms.unwrap_or(1000),
            lease: given.lease_ms.unwrap_or(30_000),
            on_failure: match (given.on_failure(), order) {
                (OnFailure::Unspecified, Order::None) => OnFailure::DeadLetter,
                (OnFailure::Unspecified, _) => OnFailure::Hold,
                (chosen, _) => chosen,
            },
            on_loss: if given.on_loss() == OnLoss::Stop { OnLoss::Stop } else { OnLoss::Continue },
            in_flight: given.partition_in_flight.unwrap_or(100_000),
            paused,
            has_ranges: false,
            level: FeatureLevel::LATEST,
        }
    }

    /// The wait after `failures` failed attempts, less up to a fifth at random.
    pub(crate) fn wait_after(&self, failures: u32, random: &mut fastrand::Rng) -> Millis {
        let longest = LONGEST_BACKOFF.max(self.backoff);
        let backoff = Backoff::new(Duration::from_millis(self.backoff), Duration::from_millis(longest));
        let wait = backoff.pause_after(failures.saturating_sub(1)).as_millis() as Millis;
        wait - random.u64(..=wait / 5)
    }
}

/// The memory that a dispatcher may use, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// For records that are read and not yet granted. A sweep may use as much again.
    pub records: usize,
    /// For keys that wait. At this, no new records are read.
    pub keys: usize,
    /// For the errors of records that wait. At this, a failed record's own error is not kept.
    pub errors: usize,
}
