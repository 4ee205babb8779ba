//! Orders the keys that could be granted, so that the one with the oldest record goes first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use weirgate_ids::Offset;

use super::table::Slot;

/// A key that could be granted. Ready keys are ordered by their offsets.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReadyKey {
    /// The offset of the key's next record.
    pub offset: Offset,
    pub slot: Slot,
}

/// A priority queue whose first key has the lowest offset.
///
/// Most keys become ready as they are read, and so with a higher offset than all before them. A plain queue is enough
/// for those, and only the rest pay for a heap.
#[derive(Default)]
pub struct ReadyQueue {
    in_order: VecDeque<ReadyKey>,
    out_of_order: BinaryHeap<Reverse<ReadyKey>>,
}

impl ReadyQueue {
    #[inline]
    pub fn push(&mut self, key: ReadyKey) {
        if self.in_order.back().is_none_or(|last| last.offset < key.offset) {
            self.in_order.push_back(key);
        } else {
            self.out_of_order.push(Reverse(key));
        }
    }

    #[inline]
    pub fn first(&self) -> Option<ReadyKey> {
        let from_queue = self.in_order.front().copied();
        let from_heap = self.out_of_order.peek().map(|Reverse(key)| *key);
        match (from_queue, from_heap) {
            (Some(one), Some(other)) => Some(one.min(other)),
            _ => from_queue.or(from_heap),
        }
    }

    /// Removes the key that [`Self::first`] returns.
    #[inline]
    pub fn pop(&mut self) {
        if self.in_order.front().copied() == self.first() {
            self.in_order.pop_front();
        } else {
            self.out_of_order.pop();
        }
    }
}
