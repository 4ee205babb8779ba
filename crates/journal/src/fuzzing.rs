//! What `fuzz/` calls. It panics if a rule is broken.

use weirgate_record::ChunkBuilder;

use crate::entry::JournalRecord;
use crate::replay::CommitFilter;

/// Replays a journal whose records have these values.
pub fn replay(values: &[&[u8]]) {
    let (mut builder, mut filter) = (ChunkBuilder::default(), CommitFilter::default());
    values.iter().for_each(|value| builder.push(0, None, Some(value), []));
    let mut applied = 0;
    for record in builder.finish().iter().flat_map(|chunk| chunk.records()) {
        let Ok((level, entry)) = JournalRecord::decode(record) else { return };
        let again = entry.to_chunk(level);
        let decoded = again.records().next().and_then(|record| JournalRecord::decode(record).ok());
        assert_eq!(decoded.as_ref().map(|(level, entry)| (*level, entry)), Some((level, &entry)));
        let apply = |payload: &[u8]| {
            applied += payload.len();
            Ok(())
        };
        filter.accept(record.offset, level, entry, apply).expect("it starts at the start");
    }
    assert!(applied <= values.concat().len(), "a payload was applied twice");
}
