//! Keys that wait their turn, oldest record first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::table::Slot;

/// Most join behind all the others, as they are read, and need no heap.
#[derive(Default)]
pub struct ReadyQueue {
    in_order: VecDeque<(u64, Slot)>,
    others: BinaryHeap<Reverse<(u64, Slot)>>,
}

impl ReadyQueue {
    #[inline]
    pub fn push(&mut self, offset: u64, slot: Slot) {
        match self.in_order.back().is_none_or(|(last, _)| *last < offset) {
            true => self.in_order.push_back((offset, slot)),
            false => self.others.push(Reverse((offset, slot))),
        }
    }

    #[inline]
    pub fn first(&self) -> Option<(u64, Slot)> {
        self.in_order.front().into_iter().chain(self.others.peek().map(|other| &other.0)).min().copied()
    }

    #[inline]
    pub fn pop(&mut self) {
        match self.in_order.front().copied() == self.first() {
            true => _ = self.in_order.pop_front(),
            false => _ = self.others.pop(),
        }
    }
}
