//! Tests the check of a replayed delivery state, and pins the stored bytes.

use prost::Message;
use weirgate_api::Order;
use weirgate_ids::GroupId;
use weirgate_journal::FeatureLevel;

use super::tracked_map::Stored;
use super::{
    Backlog, DeliveryState, Delta, EarlyTry, FailedRecord, MAX_HOLES, Redrive, RunningAlone, StoredSeat, Wait,
};
use crate::offsets;

#[test]
fn a_wild_offset_is_refused_and_a_long_held_key_is_not() {
    let mut wild = DeliveryState::default();
    wild.finish(&[2 * MAX_HOLES].into());
    assert!(wild.check().is_err());

    let mut held = DeliveryState::default();
    held.finish(&offsets::from_range(1..2 * MAX_HOLES));
    assert_eq!(held.check(), Ok(()));
}

#[test]
fn stored_bytes_are_pinned() {
    let mut state = DeliveryState::default();
    state.begin(Some(GroupId(9)), Order::Key, 4);
    state.finish(&[4, 6].into());
    state.seats.insert(1, StoredSeat { reader: 2, lease_ms: 3, applied_sequence: 4, revoked: true });
    state.backlogs.insert(7, Backlog { from: 5, last: 8, count: 2 });
    let failed = FailedRecord {
        key: 7,
        attempts: 2,
        failures: 2,
        wait: Wait::Held,
        failed_at: 8,
        delay_ms: 1,
        is_timed: true,
        early_try: EarlyTry::Never,
        error: "e".into(),
        released: true,
    };
    state.failed_records.insert(5, failed.clone());
    state.redrives.insert(3, Redrive { stream: "d".into(), partition: 1, offset: 2, key_hash: 7, redrive_id: 0 });
    state.running_alone.insert(5, RunningAlone { key: 7 });
    #[rustfmt::skip]
    let pinned: &[u8] = &[
        8, 1,
        18, 13,  9, 9, 0, 0, 0, 0, 0, 0, 0,  16, 1,  24, 5,
        26, 32,  10, 30,  1, 0, 0, 0, 0, 0, 0, 0,  0, 0, 0, 0,  58, 48, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 16, 0, 0, 0, 6, 0,
        74, 19,  8, 1,  18, 15,  9, 2, 0, 0, 0, 0, 0, 0, 0,  16, 3,  24, 4,  32, 1,
        82, 10,  8, 7,  18, 6,  8, 5,  16, 8,  24, 2,
        90, 26,  8, 5,  18, 22,  9, 7, 0, 0, 0, 0, 0, 0, 0,  16, 2,  24, 1,  32, 9,  40, 8,  50, 1, b'e',  56, 1,
        98, 20,  8, 3,  18, 16,  10, 1, b'd',  16, 1,  24, 2,  33, 7, 0, 0, 0, 0, 0, 0, 0,
        106, 13,  8, 5,  18, 9,  9, 7, 0, 0, 0, 0, 0, 0, 0,
    ];
    assert_eq!(state.take_delta(FeatureLevel::FIRST).encode_to_vec(), pinned);
    let mut replayed = DeliveryState::default();
    replayed.apply(Delta::decode(pinned).unwrap()).unwrap();
    assert_eq!(replayed, state);

    // The first feature level leaves out the two fields that the second adds.
    let later = FailedRecord { failures: 6, early_try: EarlyTry::Owed, ..failed.clone() };
    let first_form = Stored::to_bytes(&failed, FeatureLevel::FIRST);
    assert_eq!(Stored::to_bytes(&later, FeatureLevel::FIRST), first_form);
    let second_form = [&first_form[..], &[64, 4, 72, 2]].concat();
    assert_eq!(Stored::to_bytes(&later, FeatureLevel::SECOND), second_form);
    assert_eq!(Stored::from_bytes(&second_form), Ok(later));
}
