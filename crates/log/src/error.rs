use std::io;
use std::path::{Path, PathBuf};

use crate::PartitionId;

pub type Result<T, E = Error> = std::result::Result<T, E>;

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
    Trimmed { partition: PartitionId, start: u64 },

    #[error("{partition} ends at offset {end}; give a position at or before that")]
    PastEnd { partition: PartitionId, end: u64 },

    #[error(
        "{} is damaged at byte {position}, so offsets {first} to {} cannot be read. Nothing was deleted. \
         Restore the file from a backup, or go on from offset {resume} with `weirgate group seek` or --from",
        file.display(), resume.saturating_sub(1)
    )]
    Damaged { file: PathBuf, position: u64, first: u64, resume: u64 },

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

    /// The log will never take some record as it is.
    #[error("{0}")]
    BadRecord(String),

    /// These three are from a log's own servers, and name the fix.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    Refused(String),

    /// Some of an append landed, or may have, before this happened. Its first `landed` records are known to have.
    #[error("{cause}")]
    PartWay { landed: u64, cause: Box<Self> },

    #[error("the log is shutting down")]
    Closed,
}

impl Error {
    /// Whether an append that failed this way is known not to have landed.
    pub fn wrote_nothing(&self) -> bool {
        !matches!(self, Self::WritesStopped { .. } | Self::PartWay { .. } | Self::Closed)
    }

    /// How many of an append's first records are known to have landed, and why the others are not.
    pub fn split_landed(&self) -> (u64, &Self) {
        match self {
            Self::PartWay { landed, cause } => (*landed, cause),
            other => (0, other),
        }
    }

    /// Whether an append failed because of what one of its records is, so that the others could land without it.
    pub fn is_about_a_record(&self) -> bool {
        matches!(self.split_landed().1, Self::TooLarge(_) | Self::BadRecord(_))
    }

    /// Whether the same call may work later, with no one changing anything in weirgate.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::PartWay { cause, .. } => cause.may_pass(),
            other => matches!(other, Self::Io { .. } | Self::DiskFull(_) | Self::Unreachable(_) | Self::Closed),
        }
    }

    /// Gives a function that turns the failure of `action` on `path` into an error of the log.
    pub fn io<'a>(action: &'static str, path: &'a Path) -> impl Fn(io::Error) -> Self + 'a {
        move |error| match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull(path.into()),
            _ => Self::Io { action, path: path.into(), cause: error.to_string() },
        }
    }
}
