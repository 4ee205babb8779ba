//! Tests the checker on small histories, each of which has at most one thing wrong.

use super::check;
use crate::history::*;

const SECOND: Micros = 1_000_000;

/// Returns the ids of the log's only three records, which have the same key and are in partition 0.
fn ids() -> Vec<u64> {
    (1..).filter(|id| key_of(*id) == 0).take(3).collect()
}

/// Returns the acknowledged write of the record at `offset`.
fn wrote(offset: u64) -> Event {
    let id = ids()[offset as usize];
    Event::Wrote(id..id + 1, WriteOutcome::Acknowledged([offset + 1, 0, 0]))
}

/// Returns a step that a worker of `pool` took with the record at `offset`, in the ordered group.
fn ran(pool: u64, offset: u64, step: RunStep) -> Event {
    Event::Ran(Run { group: Group::Ordered, pool, partition: 0, offset, id: ids()[offset as usize] }, step)
}

/// Returns an answer from the append table that claims to reach `mark`, and counts the log's first `rows` records.
fn answer(bound: Bound, staleness_ms: Option<u64>, mark: u64, rows: usize) -> Event {
    let rows = Rows::Totals([(rows as u64, ids()[..rows].iter().sum()), (0, 0), (0, 0)]);
    Event::Answer(Answer { bound, staleness_ms, mark: [mark, 0, 0], rows })
}

/// Checks a history of these events, a second apart and followed by an audit. Returns the kinds of its violations.
fn violations(events: impl IntoIterator<Item = Event>) -> Vec<&'static str> {
    let mut history: Vec<Entry> = Vec::new();
    let audit = [Event::Audited(0, (0..).zip(ids()).collect()), Event::AuditEnded];
    for (second, event) in (10..).zip(events.into_iter().chain(audit)) {
        let start_of = |run| history.iter().rfind(|entry| matches!(entry.event, Event::Ran(same, _) if same == run));
        let began = match event {
            Event::Ran(run, step) if step != RunStep::Start => start_of(run).unwrap().began,
            Event::Frozen(_) | Event::Job(JobEvent::Stilled) => 0,
            _ => second * SECOND,
        };
        history.push(Entry { began, ended: second * SECOND, event });
    }
    check(&history).iter().map(|violation| violation.kind).collect()
}

#[test]
fn writes_and_reads() {
    let first = ids()[0];
    assert_eq!(
        violations([wrote(0), Event::Followed(0, vec![(0, first)]), Event::Wrote(0..1, WriteOutcome::InDoubt)]),
        [""; 0]
    );
    assert_eq!(violations([Event::Wrote(0..1, WriteOutcome::Acknowledged([9; 3]))]), ["lost record"]);
    assert_eq!(violations([Event::Followed(0, vec![(0, 0)])]), ["lost record"]);
    assert_eq!(violations([Event::Audited(1, vec![(1, 0)])]), ["lost record"]);
    assert_eq!(violations([Event::Audited(1, vec![(0, first)])]), ["doubled record"]);
    assert_eq!(violations([Event::Wrote(first..first + 1, WriteOutcome::Refused(String::new()))]), ["doubled record"]);
    assert_eq!(violations([Event::Wrote(first..first + 1, WriteOutcome::Acknowledged([0; 3]))]), ["misplaced record"]);
    assert_eq!(violations([Event::Followed(0, vec![(1, ids()[1])])]), ["misplaced record"]);
}

#[test]
fn keys() {
    use RunStep::*;
    let floor = |offset| Event::Floors(Group::Ordered, [offset, 0, 0]);
    let after_one = |more: &[Event]| violations([&[ran(1, 0, Start), ran(1, 0, Ack)], more].concat());
    assert_eq!(after_one(&[ran(1, 1, Start), ran(2, 0, Start)]), [""; 0]);
    assert_eq!(after_one(&[ran(2, 1, Start), ran(3, 0, Start)]), ["confirmed record ran again"]);
    assert_eq!(after_one(&[floor(1), ran(1, 0, Start)]), ["confirmed record ran again"]);
    assert_eq!(after_one(&[ran(1, 2, Start)]), ["skipped record"]);
    assert_eq!(after_one(&[floor(2)]), ["skipped record"]);
    assert_eq!(after_one(&[floor(1), floor(0)]), ["floor went back"]);
    let late = [ran(1, 1, Start), ran(2, 1, Start), ran(1, 1, Tick)];
    assert_eq!(after_one(&late), ["key in two hands"]);
    assert_eq!(after_one(&[&late[..], &[Event::Frozen(1)]].concat()), [""; 0]);
    assert_eq!(after_one(&[&late[..], &[Event::Frozen(3)]].concat()), ["key in two hands"]);
}

#[test]
fn cursors() {
    let cursor = |set, value| Event::Cursor { partition: 0, set, value };
    let after_two = |last| violations([Event::Setting(0, 1), Event::Setting(0, 2), cursor(Some(2), 2), last]);
    assert_eq!(after_two(cursor(Some(1), 2)), [""; 0]);
    assert_eq!(after_two(cursor(None, 1)), ["cursor went back"]);
    assert_eq!(after_two(cursor(Some(3), 2)), ["cursor went back"]);
    assert_eq!(after_two(cursor(None, 3)), ["cursor jumped"]);
}

#[test]
fn answers() {
    let after_three = |last| violations([wrote(0), wrote(1), wrote(2), last]);
    assert_eq!(after_three(answer(Bound::StalenessMs(1500), Some(1200), 2, 2)), [""; 0]);
    assert_eq!(after_three(answer(Bound::MaxLag(1), None, 1, 1)), [""; 0]);
    for (bound, claimed_staleness_ms) in [
        (Bound::StalenessMs(0), None),
        (Bound::Any, Some(1500)),
        (Bound::After([2, 0, 0]), None),
        (Bound::MaxLag(0), None),
    ] {
        assert_eq!(after_three(answer(bound, claimed_staleness_ms, 1, 1)), ["stale answer"], "{bound:?}");
    }
    assert_eq!(after_three(answer(Bound::Any, None, 3, 2)), ["wrong rows"]);
    assert_eq!(after_three(answer(Bound::Any, None, 4, 3)), ["wrong rows"]);
    let lookup =
        |id| Answer { bound: Bound::Any, staleness_ms: None, mark: [2, 0, 0], rows: Rows::Latest(vec![(0, id)]) };
    assert_eq!(after_three(Event::Answer(lookup(Some(ids()[1])))), [""; 0]);
    assert_eq!(after_three(Event::Answer(lookup(Some(ids()[0])))), ["wrong rows"]);
    let doubled = Answer { rows: Rows::Latest(vec![(0, Some(ids()[1])); 2]), ..lookup(None) };
    assert_eq!(after_three(Event::Answer(doubled)), ["wrong rows"]);
}

#[test]
fn jobs() {
    let first = ids()[0];
    let second = ids()[1];
    let after_two = |more: &[JobEvent]| {
        let queued = [JobEvent::Queued(first..first + 1), JobEvent::Queued(second..second + 1)];
        violations(queued.iter().chain(more).cloned().map(Event::Job))
    };
    assert_eq!(
        after_two(&[JobEvent::Acked(vec![first, second]), JobEvent::Outputs(vec![first, second]), JobEvent::Settled]),
        [""; 0]
    );
    assert_eq!(after_two(&[JobEvent::Rejected(first), JobEvent::Acked(vec![second])]), [""; 0]);
    assert_eq!(after_two(&[JobEvent::Acked(vec![second])]), ["skipped record"]);
    assert_eq!(after_two(&[JobEvent::Outputs(vec![second]), JobEvent::Settled]), ["lost job"]);
    assert_eq!(after_two(&[JobEvent::RanInDrain(first), JobEvent::RanInDrain(second), JobEvent::Drained]), [""; 0]);
    assert_eq!(after_two(&[JobEvent::RanInDrain(first), JobEvent::Drained]), ["unfinished drain"]);
    assert_eq!(after_two(&[JobEvent::Stilled, JobEvent::Started(1, vec![first])]), [""; 0]);
    assert_eq!(after_two(&[JobEvent::Started(1, vec![first]), JobEvent::Stilled]), ["ran after a seek"]);
}

#[test]
fn progress() {
    let started_after = |seconds| {
        let waiting = std::iter::repeat_n(Event::Fault(String::new()), seconds);
        violations(
            [Event::Probed(1..3), Event::ProbeStarted(1)].into_iter().chain(waiting).chain([Event::ProbeStarted(2)]),
        )
    };
    assert_eq!(started_after(5), [""; 0]);
    assert_eq!(started_after(15), ["untried record waited"]);
}
