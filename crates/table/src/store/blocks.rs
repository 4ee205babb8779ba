//! Keeps a hash of each block of a file, so that any part of the file can be checked each time it is read.
//!
//! The hashes are computed when the whole file is checked against its hash in the journal. They are never stored.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

const BLOCK_BYTES: usize = 16 << 10;

/// The hash of each [`BLOCK_BYTES`] of one file. The last block may be shorter.
#[derive(Clone, Debug)]
pub struct BlockHashes {
    file_bytes: usize,
    hashes: Arc<[u64]>,
}

impl BlockHashes {
    pub fn of(content: &[u8]) -> Self {
        Self { file_bytes: content.len(), hashes: content.chunks(BLOCK_BYTES).map(xxh3_64).collect() }
    }

    /// Reads a range of the file at `path`. Returns `None` if a block that overlaps the range has changed, or if the
    /// file has been cut short.
    pub fn read(&self, path: &Path, range: Range<u64>) -> io::Result<Option<Bytes>> {
        let start = range.start as usize;
        let end = range.end as usize;
        if start > end || end > self.file_bytes {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let first_block = start / BLOCK_BYTES;
        let blocks_start = first_block * BLOCK_BYTES;
        let blocks_end = end.next_multiple_of(BLOCK_BYTES).min(self.file_bytes);
        let mut blocks = vec![0; blocks_end - blocks_start];
        match File::open(path)?.read_exact_at(&mut blocks, blocks_start as u64) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
            read => read?,
        }
        let is_intact =
            blocks.chunks(BLOCK_BYTES).zip(&self.hashes[first_block..]).all(|(block, hash)| xxh3_64(block) == *hash);
        Ok(is_intact.then(|| Bytes::from(blocks).slice(start - blocks_start..end - blocks_start)))
    }
}
