//! What the rest of the node has of one partition of a replica: its latest status, and an inbox to reach its task by.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};
use weirgate_api::Error;
use weirgate_ids::Offset;
use weirgate_manifest::Manifest;
use weirgate_replica::{Event, ReadProblem, Request, Role, Status};
use weirgate_table::Reject;

use super::past_ends::PastEnds;
use crate::error::{Result, interrupted};
use crate::meter::Meter;

/// A partition has at most so many requests at once. Further callers wait for their turn.
const MAX_REQUESTS: usize = 64;

/// This is the shared side of one partition. Its state machine is with its task, in [`super::driver`].
pub struct PartitionHandle {
    pub index: u32,
    role: Mutex<Role>,
    status: Mutex<Status>,
    inbox: Mutex<Inbox>,
    has_mail: Notify,
    request_turns: Arc<Semaphore>,
    /// The end that the log has last announced.
    pub announced_end: Mutex<Option<Offset>>,
    /// When the partition began to read with no rows. This is `None` once it has caught up.
    pub first_load_began_at: Mutex<Option<Instant>>,
    /// Where the partition ended at some earlier times. Only an upsert table records that.
    pub past_ends: Mutex<PastEnds>,
    /// The last record that the partition stopped before because it does not fit.
    pub last_reject: Mutex<Option<Reject>>,
    /// The partition's last wait for a row of another partition, unless it has reached its end since.
    pub old_key_wait: Mutex<Option<OldKeyWait>>,
    /// Measures how fast the partition reads, for the lag report.
    pub meter: Mutex<Option<Box<Meter>>>,
}

/// Describes a wait for the row of a key that has changed, which another partition may be about to read.
#[derive(Clone, Copy)]
pub struct OldKeyWait {
    /// The sum of the other partitions' positions.
    pub positions: u64,
    pub unmoved_since: Instant,
}

/// This is what the task has yet to take. News of one kind is merged, so that it cannot pile up.
#[derive(Default)]
struct Inbox {
    has_task: bool,
    is_readable: bool,
    has_host_changed: bool,
    may_manifest_have_changed: bool,
    heard_revision: Option<u64>,
    seen_manifest: Option<Arc<Manifest>>,
    store_stall: Option<Error>,
    callers: Vec<Caller>,
}

/// This is someone who waits for a request to be carried out.
pub struct Caller {
    pub request: Request,
    pub reply: oneshot::Sender<Result<()>>,
    _turn: OwnedSemaphorePermit,
}

impl PartitionHandle {
    pub fn new(index: u32) -> Self {
        Self {
            index,
            role: Mutex::default(),
            status: Mutex::default(),
            inbox: Mutex::default(),
            has_mail: Notify::new(),
            request_turns: Arc::new(Semaphore::new(MAX_REQUESTS)),
            announced_end: Mutex::default(),
            first_load_began_at: Mutex::default(),
            past_ends: Mutex::default(),
            last_reject: Mutex::default(),
            old_key_wait: Mutex::default(),
            meter: Mutex::default(),
        }
    }

    pub fn role(&self) -> Role {
        *self.role.lock()
    }

    pub fn set_role(&self, role: Role) {
        let old_role = std::mem::replace(&mut *self.role.lock(), role);
        if old_role != role {
            self.note_host_changed();
        }
    }

    pub fn is_here(&self) -> bool {
        self.role() != Role::Absent
    }

    pub fn status(&self) -> Status {
        self.status.lock().clone()
    }

    /// Sets the status that the rest of the node sees, and returns the previous one.
    pub fn publish(&self, status: Status) -> Status {
        std::mem::replace(&mut self.status.lock(), status)
    }

    /// Returns the latest manifest that the partition knows. The rows may not be in line with it yet.
    pub fn manifest(&self) -> Option<Arc<Manifest>> {
        self.status.lock().manifest.clone()
    }

    /// Returns true if the rows are known to reflect all of the table's first `seeks` seeks.
    pub fn has_applied_seeks(&self, seeks: u64) -> bool {
        self.status.lock().seeks_applied >= seeks
    }

    /// Returns the record that the partition now stops before, if there is one.
    pub fn stopped_before(&self) -> Option<Reject> {
        let Some(ReadProblem::Rejected { offset, .. }) = self.status().read_problem else { return None };
        self.last_reject.lock().clone().filter(|reject| reject.offset == offset)
    }

    fn post(&self, change: impl FnOnce(&mut Inbox)) {
        change(&mut self.inbox.lock());
        self.has_mail.notify_one();
    }

    pub fn note_readable(&self) {
        self.post(|inbox| inbox.is_readable = true);
    }

    pub fn note_host_changed(&self) {
        self.post(|inbox| inbox.has_host_changed = true);
    }

    pub fn note_manifest_may_have_changed(&self) {
        self.post(|inbox| inbox.may_manifest_have_changed = true);
    }

    pub fn note_store_stalled(&self, error: Error) {
        self.post(|inbox| inbox.store_stall = Some(error));
    }

    pub fn note_revision(&self, revision: u64) {
        self.post(|inbox| inbox.heard_revision = inbox.heard_revision.max(Some(revision)));
    }

    pub fn note_manifest(&self, manifest: Arc<Manifest>) {
        self.post(|inbox| {
            if inbox.seen_manifest.as_ref().is_none_or(|seen| seen.revision < manifest.revision) {
                inbox.seen_manifest = Some(manifest);
            }
        });
    }

    /// Leaves a request for the task, and returns the receiver of its reply. Dropping the receiver cancels the request.
    pub async fn post_request(&self, request: Request) -> Result<oneshot::Receiver<Result<()>>> {
        let turn = self.request_turns.clone().acquire_owned().await.map_err(|_| interrupted())?;
        let (reply, replied) = oneshot::channel();
        self.post(|inbox| inbox.callers.push(Caller { request, reply, _turn: turn }));
        Ok(replied)
    }

    /// Returns true if the caller must start the partition's task, because it has none.
    pub fn claim_task(&self) -> bool {
        !std::mem::replace(&mut self.inbox.lock().has_task, true)
    }

    /// Returns true if the task may end, and records that it has. Returns false if a request has come meanwhile.
    pub fn try_release_task(&self) -> bool {
        let mut inbox = self.inbox.lock();
        inbox.has_task = !inbox.callers.is_empty();
        !inbox.has_task
    }

    pub async fn wait_for_mail(&self) {
        self.has_mail.notified().await;
    }

    /// Empties the inbox. The task handles the events before the callers, so a request sees what its caller noted
    /// first.
    pub fn take_mail(&self) -> (impl Iterator<Item = Event> + use<>, Vec<Caller>) {
        let mail = std::mem::replace(&mut *self.inbox.lock(), Inbox { has_task: true, ..Inbox::default() });
        let events = [
            mail.is_readable.then_some(Event::Readable),
            mail.has_host_changed.then_some(Event::HostChanged),
            mail.may_manifest_have_changed.then_some(Event::ManifestMayHaveChanged),
            mail.heard_revision.map(Event::HeardOfRevision),
            mail.seen_manifest.map(Event::SawManifest),
            mail.store_stall.map(Event::StoreStalled),
        ];
        (events.into_iter().flatten(), mail.callers)
    }
}
