//! Builds and searches sets of offsets, which are kept as compressed bitmaps.

use std::ops::Range;

use roaring::RoaringBitmap;
use weirgate_ids::Offset;

/// A set of offsets. It has one 32-bit Roaring bitmap for each value of the offsets' upper 32 bits.
pub type Offsets = roaring::RoaringTreemap;

/// A set of so few offsets is always built by sorting them, and never through a bitmap.
const SHORT_LIST: usize = 16;
/// A list of offsets is dense if a plain bitmap of its range has fewer than this many bits for each offset.
const DENSE_BITS_PER_OFFSET: u64 = 256;

/// Returns the set of `offsets`, which may be in any order and may repeat.
pub fn from_unsorted(mut offsets: Vec<Offset>) -> Offsets {
    let (lowest, highest) =
        offsets.iter().fold((Offset::MAX, 0), |(lowest, highest), offset| (lowest.min(*offset), highest.max(*offset)));
    // Most sets are of offsets near each other, whose bits can be set with no sorting.
    let fits_one_bitmap = lowest >> 32 == highest >> 32;
    let is_dense = offsets.len() > SHORT_LIST && highest - lowest < DENSE_BITS_PER_OFFSET * offsets.len() as u64;
    if fits_one_bitmap && is_dense {
        return from_dense(&offsets, lowest, highest);
    }
    offsets.sort_unstable();
    offsets.dedup();
    Offsets::from_sorted_iter(offsets).expect("they were just sorted")
}

/// Builds a set by way of a plain bitmap. All `offsets` must lie in `lowest..=highest`, and share their upper 32 bits.
fn from_dense(offsets: &[Offset], lowest: Offset, highest: Offset) -> Offsets {
    // The bitmap starts at a multiple of 8, so an offset's bit within its byte is `offset % 8`.
    let first = lowest & !7;
    let mut bits = vec![0u8; (highest - first) as usize / 8 + 1];
    for &offset in offsets {
        bits[(offset - first) as usize / 8] |= 1 << (offset % 8);
    }
    let upper_bits = (first >> 32) as u32;
    Offsets::from_bitmaps([(upper_bits, RoaringBitmap::from_lsb0_bytes(first as u32, &bits))])
}

pub fn from_range(range: Range<Offset>) -> Offsets {
    let mut offsets = Offsets::new();
    offsets.insert_range(range);
    offsets
}

/// Iterates in ascending order over the offsets that are at least `from`.
pub fn starting_at(offsets: &Offsets, from: Offset) -> impl Iterator<Item = Offset> {
    let mut all = offsets.iter();
    all.advance_to(from);
    all
}

/// Returns those of `offsets` that lie in `range`.
pub fn within(offsets: &Offsets, range: Range<Offset>) -> Offsets {
    let inside = starting_at(offsets, range.start).take_while(|offset| *offset < range.end);
    Offsets::from_sorted_iter(inside).expect("a set iterates in order")
}

/// Returns the lowest offset from `from` on that is not in the set. The set must hold nothing below `from`.
pub fn first_absent(offsets: &Offsets, from: Offset) -> Offset {
    let mut next = from;
    for (upper_bits, bitmap) in offsets.bitmaps() {
        let base = u64::from(upper_bits) << 32;
        match bitmap.iter().next_range() {
            Some(range) if base + u64::from(*range.start()) == next => next = base + u64::from(*range.end()) + 1,
            _ => break,
        }
    }
    next
}

#[test]
fn consecutive_offsets_are_followed_across_the_32_bit_boundary() {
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
        // The offsets lie near an edge between two of Roaring's containers or bitmaps.
        let edge: u64 = [1 << 16, 1 << 32, 5 << 32][random.usize(..3)];
        let span: u64 = 1 << random.u32(3..18);
        let start = edge - random.u64(..=span.min(1 << 16)) * random.u64(..2);
        let end = [start + span, edge.max(start + 1)][random.usize(..2)];
        let count = [20, 4096, 9000][random.usize(..3)];
        let offsets = Vec::from_iter((0..count).map(|_| random.u64(start..end)));
        assert_eq!(from_unsorted(offsets.clone()), Offsets::from_iter(offsets));
    }
    // At 4,096 offsets, Roaring changes a container from an array to a bitmap.
    for count in 4095..4098 {
        assert_eq!(from_unsorted((0..count).map(|step| 3 * step).collect()), (0..count).map(|step| 3 * step).collect());
    }
}
