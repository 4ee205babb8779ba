//! The bodies of all keys' queued records, end to end in the order in which they were read.
//!
//! Keys come in no order, so a buffer for each would miss the cache at every write, and be made anew for every run.

use weirgate_record::{Body, RecordRef};

const BLOCK_BYTES: usize = 64 << 10;
/// Before each body: its record's timestamp, and its length.
const HEAD_BYTES: usize = 12;

#[derive(Clone, Copy, Debug, Default)]
pub struct ArenaAddress {
    block: u32,
    start: u32,
}

#[derive(Default)]
pub struct RecordArena {
    blocks: Vec<Block>,
    unused: Vec<u32>,
    /// The block that was last written to.
    open: usize,
    /// The bytes of the records that are here, and of the blocks that hold them.
    used: usize,
    allocated: usize,
}

/// It is freed with its last record.
#[derive(Default)]
struct Block {
    bytes: Vec<u8>,
    records: u32,
}

impl RecordArena {
    /// What its blocks take beyond a few times their records. A record that waits long keeps its whole block.
    pub fn waste(&self) -> usize {
        self.allocated.saturating_sub(4 * self.used)
    }

    #[inline]
    pub fn put(&mut self, timestamp: i64, body: Body<'_>) -> ArenaAddress {
        let size = HEAD_BYTES + body.0.len();
        if self.blocks.get(self.open).is_none_or(|open| open.bytes.capacity() - open.bytes.len() < size) {
            self.open_block(size);
        }
        let Block { bytes, records } = &mut self.blocks[self.open];
        let address = ArenaAddress { block: self.open as u32, start: bytes.len() as u32 };
        bytes.extend_from_slice(&timestamp.to_ne_bytes());
        bytes.extend_from_slice(&(body.0.len() as u32).to_ne_bytes());
        bytes.extend_from_slice(body.0);
        (*records, self.used) = (*records + 1, self.used + size);
        address
    }

    /// Blocks grow with what is here, since a node may have thousands of partitions with a record or two.
    fn open_block(&mut self, least: usize) {
        let bytes = Vec::with_capacity(self.used.min(BLOCK_BYTES).max(least));
        self.allocated += bytes.capacity();
        self.open = self.unused.pop().map_or(self.blocks.len(), |unused| unused as usize);
        self.blocks.resize_with(self.blocks.len().max(self.open + 1), Block::default);
        self.blocks[self.open].bytes = bytes;
    }

    #[inline]
    pub fn get(&self, offset: u64, ArenaAddress { block, start }: ArenaAddress) -> RecordRef<'_> {
        let (timestamp, rest) =
            self.blocks[block as usize].bytes[start as usize..].split_first_chunk().expect("it was put");
        let (len, rest) = rest.split_first_chunk().expect("it was put");
        RecordRef {
            offset,
            timestamp: i64::from_ne_bytes(*timestamp),
            body: Body(&rest[..u32::from_ne_bytes(*len) as usize]),
        }
    }

    /// Reads a little of each, so that they come from memory together, and not one after another.
    #[inline]
    pub fn warm(&self, addresses: impl Iterator<Item = ArenaAddress>) {
        let touch = |ArenaAddress { block, start }| {
            let bytes = &self.blocks[block as usize].bytes;
            [0, 64, 128]
                .map(|ahead| bytes.get(start as usize + ahead).copied().unwrap_or(0))
                .into_iter()
                .fold(0, |all, byte| all ^ byte)
        };
        std::hint::black_box(addresses.map(touch).fold(0, |all, byte| all ^ byte));
    }

    /// Gives the length of its body.
    #[inline]
    pub fn remove(&mut self, address: ArenaAddress) -> usize {
        let len = self.get(0, address).body.0.len();
        let block = &mut self.blocks[address.block as usize];
        (block.records, self.used) = (block.records - 1, self.used - HEAD_BYTES - len);
        if block.records == 0 {
            self.allocated -= std::mem::take(block).bytes.capacity();
            self.unused.push(address.block);
        }
        len
    }
}
