//! Sets of offsets, as compressed bitmaps.

use std::ops::Range;

pub type Offsets = roaring::RoaringTreemap;

pub fn from_unsorted(mut offsets: Vec<u64>) -> Offsets {
    offsets.sort_unstable();
    offsets.dedup();
    Offsets::from_sorted_iter(offsets).expect("they were just sorted")
}

pub fn from_range(range: Range<u64>) -> Offsets {
    let mut offsets = Offsets::new();
    offsets.insert_range(range);
    offsets
}

pub fn starting_at(offsets: &Offsets, from: u64) -> impl Iterator<Item = u64> {
    let mut all = offsets.iter();
    all.advance_to(from);
    all
}

pub fn within(offsets: &Offsets, range: Range<u64>) -> Offsets {
    let inside = starting_at(offsets, range.start).take_while(|offset| *offset < range.end);
    Offsets::from_sorted_iter(inside).expect("a set iterates in order")
}

/// The lowest offset from `from` on that is not in the set, which holds nothing lower.
pub fn first_absent(offsets: &Offsets, from: u64) -> u64 {
    let mut next = from;
    for (high, low) in offsets.bitmaps() {
        let base = u64::from(high) << 32;
        match low.iter().next_range() {
            Some(run) if base + u64::from(*run.start()) == next => next = base + u64::from(*run.end()) + 1,
            _ => break,
        }
    }
    next
}

#[test]
fn a_run_is_followed_across_the_32_bit_boundary() {
    let edge = 1 << 32;
    let mut offsets = from_range(edge - 70_000..edge + 5);
    offsets.insert(edge + 6);
    assert_eq!(first_absent(&offsets, edge - 70_000), edge + 5);
    assert_eq!(first_absent(&offsets, 3), 3);
    assert_eq!(within(&offsets, edge + 4..edge + 9), [edge + 4, edge + 6].into());
}
