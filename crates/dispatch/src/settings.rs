//! Defines what a dispatcher is configured with: its group's settings, and its share of the node's memory.

use std::time::Duration;

use weirgate_api::{GroupSettings, OnFailure, OnLoss, Order};
use weirgate_journal::FeatureLevel;
use weirgate_tasks::Backoff;

use crate::Millis;

const DEFAULT_ATTEMPTS: u32 = 5;
const DEFAULT_BACKOFF_MS: Millis = 1000;
const DEFAULT_LEASE_MS: Millis = 30_000;
const DEFAULT_IN_FLIGHT: u64 = 100_000;
/// The backoff stops doubling at this length, unless the group's first backoff is already longer.
const MAX_BACKOFF_MS: Millis = 300_000;

/// A group's settings, with every default filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub order: Order,
    /// How many attempts of a record may fail before `on_failure` applies. 0 means that there is no limit.
    pub attempts: u32,
    /// The wait after a record's first failure. It doubles with each further failure.
    pub backoff: Millis,
    /// How long a reader that has gone silent keeps its records.
    pub lease: Millis,
    pub on_failure: OnFailure,
    pub on_loss: OnLoss,
    /// The most records of the partition that readers may hold at once.
    pub in_flight: u64,
    pub paused: bool,
    /// Whether readers' nodes can fetch records for themselves, so that an unordered backlog can go out as ranges.
    pub has_ranges: bool,
    /// The feature level of the journal that the dispatcher commits to.
    pub level: FeatureLevel,
}

impl Settings {
    /// Fills in a default for each setting that the user has not given.
    pub fn new(given: &GroupSettings, paused: bool) -> Self {
        let order = if given.order() == Order::Unspecified { Order::Key } else { given.order() };
        let on_failure = match given.on_failure() {
            OnFailure::Unspecified if order == Order::None => OnFailure::DeadLetter,
            OnFailure::Unspecified => OnFailure::Hold,
            chosen => chosen,
        };
        Self {
            order,
            attempts: given.attempts.unwrap_or(DEFAULT_ATTEMPTS),
            backoff: given.backoff_ms.unwrap_or(DEFAULT_BACKOFF_MS),
            lease: given.lease_ms.unwrap_or(DEFAULT_LEASE_MS),
            on_failure,
            on_loss: if given.on_loss() == OnLoss::Stop { OnLoss::Stop } else { OnLoss::Continue },
            in_flight: given.partition_in_flight.unwrap_or(DEFAULT_IN_FLIGHT),
            paused,
            has_ranges: false,
            level: FeatureLevel::LATEST,
        }
    }

    /// Returns how long a record waits after it has failed `failures` times. Jitter takes off up to a fifth.
    pub(crate) fn backoff_after(&self, failures: u32, random: &mut fastrand::Rng) -> Millis {
        let longest_ms = MAX_BACKOFF_MS.max(self.backoff);
        let backoff = Backoff::new(Duration::from_millis(self.backoff), Duration::from_millis(longest_ms));
        let wait_ms = backoff.pause_after(failures.saturating_sub(1)).as_millis() as Millis;
        let jitter_ms = random.u64(..=wait_ms / 5);
        wait_ms - jitter_ms
    }
}

/// The memory that a dispatcher may use, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// The limit on records that have been read and not yet granted. A sweep may use as much again.
    pub records: usize,
    /// The limit on what is kept about keys that wait. Once it is reached, no new records are read.
    pub keys: usize,
    /// The limit on the error texts of failed records. Once it is reached, a failed record's own error is not kept.
    pub errors: usize,
}
