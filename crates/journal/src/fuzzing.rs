//! Gives the fuzz targets in `fuzz/` access to the journal's private decoder. The function panics if a rule is broken.

use weirgate_record::ChunkBuilder;

use crate::record::JournalRecord;
use crate::replay::CommitFilter;

/// Replays a journal whose records have these values, up to the first that cannot be decoded.
///
/// It checks that each record survives being encoded and decoded again, and that no payload is applied twice.
pub fn replay(values: &[&[u8]]) {
    let mut builder = ChunkBuilder::default();
    for value in values {
        builder.push(0, None, Some(value), []);
    }
    let mut filter = CommitFilter::default();
    let mut applied_bytes = 0;
    for stored in builder.finish().iter().flat_map(|chunk| chunk.records()) {
        let Ok((level, record)) = JournalRecord::decode(stored) else { return };
        let encoded_again = record.to_chunk(level);
        let decoded_again = encoded_again.records().next().and_then(|stored| JournalRecord::decode(stored).ok());
        assert_eq!(decoded_again.as_ref().map(|(level, record)| (*level, record)), Some((level, &record)));
        let apply = |payload: &[u8]| {
            applied_bytes += payload.len();
            Ok(())
        };
        filter.accept(stored.offset, level, record, apply).expect("it starts at the start");
    }
    assert!(applied_bytes <= values.concat().len(), "a payload was applied twice");
}
