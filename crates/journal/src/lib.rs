//! A shard's durable state, kept in one partition of any [`weirgate_log::Log`]. Start at [`Journal`], or at
//! [`SharedJournal`] for one that every node follows.
//!
//! A node takes the shard by appending a claim, whose offset is its epoch. A commit *counts* only if
//! it bears the epoch of the last claim before it and the next sequence number. So the log's order is
//! all that fences an old owner. A claim or commit of a lower [`FeatureLevel`] than an earlier one is ignored.
//!
//! This crate starts no task and reads no clock, so a simulation can run it step by step.

mod entry;
pub mod fuzzing;
mod level;
mod replay;
mod shared;
#[cfg(test)]
mod tests;
mod writer;

pub use level::FeatureLevel;
pub use replay::State;
pub use shared::{Observer, SharedJournal};
pub use writer::{Journal, Sequence};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// After any of these the owner must drop its memory, claim again and replay.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("another node has claimed the shard")]
    Fenced,

    #[error("a commit may not have counted")]
    Doubtful,

    #[error(
        "the journal record at offset {offset} has format version {found}, which this weirgate does not know; \
         run the version that wrote it, or a later one"
    )]
    UnknownVersion { offset: u64, found: u8 },

    #[error("the journal cannot be read at offset {offset}: {cause}. Nothing was deleted; restore it from a backup")]
    Unreadable { offset: u64, cause: String },

    #[error(transparent)]
    Log(weirgate_log::Error),
}

impl From<weirgate_log::Error> for Error {
    fn from(error: weirgate_log::Error) -> Self {
        match error {
            // The log's own advice, to read on past the damage, does not hold for a journal.
            weirgate_log::Error::Damaged { file, position, first, .. } => {
                Self::Unreadable { offset: first, cause: format!("{} is damaged at byte {position}", file.display()) }
            }
            other => Self::Log(other),
        }
    }
}
