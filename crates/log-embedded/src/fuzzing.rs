//! Lets the fuzzer in `fuzz/` reach the code that recovers and reads log files.

use std::fs;
use std::path::Path;

use weirgate_log::Error;

use super::recovery;
use super::segment::{HEADER_LEN, Segment};

/// Writes a log file in `folder` that has `chunks` after its header, and then recovers and reads that file.
///
/// Panics if the index or a record claims more bytes than there are, or if a reader would make no progress.
pub fn log_file(folder: &Path, chunks: &[u8]) {
    let segment = Segment::at(folder, 0);
    fs::write(&segment.path, [&segment.header(), chunks].concat()).expect("the folder can be written");
    let index = recovery::scan(&segment, None).expect("its header is sound").index;
    assert!(index.end.position <= HEADER_LEN + chunks.len() as u64);
    let mut from = 0;
    while from < index.end.offset {
        let next = match segment.read(index.span(from, 1), from) {
            Ok(fetch) => {
                for record in fetch.records(from) {
                    let parts = record.body.key().into_iter().chain(record.body.value());
                    let names = record.body.headers().map(|(name, _)| name);
                    assert!(parts.chain(names).map(<[u8]>::len).sum::<usize>() < chunks.len());
                }
                fetch.next
            }
            Err(Error::Damaged { resume, .. }) => resume,
            Err(error) => panic!("{error}"),
        };
        assert!(next > from, "a reader would stay at {from}");
        from = next;
    }
}
