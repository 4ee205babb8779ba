//! The promise, checked from outside: by what handlers do, and by the bytes that land in the journal.

use std::collections::{BTreeMap, BTreeSet};

use weirgate_api::{Confirm, OnFailure, Order, Verdicts};
use weirgate_client::internal::{RunOutcome, Span};
use weirgate_dispatch::{DeliveryState, Dispatcher, Millis, Selection};
use weirgate_ids::Epoch;
use weirgate_journal::State;

use super::World;
use super::node::Replayed;

#[derive(Default)]
pub struct Checker {
    /// What has counted so far, and what had at each claim.
    pub durable: DeliveryState,
    pub at_claims: BTreeMap<Epoch, DeliveryState>,
    expected: (u64, u64),
    checked_below: u64,
    pub running: Vec<Run>,
    pub tried: BTreeSet<u64>,
    /// By offset, the readers that acked it.
    acked: BTreeMap<u64, Vec<u64>>,
    failures: BTreeMap<u64, u32>,
    /// The seats and batches that said a record would run alone.
    announced: BTreeSet<(u64, u64, u64)>,
    /// By seat and batch.
    unconfirmed_acks: BTreeMap<(u64, u64), Vec<u64>>,
    pub redriven: BTreeSet<u64>,
    /// After a seek records are rightly skipped and repeated, so only some checks still apply.
    pub has_sought: bool,
    pub outage_ends_at: Millis,
}

pub struct Run {
    pub reader: u64,
    pub handler: usize,
    span: Span,
}

impl World {
    /// Whether two records must run one at a time.
    pub fn are_ordered(&self, one: u64, other: u64) -> bool {
        let key = self.stream.key(one);
        match self.settings.order {
            Order::Partition if !self.checker.has_sought => true,
            Order::None => false,
            _ => key.is_some() && key == self.stream.key(other),
        }
    }

    pub fn records_before(&self, end: u64) -> impl Iterator<Item = u64> {
        (0..end).filter(|offset| self.stream.records[*offset as usize].is_some())
    }
}

impl Checker {
    /// Applies the fencing rule to a journal record's bytes, apart from the journal's own code.
    pub fn landed(world: &mut World, offset: u64, value: &[u8]) {
        let checker = &mut world.checker;
        let number = |at: usize| u64::from_be_bytes(value[at..at + 8].try_into().unwrap());
        if value[1] == 1 {
            checker.expected = (offset, 0);
            checker.at_claims.insert(Epoch(offset), checker.durable.clone());
            return;
        }
        if (number(3), number(11)) != checker.expected {
            return;
        }
        checker.expected.1 += 1;
        let mut durable = Replayed(std::mem::take(&mut checker.durable));
        durable.apply(&value[19..]).unwrap();
        checker.durable = durable.0;
        if checker.has_sought {
            return;
        }
        let (end, may_drop) = (world.stream.bounds().end, world.settings.on_failure == OnFailure::Skip);
        assert!(
            checker.checked_below == 0 || checker.durable.is_finished(checker.checked_below - 1),
            "the floor went back"
        );
        for offset in (checker.checked_below..end).filter(|offset| checker.durable.is_finished(*offset)) {
            let has_verdict = checker.acked.contains_key(&offset)
                || world.stream.dead_letters.contains(&offset)
                || may_drop && checker.charges(offset) > 0;
            assert!(
                has_verdict || world.stream.records[offset as usize].is_none(),
                "{offset} is finished, and never had a verdict"
            );
        }
        checker.checked_below =
            (checker.checked_below..end).find(|offset| !checker.durable.is_finished(*offset)).unwrap_or(end);
    }

    fn charges(&self, offset: u64) -> u32 {
        self.failures.get(&offset).unwrap_or(&0)
            + self.announced.range((offset, 0, 0)..(offset + 1, 0, 0)).count() as u32
    }

    pub fn starts(world: &mut World, reader: u64, handler: usize, span: &Span) {
        let record = span.first().unwrap();
        let (offset, is_redriven) = (record.offset(), world.checker.redriven.contains(&record.offset()));
        world.note(if is_redriven { "run redriven" } else { "run" }, format_args!("{reader:x} {offset}"));
        assert_eq!(record.value(), Some(offset.to_string().as_bytes()));
        assert_eq!(record.key(), world.stream.key(offset).map(str::as_bytes));
        let checker = &world.checker;
        assert!(
            record.attempt() - 1 <= checker.charges(offset),
            "{offset} was charged for an attempt that it never had"
        );
        for other in checker.running.iter().filter(|run| world.now < run.span.deadline()) {
            let other = other.span.first().unwrap().offset();
            assert!(
                !world.are_ordered(offset, other),
                "{offset} starts while {other} of its key runs under a live lease"
            );
        }
        if !checker.has_sought && !is_redriven && world.settings.order != Order::None {
            assert!(!checker.durable.is_finished(offset), "{offset} runs again, though it is durably finished");
            for earlier in world.records_before(offset).filter(|earlier| world.are_ordered(offset, *earlier)) {
                let was_acked_here = checker.acked.get(&earlier).is_some_and(|readers| readers.contains(&reader));
                assert!(checker.durable.is_finished(earlier) || was_acked_here, "{offset} overtakes {earlier}");
            }
        }
        world.checker.tried.insert(offset);
        world.checker.running.push(Run { reader, handler, span: span.clone() });
    }

    pub fn ended(&mut self, reader: u64, offset: u64, outcome: &RunOutcome) {
        match outcome {
            RunOutcome::Acked => self.acked.entry(offset).or_default().push(reader),
            RunOutcome::Failed(_) => *self.failures.entry(offset).or_default() += 1,
            RunOutcome::Lost | RunOutcome::Untried => {}
        }
    }

    pub fn sent(&mut self, seat: u64, batch: &Verdicts) {
        self.unconfirmed_acks.insert((seat, batch.sequence), batch.acks.clone());
        self.announced.extend(batch.starting.map(|offset| (offset, seat, batch.sequence)));
    }

    pub fn confirmed(world: &mut World, seat: u64, confirm: &Confirm) {
        let checker = &mut world.checker;
        assert!(confirm.refused.is_empty(), "an honest reader's verdicts were refused");
        for (_, acks) in checker.unconfirmed_acks.extract_if((seat, 0)..=(seat, confirm.sequence), |_, _| true) {
            let is_durable = |offset: &u64| checker.has_sought || checker.durable.is_finished(*offset);
            assert!(acks.iter().all(is_durable), "{acks:?} are confirmed, and not durable");
        }
    }

    /// The dispatcher says that all is finished, held, or behind a held key.
    pub fn drained(world: &World, dispatcher: &Dispatcher) {
        let held = dispatcher.select(&Selection::All);
        for offset in
            world.records_before(world.stream.bounds().end).filter(|offset| !dispatcher.state().is_finished(*offset))
        {
            let is_behind = |head: &u64| {
                *head == offset || world.settings.order == Order::Partition || world.are_ordered(*head, offset)
            };
            assert!(
                held.iter().any(is_behind),
                "{offset} is unfinished and behind no held key, yet the drain has ended"
            );
        }
    }
}
