//! Pins the hash of keys, and tests that the arena gives its memory back.

use weirgate_api::RecordView;
use weirgate_ids::Offset;
use weirgate_record::ChunkBuilder;

use super::{Keys, ParkedByScan, key_hash};
use crate::grant_batch::GrantBatch;
use crate::{DeliveryState, KeyId};

#[test]
fn key_hashes_are_pinned() {
    assert_eq!([key_hash(None), key_hash(Some(b""))], [0, 0x2d06_8005_38d3_94c2]);
}

/// Returns the value of the record at `offset`, which is 100 bytes long.
fn value_at(offset: Offset) -> Vec<u8> {
    format!("{offset:0100}").into_bytes()
}

/// Grants all of a key's records, and returns how many of them have the right timestamp and value.
fn take_all(keys: &mut Keys, id: KeyId) -> usize {
    let mut batch = GrantBatch::default();
    let slot = keys.table.find_or_add(id);
    keys.take_run(slot, &mut batch, |_, _| true);
    let is_intact = |record: RecordView<'_>| {
        (record.timestamp, record.value) == (Some(record.offset as i64), Some(&value_at(record.offset)[..]))
    };
    batch.keyed.iter().filter(|record| is_intact(*record)).count()
}

#[test]
fn a_slow_key_s_records_do_not_keep_the_memory_of_those_that_have_gone() {
    const SLOW: KeyId = 1;
    const FAST: KeyId = 2;

    let mut builder = ChunkBuilder::default();
    for offset in 0..20_000 {
        builder.push(offset as i64, None, Some(&value_at(offset)), []);
    }
    let mut keys = Keys::default();
    let state = DeliveryState::default();
    for record in builder.finish().unwrap().records() {
        let id = if record.offset.is_multiple_of(100) { SLOW } else { FAST };
        keys.queue_or_park(&state, &mut ParkedByScan::default(), id, record);
    }

    assert_eq!(take_all(&mut keys, FAST), 19_800);
    assert!(keys.arena.wasted_bytes() > 2_000_000);
    keys.handle_committed(1);
    assert_eq!(keys.arena.wasted_bytes(), 0);
    assert_eq!(take_all(&mut keys, SLOW), 200);
    assert_eq!(keys.bytes(), 0);
}
