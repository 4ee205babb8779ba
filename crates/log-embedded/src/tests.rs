//! Runs the conformance suite on the embedded log, and tests its recovery from tears and damage, and its limits.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tempfile::TempDir;
use weirgate_deadline::Deadline;
use weirgate_log::*;
use weirgate_log_conformance::*;

use super::segment::{HEADER_LEN, Segment};
use crate::Embedded;

/// Holds an embedded log together with the temporary folder that it is in.
struct FolderRig {
    log: Embedded,
    folder: TempDir,
}

impl Rig for FolderRig {
    async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { log: Embedded::open(folder.path()).unwrap(), folder }
    }

    fn log(&self) -> &dyn Log {
        &self.log
    }

    async fn restart(self) -> Self {
        self.restart_after(|| {}).await
    }
}

impl FolderRig {
    /// Drops the log without closing it, as a crash would, runs `meddle` on its files, and opens it again.
    async fn restart_after(self, meddle: impl FnOnce()) -> Self {
        drop(self.log);
        meddle();
        loop {
            match Embedded::open(self.folder.path()) {
                // The thread that answered the last append may still hold the folder, and with it the lock.
                Err(Error::Locked { .. }) => tokio::task::yield_now().await,
                log => return Self { log: log.unwrap(), folder: self.folder },
            }
        }
    }

    /// Returns the paths of the first partition's files that have the extension `ending`, in order.
    fn files(&self, ending: &str) -> Vec<PathBuf> {
        let stream = fs::read_dir(self.folder.path().join("streams")).unwrap().next().unwrap().unwrap();
        let all = fs::read_dir(stream.path().join("0")).unwrap().map(|entry| entry.unwrap().path());
        let mut files: Vec<_> = all.filter(|path| path.extension().unwrap() == ending).collect();
        files.sort();
        files
    }
}

conformance_suite!(
    #[cfg(test)]
    conformance,
    FolderRig
);

const THREE: [&[&str]; 3] = [&["a", "b"], &["c", "d"], &["e", "f"]];

/// Writes three chunks of equal length to one partition. Returns the rig, the partition, its log file's path, that
/// file's bytes, and the length of one chunk.
async fn three_chunks() -> (FolderRig, PartitionId, PathBuf, Vec<u8>, usize) {
    let rig = FolderRig::start().await;
    let partition = stream_with(rig.log(), &THREE).await;
    let file = rig.files("log").remove(0);
    let bytes = fs::read(&file).unwrap();
    (rig, partition, file, bytes, chunk(THREE[0]).size())
}

#[tokio::test]
async fn a_tail_torn_at_any_byte_is_set_aside() {
    let _deadline = Deadline::start();
    let (mut rig, partition, file, bytes, chunk_len) = three_chunks().await;
    let whole = bytes.len() - chunk_len;
    for cut in whole + 1..bytes.len() {
        rig = rig.restart_after(|| fs::write(&file, &bytes[..cut]).unwrap()).await;
        assert_eq!(rig.log.append(&partition, chunks(&["x"])).await, Ok(4), "cut at {cut}");
        assert_eq!(read_to_end(rig.log(), &partition, 0).await.unwrap(), ["a", "b", "c", "d", "x"]);
        let aside = rig.files("torn").remove(0);
        assert_eq!(fs::read(&aside).unwrap(), bytes[whole..cut]);
        fs::remove_file(aside).unwrap();
    }
}

#[tokio::test]
async fn zeros_or_junk_after_the_last_chunk_are_set_aside() {
    let _deadline = Deadline::start();
    let (mut rig, partition, file, bytes, _) = three_chunks().await;
    let mut random = fastrand::Rng::with_seed(1);
    for tail in [vec![0; 4096], vec![0; 3], (0..700).map(|_| random.u8(..)).collect()] {
        rig = rig.restart_after(|| fs::write(&file, [&bytes[..], &tail].concat()).unwrap()).await;
        assert_eq!(rig.log.bounds(&partition).await.unwrap().end, 6);
        assert_eq!(fs::read(&file).unwrap(), bytes);
    }
    assert_eq!(rig.files("torn").len(), 3, "no tail replaces an earlier one");
}

#[tokio::test]
async fn a_lost_sector_is_a_tear_only_in_the_last_write() {
    let _deadline = Deadline::start();
    let (mut rig, partition, file, bytes, _) = three_chunks().await;
    for shared_a_sync in [true, false] {
        let mut bytes = bytes.clone();
        chunk(&["y".repeat(2000).as_str()]).write_at(6, true, &mut bytes);
        chunk(&["z"]).write_at(7, !shared_a_sync, &mut bytes);
        bytes[1024..1536].fill(0);
        rig = rig.restart_after(|| fs::write(&file, &bytes).unwrap()).await;
        assert_eq!(rig.log.bounds(&partition).await.unwrap().end, if shared_a_sync { 6 } else { 8 });
    }
}

#[tokio::test]
async fn any_flipped_byte_is_reported_and_nothing_is_deleted() {
    let _deadline = Deadline::start();
    let (mut rig, partition, file, bytes, chunk_len) = three_chunks().await;
    for at in HEADER_LEN as usize..bytes.len() {
        let number = (at - HEADER_LEN as usize) / chunk_len;
        let within = (at - HEADER_LEN as usize) % chunk_len;
        let mut flipped = bytes.clone();
        flipped[at] ^= 0xff;
        rig = rig.restart_after(|| fs::write(&file, &flipped).unwrap()).await;
        let all = read_to_end(rig.log(), &partition, 0).await;
        if (12..16).contains(&within) {
            assert_eq!(all.unwrap(), THREE.concat(), "the leader epoch is no part of any record");
            continue;
        }
        let first = number as u64 * 2;
        let position = (at - within) as u64;
        assert_eq!(all, Err(Error::Damaged { file: file.clone(), position, first, resume: first + 2 }), "byte {at}");
        assert_eq!(read_to_end(rig.log(), &partition, first + 2).await.unwrap(), THREE[number + 1..].concat());
        assert_eq!(rig.log.append(&partition, chunks(&["x"])).await, Ok(6), "byte {at}");
        assert!(fs::read(&file).unwrap().starts_with(&flipped));
    }
}

#[tokio::test]
async fn after_a_clean_stop_nothing_is_taken_for_a_tear() {
    let _deadline = Deadline::start();
    let rig = FolderRig::start().await;
    let partition = stream_with(rig.log(), &[&["\0".repeat(2000).as_str()]]).await;
    rig.log.close().await;
    let file = rig.files("log").remove(0);
    let mut bytes = fs::read(&file).unwrap();
    bytes[100] ^= 1;
    let rig = rig.restart_after(|| fs::write(&file, &bytes).unwrap()).await;
    assert!(matches!(rig.log.read(&partition, 0, 1).await, Err(Error::Damaged { first: 0, resume: 1, .. })));
}

/// Writes six large records, two to each log file. Returns the rig, the partition and the paths of the three files.
async fn three_files() -> (FolderRig, PartitionId, Vec<PathBuf>) {
    let rig = FolderRig::start().await;
    let large = "x".repeat(600_000);
    let partition = stream_with(rig.log(), &[&[large.as_str()][..]; 6]).await;
    let files = rig.files("log");
    assert_eq!(files.len(), 3);
    (rig, partition, files)
}

#[tokio::test]
async fn a_bad_or_missing_index_is_rebuilt() {
    let _deadline = Deadline::start();
    let (rig, partition, _) = three_files().await;
    let indexes = rig.files("index");
    let spoil = || {
        fs::remove_file(&indexes[0]).unwrap();
        fs::write(&indexes[1], b"WGIDX\0\0\x01 junk").unwrap();
    };
    assert_eq!(read_to_end(rig.restart_after(spoil).await.log(), &partition, 0).await.unwrap().len(), 6);
}

#[tokio::test]
async fn an_earlier_file_that_is_short_or_missing_is_damage() {
    let _deadline = Deadline::start();
    let (rig, partition, files) = three_files().await;
    let spoil = || {
        fs::remove_file(&files[0]).unwrap();
        fs::File::options().write(true).open(&files[1]).unwrap().set_len(700_000).unwrap();
    };
    let rig = rig.restart_after(spoil).await;
    assert!(matches!(rig.log.read(&partition, 0, 1).await, Err(Error::Damaged { first: 0, resume: 2, .. })));
    assert!(matches!(rig.log.read(&partition, 3, 1).await, Err(Error::Damaged { first: 3, resume: 4, .. })));
    assert_eq!(fs::metadata(&files[1]).unwrap().len(), 700_000);
}

#[tokio::test]
async fn trimming_gives_back_the_space() {
    let _deadline = Deadline::start();
    let (rig, partition, files) = three_files().await;
    rig.log.trim(&partition, 3).await.unwrap();
    assert_eq!(rig.files("log"), files[1..]);
    rig.log.trim(&partition, 6).await.unwrap();
    assert_eq!(rig.files("log"), [Segment::at(files[0].parent().unwrap(), 6).path]);
}

/// Creates a stream with `layout`, and writes a hundred records of 40,000 bytes to it in one append.
async fn hundred_records(layout: StreamLayout) -> (FolderRig, PartitionId) {
    let rig = FolderRig::start().await;
    let partition = rig.log.create_stream("s", layout).await.unwrap().partition(0);
    rig.log.append(&partition, vec![chunk(&[&"x".repeat(40_000)]); 100]).await.unwrap();
    (rig, partition)
}

#[tokio::test]
async fn trimming_within_a_file_leaves_a_hole_that_is_not_taken_for_damage() {
    let _deadline = Deadline::start();
    let (mut rig, partition) = hundred_records(StreamLayout::new(1, 1 << 30)).await;
    let file = rig.files("log").remove(0);
    let written_at = file.metadata().unwrap().modified().unwrap();
    for start in [50, 90] {
        rig.log.trim(&partition, start).await.unwrap();
        let metadata = file.metadata().unwrap();
        let left = (100 - start) * 40_000;
        let usage = rig.log.usage(&partition, Freshness::Exact).await.unwrap();
        let bytes = [metadata.blocks() * 512, usage.bytes.unwrap()];
        assert!(bytes.iter().all(|bytes| (left..left + 20_000).contains(bytes)), "{bytes:?}");
        assert_eq!(metadata.modified().unwrap(), written_at);
        rig = rig.restart().await;
        assert_eq!(read_to_end(rig.log(), &partition, start).await.unwrap().len() as u64, 100 - start);
        assert_eq!((rig.files("torn"), rig.log.offset_at(&partition, 0).await), (Vec::new(), Ok(start)));
    }
}

#[tokio::test]
async fn the_newest_records_that_fit_are_within_the_size_limit() {
    let _deadline = Deadline::start();
    let (rig, partition) = hundred_records(StreamLayout { max_size: Some(1_020_000), ..LAYOUT }).await;
    let usage = rig.log.usage(&partition, Freshness::Exact).await.unwrap();
    assert_eq!((rig.files("log").len(), usage.expired_before, usage.expiring_before), (25, 75, 80));
    rig.log.alter_stream("s", StreamLayout { max_size: Some(10), ..LAYOUT }).await.unwrap();
    assert_eq!(rig.log.usage(&partition, Freshness::Exact).await.unwrap().expired_before, 99);
}

#[tokio::test]
async fn age_goes_by_when_a_file_was_written_and_not_by_timestamps() {
    let _deadline = Deadline::start();
    const MINUTE: Duration = Duration::from_secs(60);
    let (rig, partition) = hundred_records(StreamLayout { max_age: Some(100 * 60_000), ..LAYOUT }).await;
    assert_eq!(rig.log.usage(&partition, Freshness::Exact).await.unwrap().expired_before, 0);
    let files = rig.files("log").into_iter().map(|path| fs::File::open(path).unwrap()).zip([101, 90, 50, 20]);
    let backdate = || {
        for (file, age_minutes) in files {
            file.set_modified(SystemTime::now() - age_minutes * MINUTE).unwrap();
        }
    };
    let rig = rig.restart_after(backdate).await;
    let usage = rig.log.usage(&partition, Freshness::Exact).await.unwrap();
    assert_eq!((usage.expired_before, usage.expiring_before), (27, 54));
    assert!((9 * MINUTE..=10 * MINUTE).contains(&usage.next_expiry.unwrap()));
    rig.log.append(&partition, chunks(&["new"])).await.unwrap();
    assert_eq!(rig.files("log").len(), 5, "a new record must not keep old ones");
}

#[tokio::test]
async fn unknown_versions_are_refused_by_name() {
    let _deadline = Deadline::start();
    let (rig, partition, file, mut bytes, _) = three_chunks().await;
    bytes[7] = 9;
    let rig = rig.restart_after(|| fs::write(&file, &bytes).unwrap()).await;
    assert_eq!(rig.log.bounds(&partition).await, Err(Error::UnknownVersion { file, found: 9 }));

    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("folder.json"), r#"{"version":2}"#).unwrap();
    assert!(matches!(Embedded::open(folder.path()), Err(Error::UnknownVersion { found: 2, .. })));
}

#[tokio::test]
async fn one_process_holds_the_folder_and_an_idle_partition_holds_no_file() {
    let _deadline = Deadline::start();
    let (rig, partition, file, ..) = three_chunks().await;
    rig.log.read(&partition, 0, 1).await.unwrap();
    let second = Embedded::open(rig.folder.path()).err().unwrap().to_string();
    assert!(second.contains(&format!("process {}", std::process::id())), "{second}");
    let open = fs::read_dir(Path::new("/proc/self/fd")).unwrap();
    assert!(open.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()).all(|path| path != file));
}
