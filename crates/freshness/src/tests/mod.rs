//! Tests proofs, reports, routing and placement one by one. `simulation` tests them together, under faults.

mod simulation;

use std::collections::BTreeSet;

use weirgate_ids::{NodeId, TableId};

use super::*;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[test]
fn unknown_lag_is_not_zero_and_a_probe_expires() {
    let start = Instant::now();
    let mut proofs = Proofs::default();
    let lag_bound_at = |millis| Bound { max_lag: Some(10), ..Bound::any(start + ms(millis)) };
    let proven = |complete_as_of, lag| Ok(Proven { complete_as_of, lag, uncommitted: 0, partitions: 2 });
    assert_eq!(proofs.judge(&lag_bound_at(0), &[(1, 0)]), Err(Shortfall::EndsUnknown(None)));
    let ends = vec![End { partition: 1, offset: 5000, uncommitted: 0 }];
    proofs.handle_probe(Probe { noted_at: start + ms(1), partitions: 2, ends });
    assert_eq!(
        proofs.judge(&lag_bound_at(2), &[(1, 0)]),
        Err(Shortfall::Behind { partition: 1, position: 0, wanted: 5000 })
    );
    assert_eq!(proofs.judge(&lag_bound_at(2), &[(1, 4990)]), proven(None, Some(10)));
    assert_eq!(proofs.judge(&lag_bound_at(2), &[(0, 0), (1, 4990)]), Err(Shortfall::EndsUnknown(None)));
    proofs.handle_end(1, 5001);
    assert!(proofs.judge(&lag_bound_at(2), &[(1, 4990)]).is_err());
    assert!(!proofs.wants_probe(&lag_bound_at(2), &[1], start + ms(2)));

    proofs.handle_failure(start + ms(1500), "it is down".into());
    assert_eq!(proofs.judge(&lag_bound_at(1500), &[(1, 5001)]), Err(Shortfall::EndsUnknown(Some("it is down".into()))));
    assert_eq!([1600, 1800].map(|now| proofs.wants_probe(&lag_bound_at(1500), &[1], start + ms(now))), [false, true]);
    let any = Bound::any(start + ms(1500));
    assert_eq!(proofs.judge(&any, &[(1, 5001)]), proven(Some(start + ms(1)), None));
    assert_eq!(proofs.judge(&any, &[(1, 7)]), proven(None, None), "a seek back voids the proof");
}

#[test]
fn a_replica_that_stays_behind_still_proves_something() {
    let start = Instant::now();
    let mut proofs = Proofs::default();
    for step in 1..1000u64 {
        let ends = vec![End { partition: 0, offset: step, uncommitted: 0 }];
        proofs.handle_probe(Probe { noted_at: start + ms(step), partitions: 1, ends });
        let proven = proofs.judge(&Bound::any(start + ms(step)), &[(0, step.saturating_sub(150))]).unwrap();
        assert!(step < 400 || proven.complete_as_of > Some(start + ms(step - 400)), "{step}");
    }
}

/// Returns reports on partition 0 in which node 1 is at the first of `positions`, node 2 at the second, and so on. Each
/// node has seen no end beyond its own position.
fn reports_at(at: Instant, positions: &[u64]) -> Reports {
    let mut reports = Reports::default();
    for (node, position) in (1..).zip(positions) {
        let progress =
            PartitionProgress { position: Some(*position), end: Some((*position, at)), ..PartitionProgress::default() };
        reports.hear(NodeId(node), at, [(TableId(7), vec![progress])]);
    }
    reports
}

#[test]
fn the_greatest_end_wins_and_a_report_expires() {
    let start = Instant::now();
    let mut reports = reports_at(start, &[100, 1100]);
    let lags = |reports: &Reports, millis| {
        Vec::from_iter(reports.statuses(TableId(7), start + ms(millis)).iter().map(|status| status.lag))
    };
    assert_eq!(lags(&reports, 0), [Some(1000), Some(0)]);
    // Node 2 still reports, but has not heard from the log.
    reports.hear(NodeId(2), start + ms(3001), []);
    assert_eq!(lags(&reports, 3001), [None, None]);
}

#[test]
fn the_most_caught_up_is_asked_and_a_laggard_only_when_the_others_fail() {
    let now = Instant::now();
    let statuses = reports_at(now, &[5000, 5000, 4990, 100]).statuses(TableId(7), now);
    // This returns the node that is asked in each of up to six rounds, if every round has the same outcome.
    let asked = |max_lag, favourite, outcome, deadline| {
        let mut route = Route::new(Bound { max_lag, ..Bound::any(now) }, now + ms(deadline), false, NodeId(favourite));
        let round = || {
            let Step::Ask(asks) = route.next(now, 1, &statuses, |_| vec![NodeId(5), NodeId(1)]) else { return None };
            assert_eq!(route.judge(&asks, &[outcome]), Err(RoundFailure::Ask(0)));
            Some(asks[0].node.0)
        };
        Vec::from_iter(std::iter::from_fn(round).take(6))
    };
    assert_eq!(asked(None, 0, ReadOutcome::Refused, 1), [1, 2, 3, 1, 2, 3]);
    assert_eq!(asked(Some(9), 2, ReadOutcome::Refused, 1), [2, 1, 2, 1, 2, 1]);
    assert_eq!(asked(None, 0, ReadOutcome::Failed, 1), [1, 2, 3, 4, 5, 1]);
    assert_eq!(asked(None, 0, ReadOutcome::Failed, 0), [1, 2, 3, 4, 5]);
}

#[test]
fn placement_is_even_and_moves_as_little_as_it_can() {
    let hosts = [(1, "a"), (2, "b"), (3, "c"), (4, "d")].map(|(id, name)| (NodeId(id), name));
    let all = |replicas, hosts: &[_]| -> BTreeSet<_> {
        (0..1200)
            .flat_map(|slice| place(TableId(9), slice, replicas, hosts).into_iter().map(move |node| (slice, node.0)))
            .collect()
    };
    let three = all(2, &hosts[..3]);
    let four = all(2, &hosts);
    assert!(four.difference(&three).all(|(_, node)| *node == 4));
    assert!((1..=4).all(|node| (540..660).contains(&four.iter().filter(|(_, other)| *other == node).count())));
    assert!(four.is_subset(&all(3, &hosts)));
    assert_eq!(all(9, &hosts).len(), 4800);
}

#[test]
fn a_replica_that_lost_records_replaces_no_other_and_is_asked_last() {
    let now = Instant::now();
    let mut statuses = reports_at(now, &[100, 100]).statuses(TableId(7), now);
    assert!(is_replaced(&statuses, 0, Some(100), NodeId(2)));
    statuses[1].progress.has_lost = true;
    assert!(!is_replaced(&statuses, 0, Some(100), NodeId(2)));
    let step = Route::new(Bound::any(now), now, false, NodeId(2)).next(now, 1, &statuses, |_| vec![NodeId(2)]);
    assert!(matches!(step, Step::Ask(asks) if asks[0].node.0 == 1));
}
