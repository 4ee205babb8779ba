use super::*;

fn bound(asked_at: Instant, staleness: Option<u64>, max_lag: Option<u64>) -> Bound {
    Bound { asked_at, staleness: staleness.map(Duration::from_millis), max_lag, after: Vec::new() }
}

#[test]
fn unknown_lag_is_not_zero_and_a_report_expires() {
    let (start, mut proofs) = (Instant::now(), Proofs::default());
    let at = |millis| start + Duration::from_millis(millis);
    let near = |millis| bound(at(millis), None, Some(10));
    assert_eq!(proofs.judge(&near(0), &[0]), Err(Shortfall::EndsUnknown(None)));
    proofs.handle_probe(Probe { noted_at: at(1), ends: vec![5000], uncommitted: 0 });
    assert_eq!(proofs.judge(&near(2), &[0]), Err(Shortfall::Behind { partition: 0, position: 0, wanted: 5000 }));
    assert_eq!(proofs.judge(&near(2), &[4990]), Ok(Report { complete_as_of: None, lag: Some(10), uncommitted: 0 }));
    proofs.handle_end(0, 5001);
    assert!(proofs.judge(&near(2), &[4990]).is_err() && !proofs.wants_probe(&near(2), at(2)));

    proofs.handle_failure(at(1500), "it is down".into());
    assert_eq!(proofs.judge(&near(1500), &[5001]), Err(Shortfall::EndsUnknown(Some("it is down".into()))));
    assert_eq!([1600, 1800].map(|now| proofs.wants_probe(&near(1500), at(now))), [false, true]);
    let any = proofs.judge(&bound(at(1500), None, None), &[5001]);
    assert_eq!(any, Ok(Report { complete_as_of: Some(at(1)), lag: None, uncommitted: 0 }));
}

/// A log grows in records and partitions, a replica trails it, and probes take time.
#[test]
fn no_answer_is_staler_than_it_says_and_a_trailing_replica_still_answers() {
    for seed in 0..60 {
        let (mut random, start, mut proofs) = (fastrand::Rng::with_seed(seed), Instant::now(), Proofs::default());
        let at = |step: usize| start + Duration::from_millis(step as u64);
        let (mut history, delay) = (vec![vec![0u64]], random.usize(1..150));
        let (mut probing, mut waiting, mut answered) = (None, Vec::<(usize, Bound)>::new(), 0);
        for step in 1..600 {
            let mut ends = history[step - 1].clone();
            ends.extend((random.u8(..100) == 0).then_some(0));
            let partition = random.usize(..ends.len());
            ends[partition] += random.u64(..3);
            history.push(ends.clone());
            let after = vec![(partition as u32, ends[partition].saturating_sub(1))];
            let after = if ends[partition] > 0 && random.bool() { after } else { Vec::new() };
            waiting.push((step, Bound { after, ..bound(at(step), Some(random.u64(..3) * 20), None) }));
            if let Some(noted) = probing.take_if(|_| random.bool()) {
                let ends = history[random.usize(noted..=step)].clone();
                proofs.handle_probe(Probe { noted_at: at(noted), ends, uncommitted: 0 });
            }
            if waiting.iter().any(|(_, bound)| proofs.wants_probe(bound, at(step))) {
                probing.get_or_insert(step);
            }
            let positions = &history[step.saturating_sub(delay)];
            let has = |step: usize| {
                history[step].len() <= positions.len() && history[step].iter().zip(positions).all(|(end, at)| end <= at)
            };
            waiting.retain(|(asked, bound)| {
                let Ok(report) = proofs.judge(bound, positions) else { return true };
                assert!(has(asked.saturating_sub(bound.staleness.unwrap().as_millis() as usize)), "seed {seed}");
                assert!(has((report.complete_as_of.unwrap() - start).as_millis() as usize), "seed {seed}");
                assert!(bound.after.iter().all(|(index, offset)| positions[*index as usize] > *offset), "seed {seed}");
                answered += 1;
                false
            });
        }
        assert!(answered > 200, "seed {seed}: only {answered} were answered");
    }
}
