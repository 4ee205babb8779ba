//! Stores the bodies of all keys' queued records end to end, in the order in which they were read.
//!
//! The records of different keys arrive mixed together. So a buffer for each key would miss the cache at every write,
//! and would have to be allocated anew for every run.

use weirgate_ids::Offset;
use weirgate_record::{Body, RecordRef};

/// The largest size of a block, unless one record needs more.
const BLOCK_BYTES: usize = 64 << 10;
/// Each body follows a header with its record's timestamp (8 bytes) and its own length (4 bytes).
const HEADER_BYTES: usize = 12;
const CACHE_LINE_BYTES: usize = 64;
/// The blocks may take this many times as much as their records before the rest counts as waste.
const ALLOWED_OVERHEAD_FACTOR: usize = 4;

/// Where a record's header starts in a [`RecordArena`].
#[derive(Clone, Copy, Debug, Default)]
pub struct ArenaAddress {
    block: u32,
    start: u32,
}

/// Blocks of memory that records are appended to. The room of a removed record is not reused, but a block is freed
/// with its last record.
#[derive(Default)]
pub struct RecordArena {
    blocks: Vec<Block>,
    /// The indexes of the blocks that have been freed.
    free_blocks: Vec<u32>,
    /// The index of the block that was last appended to.
    open_block: usize,
    /// The size of the records that are here, with their headers.
    used_bytes: usize,
    /// The size of the blocks that hold them.
    allocated_bytes: usize,
}

#[derive(Default)]
struct Block {
    bytes: Vec<u8>,
    /// How many of the block's records have not been removed.
    record_count: u32,
}

impl RecordArena {
    /// Returns how much the blocks take beyond a few times the size of their records. Waste arises because a record
    /// that waits long keeps its whole block.
    pub fn wasted_bytes(&self) -> usize {
        self.allocated_bytes.saturating_sub(ALLOWED_OVERHEAD_FACTOR * self.used_bytes)
    }

    /// Copies a record into the arena, and returns its address.
    #[inline]
    pub fn put(&mut self, timestamp: i64, body: Body<'_>) -> ArenaAddress {
        let size = HEADER_BYTES + body.0.len();
        let fits =
            self.blocks.get(self.open_block).is_some_and(|open| size <= open.bytes.capacity() - open.bytes.len());
        if !fits {
            self.open_new_block(size);
        }
        let block = &mut self.blocks[self.open_block];
        let address = ArenaAddress { block: self.open_block as u32, start: block.bytes.len() as u32 };
        block.bytes.extend_from_slice(&timestamp.to_ne_bytes());
        block.bytes.extend_from_slice(&(body.0.len() as u32).to_ne_bytes());
        block.bytes.extend_from_slice(body.0);
        block.record_count += 1;
        self.used_bytes += size;
        address
    }

    /// Allocates a block of at least `min_bytes`, and makes it the open one.
    ///
    /// Blocks start small and grow with the arena, because a node may have thousands of partitions with a record or
    /// two each.
    fn open_new_block(&mut self, min_bytes: usize) {
        let bytes = Vec::with_capacity(self.used_bytes.min(BLOCK_BYTES).max(min_bytes));
        self.allocated_bytes += bytes.capacity();
        if let Some(free) = self.free_blocks.pop() {
            self.open_block = free as usize;
        } else {
            self.open_block = self.blocks.len();
            self.blocks.push(Block::default());
        }
        self.blocks[self.open_block].bytes = bytes;
    }

    /// Returns the record at `address`. The arena does not store offsets, so the caller supplies the record's.
    #[inline]
    pub fn get(&self, offset: Offset, address: ArenaAddress) -> RecordRef<'_> {
        let stored = &self.blocks[address.block as usize].bytes[address.start as usize..];
        let (timestamp, rest) = stored.split_first_chunk().expect("it was put");
        let (body_len, rest) = rest.split_first_chunk().expect("it was put");
        RecordRef {
            offset,
            timestamp: i64::from_ne_bytes(*timestamp),
            body: Body(&rest[..u32::from_ne_bytes(*body_len) as usize]),
        }
    }

    /// Returns the length of the body of the record at `address`.
    #[inline]
    pub fn body_len(&self, address: ArenaAddress) -> usize {
        self.get(0, address).body.0.len()
    }

    /// Reads one byte from each of the first three cache lines of each record. The reads do not depend on each other,
    /// so the processor waits for all their cache misses together, and not for one after another.
    #[inline]
    pub fn prefetch(&self, addresses: impl Iterator<Item = ArenaAddress>) {
        let mut all_read = 0u8;
        for ArenaAddress { block, start } in addresses {
            let bytes = &self.blocks[block as usize].bytes;
            for ahead in [0, CACHE_LINE_BYTES, 2 * CACHE_LINE_BYTES] {
                all_read ^= bytes.get(start as usize + ahead).copied().unwrap_or(0);
            }
        }
        // Without this, the compiler would remove the reads.
        std::hint::black_box(all_read);
    }

    /// Removes the record at `address`, and returns the length of its body.
    #[inline]
    pub fn remove(&mut self, address: ArenaAddress) -> usize {
        let body_len = self.body_len(address);
        let block = &mut self.blocks[address.block as usize];
        block.record_count -= 1;
        self.used_bytes -= HEADER_BYTES + body_len;
        if block.record_count == 0 {
            self.allocated_bytes -= block.bytes.capacity();
            *block = Block::default();
            self.free_blocks.push(address.block);
        }
        body_len
    }
}
