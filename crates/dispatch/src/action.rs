//! Defines what a dispatcher asks its node to do, and the results that the node hands back.

use weirgate_api::{SeatResponse, seat_response};
use weirgate_ids::{Epoch, Offset, SeatId};

use crate::{GrantBatch, Link, Redrive};

/// A message for the node to send to a reader, or an I/O request for it to carry out.
#[derive(Debug)]
pub enum Action {
    /// Send a reply to the reader on this connection.
    Send(Link, Reply),
    /// Have the reader's own node fetch a range of offsets for it. That node reports back through
    /// [`crate::Dispatcher::handle_range_report`].
    Range(Link, weirgate_peers::Range),
    /// Ask the log where the partition starts and ends. Answer with [`crate::Dispatcher::handle_found_bounds`].
    FindBounds {
        token: IoToken,
        /// How far the group has read. An end before this offset stops the group, so the log must make sure of it.
        reached: Offset,
    },
    /// Read the partition from this offset. Answer with [`crate::Dispatcher::handle_read`].
    Read(IoToken, Offset),
    /// Read redriven records from their dead letters. Each is given with its original offset in the partition.
    /// Answer with [`crate::Dispatcher::handle_redrives_fetched`].
    FetchRedrives(IoToken, Vec<(Offset, Redrive)>),
    /// Write these dead letters. Answer with [`crate::Dispatcher::handle_dead_letters_written`].
    WriteDeadLetters(IoToken, Vec<DeadLetterWrite>),
}

/// Identifies an I/O request. The node passes it back with the result, so that the dispatcher can ignore the result
/// of a request from before a seek.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IoToken {
    /// How many times the dispatcher had rebuilt its working state when it made the request.
    pub(crate) generation: u64,
    pub(crate) kind: IoKind,
}

/// The purpose of an I/O request. At most one request of each kind runs at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IoKind {
    Bounds,
    Scan,
    Sweep,
    Redrives,
    DeadLetters,
}

impl IoKind {
    /// The number of variants.
    pub(crate) const COUNT: usize = 5;
}

/// A message from a dispatcher to the reader of one seat.
#[derive(Debug)]
pub struct Reply {
    pub(crate) seat: SeatId,
    pub(crate) epoch: Epoch,
    pub(crate) content: ReplyContent,
}

#[derive(Debug)]
pub(crate) enum ReplyContent {
    /// Any message but a grant, ready to be sent.
    Message(seat_response::Message),
    /// A grant, whose unordered records have yet to be decoded.
    Records(GrantBatch),
}

impl Reply {
    /// Returns roughly how many bytes the reply holds on the heap.
    pub fn size(&self) -> usize {
        match &self.content {
            ReplyContent::Message(seat_response::Message::Confirm(confirm)) => size_of_val(&*confirm.refused),
            ReplyContent::Message(_) => 0,
            ReplyContent::Records(batch) => batch.bytes,
        }
    }

    /// Converts the reply to its form in the API. This decodes records, so call it away from the dispatcher's thread.
    pub fn into_response(self, partition: u32) -> SeatResponse {
        let message = match self.content {
            ReplyContent::Message(message) => message,
            ReplyContent::Records(batch) => seat_response::Message::Grant(batch.into_grant()),
        };
        SeatResponse { partition, seat: self.seat.0, epoch: self.epoch.0, message: Some(message) }
    }
}

/// A record that the node is to copy to the group's stream of dead letters.
#[derive(Clone, Debug)]
pub struct DeadLetterWrite {
    pub offset: Offset,
    pub attempts: u32,
    pub error: String,
    /// If the record was redriven, this is the earlier dead letter that its content must be read from.
    pub redrive: Option<Redrive>,
}

/// What became of the records of an [`Action::WriteDeadLetters`]. The dispatcher asks again for any record that is in
/// none of the lists.
#[derive(Debug, Default)]
pub struct DeadLetterResults {
    pub written: Vec<Offset>,
    /// Records that could not be copied, because the log no longer has them.
    pub gone: Vec<Offset>,
    /// Records that the stream of dead letters will never take, each with the reason.
    pub refused: Vec<(Offset, String)>,
}

/// Why an I/O request failed. The dispatcher tries again whatever the cause.
#[derive(Clone, Debug)]
pub struct IoFailure {
    pub cause: String,
    /// Whether the failure may end by itself, in which case a drain should wait rather than give up.
    pub may_pass: bool,
}

impl From<&weirgate_log::Error> for IoFailure {
    fn from(error: &weirgate_log::Error) -> Self {
        Self { cause: error.to_string(), may_pass: error.may_pass() }
    }
}
