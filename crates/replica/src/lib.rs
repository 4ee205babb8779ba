//! This crate decides what one partition of a table's replica does next. Start at [`PartitionReplica`].
//!
//! It does no I/O, starts no task and reads no clock. Its driver hands it [`Event`]s, lets it look at the rows through
//! a [`Host`], and carries out its [`Action`]s. So the node and the simulation run the same code.
//!
//! A partition's manifest, in the journal, is the truth about which segments it has. Any replica may propose any change
//! to it, and the manifest takes only a change whose grounds still hold. So no wait or role in this crate is needed for
//! safety. They only keep replicas from doing the same work twice.

mod host;
mod messages;
mod partition;

pub use self::host::{Host, Now, OpenRun, Role, Settings};
pub use self::messages::{
    Action, Event, Gathered, Offer, ReadOutcome, Repaired, Request, RequestId, SeekTarget, TakeOutcome, Upload,
};
pub use self::partition::{PartitionReplica, ReadProblem, Status, check_seek_uncovers_nothing, unused_files};

type Result<T, E = weirgate_api::Error> = std::result::Result<T, E>;
