//! Turns the errors of lower crates into those of the API, and has the errors that many modules return.

use weirgate_api::{Error, Reason};

pub type Result<T, E = Error> = std::result::Result<T, E>;

pub fn from_log(error: weirgate_log::Error) -> Error {
    use weirgate_log::Error::*;
    let reason = match error {
        PartWay { .. } => Reason::PartlyWritten,
        NoSuchStream(_) => Reason::NoSuchStream,
        StreamExists(_) => Reason::StreamExists,
        NoSuchPartition { .. } => Reason::NoSuchPartition,
        CannotShrink { .. } | BadRecord(_) => Reason::InvalidArgument,
        Trimmed { .. } | PastEnd { .. } => Reason::OffsetOutOfRange,
        Damaged { .. } | Unreadable { .. } | UnknownVersion { .. } => Reason::Damaged,
        DiskFull(_) => Reason::DiskFull,
        WritesStopped { .. } | Io { .. } => Reason::StorageFailed,
        Refused(_) => Reason::StorageFailed,
        Denied(_) => Reason::PermissionDenied,
        NotManaged(_) => Reason::NotManaged,
        TooLarge(_) => Reason::TooLarge,
        Locked { .. } | Unreachable(_) => Reason::Unavailable,
        Closed => Reason::Interrupted,
    };
    Error::new(reason, error.to_string())
}

pub fn from_journal(error: weirgate_journal::Error) -> Error {
    use weirgate_journal::Error::*;
    match error {
        Log(weirgate_log::Error::PartWay { cause, .. }) => Error::new(Reason::Interrupted, cause.to_string()),
        Log(error) => from_log(error),
        Fenced | Doubtful => interrupted(),
        UnknownVersion { .. } | Unreadable { .. } => Error::new(Reason::Damaged, error.to_string()),
    }
}

/// Returns the error for a call that may or may not have taken effect.
pub fn interrupted() -> Error {
    Error::new(Reason::Interrupted, "the server could not confirm this call; check whether it took effect")
}

pub fn stopping() -> Error {
    Error::new(Reason::Unavailable, "the server is stopping")
}

/// Returns the error for a call that only a later release knows, from a node of that release.
pub fn unknown_peer_call() -> Error {
    Error::new(Reason::NoSuchCall, "a node does not know this call; upgrade it")
}

/// Returns the error for a group whose stream was deleted, and whose stream's name another stream has now.
pub fn stream_replaced(stream: &str, group: &str) -> Error {
    let message = format!(
        "stream {stream} was deleted and made again, so the position of group {group} means nothing in it; go on with `weirgate group seek {stream} {group} --to start`"
    );
    Error::new(Reason::StreamReplaced, message)
}
