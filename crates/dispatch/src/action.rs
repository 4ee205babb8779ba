//! What a dispatcher asks its node to do.

use weirgate_api::{SeatResponse, seat_response};

use crate::{Letter, Link, Parcel};

#[derive(Debug)]
pub enum Action {
    Send(Link, Reply),
    /// The reader's node is to fetch these, and to answer by [`crate::Dispatcher::handle_range_report`].
    Range(Link, weirgate_peers::Range),
    /// Answered by [`crate::Dispatcher::handle_found_bounds`].
    FindBounds {
        errand: Errand,
        reached: u64,
    },
    /// Answered by [`crate::Dispatcher::handle_read`].
    Read(Errand, u64),
    /// Read these redriven records, by their first offsets. Answered by [`crate::Dispatcher::handle_letters`].
    FetchLetters(Errand, Vec<(u64, Letter)>),
    /// Write these dead letters. Answered by [`crate::Dispatcher::handle_buried`].
    Bury(Errand, Vec<Burial>),
}

/// Comes back with the answer. One from before a seek is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errand {
    pub(crate) generation: u64,
    pub(crate) purpose: Purpose,
}

/// One errand of each purpose runs at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Bounds,
    Scan,
    Sweep,
    Letters,
    Burial,
}

#[derive(Debug)]
pub struct Reply {
    pub(crate) seat: u64,
    pub(crate) epoch: u64,
    pub(crate) content: Content,
}

#[derive(Debug)]
pub(crate) enum Content {
    Message(seat_response::Message),
    Records(Parcel),
}

impl Reply {
    /// About how much memory it holds beyond its own size.
    pub fn size(&self) -> usize {
        match &self.content {
            Content::Message(seat_response::Message::Confirm(confirm)) => size_of_val(&*confirm.refused),
            Content::Message(_) => 0,
            Content::Records(parcel) => parcel.bytes,
        }
    }

    /// Decodes any records, which is best done away from the dispatcher's thread.
    pub fn into_response(self, partition: u32) -> SeatResponse {
        let message = match self.content {
            Content::Message(message) => message,
            Content::Records(parcel) => seat_response::Message::Grant(parcel.into_grant()),
        };
        SeatResponse { partition, seat: self.seat, epoch: self.epoch, message: Some(message) }
    }
}

#[derive(Clone, Debug)]
pub struct Burial {
    pub offset: u64,
    pub attempts: u32,
    pub error: String,
    /// Where its content is, if it was redriven.
    pub letter: Option<Letter>,
}

/// A record that is in none of the lists is asked for again.
#[derive(Debug, Default)]
pub struct Buried {
    pub written: Vec<u64>,
    /// The log no longer has these.
    pub gone: Vec<u64>,
    /// The stream for dead letters will never take these, each for the reason given.
    pub refused: Vec<(u64, String)>,
}

/// This is why an errand failed. It is tried again in any case.
#[derive(Clone, Debug)]
pub struct Fault {
    pub cause: String,
    /// Whether it may pass by itself, so that a drain should wait for it.
    pub may_pass: bool,
}

impl From<&weirgate_log::Error> for Fault {
    fn from(error: &weirgate_log::Error) -> Self {
        Self { cause: error.to_string(), may_pass: error.may_pass() }
    }
}
