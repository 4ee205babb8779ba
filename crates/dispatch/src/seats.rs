//! Keeps the seats of one partition. A seat is a reader's place there: its lease, and the records that it holds.

use std::collections::BTreeMap;

use weirgate_api::NO_KEY_ID;
use weirgate_ids::{Offset, ReaderId, SeatId};

use crate::keys::{Key, Keys};
use crate::offsets::{self, Offsets};
use crate::{DeliveryState, KeyId, Map, Millis, Ticket};

/// A reader is slow if a record takes it this long. Beside such a record, it costs little to wait for a commit or
/// behind another reader.
const SLOW_RECORD_MS: Millis = 250;

/// Identifies one connection of one reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Link {
    pub reader: ReaderId,
    pub connection: u64,
}

/// How much a reader will take, or how much of that a grant has used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credit {
    /// A number of runs. Each unordered record is a run by itself.
    pub runs: u64,
    pub bytes: usize,
    /// The most records that one run may have.
    pub run_length: usize,
    /// The most offsets that the reader would take as a range, or 0 if it would take no range.
    pub range_length: u64,
}

/// How much the dispatcher knows of what a seat holds, and so whether the seat may have grants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeatPhase {
    /// An earlier owner made the seat, and its reader has not reported to this one. What it holds is unknown.
    Inherited,
    /// The seat is new, or its reader has connected again. The reader must report what it holds before it gets more.
    AwaitingReport,
    /// The reader has reported. The seat may have grants once this ticket, which has the report, is committed.
    Active(Ticket),
    /// The seat's verdicts are no longer accepted, but its reader may still be running records.
    Revoked,
}

/// One reader's place at the partition. It outlasts both the reader's connection and the shard's owner.
pub struct Seat {
    pub reader: ReaderId,
    /// The reader's current connection, if it has one.
    pub link: Option<Link>,
    pub phase: SeatPhase,
    /// When the lease ends, unless the reader renews it.
    pub expires_at: Millis,
    /// The key of each run that the seat holds, by the first offset of the run that has no verdict yet. That is the
    /// offset which the run's next verdict must name. The run's other offsets are in the key's queue.
    pub runs: Map<Offset, KeyId>,
    /// How many records those runs have in all.
    pub keyed_records: u64,
    /// The records that the seat holds and that are in no order.
    pub unordered: Offsets,
    /// Set when the reader gives records back, and cleared by the seat's next grant.
    pub grant_pause: Option<GrantPause>,
    /// The record that is measuring the reader's speed. One keyed record is timed at a time.
    pub timed: Option<TimedRecord>,
    /// How long the last timed record took, if that was at least [`SLOW_RECORD_MS`]. Otherwise this is 0.
    pub slowness_ms: Millis,
}

/// A pause in the grants to a seat that has given records back, so that it does not get younger records in their
/// place. The pause ends once the returned records can go out again: `ticket` is committed, and they have been read.
#[derive(Clone, Copy)]
pub struct GrantPause {
    pub ticket: Ticket,
    /// When the pause ends in any case.
    pub until: Millis,
}

/// A record that is being timed from its grant to its verdict.
#[derive(Clone, Copy)]
pub struct TimedRecord {
    pub offset: Offset,
    pub granted_at: Millis,
}

impl Seat {
    /// Returns a seat that holds nothing and has no connection.
    pub fn new(reader: ReaderId, phase: SeatPhase, expires_at: Millis) -> Self {
        Self {
            reader,
            link: None,
            phase,
            expires_at,
            runs: Map::default(),
            keyed_records: 0,
            unordered: Offsets::new(),
            grant_pause: None,
            timed: None,
            slowness_ms: 0,
        }
    }

    /// Updates `slowness_ms` and ends the timing, if the timed record has had a verdict.
    pub fn update_slowness(&mut self, now: Millis) {
        if let Some(timed) = self.timed
            && !self.runs.contains_key(&timed.offset)
        {
            self.timed = None;
            let took_ms = now.saturating_sub(timed.granted_at);
            self.slowness_ms = if took_ms >= SLOW_RECORD_MS { took_ms } else { 0 };
        }
    }

    /// Returns how many records the seat holds.
    pub fn record_count(&self) -> u64 {
        self.keyed_records + self.unordered.len()
    }

    /// Returns each keyed record that the seat holds, with its key. The records of a run come together and in order.
    pub fn keyed_offsets<'a>(&'a self, keys: &'a Keys) -> impl Iterator<Item = (Offset, KeyId)> {
        let run = |id: &'a KeyId| keys.get(*id).into_iter().flat_map(Key::offsets_out).map(|offset| (offset, *id));
        self.runs.values().flat_map(run)
    }

    /// Returns every record that the seat holds, keyed or unordered.
    pub fn offsets(&self, keys: &Keys) -> Offsets {
        offsets::from_unsorted(self.keyed_offsets(keys).map(|(offset, _)| offset).collect()) | &self.unordered
    }

    /// Returns the key of the record at `offset`, if the seat holds that record and no earlier one of its run. The key
    /// of an unordered record is [`NO_KEY_ID`].
    pub fn key_if_first(&self, offset: Offset) -> Option<KeyId> {
        self.runs.get(&offset).copied().or_else(|| self.unordered.contains(offset).then_some(NO_KEY_ID))
    }

    /// Returns true if the seat is known to hold nothing, which an inherited or revoked seat never is.
    pub fn is_idle(&self) -> bool {
        let is_known = matches!(self.phase, SeatPhase::AwaitingReport | SeatPhase::Active(_));
        is_known && self.runs.is_empty() && self.unordered.is_empty()
    }

    /// Returns when the dispatcher ends the seat. An idle seat ends half a lease early, so that it costs no renewals
    /// and the next owner does not wait for it.
    pub fn ends_at(&self, lease_ms: Millis) -> Millis {
        if self.is_idle() { self.expires_at.saturating_sub(lease_ms / 2) } else { self.expires_at }
    }
}

/// All the seats of the partition. A reader has at most one that is not revoked.
#[derive(Default)]
pub struct Seats {
    seats: BTreeMap<SeatId, Seat>,
    /// Each reader's seat that is not revoked.
    by_reader: Map<ReaderId, SeatId>,
}

impl Seats {
    /// Returns the seats that the last owner left in `state`.
    ///
    /// That owner could confirm no lease after this owner's claim. So each lease has ended once its full length has
    /// passed since `claimed_at`.
    pub fn inherit(state: &DeliveryState, claimed_at: Millis) -> Self {
        let mut seats = Self::default();
        for (id, stored) in state.seats.iter() {
            let phase = if stored.revoked { SeatPhase::Revoked } else { SeatPhase::Inherited };
            let expires_at = claimed_at.saturating_add(stored.lease_ms);
            seats.insert(SeatId(id), Seat::new(ReaderId(stored.reader), phase, expires_at));
        }
        seats
    }

    pub fn insert(&mut self, id: SeatId, seat: Seat) {
        if seat.phase != SeatPhase::Revoked {
            self.by_reader.insert(seat.reader, id);
        }
        self.seats.insert(id, seat);
    }

    pub fn remove(&mut self, id: SeatId) -> Option<Seat> {
        let seat = self.seats.remove(&id)?;
        if self.of_reader(seat.reader) == Some(id) {
            self.by_reader.remove(&seat.reader);
        }
        Some(seat)
    }

    /// Returns the reader's seat that is not revoked, if it has one.
    pub fn of_reader(&self, reader: ReaderId) -> Option<SeatId> {
        self.by_reader.get(&reader).copied()
    }

    pub fn get(&self, id: SeatId) -> Option<&Seat> {
        self.seats.get(&id)
    }

    pub fn get_mut(&mut self, id: SeatId) -> Option<&mut Seat> {
        self.seats.get_mut(&id)
    }

    pub fn count(&self) -> usize {
        self.seats.len()
    }

    pub fn all(&self) -> impl Iterator<Item = &Seat> {
        self.seats.values()
    }

    /// Returns the ids of the seats that match. They are collected, so the caller can change seats as it goes.
    pub fn ids_where(&self, is_wanted: impl Fn(&Seat) -> bool) -> Vec<SeatId> {
        self.seats.iter().filter(|(_, seat)| is_wanted(seat)).map(|(id, _)| *id).collect()
    }

    pub fn any_in(&self, phase: SeatPhase) -> bool {
        self.all().any(|seat| seat.phase == phase)
    }

    /// Returns how many records the seats hold in all.
    pub fn record_count(&self) -> u64 {
        self.all().map(Seat::record_count).sum()
    }

    /// Returns every record that some seat holds.
    pub fn offsets(&self, keys: &Keys) -> Offsets {
        self.all().fold(Offsets::new(), |all, seat| all | seat.offsets(keys))
    }
}
