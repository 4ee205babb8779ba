//! Checks what every engine of the log must do. An engine runs the suite with
//! `conformance_suite!(#[attribute of each test] module, Rig)`.

use std::sync::Arc;

use tokio::sync::watch;
#[doc(hidden)]
pub use weirgate_deadline::Deadline;
use weirgate_log::*;
use weirgate_record::{Chunk, ChunkBuilder, RecordRef};

/// A rig is an engine's test fixture. It provides each check with an empty log of its own.
#[expect(async_fn_in_trait, reason = "no check sends a rig to another thread")]
pub trait Rig: Sized {
    async fn start() -> Self;
    fn log(&self) -> &dyn Log;
    /// Opens the same log again, as the next process would find it.
    async fn restart(self) -> Self;
}

/// Makes a module with one test for each check.
#[macro_export]
macro_rules! conformance_suite {
    (#[$mark:meta] $module:ident, $rig:ty) => {
        $crate::conformance_suite!(#[$mark] $module, $rig:
            appends_land_in_the_order_of_the_calls
            records_come_back_unchanged
            small_reads_always_make_progress
            reading_at_and_past_the_end
            reading_trimmed_records_names_the_start
            offsets_go_on_after_everything_is_trimmed
            streams_are_made_listed_grown_and_deleted
            a_stream_made_again_is_another_stream
            offsets_are_found_by_time
            watchers_hear_of_appends);
    };
    (#[$mark:meta] $module:ident, $rig:ty: $($check:ident)*) => {
        mod $module {
            use super::*;
            $(#[tokio::test]
            #[$mark]
            async fn $check() {
                let _deadline = $crate::Deadline::start();
                $crate::$check(<$rig as $crate::Rig>::start().await).await;
            })*
        }
    };
}

/// The checks' streams have this layout: one partition, and files of 1 MiB.
pub const LAYOUT: StreamLayout = StreamLayout::new(1, 1 << 20);

/// Returns [`chunk`]'s one chunk as a list, which is what [`Log::append`] takes.
pub fn chunks(values: &[&str]) -> Vec<Chunk> {
    vec![chunk(values)]
}

/// Builds a chunk with one record for each of `values`. The records have no key and no headers.
pub fn chunk(values: &[&str]) -> Chunk {
    let mut builder = ChunkBuilder::default();
    for value in values {
        builder.push(1, None, Some(value.as_bytes()), []);
    }
    builder.finish().unwrap()
}

/// Creates the stream `s`, makes one append for each of `batches`, and returns the stream's only partition.
pub async fn stream_with(log: &dyn Log, batches: &[&[&str]]) -> PartitionId {
    let partition = log.create_stream("s", LAYOUT).await.unwrap().partition(0);
    for values in batches {
        log.append(&partition, chunks(values)).await.unwrap();
    }
    partition
}

/// Returns the values of a fetch's records at offset `from` and later, as text.
pub fn values(fetch: &Fetch, from: u64) -> Vec<String> {
    fetch.records(from).map(|record| String::from_utf8_lossy(record.body.value().unwrap()).into()).collect()
}

/// Returns the values from offset `from` to the end. It reads them with the smallest reads that can be asked for.
pub async fn read_to_end(log: &dyn Log, partition: &PartitionId, mut from: u64) -> Result<Vec<String>> {
    let mut all = Vec::new();
    while from < log.bounds(partition).await?.end {
        let fetch = log.read(partition, from, 1).await?;
        assert!(fetch.next > from);
        all.extend(values(&fetch, from));
        from = fetch.next;
    }
    Ok(all)
}

pub async fn appends_land_in_the_order_of_the_calls(rig: impl Rig) {
    let partition = stream_with(rig.log(), &[]).await;
    let sent: Vec<String> = (0..500).map(|number| number.to_string()).collect();
    let appends: Vec<_> = sent.iter().map(|value| rig.log().append(&partition, chunks(&[value]))).collect();
    for (offset, append) in appends.into_iter().enumerate().rev() {
        assert_eq!(append.await, Ok(offset as u64));
    }
    let rig = rig.restart().await;
    assert_eq!(read_to_end(rig.log(), &partition, 0).await.unwrap(), sent);
}

pub async fn records_come_back_unchanged(rig: impl Rig) {
    let partition = stream_with(rig.log(), &[]).await;
    let headers: [(&[u8], Option<&[u8]>); 4] =
        [(b"a", Some(b"1")), (b"b", None), (b"a", Some(b"2")), (b"c", Some(b""))];
    let fields: [Option<&[u8]>; 4] = [None, Some(b""), Some(b"\n"), Some(b"\xff\xfe")];
    let mut builder = ChunkBuilder::default();
    for field in fields {
        builder.push(42, field, field, headers);
    }
    rig.log().append(&partition, vec![builder.finish().unwrap()]).await.unwrap();

    let fetch = rig.log().read(&partition, 0, 1 << 20).await.unwrap();
    assert_eq!(fetch.records(0).count(), 4);
    for (RecordRef { timestamp, body, .. }, field) in fetch.records(0).zip(fields) {
        assert_eq!((timestamp, body.key(), body.value()), (42, field, field));
        assert_eq!(body.headers().collect::<Vec<_>>(), headers);
    }
}

pub async fn small_reads_always_make_progress(rig: impl Rig) {
    let sent: Vec<String> = (0..60).map(|number| format!("{number:>50000}")).collect();
    let partition = stream_with(rig.log(), &[]).await;
    for three in sent.chunks(3) {
        rig.log().append(&partition, chunks(&[&three[0], &three[1], &three[2]])).await.unwrap();
    }
    let rig = rig.restart().await;
    for from in [0, 1, 20, 59] {
        assert!(read_to_end(rig.log(), &partition, from).await.unwrap() == sent[from as usize..]);
    }
}

pub async fn reading_at_and_past_the_end(rig: impl Rig) {
    let partition = stream_with(rig.log(), &[]).await;
    assert_eq!(rig.log().read(&partition, 0, 1).await.unwrap().next, 0);
    rig.log().append(&partition, chunks(&["a", "b"])).await.unwrap();
    let at_end = rig.log().read(&partition, 2, 1).await.unwrap();
    assert_eq!((at_end.records(2).count(), at_end.next), (0, 2));
    assert_eq!(rig.log().read(&partition, 3, 1).await.unwrap_err(), Error::PastEnd { partition, end: 2 });
}

pub async fn reading_trimmed_records_names_the_start(rig: impl Rig) {
    let partition = stream_with(rig.log(), &[&["a"], &["b", "c"], &["d"]]).await;
    rig.log().trim(&partition, 2).await.unwrap();
    rig.log().trim(&partition, 1).await.unwrap();
    assert!(matches!(rig.log().trim(&partition, 5).await, Err(Error::PastEnd { end: 4, .. })));
    let rig = rig.restart().await;
    assert_eq!(rig.log().bounds(&partition).await, Ok(Bounds { start: 2, end: 4 }));
    assert_eq!(read_to_end(rig.log(), &partition, 2).await.unwrap(), ["c", "d"]);
    assert_eq!(rig.log().offset_at(&partition, 0).await, Ok(2));
    assert_eq!(rig.log().read(&partition, 1, 1).await.unwrap_err(), Error::Trimmed { partition, start: 2 });
}

pub async fn offsets_go_on_after_everything_is_trimmed(rig: impl Rig) {
    let partition = stream_with(rig.log(), &[&["a", "b"]]).await;
    rig.log().trim(&partition, 2).await.unwrap();
    let rig = rig.restart().await;
    assert_eq!(rig.log().append(&partition, chunks(&["c", "d"])).await, Ok(3));
    assert_eq!(read_to_end(rig.log(), &partition, 2).await.unwrap(), ["c", "d"]);
}

pub async fn streams_are_made_listed_grown_and_deleted(rig: impl Rig) {
    let log = rig.log();
    log.create_stream("b", LAYOUT).await.unwrap();
    let first = log.create_stream("a", LAYOUT).await.unwrap();
    assert_eq!(log.create_stream("a", LAYOUT).await, Err(Error::StreamExists("a".into())));
    assert!(matches!(log.bounds(&first.partition(1)).await, Err(Error::NoSuchPartition { count: 1, .. })));

    let layout = StreamLayout { partitions: 3, max_age: Some(86_400_000), max_size: Some(1 << 30), ..LAYOUT };
    let grown = log.alter_stream("a", layout).await.unwrap();
    assert_eq!((grown.id, grown.layout), (first.id, layout));
    assert_eq!(log.append(&grown.partition(2), chunks(&["x"])).await, Ok(0));
    assert!(matches!(log.alter_stream("a", LAYOUT).await, Err(Error::CannotShrink { .. })));
    // Kafka also lists internal topics, whose names start with two underscores.
    let listed =
        async |log: &dyn Log| log.streams().await.unwrap().into_iter().filter(|stream| !stream.name.starts_with("__"));
    assert_eq!(listed(log).await.map(|stream| stream.name.to_string()).collect::<Vec<_>>(), ["a", "b"]);

    log.delete_stream("b").await.unwrap();
    assert_eq!(log.delete_stream("b").await, Err(Error::NoSuchStream("b".into())));
    assert_eq!(listed(log).await.collect::<Vec<_>>(), std::slice::from_ref(&grown));
    assert_eq!(rig.restart().await.log().stream("a").await, Ok(grown));
}

pub async fn a_stream_made_again_is_another_stream(rig: impl Rig) {
    let old = stream_with(rig.log(), &[&["old"]]).await;
    rig.log().delete_stream("s").await.unwrap();
    let new = stream_with(rig.log(), &[&["new"]]).await;
    assert_ne!(old.stream_id, new.stream_id);
    assert_eq!(rig.log().append(&old, chunks(&["late"])).await, Err(Error::NoSuchStream("s".into())));
    assert_eq!(rig.log().read(&old, 0, 1).await.unwrap_err(), Error::NoSuchStream("s".into()));
    assert_eq!(read_to_end(rig.log(), &new, 0).await.unwrap(), ["new"]);
}

pub async fn offsets_are_found_by_time(rig: impl Rig) {
    let partition = stream_with(rig.log(), &[]).await;
    let filler = vec![0; 300_000];
    for times in [[10, 20], [15, 40], [30, 35], [50, 60]] {
        let mut builder = ChunkBuilder::default();
        for time in times {
            builder.push(time, None, Some(&filler), []);
        }
        rig.log().append(&partition, vec![builder.finish().unwrap()]).await.unwrap();
    }
    for (time, offset) in [(-5, 0), (11, 1), (21, 3), (33, 3), (41, 6), (60, 7), (61, 8)] {
        assert_eq!(rig.log().offset_at(&partition, time).await, Ok(offset), "at {time}");
    }
}

pub async fn watchers_hear_of_appends(rig: impl Rig) {
    /// Passes each end that the log announces to a channel.
    struct Ends(watch::Sender<u64>);
    impl Watcher for Ends {
        fn moved(&self, end: u64) {
            self.0.send_replace(end);
        }
    }
    let partition = stream_with(rig.log(), &[]).await;
    let (sender, mut ends) = watch::channel(0);
    let watcher: Arc<dyn Watcher> = Arc::new(Ends(sender));
    rig.log().watch(&partition, Arc::downgrade(&watcher)).unwrap();
    rig.log().append(&partition, chunks(&["a", "b"])).await.unwrap();
    ends.wait_for(|end| *end == 2).await.unwrap();
    assert_eq!(read_to_end(rig.log(), &partition, 0).await.unwrap(), ["a", "b"]);
}
