//! A reader's place at one partition: its lease and the records that it holds.

use std::collections::BTreeMap;

use weirgate_api::NO_KEY_ID;
use weirgate_ids::{ReaderId, SeatId};

use crate::KeyId;
use crate::keys::{Key, Keys};
use crate::offsets::{self, Offsets};
use crate::{DeliveryState, Map, Millis, Ticket};

/// One connection of one reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Link {
    pub reader: ReaderId,
    pub connection: u64,
}

/// What a reader will take, or what a grant used of that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credit {
    pub runs: u64,
    pub bytes: usize,
    pub run_length: usize,
    /// How long a range it would take; 0 if it would take none.
    pub range_length: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// From an earlier owner, and not yet heard from: what it holds is unknown.
    Inherited,
    /// It owes a report on its present link.
    Recalled,
    /// It may have grants once this ticket, which holds its report, has counted.
    Active(Ticket),
    /// Its verdicts no longer count, but it may still be running records.
    Revoked,
}

pub struct Seat {
    pub reader: ReaderId,
    pub link: Option<Link>,
    pub phase: Phase,
    pub expires: Millis,
    /// Its keys, each by the first offset that it holds of that key; and how many records they have in all.
    pub runs: Map<u64, KeyId>,
    pub in_runs: u64,
    pub unordered: Offsets,
    /// After it gives records back, it gets no younger ones until this ticket has counted and they are read again,
    /// or until this time.
    pub gave_back: Option<(Ticket, Millis)>,
    /// One keyed record at a time is timed from its grant to its verdict. This has its offset, and when it was granted.
    pub timed: Option<(u64, Millis)>,
    /// How long the last of those took, if that was long; otherwise 0.
    pub slowness: Millis,
}

impl Seat {
    pub fn new(reader: ReaderId, phase: Phase, expires: Millis) -> Self {
        Self {
            reader,
            link: None,
            phase,
            expires,
            runs: Map::default(),
            in_runs: 0,
            unordered: Offsets::new(),
            gave_back: None,
            timed: None,
            slowness: 0,
        }
    }

    /// Ends the timing, if its record has had a verdict.
    pub fn note_speed(&mut self, now: Millis) {
        /// Waiting for a commit, or behind another reader, costs little beside a record that takes this long.
        const SLOW_RECORD: Millis = 250;
        if let Some((_, granted_at)) = self.timed.take_if(|(offset, _)| !self.runs.contains_key(offset)) {
            self.slowness = Some(now.saturating_sub(granted_at)).filter(|took| *took >= SLOW_RECORD).unwrap_or(0);
        }
    }

    pub fn held(&self) -> u64 {
        self.in_runs + self.unordered.len()
    }

    /// Each offset that it holds in a run, with its key.
    pub fn keyed<'a>(&'a self, keys: &'a Keys) -> impl Iterator<Item = (u64, KeyId)> {
        let run = |id: &'a KeyId| keys.get(*id).into_iter().flat_map(Key::offsets_out).map(|offset| (offset, *id));
        self.runs.values().flat_map(run)
    }

    pub fn offsets(&self, keys: &Keys) -> Offsets {
        offsets::from_unsorted(self.keyed(keys).map(|(offset, _)| offset).collect()) | &self.unordered
    }

    /// The key of `offset`, if the seat holds it and no earlier record of that key.
    pub fn key_if_first(&self, offset: u64) -> Option<KeyId> {
        self.runs.get(&offset).copied().or_else(|| self.unordered.contains(offset).then_some(NO_KEY_ID))
    }

    /// Whether it is known to hold nothing.
    pub fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Recalled | Phase::Active(_)) && self.runs.is_empty() && self.unordered.is_empty()
    }

    /// An idle seat ends early, so that it costs no renewals and a next owner does not wait for it.
    pub fn ends_at(&self, lease: Millis) -> Millis {
        self.expires.saturating_sub(if self.is_idle() { lease / 2 } else { 0 })
    }
}

#[derive(Default)]
pub struct Seats {
    seats: BTreeMap<SeatId, Seat>,
    /// Each reader's seat that is not revoked.
    by_reader: Map<ReaderId, SeatId>,
}

impl Seats {
    /// The last owner's leases cannot outlast their length, counted from the claim.
    pub fn inherit(state: &DeliveryState, claimed_at: Millis) -> Self {
        let mut seats = Self::default();
        for (id, entry) in state.seats.iter() {
            let phase = if entry.revoked { Phase::Revoked } else { Phase::Inherited };
            seats.insert(SeatId(id), Seat::new(ReaderId(entry.reader), phase, claimed_at.saturating_add(entry.lease)));
        }
        seats
    }

    pub fn insert(&mut self, id: SeatId, seat: Seat) {
        if seat.phase != Phase::Revoked {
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

    pub fn of_reader(&self, reader: ReaderId) -> Option<SeatId> {
        self.by_reader.get(&reader).copied()
    }

    pub fn get(&self, id: SeatId) -> Option<&Seat> {
        self.seats.get(&id)
    }

    pub fn get_mut(&mut self, id: SeatId) -> Option<&mut Seat> {
        self.seats.get_mut(&id)
    }

    pub fn all(&self) -> impl Iterator<Item = &Seat> {
        self.seats.values()
    }

    pub fn ids_where(&self, wanted: impl Fn(&Seat) -> bool) -> Vec<SeatId> {
        self.seats.iter().filter(|(_, seat)| wanted(seat)).map(|(id, _)| *id).collect()
    }

    pub fn any_in(&self, phase: Phase) -> bool {
        self.all().any(|seat| seat.phase == phase)
    }
}
