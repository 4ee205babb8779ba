//! Creates, checks and reads one log file. The file is named after its first offset, in 20 digits.
//!
//! ```text
//! size
//!    6  "WGLOG" 0
//!    2  format version: 1
//!    8  first offset
//!       chunks, each starting at the offset where the last ended
//! ```
//! Integers are big-endian.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirgate_ids::Offset;
use weirgate_log::{Error, Fetch, Result};
use weirgate_record::{Chunk, Header};

use super::index::{Index, Mark};
use super::small_file;

const MAGIC: &[u8; 6] = b"WGLOG\0";
/// A log file's own header takes this many bytes. The first chunk follows it.
pub const HEADER_LEN: u64 = 16;

/// A `Segment` names one log file, which need not exist yet. It does not keep the file open.
pub struct Segment {
    pub path: PathBuf,
    /// The file's first chunk starts at this offset.
    pub base: Offset,
}

impl Segment {
    /// Names the log file that starts at offset `base`, in the folder `partition`.
    pub fn at(partition: &Path, base: Offset) -> Self {
        Self { path: partition.join(format!("{base:020}.log")), base }
    }

    /// Returns the first offset of each of a partition's log files, in order. Fails if the last file is known to be
    /// missing.
    pub fn list(partition: &Path) -> Result<Vec<Offset>> {
        let names = small_file::list(partition)?;
        let bases_of = |ending: &'static str| {
            names.iter().filter_map(move |name| u64::try_from(name.strip_suffix(ending)?.parse::<i64>().ok()?).ok())
        };
        let mut bases: Vec<_> = bases_of(".log").collect();
        bases.sort_unstable();
        // An index is saved only once its log file is durable, and the last log file is never deleted. So an index
        // beyond the last log file shows that a file has been lost.
        if let Some(base) = bases_of(".index").max().filter(|base| Some(base) > bases.last()) {
            let cause =
                "it is missing, though its .index is there. Only once that is deleted too are its offsets used again";
            return Err(Error::Unreadable { file: Self::at(partition, base).path, cause: cause.into() });
        }
        Ok(bases)
    }

    pub fn index_path(&self) -> PathBuf {
        self.path.with_extension("index")
    }

    /// Returns the index that the file has while it holds no chunk.
    pub fn empty_index(&self) -> Index {
        Index::new(self.base, HEADER_LEN)
    }

    /// Returns the bytes that the file must start with.
    pub fn header(&self) -> Vec<u8> {
        [&MAGIC[..], &(small_file::VERSION as u16).to_be_bytes(), &self.base.to_be_bytes()].concat()
    }

    /// Durably creates the file, with only its header.
    pub fn create(&self) -> Result<()> {
        small_file::replace(&self.path, &self.header())
    }

    /// Deletes the file and its index. It is no error if they are already gone.
    pub fn delete(&self) -> Result<()> {
        let _ = fs::remove_file(self.index_path());
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other.map_err(Error::io("delete", &self.path)),
        }
    }

    /// Checks the file's header, and returns the file's length in bytes.
    pub fn check(&self) -> Result<u64> {
        let header = self.read_bytes(0..HEADER_LEN)?;
        if let Some(version) = header.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk) {
            small_file::check_version(&self.path, u16::from_be_bytes(*version).into())?;
        }
        if header != self.header() {
            let cause = format!("its first {HEADER_LEN} bytes are not the header of a log from offset {}", self.base);
            return Err(Error::Unreadable { file: self.path.clone(), cause });
        }
        Ok(fs::metadata(&self.path).map_err(Error::io("read", &self.path))?.len())
    }

    /// Reads a range of the file's bytes. Returns fewer if the file ends before the range does.
    pub fn read_bytes(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let read = || {
            let mut file = File::open(&self.path)?;
            file.seek(SeekFrom::Start(range.start))?;
            let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
            file.take(range.end - range.start).read_to_end(&mut bytes)?;
            Ok(bytes)
        };
        read().map_err(Error::io("read", &self.path))
    }

    /// Reads the chunks of `span`, from the one that holds offset `from` up to the end of the span or to any damage.
    ///
    /// Damage before that first chunk is skipped. The read fails only if `from` itself is among the damaged offsets.
    pub fn read(&self, span: Range<Mark>, from: Offset) -> Result<Fetch> {
        let bytes = self.read_bytes(span.start.position..span.end.position)?;
        // The next chunk is expected to start at `bytes[at]`, and to have this first offset.
        let mut at = 0;
        let mut offset = span.start.offset;
        let mut wanted = Vec::new();
        while offset < span.end.offset {
            let expected_chunk = Header::of_intact_chunk(&bytes[at..]).filter(|(header, _)| header.base() == offset);
            if let Some((header, len)) = expected_chunk {
                offset += header.span();
                if offset > from {
                    wanted.push(at..at + len);
                }
                at += len;
            } else if wanted.is_empty() {
                let (skipped_bytes, resume) = match next_intact_chunk(&bytes[at..], offset) {
                    Some((skipped_bytes, header)) => (skipped_bytes, header.base()),
                    None => (0, span.end.offset),
                };
                if resume > from {
                    return Err(self.damaged(span.start.position + at as u64, offset..resume));
                }
                at += skipped_bytes;
                offset = resume;
            } else {
                // Return the chunks before the damage. The next read will report it.
                break;
            }
        }
        Ok(Fetch { chunks: into_chunks(bytes, wanted, at), next: offset })
    }

    /// Returns the error which says that `offsets` cannot be read, because of bad bytes at the byte `position`.
    pub fn damaged(&self, position: u64, offsets: Range<Offset>) -> Error {
        Error::Damaged { file: self.path.clone(), position, first: offsets.start, resume: offsets.end }
    }
}

/// Makes a chunk of each of `ranges` in `bytes`. The ranges must be in order, and must end at or before `end`.
///
/// A read at the tail wants little of its span, and its chunks must not keep the rest in memory. So the wanted part is
/// copied, unless it is all of `bytes`.
fn into_chunks(bytes: Vec<u8>, ranges: Vec<Range<usize>>, end: usize) -> Vec<Chunk> {
    let start = ranges.first().map_or(0, |range| range.start);
    let wants_all = end - start == bytes.len();
    let kept = if wants_all { Bytes::from(bytes) } else { Bytes::copy_from_slice(&bytes[start..end]) };
    let chunk = |range: Range<usize>| Chunk::checked(kept.slice(range.start - start..range.end - start));
    ranges.into_iter().map(chunk).collect()
}

/// A hole is the trimmed part of a log file. Its space may have been freed, so that it reads as zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hole {
    /// The hole is in the log file that starts at this offset.
    pub base: Offset,
    /// The first chunk after the hole starts at this offset.
    pub offset: Offset,
    /// The first chunk after the hole starts at this byte of the file.
    pub position: u64,
}

/// Searches past the start of `bytes`, where a chunk with the first offset `offset` should be, for the next intact
/// chunk that could follow that one. Returns that chunk's position in `bytes`, and its header.
pub fn next_intact_chunk(bytes: &[u8], offset: Offset) -> Option<(usize, Header<'_>)> {
    (1..bytes.len()).find_map(|at| {
        let skipped_offsets = Header::of(&bytes[at..])?.base().checked_sub(offset)?;
        // Every record takes at least a byte, so the skipped bytes cannot have held more offsets than that.
        let is_plausible = (1..=at as u64).contains(&skipped_offsets);
        if !is_plausible {
            return None;
        }
        let (header, _) = Header::of_intact_chunk(&bytes[at..])?;
        Some((at, header))
    })
}

#[test]
fn bytes_are_as_drawn() {
    let segment = Segment::at(Path::new("0"), 258);
    assert_eq!(segment.path, Path::new("0/00000000000000000258.log"));
    assert_eq!(segment.header(), b"WGLOG\0\0\x01\0\0\0\0\0\0\x01\x02");
}
