//! Keeps a shard's durable state in one partition of any [`weirgate_log::Log`]. Start at [`Journal`], or at
//! [`SharedJournal`] for a journal that every node follows.
//!
//! A node takes the shard by appending a *claim*, whose offset is the node's *epoch*. It then appends its changes as
//! *commits*, which it numbers from 0. A commit in the log *is committed* only if it bears the epoch of the last claim
//! before it and the next sequence number. Replay ignores every other commit. So the order of the log is all that it
//! takes to fence an old owner: whatever that owner appends after a new claim has no effect.
//!
//! A claim or a commit is also ignored if its [`FeatureLevel`] is lower than that of an earlier one.
//!
//! This crate starts no task and reads no clock, so a simulation can run it step by step.

pub mod fuzzing;
mod level;
mod record;
mod replay;
mod shared;
#[cfg(test)]
mod tests;
mod writer;

pub use level::FeatureLevel;
pub use record::Sequence;
pub use replay::State;
pub use shared::{Observer, SharedJournal};
use weirgate_ids::Offset;
pub use writer::Journal;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of a journal. After any of these, the owner must drop what it has in memory, claim again and replay.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Another writer came first, so this claim or commit had no effect. There is a later claim, a higher feature
    /// level, or in a shared journal a commit that this node had not seen.
    #[error("another node has claimed the shard")]
    Fenced,

    /// There is no telling whether a commit took effect. Only a replay can show that.
    #[error("a commit may not have taken effect")]
    Doubtful,

    #[error(
        "the journal record at offset {offset} has format version {found}, which this weirgate does not know; \
         run the version that wrote it, or a later one"
    )]
    UnknownVersion { offset: Offset, found: u8 },

    #[error("the journal cannot be read at offset {offset}: {cause}. Nothing was deleted; restore it from a backup")]
    Unreadable { offset: Offset, cause: String },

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
