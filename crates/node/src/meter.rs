//! Measures how fast a consumer has lately been finishing records, and how soon it will catch up at that pace.
//!
//! A cursor's meter goes between nodes as JSON, so the fields here keep their names.

use serde::{Deserialize, Serialize};
use weirgate_api::Pace;
use weirgate_dispatch::Millis;
use weirgate_ids::Offset;

/// Samples are at least this far apart. So the pace of a busy consumer is measured over one to two such windows.
const WINDOW_MS: Millis = 5000;
/// No pace is reported for a shorter time than this, which would say too little.
const SHORTEST_MEASUREMENT_MS: Millis = 200;

/// A sample says that at the time `at`, the consumer had finished `done` offsets of a partition that ended at `end`.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Sample {
    at: Millis,
    done: u64,
    end: Offset,
}

/// A meter keeps two samples of one consumer's progress in one partition. The pace is measured from the older one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Meter {
    older: Sample,
    newer: Sample,
    /// This is the time of the last call of [`Self::note`], whether or not that took a sample.
    pub noted_at: Millis,
}

impl Meter {
    /// Notes that the consumer has finished `done` offsets of a partition that ends at `end`.
    ///
    /// It starts a new meter if there is none, or if the consumer has gone back behind the last sample.
    pub fn note(meter: &mut Option<Box<Self>>, now: Millis, (done, end): (u64, Offset)) {
        let sample = Sample { at: now, done, end };
        match meter {
            Some(meter) if done >= meter.newer.done => {
                let is_window_over = now >= meter.newer.at + WINDOW_MS;
                let has_advanced = done > meter.newer.done;
                if is_window_over && has_advanced {
                    meter.older = meter.newer;
                    meter.newer = sample;
                }
                meter.noted_at = now;
            }
            _ => *meter = Some(Box::new(Self { older: sample, newer: sample, noted_at: now })),
        }
    }

    /// Returns the pace of a consumer that has now finished `done` offsets of a partition that ends at `end`, or `None`
    /// if the meter has only just started.
    ///
    /// The pace has no time to catch up if the consumer is behind, and records arrive at least as fast as it finishes
    /// them.
    pub fn pace(&self, now: Millis, (done, end): (u64, Offset)) -> Option<Pace> {
        let elapsed_ms = now.checked_sub(self.older.at).filter(|elapsed| *elapsed >= SHORTEST_MEASUREMENT_MS)? as f64;
        let finished = done.saturating_sub(self.older.done);
        let written = end.saturating_sub(self.older.end);
        let lag = end.saturating_sub(done);
        let gained = finished.saturating_sub(written);
        let catch_up_ms = if lag == 0 {
            Some(0)
        } else if gained == 0 {
            None
        } else {
            Some((lag as f64 * elapsed_ms / gained as f64) as u64)
        };
        Some(Pace { rate: 1000.0 * finished as f64 / elapsed_ms, catch_up_ms })
    }
}

#[test]
fn catching_up_allows_for_new_records_and_forgets_the_past() {
    let mut meter = None;
    let mut done = 0;
    let mut run = |seconds: std::ops::RangeInclusive<u64>, rate| {
        for second in seconds.clone() {
            done += rate;
            Meter::note(&mut meter, 1000 * second, (done, 10_000 + 50 * second));
        }
        meter.as_ref().unwrap().pace(1000 * seconds.end(), (done, 10_000 + 50 * seconds.end())).unwrap()
    };
    assert_eq!(run(1..=20, 40), Pace { rate: 40.0, catch_up_ms: None });
    assert_eq!(run(21..=40, 150), Pace { rate: 150.0, catch_up_ms: Some(82_000) });
}
