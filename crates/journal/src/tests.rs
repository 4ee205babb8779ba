//! Tests journals on the embedded log: fencing, feature levels, split commits, snapshots and shared journals.

use std::collections::BTreeMap;
use std::sync::Arc;

use weirgate_deadline::Deadline;
use weirgate_ids::Offset;
use weirgate_log::{Log, PartitionId, StreamLayout};
use weirgate_log_embedded::Embedded;
use weirgate_record::ChunkBuilder;

use crate::record::{JournalRecord, MAX_PAYLOAD_BYTES};
use crate::{Error, FeatureLevel, Journal, Observer, Sequence, SharedJournal, State};

/// A state made of named texts. The commit `a=text` replaces the part `a`, as a snapshot does, and `a+text` adds to it.
#[derive(Default, Debug)]
struct Parts(BTreeMap<u8, String>);

impl State for Parts {
    fn apply(&mut self, payload: &[u8]) -> Result<(), String> {
        let [name, how, text @ ..] = payload else { return Err("too short".into()) };
        let part = self.0.entry(*name).or_default();
        if *how == b'=' {
            part.clear();
        }
        part.push_str(str::from_utf8(text).unwrap());
        Ok(())
    }
}

/// One journal's partition, in a temporary folder.
struct Shard {
    log: Arc<dyn Log>,
    partition: PartitionId,
    _folder: tempfile::TempDir,
}

impl Shard {
    async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let log = Arc::new(Embedded::open(folder.path()).unwrap());
        let layout = StreamLayout { uses_reserve: true, ..StreamLayout::new(1, 1 << 16) };
        let partition = log.create_stream("j", layout).await.unwrap().partition(0);
        Self { log, partition, _folder: folder }
    }

    async fn claim(&self) -> Result<(Journal, Vec<String>), Error> {
        self.claim_at(FeatureLevel::LATEST).await
    }

    /// Claims the journal, and returns it with the text of each part that replay found.
    async fn claim_at(&self, level: FeatureLevel) -> Result<(Journal, Vec<String>), Error> {
        let (journal, parts) = Journal::claim::<Parts>(self.log.clone(), self.partition.clone(), level).await?;
        Ok((journal, parts.0.into_values().collect()))
    }

    async fn owner(&self) -> Journal {
        let (journal, _) = self.claim().await.unwrap();
        journal
    }

    /// Replays the journal. This claims it too, and so fences its owner.
    async fn state(&self) -> Vec<String> {
        let (_, parts) = self.claim().await.unwrap();
        parts
    }

    /// Appends a record directly to the log, so that a test can write what no [`Journal`] would.
    async fn forge(&self, record: JournalRecord<'_>) {
        self.log.append(&self.partition, vec![record.to_chunk(FeatureLevel::LATEST)]).await.unwrap();
    }

    async fn start(&self) -> Offset {
        self.log.bounds(&self.partition).await.unwrap().start
    }
}

#[tokio::test]
async fn pipelined_commits_are_committed_in_order() {
    let _deadline = Deadline::start();
    let shard = Shard::new().await;
    let mut journal = shard.owner().await;
    for sequence in [b"a+1", b"a+2", b"a+3"].map(|payload| journal.commit(payload)) {
        assert_eq!(journal.committed().await, Ok(sequence));
    }
    assert_eq!(shard.state().await, ["123"]);
}

#[tokio::test]
async fn a_claim_fences_the_old_owner_whose_commits_then_disturb_no_one() {
    let _deadline = Deadline::start();
    let shard = Shard::new().await;
    let mut old = shard.owner().await;
    let mut new = shard.owner().await;
    old.commit(b"a+old");
    assert_eq!(old.committed().await, Err(Error::Fenced));
    old.commit(b"a+older");
    assert_eq!(old.committed().await, Err(Error::Fenced));
    new.commit(b"a+new");
    new.flush().await.unwrap();
    assert_eq!(shard.state().await, ["new"]);
}

#[tokio::test]
async fn a_higher_level_takes_over_a_lower_one_which_can_never_fence_it() {
    let _deadline = Deadline::start();
    let shard = Shard::new().await;
    let (mut lower, _) = shard.claim_at(FeatureLevel::FIRST).await.unwrap();
    lower.commit(b"a+1");
    lower.flush().await.unwrap();
    let mut higher = shard.owner().await;
    lower.commit(b"a+late");
    assert_eq!(lower.committed().await, Err(Error::Fenced));
    assert_eq!(shard.claim_at(FeatureLevel::FIRST).await.err(), Some(Error::Fenced));
    higher.commit(b"a+2");
    higher.flush().await.unwrap();
    assert_eq!(shard.state().await, ["12"]);
}

#[tokio::test]
async fn a_commit_that_is_doubled_or_follows_a_lost_one_is_ignored() {
    let _deadline = Deadline::start();
    let shard = Shard::new().await;
    let epoch = shard.owner().await.epoch();
    let commits: [(Sequence, &[u8]); 3] = [(0, b"a+1"), (0, b"a+1"), (2, b"a+3")];
    for (sequence, payload) in commits {
        shard.forge(JournalRecord::Commit { epoch, sequence, continues: false, starts_snapshot: false, payload }).await;
    }
    assert_eq!(shard.state().await, ["1"]);
}

#[tokio::test]
async fn a_large_commit_takes_effect_whole_or_not_at_all() {
    let _deadline = Deadline::start();
    let shard = Shard::new().await;
    let mut journal = shard.owner().await;
    let text = "x".repeat(2 * MAX_PAYLOAD_BYTES);
    let sequence = journal.commit(format!("a={text}").as_bytes());
    assert_eq!((sequence, journal.committed().await), (2, Ok(2)));
    let first_half = JournalRecord::Commit {
        epoch: journal.epoch(),
        sequence: 3,
        continues: true,
        starts_snapshot: false,
        payload: b"a=half of a commit",
    };
    shard.forge(first_half).await;

    let mut next = shard.owner().await;
    next.commit(b"b=whole");
    next.flush().await.unwrap();
    assert!(shard.state().await == [text, "whole".into()]);
}

#[tokio::test]
async fn a_snapshot_is_trimmed_to_only_when_its_last_commit_is_committed() {
    let _deadline = Deadline::start();
    let shard = Shard::new().await;
    let mut journal = shard.owner().await;
    journal.commit(b"a+1");
    journal.commit(b"b+1");
    journal.begin_snapshot();
    journal.commit(b"a=1");
    journal.commit(b"a+2");
    journal.commit(b"b+2");
    journal.flush().await.unwrap();
    assert_eq!(shard.start().await, 0);

    journal.end_snapshot(b"b=12");
    journal.commit(b"b+3");
    journal.flush().await.unwrap();
    assert_eq!(shard.start().await, 3);
    assert_eq!(shard.state().await, ["12", "123"]);
}

#[tokio::test]
async fn a_read_back_that_meets_a_trim_is_doubtful() {
    let _deadline = Deadline::start();
    let shard = Shard::new().await;
    let mut old = shard.owner().await;
    let mut new = shard.owner().await;
    new.begin_snapshot();
    new.end_snapshot(b"a=new");
    new.flush().await.unwrap();
    old.commit(b"a=old");
    assert_eq!(old.committed().await, Err(Error::Doubtful));
    assert_eq!(shard.state().await, ["new"]);
}

#[tokio::test]
async fn a_journal_s_size_follows_the_state_and_not_the_history() {
    let _deadline = Deadline::start();
    let shard = Shard::new().await;
    let mut journal = shard.owner().await;
    let payload = format!("a={}", "x".repeat(10_000));
    for _ in 0..300 {
        if journal.wants_snapshot() {
            journal.begin_snapshot();
            journal.end_snapshot(payload.as_bytes());
        }
        journal.commit(payload.as_bytes());
        journal.flush().await.unwrap();
        let bounds = shard.log.bounds(&shard.partition).await.unwrap();
        assert!(bounds.end - bounds.start < 30, "{bounds:?}");
    }
}

#[tokio::test]
async fn what_cannot_be_understood_is_refused() {
    let _deadline = Deadline::start();
    let shard = Shard::new().await;
    let mut later_version = ChunkBuilder::default();
    later_version.push(0, None, Some(&[7, 1]), []);
    shard.log.append(&shard.partition, vec![later_version.finish().unwrap()]).await.unwrap();
    assert_eq!(shard.claim().await.err(), Some(Error::UnknownVersion { offset: 0, found: 7 }));

    shard.log.trim(&shard.partition, 1).await.unwrap();
    assert!(matches!(shard.claim().await, Err(Error::Unreadable { offset: 1, .. })));
}

/// An observer that keeps each note, and the first four bytes of each commit.
#[derive(Default)]
struct Shown(std::sync::Mutex<Vec<String>>);

impl Observer for Shown {
    fn commit(&self, payload: &[u8]) -> Result<(), String> {
        self.note(0, &payload[..payload.len().min(4)]);
        Ok(())
    }

    fn note(&self, _: Offset, payload: &[u8]) {
        self.0.lock().unwrap().push(String::from_utf8_lossy(payload).into());
    }
}

#[tokio::test]
async fn a_shared_journal_takes_a_commit_only_from_one_who_has_seen_all_before_it() {
    let _deadline = Deadline::start();
    let folder = tempfile::tempdir().unwrap();
    let log: Arc<dyn Log> = Arc::new(Embedded::open(folder.path()).unwrap());
    let partition = log.create_stream("j", StreamLayout::new(1, 1 << 16)).await.unwrap().partition(0);
    let [(mut a, by_a), (mut b, by_b), (mut late, by_late)] =
        [(); 3].map(|()| (SharedJournal::new(log.clone(), partition.clone()), Shown::default()));
    SharedJournal::note(&*log, &partition, b"note").await.unwrap();
    let is_snapshot = false;
    a.commit(b"a1", is_snapshot, &by_a).await.unwrap();
    late.read_to(a.position(), &by_late).await.unwrap();
    assert_eq!(b.commit(b"lost", is_snapshot, &by_b).await, Err(Error::Fenced));
    b.commit(b"b1", is_snapshot, &by_b).await.unwrap();
    assert_eq!(a.commit(b"lost", is_snapshot, &by_a).await, Err(Error::Fenced));

    // This snapshot takes two records. The trim then overtakes `late`, which must go on from the snapshot.
    let is_snapshot = true;
    let snapshot = a.commit(&vec![b's'; 600_000], is_snapshot, &by_a).await.unwrap();
    b.read_to(a.position(), &by_b).await.unwrap();
    log.trim(&partition, snapshot).await.unwrap();
    late.read_to(a.position(), &by_late).await.unwrap();
    let [by_a, by_b, by_late] = [by_a, by_b, by_late].map(|shown| shown.0.into_inner().unwrap().join(" "));
    assert_eq!([by_a, by_b, by_late], ["note a1 b1 ssss", "note a1 b1 ssss", "note a1 ssss"]);
}
