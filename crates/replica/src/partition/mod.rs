//! The state machine of one partition.
//!
//! Three things go on side by side, each with at most one piece of I/O under way. `ingest` reads records into the rows.
//! `fetcher` keeps the manifest up to date. The rest share [`Work`], and take turns in the order of
//! [`PartitionReplica::choose_work`].

mod commit;
mod fetcher;
mod flush;
mod ingest;
mod merge;
mod repair;
mod requests;
mod seek;
mod sync;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weirgate_api::{Error, Reason};
use weirgate_ids::NodeId;
use weirgate_manifest::{Manifest, Segment};

pub use self::commit::unused_files;
use self::fetcher::{FetchNumber, Fetcher};
use self::flush::SeenCut;
use self::ingest::Ingest;
pub use self::ingest::ReadProblem;
use self::repair::Repairs;
use self::requests::Requests;
pub use self::seek::check_seek_uncovers_nothing;
use crate::host::{Host, Now, Role, Settings};
use crate::messages::{Action, Event, RequestId};

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A damaged file may have been restored after this long.
const RETRY_DAMAGE_AFTER: Duration = Duration::from_secs(10);

/// This is one partition of one table, on one node.
///
/// Call [`Self::handle`] for each event, then [`Self::advance`], and then carry out each [`Self::poll_action`]. Call
/// `advance` again at [`Self::poll_deadline`].
pub struct PartitionReplica {
    /// The table's name and the partition's number, for messages.
    table: Arc<str>,
    index: u32,
    node: NodeId,
    is_upsert: bool,
    /// The version of the columns that this replica reads records into, as in [`Manifest::columns`].
    columns: u32,

    ingest: Ingest,
    fetcher: Fetcher,
    work: Work,
    repairs: Repairs,
    requests: Requests,

    /// The generation that the rows are of, once the replica has begun to load any.
    rows_generation: Option<u64>,
    /// The count of seeks as of which the rows are known to be of the right generation.
    seeks_applied: u64,
    /// Since when the manifest has been past the rows' position.
    behind_since: Option<Instant>,
    seen_cut: Option<SeenCut>,
    /// Whether anything has happened that could make a merge worthwhile. Looking for one at each read costs too much.
    may_merge: bool,
    /// Whether the driver must keep the files that it last uploaded, because a `Gather` may want them.
    has_offer: bool,
    /// Why the rows could not be brought in line with the manifest, or be stored.
    failure: Option<Failure>,
    merge_failure: Option<Error>,

    actions: VecDeque<Action>,
    deadline: Option<Instant>,
}

/// This is what a replica is doing about its segments.
enum Work {
    Idle,
    /// It is getting the files of segments that it lacks.
    Gathering(Arc<Manifest>),
    /// Some of those files could not be had. A merge may have replaced them, which a new manifest would show.
    Rechecking {
        manifest: Arc<Manifest>,
        fetch: FetchNumber,
        failure: Option<Error>,
    },
    /// It has the files, and waits for the rows to stand still.
    Gathered(Arc<Manifest>),
    Applying {
        manifest: Arc<Manifest>,
        moves_position: bool,
    },
    Uploading {
        base: Arc<Manifest>,
        purpose: Purpose,
    },
    /// It has proposed a change, which offers these files.
    Proposing {
        base: Arc<Manifest>,
        offered: Option<Segment>,
        purpose: Purpose,
    },
    /// It is deleting the files that its change has made needless.
    Deleting,
    Repairing(Arc<Manifest>),
}

/// This says what an upload or a proposal is for.
#[derive(Clone, Copy)]
enum Purpose {
    Cut,
    Store,
    Merge,
    Expire,
    Repair,
    Seek(RequestId),
}

struct Failure {
    error: Error,
    retry_at: Instant,
}

/// This is how a partition stands, for queries and for reports.
#[derive(Clone, Default)]
pub struct Status {
    /// The latest manifest that the replica knows. The rows may not be in line with it yet.
    pub manifest: Option<Arc<Manifest>>,
    /// The rows may be served only while this is at least the table's count of seeks.
    pub seeks_applied: u64,
    /// Until the log has answered a read, the records that the replica needs may be gone without its knowing.
    pub has_tried_the_log: bool,
    pub read_problem: Option<ReadProblem>,
    /// Why segments cannot be loaded, stored or repaired.
    pub failure: Option<Error>,
    pub merge_failure: Option<Error>,
    /// The segments that are damaged, and could not be rebuilt.
    pub damaged: Vec<Segment>,
}

/// This is what one call of [`PartitionReplica::advance`] works with.
struct Step<'a, H> {
    now: Now,
    settings: Settings,
    host: &'a H,
}

/// This says whether the next kind of work may have its turn.
#[derive(PartialEq)]
enum Turn {
    /// Some work has begun or must be waited for, so no less urgent work may begin.
    Taken,
    Free,
}

fn reloading() -> Error {
    Error::new(Reason::Unavailable, "the table is being loaded again; try again")
}

impl PartitionReplica {
    pub fn new(table: Arc<str>, index: u32, node: NodeId, is_upsert: bool, columns: u32) -> Self {
        Self {
            table,
            index,
            node,
            is_upsert,
            columns,
            ingest: Ingest::default(),
            fetcher: Fetcher::default(),
            work: Work::Idle,
            repairs: Repairs::default(),
            requests: Requests::default(),
            rows_generation: None,
            seeks_applied: 0,
            behind_since: None,
            seen_cut: None,
            may_merge: false,
            has_offer: false,
            failure: None,
            merge_failure: None,
            actions: VecDeque::new(),
            deadline: None,
        }
    }

    pub fn handle(&mut self, now: Now, event: Event) {
        match event {
            Event::Readable => self.ingest.wake(),
            Event::HostChanged => self.handle_host_changed(now),
            Event::HeardOfRevision(revision) => self.fetcher.hear_of(revision),
            Event::ManifestMayHaveChanged => self.fetcher.want_newer(),
            Event::SawManifest(manifest) => self.learn_manifest(now, manifest),
            Event::Request(id, request) => self.add_request(now, id, request),
            Event::Cancel(id) => self.requests.remove(id),
            Event::StoreStalled(error) => self.fail_unproposed_seeks(&error),
            Event::Read(outcome) => self.handle_read(now, outcome),
            Event::Taken(outcome) => self.handle_taken(now, outcome),
            Event::Fetched(result) => self.handle_fetched(now, result),
            Event::Proposed(result) => self.handle_proposed(now, result),
            Event::Gathered(result) => self.handle_gathered(result),
            Event::Applied(result) => self.handle_applied(now, result),
            Event::Uploaded(result) => self.handle_uploaded(now, result),
            Event::Deleted => self.work = Work::Idle,
            Event::Repaired(result) => self.handle_repaired(now, result),
        }
    }

    fn handle_host_changed(&mut self, now: Now) {
        self.ingest.wake();
        self.may_merge = true;
        self.look_for_damage_again(now);
    }

    /// Acts on all that has happened.
    pub fn advance(&mut self, now: Now, host: &impl Host) {
        let step = Step { now, settings: host.settings(), host };
        self.deadline = None;
        if step.settings.role == Role::Absent {
            self.leave(&step);
            return;
        }
        self.settle_requests(&step);
        self.continue_sync(&step);
        if matches!(self.work, Work::Idle) {
            self.choose_work(&step);
        }
        self.take_up_seeks();
        // Ingest comes after the work, so that work which needs the rows to stand still is not kept waiting.
        self.advance_ingest(&step);
        self.fetch_if_due(&step);
    }

    /// Begins the most urgent piece of work that is due.
    fn choose_work(&mut self, step: &Step<'_, impl Host>) {
        if self.seek_if_asked(step) == Turn::Taken || step.settings.has_ended {
            return;
        }
        let Some(manifest) = self.fetcher.current(step.settings.seeks) else { return };
        if self.drop_rows_of_old_generation(step, &manifest) == Turn::Taken {
            return;
        }
        let is_synced = self.is_synced_with(step, &manifest);
        let may_retry = self.may_retry(step.now);
        if !is_synced && may_retry && self.sync(step, &manifest) == Turn::Taken {
            return;
        }
        // An upsert table cannot even be loaded until it is repaired, so this does not wait for the rows.
        if self.repair_if_due(step, &manifest) == Turn::Taken || !is_synced {
            return;
        }
        self.answer_refreshes();
        if !may_retry || self.merge_or_expire_if_due(step, &manifest) == Turn::Taken {
            return;
        }
        self.answer_seals(step, &manifest);
        if self.flush_if_due(step, &manifest) == Turn::Free {
            self.failure = None;
            self.has_offer = false;
        }
    }

    /// Lets go of a partition that is no longer placed here, once nothing works on its rows.
    fn leave(&mut self, step: &Step<'_, impl Host>) {
        self.answer_all_for_absence();
        if let Work::Rechecking { .. } | Work::Gathered(_) = self.work {
            self.work = Work::Idle;
        }
        self.ingest.drop_records();
        if matches!(self.work, Work::Idle) && !self.ingest.is_taking() {
            self.release_rows(step);
            self.fetcher.forget();
            self.repairs = Repairs::default();
            self.failure = None;
            self.merge_failure = None;
        }
    }

    fn release_rows(&mut self, step: &Step<'_, impl Host>) {
        if self.rows_generation.take().is_some() {
            step.host.release();
        }
        self.ingest.forget_rows();
        self.behind_since = None;
        self.seen_cut = None;
        self.has_offer = false;
    }

    /// Notes that loading or storing has failed. Those who wait for either are told, and it is tried again later.
    fn fail(&mut self, now: Now, error: Error) {
        self.fail_waiting_requests(&error);
        let pause = if error.reason() == Reason::Damaged { RETRY_DAMAGE_AFTER } else { RETRY_AFTER };
        self.failure = Some(Failure { error, retry_at: now.instant + pause });
    }

    /// Says whether the pause after a failure is over, if there was one.
    fn may_retry(&mut self, now: Now) -> bool {
        self.failure.as_ref().map(|failure| failure.retry_at).is_none_or(|time| self.has_come(now, time))
    }

    /// Says whether `time` has come. If it has not, this also sets the deadline, so that the replica is advanced again
    /// at that time.
    fn has_come(&mut self, now: Now, time: Instant) -> bool {
        if time > now.instant {
            self.deadline = Some(self.deadline.map_or(time, |deadline| deadline.min(time)));
        }
        time <= now.instant
    }

    fn take_work(&mut self) -> Work {
        std::mem::replace(&mut self.work, Work::Idle)
    }

    fn begin(&mut self, work: Work, action: Action) -> Turn {
        self.work = work;
        self.actions.push_back(action);
        Turn::Taken
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn poll_deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Says whether the driver must still keep the files of its last [`Action::Upload`] in memory.
    pub fn needs_uploaded_files(&self) -> bool {
        self.has_offer
    }

    /// Says whether the driver must still keep the files of its last [`Action::Gather`].
    pub fn needs_gathered_files(&self) -> bool {
        matches!(self.work, Work::Rechecking { .. } | Work::Gathered(_))
    }

    pub fn status(&self) -> Status {
        let own_failure = self.failure.as_ref().map(|failure| &failure.error);
        Status {
            manifest: self.fetcher.latest().cloned(),
            seeks_applied: self.seeks_applied,
            has_tried_the_log: self.ingest.has_tried_the_log,
            read_problem: self.ingest.trouble.clone(),
            failure: self.repairs.failure.as_ref().or(self.fetcher.failure()).or(own_failure).cloned(),
            merge_failure: self.merge_failure.clone(),
            damaged: self.repairs.damaged.clone(),
        }
    }
}
