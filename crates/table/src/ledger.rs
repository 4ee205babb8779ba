//! What the journal keeps of one table in one partition. No I/O. The messages are stored, so their tags must never be
//! reused.

use std::collections::BTreeMap;
use std::ops::Range;

use prost::Message;
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// A change that bears an older one is void, and so is any file that was written for it.
    #[prost(uint64, tag = "1")]
    pub generation: u64,
    /// All before this is in stored segments, or was never the table's to read.
    #[prost(uint64, tag = "2")]
    pub position: u64,
    /// The end of the segment that is being written.
    #[prost(uint64, optional, tag = "3")]
    pub cut: Option<u64>,
    /// A seek to before this would uncover a row that a merge has dropped.
    #[prost(uint64, tag = "4")]
    pub covered_until: u64,
    /// In order, each starting where the last ends.
    #[prost(message, repeated, tag = "5")]
    pub segments: Vec<Segment>,
}

#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct Segment {
    #[prost(uint64, tag = "1")]
    pub start: u64,
    #[prost(uint64, tag = "2")]
    pub end: u64,
    #[prost(uint64, tag = "3")]
    pub rows: u64,
    /// What its rows and rejects take in memory.
    #[prost(uint64, tag = "4")]
    pub size: u64,
    /// None if it has no rows.
    #[prost(message, optional, tag = "5")]
    pub file: Option<StoredFile>,
    #[prost(uint64, tag = "6")]
    pub rejects: u64,
    #[prost(message, optional, tag = "7")]
    pub reject_file: Option<StoredFile>,
    #[prost(btree_map = "string, uint64", tag = "8")]
    pub unknown_fields: BTreeMap<String, u64>,
    /// Offsets that retention removed before they were read.
    #[prost(uint64, tag = "9")]
    pub lost: u64,
    /// The greatest timestamp of its records.
    #[prost(int64, optional, tag = "10")]
    pub newest: Option<i64>,
    /// By the server's clock. Of segments that were merged, the latest.
    #[prost(int64, tag = "11")]
    pub sealed_at: i64,
    #[prost(bool, tag = "12")]
    pub is_skipped: bool,
}

#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredFile {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
    /// XXH3 of the whole file.
    #[prost(fixed64, tag = "3")]
    pub hash: u64,
}

/// A ledger with only the segments that start in `from..until`, which replace those that did.
#[derive(Clone, PartialEq, Message)]
pub struct LedgerDelta {
    #[prost(message, required, tag = "1")]
    ledger: Ledger,
    #[prost(uint64, tag = "2")]
    from: u64,
    #[prost(uint64, tag = "3")]
    until: u64,
}

/// Each may be asked for twice, if its first answer is lost.
#[derive(Clone, Serialize, Deserialize)]
pub enum Change {
    /// Fixes the end of the next segment.
    Cut(Range<u64>),
    /// Stores that segment, or one in place of several that it has merged.
    Store { segment: Segment, covered_until: u64 },
    /// Drops the segments that end at or before this.
    Expire(u64),
    /// `last` is the range that is skipped, or what is left of the segment that `to` is in.
    Seek { to: u64, last: Option<Segment> },
}

impl Segment {
    pub fn files(&self) -> impl Iterator<Item = &StoredFile> {
        self.file.iter().chain(&self.reject_file)
    }
}

impl Ledger {
    pub const ALL: Range<u64> = 0..u64::MAX;

    /// For a replica that starts to read. What any other has under way is void.
    pub fn open(&mut self) {
        (self.generation, self.cut) = (self.generation + 1, None);
    }

    /// The places of the segments that start in `offsets`.
    pub fn within(&self, offsets: &Range<u64>) -> Range<usize> {
        let before = |offset| self.segments.partition_point(|segment| segment.start < offset);
        before(offsets.start)..before(offsets.end.max(offsets.start))
    }

    /// Gives the offsets whose segments have changed, or `None` if the change is refused.
    pub fn change(&mut self, generation: u64, change: &Change) -> Option<Range<u64>> {
        match change {
            Change::Seek { to, .. } if self.generation == generation + 1 && self.position == *to => Some(0..0),
            _ if self.generation != generation => None,
            Change::Cut(offsets) => {
                (offsets.start == self.position && *self.cut.get_or_insert(offsets.end) == offsets.end).then_some(0..0)
            }
            Change::Store { segment, covered_until } => {
                let offsets = segment.start..segment.end;
                let places = self.within(&offsets);
                match &self.segments[places.clone()] {
                    [] if offsets.start == self.position && self.cut == Some(offsets.end) => {
                        (self.position, self.cut) = (offsets.end, None)
                    }
                    old if (old.first()?.start..old.last()?.end) == offsets => {}
                    _ => return None,
                }
                self.segments.splice(places, [segment.clone()]);
                self.covered_until = self.covered_until.max(*covered_until);
                Some(offsets)
            }
            Change::Expire(until) => {
                self.segments.retain(|segment| segment.end > *until);
                Some(0..*until)
            }
            Change::Seek { to, last } => {
                self.segments.retain(|segment| segment.end <= *to);
                self.segments.extend(last.clone());
                (self.position, self.covered_until) = (*to, self.covered_until.min(*to));
                self.open();
                Some(last.as_ref().map_or(*to, |last| last.start)..u64::MAX)
            }
        }
    }

    pub fn delta(&self, offsets: Range<u64>) -> LedgerDelta {
        let ledger = Self { segments: self.segments[self.within(&offsets)].to_vec(), ..*self };
        LedgerDelta { ledger, from: offsets.start, until: offsets.end }
    }

    pub fn apply(&mut self, LedgerDelta { ledger, from, until }: LedgerDelta) {
        let (places, mut segments) = (self.within(&(from..until)), std::mem::take(&mut self.segments));
        segments.splice(places, ledger.segments);
        *self = Self { segments, ..ledger };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store(start: u64, end: u64) -> Change {
        Change::Store { segment: Segment { start, end, ..Segment::default() }, covered_until: 0 }
    }

    #[test]
    fn only_the_next_step_of_this_generation_counts_and_replay_agrees() {
        let (mut ledger, mut replayed) = (Ledger::default(), Ledger::default());
        let part = |start, end| Some(Segment { start, end, ..Segment::default() });
        for (generation, change, expected) in [
            (0, store(0, 5), None),
            (0, Change::Cut(0..5), Some("")),
            (0, Change::Cut(0..6), None),
            (0, store(0, 6), None),
            (0, store(0, 5), Some("0..5")),
            (0, store(0, 5), Some("0..5")),
            (0, Change::Cut(5..9), Some("0..5")),
            (0, store(5, 9), Some("0..5 5..9")),
            (0, store(0, 7), None),
            (0, store(0, 9), Some("0..9")),
            (0, Change::Cut(9..12), Some("0..9")),
            (0, Change::Seek { to: 20, last: part(9, 20) }, Some("0..9 9..20")),
            (0, Change::Seek { to: 20, last: part(9, 20) }, Some("0..9 9..20")),
            (0, store(9, 12), None),
            (1, Change::Seek { to: 3, last: part(0, 3) }, Some("0..3")),
            (1, Change::Cut(3..4), None),
            (2, Change::Expire(3), Some("")),
        ] {
            let changed = ledger.change(generation, &change);
            let segments = ledger.segments.iter().map(|segment| format!("{:?}", segment.start..segment.end));
            assert_eq!(changed.as_ref().map(|_| segments.collect::<Vec<_>>().join(" ")).as_deref(), expected);
            changed.into_iter().for_each(|offsets| replayed.apply(ledger.delta(offsets)));
            assert_eq!(replayed, ledger);
        }
    }

    #[test]
    fn stored_bytes_are_pinned() {
        let file = Some(StoredFile { name: "f".into(), bytes: 5, hash: 6 });
        let segment = Segment {
            start: 1,
            end: 2,
            rows: 3,
            size: 4,
            file,
            rejects: 7,
            reject_file: Some(StoredFile::default()),
            unknown_fields: [("u".into(), 8)].into(),
            lost: 9,
            newest: Some(10),
            sealed_at: 11,
            is_skipped: true,
        };
        let ledger = Ledger { generation: 1, position: 2, cut: Some(3), covered_until: 4, segments: vec![segment] };
        #[rustfmt::skip]
        let pinned = [
            10, 53,  8, 1,  16, 2,  24, 3,  32, 4,  42, 43,  8, 1,  16, 2,  24, 3,  32, 4,
            42, 14,  10, 1, b'f',  16, 5,  25, 6, 0, 0, 0, 0, 0, 0, 0,  48, 7,  58, 0,  66, 5, 10, 1, b'u', 16, 8,
            72, 9,  80, 10,  88, 11,  96, 1,  16, 1,  24, 2,
        ];
        assert_eq!(ledger.delta(1..2).encode_to_vec(), pinned);
    }
}
