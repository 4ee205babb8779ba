//! Checks the promises of a group from outside: by what the handlers do, and by the bytes that land in the journal.

use std::collections::{BTreeMap, BTreeSet};

use weirgate_api::{Confirm, OnFailure, Order, Verdicts};
use weirgate_client::internal::{RunOutcome, Span};
use weirgate_dispatch::{DeliveryState, Dispatcher, Millis, Selection};
use weirgate_ids::{Epoch, Offset};
use weirgate_journal::State;

use super::World;
use super::node::Replayed;

// The layout of a journal record, as the journal's `record.rs` draws it.
const KIND_AT: usize = 1;
const KIND_CLAIM: u8 = 1;
const EPOCH_AT: usize = 3;
const SEQUENCE_AT: usize = 11;
const PAYLOAD_AT: usize = 19;

#[derive(Default)]
pub struct Checker {
    /// The state that the committed commits have built so far.
    pub durable: DeliveryState,
    /// That state as it was at each claim, which is what the claim's replay must build.
    pub state_at_claims: BTreeMap<Epoch, DeliveryState>,
    /// The epoch and the sequence number that the next commit must have to be committed.
    expected_epoch: u64,
    expected_sequence: u64,
    /// Every offset before this is durably finished, and has been checked.
    checked_below: Offset,
    /// The records that handlers are running now.
    pub running: Vec<RunningRecord>,
    /// The records that some handler has started.
    pub tried: BTreeSet<Offset>,
    /// For each record, the readers that acked it.
    acked_by: BTreeMap<Offset, Vec<u64>>,
    /// For each record, how often a handler has failed it.
    failures: BTreeMap<Offset, u32>,
    /// For each record, the batches in which a reader said that it was starting that record alone.
    started_alone: BTreeMap<Offset, BTreeSet<BatchId>>,
    /// The acks of each batch that has been sent and not confirmed.
    unconfirmed_acks: BTreeMap<BatchId, Vec<Offset>>,
    /// The records that have ever been redriven.
    pub redriven: BTreeSet<Offset>,
    /// Whether there has been a seek or a change of order. Records are then rightly skipped and repeated, so only some
    /// checks still apply.
    pub has_sought: bool,
    /// Until this time, every record that a handler runs fails.
    pub outage_ends_at: Millis,
}

/// Identifies one batch of verdicts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct BatchId {
    seat: u64,
    sequence: u64,
}

/// A record that a handler is running. It is the first record of `span`.
pub struct RunningRecord {
    pub reader: u64,
    pub handler: usize,
    span: Span,
}

impl World {
    /// Returns true if two records must run one at a time. Once the order may have changed, that is known only of
    /// records with the same key.
    pub fn are_ordered(&self, one: Offset, other: Offset) -> bool {
        let key = self.stream.key(one);
        match self.settings.order {
            Order::Partition if !self.checker.has_sought => true,
            Order::None => false,
            _ => key.is_some() && key == self.stream.key(other),
        }
    }

    /// Returns the offsets before `end` that are not gaps.
    pub fn records_before(&self, end: Offset) -> impl Iterator<Item = Offset> {
        (0..end).filter(|offset| self.stream.has_record(*offset))
    }
}

impl Checker {
    /// Takes the value of a record that has landed in the journal. It applies the rule of fencing to those bytes by
    /// itself, so that a fault in the journal's own code would show.
    pub fn handle_landed(world: &mut World, offset: Offset, value: &[u8]) {
        let checker = &mut world.checker;
        if value[KIND_AT] == KIND_CLAIM {
            checker.expected_epoch = offset;
            checker.expected_sequence = 0;
            checker.state_at_claims.insert(Epoch(offset), checker.durable.clone());
            return;
        }
        let number_at = |at: usize| u64::from_be_bytes(value[at..at + 8].try_into().unwrap());
        if number_at(EPOCH_AT) != checker.expected_epoch || number_at(SEQUENCE_AT) != checker.expected_sequence {
            return;
        }
        checker.expected_sequence += 1;
        let mut durable = Replayed(std::mem::take(&mut checker.durable));
        durable.apply(&value[PAYLOAD_AT..]).unwrap();
        checker.durable = durable.0;
        if !checker.has_sought {
            Self::check_finished(world);
        }
    }

    /// Checks that the durable floor has not gone back, and that no record is durably finished without a verdict.
    fn check_finished(world: &mut World) {
        let checker = &mut world.checker;
        let end = world.stream.bounds().end;
        let may_drop = world.settings.on_failure == OnFailure::Skip;
        assert!(
            checker.checked_below == 0 || checker.durable.is_finished(checker.checked_below - 1),
            "the floor went back"
        );
        for offset in (checker.checked_below..end).filter(|offset| checker.durable.is_finished(*offset)) {
            let has_verdict = checker.acked_by.contains_key(&offset)
                || world.stream.dead_letters.contains(&offset)
                || (may_drop && checker.max_failed_attempts(offset) > 0);
            assert!(has_verdict || !world.stream.has_record(offset), "{offset} is finished, and never had a verdict");
        }
        checker.checked_below =
            (checker.checked_below..end).find(|offset| !checker.durable.is_finished(*offset)).unwrap_or(end);
    }

    /// Returns the most attempts that the dispatcher may count against a record: one for each time that a handler
    /// failed it, and one for each time that a reader said it would run it alone, and so may have died of it.
    fn max_failed_attempts(&self, offset: Offset) -> u32 {
        let failures = self.failures.get(&offset).copied().unwrap_or(0);
        let starts_alone = self.started_alone.get(&offset).map_or(0, |batches| batches.len());
        failures + starts_alone as u32
    }

    /// Notes that a handler is starting the first record of `span`, and checks that it may.
    pub fn handle_start(world: &mut World, reader: u64, handler: usize, span: &Span) {
        let record = span.first().unwrap();
        let offset = record.offset();
        let is_redriven = world.checker.redriven.contains(&offset);
        world.note_with(if is_redriven { "run redriven" } else { "run" }, format_args!("{reader:x} {offset}"));
        assert_eq!(record.value(), Some(offset.to_string().as_bytes()));
        assert_eq!(record.key(), world.stream.key(offset).map(str::as_bytes));
        assert!(
            record.attempt() - 1 <= world.checker.max_failed_attempts(offset),
            "{offset} has used up an attempt that it never had"
        );
        Self::check_key_is_free(world, offset);
        if !world.checker.has_sought && !is_redriven && world.settings.order != Order::None {
            Self::check_order(world, reader, offset);
        }
        world.checker.tried.insert(offset);
        world.checker.running.push(RunningRecord { reader, handler, span: span.clone() });
    }

    /// Checks that no record of the same key as `offset` is running under a lease that has not ended.
    fn check_key_is_free(world: &World, offset: Offset) {
        for running in world.checker.running.iter().filter(|running| world.now < running.span.deadline()) {
            let other = running.span.first().unwrap().offset();
            assert!(
                !world.are_ordered(offset, other),
                "{offset} starts while {other} of its key runs under a live lease"
            );
        }
    }

    /// Checks that `offset` is not durably finished, and that each earlier record of its key is, or else was acked by
    /// the same reader.
    fn check_order(world: &World, reader: u64, offset: Offset) {
        let checker = &world.checker;
        assert!(!checker.durable.is_finished(offset), "{offset} runs again, though it is durably finished");
        for earlier in world.records_before(offset).filter(|earlier| world.are_ordered(offset, *earlier)) {
            let was_acked_here = checker.acked_by.get(&earlier).is_some_and(|readers| readers.contains(&reader));
            assert!(checker.durable.is_finished(earlier) || was_acked_here, "{offset} overtakes {earlier}");
        }
    }

    /// Notes how a handler's run of a record has ended.
    pub fn handle_outcome(&mut self, reader: u64, offset: Offset, outcome: &RunOutcome) {
        match outcome {
            RunOutcome::Acked => self.acked_by.entry(offset).or_default().push(reader),
            RunOutcome::Failed(_) => *self.failures.entry(offset).or_default() += 1,
            RunOutcome::Lost | RunOutcome::Untried => {}
        }
    }

    /// Notes that a reader has sent a batch of verdicts, for the first time or again.
    pub fn handle_sent(&mut self, seat: u64, batch: &Verdicts) {
        let id = BatchId { seat, sequence: batch.sequence };
        self.unconfirmed_acks.insert(id, batch.acks.clone());
        if let Some(offset) = batch.starting {
            self.started_alone.entry(offset).or_default().insert(id);
        }
    }

    /// Checks that a confirmation refuses nothing, and that every ack which it covers is durable.
    pub fn handle_confirm(&mut self, seat: u64, confirm: &Confirm) {
        assert!(confirm.refused.is_empty(), "an honest reader's verdicts were refused");
        let first = BatchId { seat, sequence: 0 };
        let last = BatchId { seat, sequence: confirm.sequence };
        for (_, acks) in self.unconfirmed_acks.extract_if(first..=last, |_, _| true) {
            let is_durable = |offset: &Offset| self.has_sought || self.durable.is_finished(*offset);
            assert!(acks.iter().all(is_durable), "{acks:?} are confirmed, and not durable");
        }
    }

    /// Checks a dispatcher that says it is drained: every record must be finished, held, or behind a held key.
    pub fn check_drained(world: &World, dispatcher: &Dispatcher) {
        let held = dispatcher.select(&Selection::All);
        let end = world.stream.bounds().end;
        for offset in world.records_before(end).filter(|offset| !dispatcher.state().is_finished(*offset)) {
            let holds_it_up = |held_offset: &Offset| {
                *held_offset == offset
                    || world.settings.order == Order::Partition
                    || world.are_ordered(*held_offset, offset)
            };
            assert!(
                held.iter().any(holds_it_up),
                "{offset} is unfinished and behind no held key, yet the drain has ended"
            );
        }
    }
}
