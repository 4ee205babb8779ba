//! Defines the errors of the log. Each message is written for the user, and names the fix where there is one.

use std::io;
use std::path::{Path, PathBuf};

use weirgate_ids::Offset;

use crate::PartitionId;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An `Error` says why a call on the log failed, on either engine.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("there is no stream named {0}; `weirgate stream list` shows those that exist")]
    NoSuchStream(String),

    #[error("stream {0} already exists; `weirgate stream show {0}` describes it")]
    StreamExists(String),

    #[error("stream {stream} has no partition {index}; its partitions are 0 to {}", count - 1)]
    NoSuchPartition { stream: String, index: u32, count: u32 },

    #[error("stream {stream} has {count} partitions, and partitions can only be added; give a larger number")]
    CannotShrink { stream: String, count: u32 },

    #[error("{partition} now starts at offset {start}; the records before it were removed")]
    Trimmed { partition: PartitionId, start: Offset },

    #[error("{partition} ends at offset {end}; give a position at or before that")]
    PastEnd { partition: PartitionId, end: Offset },

    /// The offsets `first..resume` cannot be read, because `file` has bad bytes from the byte `position` on.
    #[error(
        "{} is damaged at byte {position}, so offsets {first} to {} cannot be read. Nothing was deleted. \
         Restore the file from a backup, or go on from offset {resume} with `weirgate group seek` or --from",
        file.display(), resume.saturating_sub(1)
    )]
    Damaged { file: PathBuf, position: u64, first: Offset, resume: Offset },

    #[error("{} cannot be read: {cause}. Nothing was deleted; restore the file from a backup", file.display())]
    Unreadable { file: PathBuf, cause: String },

    #[error(
        "{} has format version {found}, which this weirgate does not know; \
         run the version that wrote it, or a later one",
        file.display()
    )]
    UnknownVersion { file: PathBuf, found: u64 },

    #[error("the disk that holds {} is full; free some space and try again", .0.display())]
    DiskFull(PathBuf),

    #[error("{partition} takes no more writes, because {cause}; check the disk, then restart weirgate")]
    WritesStopped { partition: PartitionId, cause: String },

    #[error(
        "{} is in use by another weirgate ({holder}); stop that one, or give another folder with --data",
        folder.display()
    )]
    Locked { folder: PathBuf, holder: String },

    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: String },

    #[error("topic {0} is not changed, truncated or deleted unless the server is started with --manage-topics")]
    NotManaged(String),

    #[error("a record is larger than topic {0} takes; raise its max.message.bytes")]
    TooLarge(String),

    /// The log will never accept one of the records as it is.
    #[error("{0}")]
    BadRecord(String),

    /// The log's servers could not be reached, or cannot serve the call for now. The text names the fix.
    #[error("{0}")]
    Unreachable(String),

    /// The log's servers refused the login, or a right is missing. The text names the fix.
    #[error("{0}")]
    Denied(String),

    /// The log's servers refused the call for another reason, or cannot be used as they are set up. The text names the
    /// fix.
    #[error("{0}")]
    Refused(String),

    /// An append failed with `cause` after some of its records had been written, or may have been.
    ///
    /// Its first `landed` records are known to be in the log.
    #[error("{cause}")]
    PartWay { landed: u64, cause: Box<Self> },

    #[error("the log is shutting down")]
    Closed,
}

impl Error {
    /// Returns true if an append that failed with this error is known to have written no record.
    pub fn wrote_nothing(&self) -> bool {
        !matches!(self, Self::WritesStopped { .. } | Self::PartWay { .. } | Self::Closed)
    }

    /// Returns how many of a failed append's first records are known to be in the log, and the error that stopped the
    /// rest.
    pub fn split_landed(&self) -> (u64, &Self) {
        match self {
            Self::PartWay { landed, cause } => (*landed, cause),
            other => (0, other),
        }
    }

    /// Returns true if an append failed because of one record's size or content, so the others could be written without
    /// that record.
    pub fn is_about_a_record(&self) -> bool {
        let (_, cause) = self.split_landed();
        matches!(cause, Self::TooLarge(_) | Self::BadRecord(_))
    }

    /// Returns true if the error may be temporary: the same call may work later, with nothing changed in weirgate.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::PartWay { cause, .. } => cause.may_pass(),
            other => matches!(other, Self::Io { .. } | Self::DiskFull(_) | Self::Unreachable(_) | Self::Closed),
        }
    }

    /// Returns a function for `map_err`, which turns the failure of `action` on `path` into an error of the log.
    pub fn io<'a>(action: &'static str, path: &'a Path) -> impl Fn(io::Error) -> Self + 'a {
        move |error| match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull(path.into()),
            _ => Self::Io { action, path: path.into(), cause: error.to_string() },
        }
    }
}
