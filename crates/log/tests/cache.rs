//! These tests put the read cache in front of the embedded log.

use std::sync::Arc;

use weirgate_deadline::Deadline;
use weirgate_log::{Fetch, Log, READ_BYTES, ReadCache};
use weirgate_log_conformance::{chunks, stream_with, values};
use weirgate_log_embedded::Embedded;

/// Returns the address of a fetch's last chunk. Two fetches have the same address only if they share their bytes.
fn address_of(fetch: &Fetch) -> *const u8 {
    fetch.chunks.last().unwrap().bytes().as_ptr()
}

#[tokio::test]
async fn nearby_readers_share_one_read() {
    let _deadline = Deadline::start();
    let folder = tempfile::tempdir().unwrap();
    let log = Arc::new(Embedded::open(folder.path()).unwrap());
    let partition = stream_with(&*log, &[&["a", "b"], &["c"]]).await;
    let cache = ReadCache::new(log.clone(), 1 << 20);

    let (first, second) = tokio::join!(cache.read(&partition, 0, READ_BYTES), cache.read(&partition, 0, READ_BYTES));
    let first = first.unwrap();
    assert_eq!(address_of(&first), address_of(&second.unwrap()));
    let later = cache.read(&partition, 2, READ_BYTES).await.unwrap();
    assert_eq!((address_of(&first), values(&later, 2)), (address_of(&later), vec!["c".into()]));

    assert_eq!(cache.read(&partition, 3, READ_BYTES).await.unwrap().next, 3);
    log.append(&partition, chunks(&["d"])).await.unwrap();
    assert_eq!(values(&cache.read(&partition, 3, READ_BYTES).await.unwrap(), 3), ["d"]);
    assert_eq!(values(&cache.read(&partition, 1, READ_BYTES).await.unwrap(), 1), ["b", "c", "d"]);
}

#[tokio::test]
async fn a_read_sees_every_append_that_came_before_it() {
    let _deadline = Deadline::start();
    let folder = tempfile::tempdir().unwrap();
    let log = Arc::new(Embedded::open(folder.path()).unwrap());
    let partition = stream_with(&*log, &[]).await;
    let cache = ReadCache::new(log.clone(), 1 << 20);
    for offset in 0..20 {
        let mut earlier = Box::pin(cache.read(&partition, offset, READ_BYTES));
        let _ = futures::poll!(&mut earlier);
        log.append(&partition, chunks(&["a"])).await.unwrap();
        assert_eq!(cache.read(&partition, offset, READ_BYTES).await.unwrap().next, offset + 1);
    }
}

#[tokio::test]
async fn stays_within_its_budget() {
    let _deadline = Deadline::start();
    const BUDGET: usize = 2 << 20;
    let folder = tempfile::tempdir().unwrap();
    let log = Arc::new(Embedded::open(folder.path()).unwrap());
    let large = "x".repeat(300_000);
    let partition = stream_with(&*log, &[&[large.as_str()][..]; 20]).await;
    let cache = ReadCache::new(log, BUDGET);
    let mut reads = Vec::new();
    let mut from = 0;
    while from < 20 {
        let fetch = cache.read(&partition, from, READ_BYTES).await.unwrap();
        let next = fetch.next;
        assert!(next > from);
        reads.push((from, fetch));
        from = next;
    }

    // Check the newest reads first, because a miss makes the cache evict another read.
    let mut kept = 0;
    for (from, first) in reads.iter().rev() {
        let again = cache.read(&partition, *from, first.chunks.iter().map(|chunk| chunk.size()).sum()).await.unwrap();
        if address_of(&again) == address_of(first) {
            kept += first.chunks.len() * large.len();
        }
    }
    assert!(kept > 0 && kept <= BUDGET, "{kept} bytes are kept");
}
