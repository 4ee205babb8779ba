//! The messages that a shard's task takes from its mailbox.

use std::sync::Arc;

use tokio::sync::mpsc;
use weirgate_api::SeatRequest;
use weirgate_dispatch::{Link, Millis};
use weirgate_peers::RangeReport;

use super::Owner;
use crate::catalog::GroupKey;
use crate::error::Result;
use crate::shard::link::ReaderLink;

pub const MAILBOX_SIZE: usize = 1024;

/// This sends a response that has been worked out. It is called once a later commit is durable.
pub type Respond = Box<dyn FnOnce() + Send>;

/// This is given the shard's state, or else the reason why this node does not have it.
pub type Work = Box<dyn FnOnce(Result<&mut Owner>, Millis) -> Respond + Send>;

/// This is a message to a shard's task.
pub enum Command {
    /// A reader's call has begun.
    Attach(Arc<ReaderLink>),
    /// A reader's call has ended.
    Detach(Arc<ReaderLink>),
    /// These are a reader's messages to its seats.
    SeatRequests(GroupKey, Link, Vec<SeatRequest>),
    /// A reader of this group had no credit, and now has some.
    Credit(GroupKey),
    /// A reader's node says which offsets of a range have no record, and which it hands back.
    RangeReport(GroupKey, Link, RangeReport),
    /// The sender is dropped once the shard has acted on all that came before.
    Barrier(mpsc::Sender<()>),
    /// The work runs at once, and its response is sent when the next commit is durable.
    Run(Work),
    Stop,
}
