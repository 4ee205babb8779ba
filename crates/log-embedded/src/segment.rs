//! One log file. It is named after its first offset, in 20 digits.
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
use weirgate_log::{Error, Fetch, Result};
use weirgate_record::Chunk;
use weirgate_record::Header;

use super::index::{Index, Mark};
use super::small_file;

const MAGIC: &[u8; 6] = b"WGLOG\0";
pub const HEADER_LEN: u64 = 16;

pub struct Segment {
    pub path: PathBuf,
    pub base: u64,
}

impl Segment {
    pub fn at(partition: &Path, base: u64) -> Self {
        Self { path: partition.join(format!("{base:020}.log")), base }
    }

    /// The first offset of each of a partition's files, in order. It fails if the last is known to be missing.
    pub fn list(partition: &Path) -> Result<Vec<u64>> {
        let names = small_file::list(partition)?;
        let bases_of = |ending: &'static str| {
            names.iter().filter_map(move |name| u64::try_from(name.strip_suffix(ending)?.parse::<i64>().ok()?).ok())
        };
        let mut bases: Vec<_> = bases_of(".log").collect();
        bases.sort_unstable();
        // An index is saved only once its file is durable, and the last file is never deleted.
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

    pub fn empty_index(&self) -> Index {
        Index::new(self.base, HEADER_LEN)
    }

    pub fn header(&self) -> Vec<u8> {
        [&MAGIC[..], &(small_file::VERSION as u16).to_be_bytes(), &self.base.to_be_bytes()].concat()
    }

    pub fn create(&self) -> Result<()> {
        small_file::replace(&self.path, &self.header())
    }

    pub fn delete(&self) -> Result<()> {
        let _ = fs::remove_file(self.index_path());
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other.map_err(Error::io("delete", &self.path)),
        }
    }

    /// Checks the header, and gives the file's length.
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

    /// Fewer bytes come back if the file ends sooner.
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

    /// The sound chunks of `span` from the one that holds `from`, up to any damage.
    pub fn read(&self, span: Range<Mark>, from: u64) -> Result<Fetch> {
        let bytes = self.read_bytes(span.start.position..span.end.position)?;
        let (mut at, mut offset) = (0, span.start.offset);
        let mut wanted = Vec::new();
        while offset < span.end.offset {
            if let Some((header, len)) = Header::sound(&bytes[at..]).filter(|(found, _)| found.base() == offset) {
                offset += header.span();
                if offset > from {
                    wanted.push(at..at + len);
                }
                at += len;
            } else if wanted.is_empty() {
                let (skipped, resume) = next_sound(&bytes[at..], offset)
                    .map_or((0, span.end.offset), |(skipped, header)| (skipped, header.base()));
                if resume > from {
                    return Err(self.damaged(span.start.position + at as u64, offset..resume));
                }
                (at, offset) = (at + skipped, resume);
            } else {
                break;
            }
        }
        // A read at the tail wants little of its span, and must not keep the rest in memory.
        let (first, last) = (wanted.first().map_or(0, |range| range.start), at);
        let kept = if last - first == bytes.len() { bytes.into() } else { Bytes::copy_from_slice(&bytes[first..last]) };
        let chunk = |range: Range<usize>| Chunk::checked(kept.slice(range.start - first..range.end - first));
        Ok(Fetch { chunks: wanted.into_iter().map(chunk).collect(), next: offset })
    }

    pub fn damaged(&self, position: u64, offsets: Range<u64>) -> Error {
        Error::Damaged { file: self.path.clone(), position, first: offsets.start, resume: offsets.end }
    }
}

/// The file `base` may be zeros before the chunk that has this offset and byte position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hole {
    pub base: u64,
    pub offset: u64,
    pub position: u64,
}

/// The first sound chunk that could follow bad bytes which began at `offset`, and its distance.
pub fn next_sound(bytes: &[u8], offset: u64) -> Option<(usize, Header<'_>)> {
    (1..bytes.len()).find_map(|at| {
        let skipped = Header::of(&bytes[at..])?.base().checked_sub(offset)?;
        // Every record takes at least a byte.
        (1..=at as u64).contains(&skipped).then(|| Header::sound(&bytes[at..]))?.map(|(header, _)| (at, header))
    })
}

#[test]
fn bytes_are_as_drawn() {
    let segment = Segment::at(Path::new("0"), 258);
    assert_eq!(segment.path, Path::new("0/00000000000000000258.log"));
    assert_eq!(segment.header(), b"WGLOG\0\0\x01\0\0\0\0\0\0\x01\x02");
}
