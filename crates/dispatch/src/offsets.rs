//! Sets of offsets, as compressed bitmaps.

use std::ops::Range;

use roaring::RoaringBitmap;

pub type Offsets = roaring::RoaringTreemap;

pub fn from_unsorted(mut offsets: Vec<u64>) -> Offsets {
    let (least, most) =
        offsets.iter().fold((u64::MAX, 0), |(least, most), offset| (least.min(*offset), most.max(*offset)));
    // Most sets are of offsets near each other, whose bits can be set with no sorting.
    if offsets.len() > 16 && least >> 32 == most >> 32 && most - least < 256 * offsets.len() as u64 {
        let first = least & !7;
        let mut bits = vec![0u8; (most - first) as usize / 8 + 1];
        offsets.into_iter().for_each(|offset| bits[(offset - first) as usize / 8] |= 1 << (offset % 8));
        return Offsets::from_bitmaps([((first >> 32) as u32, RoaringBitmap::from_lsb0_bytes(first as u32, &bits))]);
    }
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

#[test]
fn a_set_is_the_same_however_it_is_made() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let (edge, span) = ([1 << 16, 1 << 32, 5 << 32][random.usize(..3)], 1 << random.u32(3..18));
        let start = edge - random.u64(..=span.min(1 << 16)) * random.u64(..2);
        let end = [start + span, edge.max(start + 1)][random.usize(..2)];
        let offsets = Vec::from_iter((0..[20, 4096, 9000][random.usize(..3)]).map(|_| random.u64(start..end)));
        assert_eq!(from_unsorted(offsets.clone()), Offsets::from_iter(offsets));
    }
    // At this many, Roaring changes how it holds them.
    for count in 4095..4098 {
        assert_eq!(from_unsorted((0..count).map(|step| 3 * step).collect()), (0..count).map(|step| 3 * step).collect());
    }
}
