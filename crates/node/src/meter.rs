//! How fast a consumer has lately been finishing records, and how fast they have come.

use serde::{Deserialize, Serialize};
use weirgate_api::Pace;
use weirgate_dispatch::Millis;

/// A pace is measured over one to two of these.
const WINDOW: Millis = 5000;
const SHORTEST: Millis = 200;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Sample {
    at: Millis,
    done: u64,
    end: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Meter {
    older: Sample,
    newer: Sample,
    pub noted_at: Millis,
}

impl Meter {
    /// `done` offsets of `end` are finished.
    pub fn note(meter: &mut Option<Box<Self>>, now: Millis, (done, end): (u64, u64)) {
        let sample = Sample { at: now, done, end };
        match meter {
            Some(meter) if done >= meter.newer.done => {
                if now >= meter.newer.at + WINDOW && done > meter.newer.done {
                    (meter.older, meter.newer) = (meter.newer, sample);
                }
                meter.noted_at = now;
            }
            _ => *meter = Some(Box::new(Self { older: sample, newer: sample, noted_at: now })),
        }
    }

    pub fn pace(&self, now: Millis, (done, end): (u64, u64)) -> Option<Pace> {
        let millis = now.checked_sub(self.older.at).filter(|millis| *millis >= SHORTEST)? as f64;
        let (finished, written) = (done.saturating_sub(self.older.done), end.saturating_sub(self.older.end));
        let catch_up_ms = match (end.saturating_sub(done), finished.saturating_sub(written)) {
            (0, _) => Some(0),
            (_, 0) => None,
            (lag, gained) => Some((lag as f64 * millis / gained as f64) as u64),
        };
        Some(Pace { rate: 1000.0 * finished as f64 / millis, catch_up_ms })
    }
}

#[test]
fn catching_up_allows_for_new_records_and_forgets_the_past() {
    let (mut meter, mut done) = (None, 0);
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
