//! Says in the log when the store has gone away, and when it is back.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::Result;

/// The store counts as away once so many calls in a row have failed. Whoever made a single one reports that.
const FAILURES_WHEN_AWAY: u64 = 3;

/// This counts the calls that have failed since the last that did not.
#[derive(Default)]
pub struct StoreHealth {
    failures: AtomicU64,
}

impl StoreHealth {
    pub fn note<T>(&self, result: &Result<T>) {
        match result {
            Ok(_) => {
                let failed_calls = self.failures.swap(0, Relaxed);
                if failed_calls >= FAILURES_WHEN_AWAY {
                    tracing::info!(failed_calls, "the store is back");
                }
            }
            Err(error) => {
                let failed_calls = self.failures.fetch_add(1, Relaxed) + 1;
                if failed_calls == FAILURES_WHEN_AWAY {
                    tracing::error!("the store is away: {error}");
                }
            }
        }
    }
}
