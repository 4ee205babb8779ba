//! What a dispatcher asks its node to do.

use weirgate_api::{SeatResponse, seat_response};
use weirgate_ids::{Epoch, SeatId};

use crate::{GrantBatch, Link, Redrive};

#[derive(Debug)]
pub enum Action {
    Send(Link, Reply),
    /// The reader's node is to fetch these, and to answer by [`crate::Dispatcher::handle_range_report`].
    Range(Link, weirgate_peers::Range),
    /// Answered by [`crate::Dispatcher::handle_found_bounds`].
    FindBounds {
        token: IoToken,
        reached: u64,
    },
    /// Answered by [`crate::Dispatcher::handle_read`].
    Read(IoToken, u64),
    /// Read these redriven records, by their first offsets. Answered by [`crate::Dispatcher::handle_redrives_fetched`].
    FetchRedrives(IoToken, Vec<(u64, Redrive)>),
    /// Write these dead letters. Answered by [`crate::Dispatcher::handle_dead_letters_written`].
    WriteDeadLetters(IoToken, Vec<DeadLetterWrite>),
}

/// Comes back with the answer. One from before a seek is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IoToken {
    pub(crate) generation: u64,
    pub(crate) kind: IoKind,
}

/// One errand of each purpose runs at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IoKind {
    Bounds,
    Scan,
    Sweep,
    Redrives,
    DeadLetters,
}

#[derive(Debug)]
pub struct Reply {
    pub(crate) seat: SeatId,
    pub(crate) epoch: Epoch,
    pub(crate) content: Content,
}

#[derive(Debug)]
pub(crate) enum Content {
    Message(seat_response::Message),
    Records(GrantBatch),
}

impl Reply {
    /// About how much memory it holds beyond its own size.
    pub fn size(&self) -> usize {
        match &self.content {
            Content::Message(seat_response::Message::Confirm(confirm)) => size_of_val(&*confirm.refused),
            Content::Message(_) => 0,
            Content::Records(batch) => batch.bytes,
        }
    }

    /// Decodes any records, which is best done away from the dispatcher's thread.
    pub fn into_response(self, partition: u32) -> SeatResponse {
        let message = match self.content {
            Content::Message(message) => message,
            Content::Records(batch) => seat_response::Message::Grant(batch.into_grant()),
        };
        SeatResponse { partition, seat: self.seat.0, epoch: self.epoch.0, message: Some(message) }
    }
}

#[derive(Clone, Debug)]
pub struct DeadLetterWrite {
    pub offset: u64,
    pub attempts: u32,
    pub error: String,
    /// Where its content is, if it was redriven.
    pub redrive: Option<Redrive>,
}

/// A record that is in none of the lists is asked for again.
#[derive(Debug, Default)]
pub struct DeadLetterResults {
    pub written: Vec<u64>,
    /// The log no longer has these.
    pub gone: Vec<u64>,
    /// The stream for dead letters will never take these, each for the reason given.
    pub refused: Vec<(u64, String)>,
}

/// This is why an errand failed. It is tried again in any case.
#[derive(Clone, Debug)]
pub struct IoFailure {
    pub cause: String,
    /// Whether it may pass by itself, so that a drain should wait for it.
    pub may_pass: bool,
}

impl From<&weirgate_log::Error> for IoFailure {
    fn from(error: &weirgate_log::Error) -> Self {
        Self { cause: error.to_string(), may_pass: error.may_pass() }
    }
}
