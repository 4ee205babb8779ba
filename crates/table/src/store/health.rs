//! Logs when the store stops working, and when it works again.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::Result;

/// The store counts as down once this many calls in a row have failed. A single failure is left to its caller to
/// report.
const FAILURES_WHEN_DOWN: u64 = 3;

/// Counts the calls to the store that have failed since the last one that succeeded.
#[derive(Default)]
pub struct StoreHealth {
    failures: AtomicU64,
}

impl StoreHealth {
    /// Counts the result of one call, and logs a line if the store has just gone down or come back.
    pub fn note<T>(&self, result: &Result<T>) {
        match result {
            Ok(_) => {
                let failed_calls = self.failures.swap(0, Relaxed);
                if failed_calls >= FAILURES_WHEN_DOWN {
                    tracing::info!(failed_calls, "the store is back");
                }
            }
            Err(error) => {
                let failed_calls = self.failures.fetch_add(1, Relaxed) + 1;
                if failed_calls == FAILURES_WHEN_DOWN {
                    tracing::error!("the store is away: {error}");
                }
            }
        }
    }
}
