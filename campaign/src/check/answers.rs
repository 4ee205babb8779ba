//! An answer has each record up to its mark once, and is as fresh as was asked and as it says.

use std::collections::BTreeSet;

use super::log::Log;
use super::{Rising, Violations};
use crate::history::{Answer, Bound, Entry, Event, Micros, Outcome, PARTITIONS, Positions, Rows, key_of};

/// `--max-lag` goes by ends that are at most this old.
const AGE_OF_ENDS_MS: u64 = 1000;

pub fn check(history: &[Entry], log: &Log, found: &mut Violations) {
    let running_sums = |ids: &Vec<u64>| {
        let mut sum = 0;
        let sums = ids.iter().map(|id| {
            sum += id;
            sum
        });
        std::iter::once(0).chain(sums).collect::<Vec<_>>()
    };
    let (sums, mut written) = (log.ids.each_ref().map(running_sums), <[Rising; PARTITIONS]>::default());
    for entry in history {
        match &entry.event {
            Event::Wrote(_, Outcome::Acknowledged(mark)) => {
                written.iter_mut().zip(mark).for_each(|(end, next)| end.reach(entry.ended, *next));
            }
            Event::Answer(answer) => {
                let expected = expected(answer, log, &sums);
                if expected.as_ref() != Some(&answer.rows) {
                    found.add("wrong rows", entry, format_args!("the log up to its mark gives {expected:?}"));
                }
                // A millisecond allows for rounding.
                let ago = |ms: u64| entry.began.saturating_sub((ms + 1).saturating_mul(1000) as Micros);
                let least = least(answer, |ms| written.each_ref().map(|end| end.before(ago(ms))));
                if answer.mark.iter().zip(least).any(|(next, least)| *next < least) {
                    found.add("stale answer", entry, format_args!("it had to reach {least:?}"));
                }
            }
            _ => {}
        }
    }
}

/// `None` if its mark is beyond the log.
fn expected(answer: &Answer, log: &Log, sums: &[Vec<u64>; PARTITIONS]) -> Option<Rows> {
    let ids = |partition: usize| log.ids[partition].get(..answer.mark[partition] as usize);
    let ids: Vec<_> = (0..PARTITIONS).map(ids).collect::<Option<_>>()?;
    let total = |partition: usize| (answer.mark[partition], sums[partition][ids[partition].len()]);
    let latest = |key| ids.iter().find_map(|ids| ids.iter().rfind(|id| key_of(**id) == key)).copied();
    Some(match &answer.rows {
        Rows::Totals(_) => Rows::Totals(std::array::from_fn(total)),
        Rows::Latest(rows) => {
            let mut seen = BTreeSet::new();
            Rows::Latest(
                rows.iter().filter(|(key, _)| seen.insert(*key)).map(|(key, _)| (*key, latest(*key))).collect(),
            )
        }
    })
}

/// `written` gives the ends as they were acknowledged so many milliseconds before the query.
fn least(answer: &Answer, written: impl Fn(u64) -> Positions) -> Positions {
    let asked = match answer.bound {
        Bound::StalenessMs(ms) => written(ms),
        Bound::MaxLag(offsets) => written(AGE_OF_ENDS_MS).map(|end| end.saturating_sub(offsets)),
        Bound::After(mark) => mark,
        Bound::Any => Positions::default(),
    };
    let said = answer.staleness_ms.map(written).unwrap_or_default();
    std::array::from_fn(|partition| asked[partition].max(said[partition]))
}
