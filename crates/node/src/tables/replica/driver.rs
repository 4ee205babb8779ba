//! The task of one partition. It owns the partition's [`PartitionReplica`], which makes every decision, and does the
//! I/O that this asks for.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures::future::{BoxFuture, OptionFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::{sleep, sleep_until};
use weirgate_ids::Offset;
use weirgate_log::{EndWatch, StreamLayout};
use weirgate_replica::{
    Action, Event, Gathered, Host, Now, Offer, PartitionReplica, ReadOutcome, ReadProblem, Request, RequestId,
};
use weirgate_table::{Draft, LocalSegment};

use super::handle::Caller;
use super::host::NodeHost;
use super::ingest::{Records, Strictness};
use super::{PartitionHandle, Replica};
use crate::clock::time_of_day;
use crate::error::{Result, interrupted};
use crate::tasks;

/// After a panic, the table is loaded again only after this long, so that a fault which repeats does not take a core.
pub const PAUSE_AFTER_PANIC: Duration = Duration::from_secs(1);

struct Driver<'a> {
    machine: PartitionReplica,
    host: NodeHost<'a>,
    in_flight: FuturesUnordered<BoxFuture<'a, Done<'a>>>,
    callers: HashMap<RequestId, Caller>,
    next_request: RequestId,
    /// The log announces its end for as long as this is kept.
    end_watch: Option<EndWatch>,
    /// The start of the open run for which the stream's limits were last looked up.
    limits_are_for: Option<Offset>,
    is_looking_up_limits: bool,

    // The state machine never sees records or files. They wait here for the action that uses them.
    records: Option<Records<'a>>,
    uploaded: Option<Draft>,
    gathered: Vec<LocalSegment>,
}

/// This is the result of a piece of I/O.
enum Done<'a> {
    Event(Event),
    Read(Result<Records<'a>, ReadOutcome>),
    Uploaded(Result<Box<Draft>>),
    Gathered(Result<(Vec<LocalSegment>, Gathered)>),
    StreamLayout(Option<StreamLayout>),
}

fn now() -> Now {
    Now { instant: Instant::now(), time_of_day: time_of_day() }
}

impl Replica {
    /// Starts a partition's task, unless it has one.
    pub(super) fn start_task(self: &Arc<Self>, partition: &Arc<PartitionHandle>) {
        if !partition.claim_task() {
            return;
        }
        let replica = self.clone();
        let partition = partition.clone();
        tasks::spawn("supervise a table's partition", async move {
            while tasks::catch_panic("run a table's partition", Driver::new(&replica, &partition).run()).await.is_err()
            {
                sleep(PAUSE_AFTER_PANIC).await;
                // The rows may be half changed, so the replica ends. The next driver is for the requests still to come.
                replica.ended.cancel();
            }
        });
    }

    /// Has a partition carry out a request. Dropping the future cancels what has not begun.
    pub(super) async fn request(self: &Arc<Self>, partition: &Arc<PartitionHandle>, request: Request) -> Result<()> {
        let reply = partition.post_request(request).await?;
        self.start_task(partition);
        reply.await.map_err(|_| interrupted())?
    }
}

impl<'a> Driver<'a> {
    fn new(replica: &'a Arc<Replica>, partition: &'a PartitionHandle) -> Self {
        let table = &replica.loaded;
        let node = replica.context.cluster.me.id();
        let columns = replica.columns_version();
        Self {
            machine: PartitionReplica::new(table.name.as_str().into(), partition.index, node, table.is_upsert, columns),
            host: NodeHost { replica, partition, stream_layout: None },
            in_flight: FuturesUnordered::new(),
            callers: HashMap::default(),
            next_request: 0,
            end_watch: None,
            limits_are_for: None,
            is_looking_up_limits: false,
            records: None,
            uploaded: None,
            gathered: Vec::new(),
        }
    }

    /// Runs until the replica has ended, and no caller waits.
    async fn run(mut self) {
        let NodeHost { replica, partition, .. } = self.host;
        let mut may_have_progressed = false;
        loop {
            self.take_mail();
            self.keep_watching().await;
            // If the replica ends after this, the `select!` below wakes the task again.
            let has_ended = replica.ended.is_cancelled();
            self.machine.advance(now(), &self.host);
            // The status goes out before any reply, so that a caller finds what it has waited for.
            let waits_for_room = self.publish_status();
            if may_have_progressed {
                replica.progress.notify_waiters();
            }
            self.carry_out_actions();
            self.look_up_limits_if_due();
            if has_ended && self.callers.is_empty() && partition.try_release_task() {
                return;
            }

            tokio::task::coop::consume_budget().await;
            may_have_progressed = false;
            let deadline = self.machine.poll_deadline().map(Into::into);
            tokio::select! {
                biased;
                Some(done) = self.in_flight.next() => {
                    may_have_progressed = !matches!(done, Done::Read(_));
                    self.handle_done(done);
                }
                () = partition.wait_for_mail() => {}
                id = first_to_leave(&mut self.callers) => {
                    self.callers.remove(&id);
                    self.machine.handle(now(), Event::Cancel(id));
                }
                () = replica.progress.notified(), if waits_for_room => self.machine.handle(now(), Event::Readable),
                () = replica.ended.cancelled(), if !has_ended => {}
                Some(()) = OptionFuture::from(deadline.map(sleep_until)) => {}
            }
        }
    }

    fn take_mail(&mut self) {
        let (events, callers) = self.host.partition.take_mail();
        for event in events {
            if let Event::HostChanged = event {
                self.limits_are_for = None;
            }
            self.machine.handle(now(), event);
        }
        for caller in callers {
            self.next_request += 1;
            self.machine.handle(now(), Event::Request(self.next_request, caller.request));
            self.callers.insert(self.next_request, caller);
        }
    }

    /// Watches the log while the partition is here. That begins before the first read, so no record goes unannounced.
    async fn keep_watching(&mut self) {
        let NodeHost { replica, partition, .. } = self.host;
        if !partition.is_here() {
            self.end_watch = None;
        } else if self.end_watch.is_none() && self.host.position().is_some() {
            self.end_watch = replica.watch_end(partition).await;
        }
    }

    /// Publishes the state machine's status, and logs a new failure. Returns true if the partition waits for memory.
    fn publish_status(&self) -> bool {
        let NodeHost { replica, partition, .. } = self.host;
        let status = self.machine.status();
        let waits_for_room = status.read_problem == Some(ReadProblem::NoRoom);
        let failure = status.failure.clone();
        let was_failing = partition.publish(status).failure.is_some();
        if let Some(error) = failure
            && !was_failing
            && !replica.ended.is_cancelled()
        {
            let table = &replica.loaded.name;
            tracing::error!("partition {} of table {table} is held up, and tries again: {error}", partition.index);
        }
        waits_for_room
    }

    fn carry_out_actions(&mut self) {
        while let Some(action) = self.machine.poll_action() {
            self.carry_out(action);
        }
        self.records = None;
        if !self.machine.needs_uploaded_files() {
            self.uploaded = None;
        }
        if !self.machine.needs_gathered_files() {
            self.gathered.clear();
        }
    }

    fn carry_out(&mut self, action: Action) {
        let NodeHost { replica, partition, .. } = self.host;
        let index = partition.index;
        match action {
            Action::Read { from } => self.begin(replica.read(partition, from).map(Done::Read)),
            Action::Take { from, stops_at_reject, passed_until } => {
                let records = self.records.take().expect("a take comes right after its read");
                let strictness = Strictness { stops_at_reject, passed_until };
                self.begin_for_event(replica.take(partition, records, from, strictness).map(Event::Taken));
            }
            Action::FetchManifest { base, change } => {
                self.begin_for_event(async move { Event::Fetched(replica.ask_shard(index, &base, change).await) })
            }
            Action::Propose { base, change } => self
                .begin_for_event(async move { Event::Proposed(replica.ask_shard(index, &base, Some(change)).await) }),
            Action::Gather { manifest, read, own_source } => {
                let uploaded = self.uploaded.take();
                self.begin(replica.gather(index, manifest, read, own_source, uploaded).map(Done::Gathered));
            }
            Action::Apply { manifest } => {
                let arrivals = std::mem::take(&mut self.gathered);
                self.begin_for_event(replica.apply(index, manifest, arrivals).map(Event::Applied));
            }
            Action::Upload(upload) => {
                self.begin(replica.upload(partition, upload).map(|draft| Done::Uploaded(draft.map(Box::new))))
            }
            Action::Delete(names) => self.begin_for_event(replica.delete_files(names).map(|()| Event::Deleted)),
            Action::Repair { manifest, beyond_repair } => {
                self.begin_for_event(replica.repair(index, manifest, beyond_repair).map(Event::Repaired))
            }
            Action::Reply(id, result) => {
                if let Some(caller) = self.callers.remove(&id) {
                    // The caller may just have left.
                    let _ = caller.reply.send(result);
                }
            }
            Action::Reload => replica.ended.cancel(),
        }
    }

    fn begin(&mut self, io: impl Future<Output = Done<'a>> + Send + 'a) {
        self.in_flight.push(io.boxed());
    }

    fn begin_for_event(&mut self, io: impl Future<Output = Event> + Send + 'a) {
        self.begin(io.map(Done::Event));
    }

    /// Looks up the stream's limits once for each open run, since they say how soon it must be stored.
    fn look_up_limits_if_due(&mut self) {
        let open_run_start = self.host.open_run().map(|run| run.start);
        if open_run_start.is_none() || open_run_start == self.limits_are_for || self.is_looking_up_limits {
            return;
        }
        self.limits_are_for = open_run_start;
        self.is_looking_up_limits = true;
        let replica = self.host.replica;
        let stream = replica.context.log.engine.stream(&replica.loaded.stream);
        self.begin(stream.map(|stream| Done::StreamLayout(stream.ok().map(|stream| stream.layout))));
    }

    fn handle_done(&mut self, done: Done<'a>) {
        let event = match done {
            Done::Event(event) => event,
            Done::Read(Ok(records)) => {
                self.records = Some(records);
                Event::Read(ReadOutcome::Records)
            }
            Done::Read(Err(outcome)) => Event::Read(outcome),
            Done::Uploaded(Ok(draft)) => {
                let offer = Offer { segment: draft.segment.clone(), covered_until: draft.covered_until };
                self.uploaded = Some(*draft);
                Event::Uploaded(Ok(offer))
            }
            Done::Uploaded(Err(error)) => Event::Uploaded(Err(error)),
            Done::Gathered(Ok((arrivals, gathered))) => {
                self.gathered = arrivals;
                Event::Gathered(Ok(gathered))
            }
            Done::Gathered(Err(error)) => Event::Gathered(Err(error)),
            Done::StreamLayout(layout) => {
                self.is_looking_up_limits = false;
                self.host.stream_layout = layout.or(self.host.stream_layout);
                return;
            }
        };
        self.machine.handle(now(), event);
    }
}

/// Waits until one of the callers has left, and returns the id of its request.
fn first_to_leave(callers: &mut HashMap<RequestId, Caller>) -> impl Future<Output = RequestId> {
    poll_fn(|context| {
        let left =
            callers.iter_mut().find_map(|(id, caller)| caller.reply.poll_closed(context).is_ready().then_some(*id));
        left.map_or(Poll::Pending, Poll::Ready)
    })
}
