//! The scheduler, which is the one Tokio task that owns the pool's state.
//!
//! Each worker has a Tokio task of its own in `handlers`, which does the worker's I/O and sends the scheduler events.
//! The scheduler handles the events that have arrived (`outcomes`), and then runs a round, in which it starts and stops
//! workers (`supervising`, `reloading`) and gives them work (`assigning`).

mod assigning;
mod outcomes;
mod reloading;
mod supervising;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use weirgate_client::{Client, Verdict};
use weirgate_tasks::essential;

use self::reloading::Reload;
use self::supervising::Supervision;
use crate::handlers::protocol::MIN_REQUEST_ID;
use crate::handlers::{Launcher, WorkerEvent};
use crate::pipeline_runner::PipelineRunner;
use crate::shares::{ShareSettings, Shares};
use crate::sink::{Sink, WriteResult};
use crate::task::Task;
use crate::worker::{KillReason, Worker, WorkerSlot};
use crate::{Controls, Error, Handler, Settings};

/// The scheduler sleeps for this long if it has no earlier deadline.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

/// Owns the pool's workers and pipelines, and decides which worker runs which records.
pub struct Scheduler {
    client: Client,
    settings: Arc<Settings>,
    controls: Arc<Controls>,
    launcher: Launcher,
    /// There is one runner for each pipeline. A `pipeline: usize` anywhere in this crate is an index into this list.
    runners: Vec<PipelineRunner>,
    /// There is one slot for each worker, and then one more, in which a reload tries out the new code.
    slots: Vec<WorkerSlot>,
    /// The stage that a reload has reached, or `None` if no reload is under way.
    reload: Option<Reload>,
    /// How long the next trial worker may take to start before it is given a record.
    trial_boot_time: Duration,
    shares: Shares,
    supervision: Supervision,
    /// Each worker gets a clone of this sender. The channel has no bound of its own, because replies are bounded by the
    /// workers' windows, and each round takes all the events.
    event_sender: UnboundedSender<WorkerEvent>,
    event_receiver: UnboundedReceiver<WorkerEvent>,
    /// The writes of workers' outputs that are under way, at most one for each pipeline.
    writes: JoinSet<FinishedWrite>,
    /// The waits for HTTP requests that have timed out, but that the URL may still be working on.
    open_requests: JoinSet<ClosedRequest>,
    /// A pipeline's reader notifies this when it may have records, and when it connects, disconnects or stops.
    reader_changed: Arc<Notify>,
    started_at: Instant,
    /// The time at which the next round must run even if nothing happens. Each round works it out again.
    wake_at: Instant,
    last_request_id: u64,
    /// Whether any worker's output has gone to standard output.
    has_printed: bool,
    stopping_since: Option<Instant>,
    is_aborting: bool,
    /// The first error that made the pool stop, which [`Self::run`] returns.
    failure: Option<Error>,
}

/// Reports that a write of one pipeline's outputs has ended.
struct FinishedWrite {
    pipeline: usize,
    result: WriteResult,
}

/// Reports that the pool has stopped waiting for the HTTP request of a task that timed out.
struct ClosedRequest {
    pipeline: usize,
    task: Task,
    /// The verdict to give the task now, or `None` if the pool was aborted while the request was still open.
    verdict: Option<Verdict>,
}

impl Scheduler {
    /// Joins every pipeline's group. No worker is started until [`Self::run`] is called.
    pub async fn start(client: Client, settings: Settings, controls: Arc<Controls>) -> Result<Self, Error> {
        let settings = Arc::new(settings);
        let reader_changed = Arc::new(Notify::new());
        let launcher = Launcher::new(settings.clone())?;
        let runners = try_join_all(
            settings
                .pipelines
                .iter()
                .map(|pipeline| PipelineRunner::join(&client, &settings, pipeline, &reader_changed)),
        )
        .await?;
        let share_settings: Vec<_> = settings
            .pipelines
            .iter()
            .map(|pipeline| ShareSettings { priority: pipeline.priority, weight: pipeline.weight })
            .collect();
        let now = Instant::now();
        // The extra slot is for a reload's trial worker.
        let slot_count = settings.workers + 1;
        let (event_sender, event_receiver) = unbounded_channel();
        Ok(Self {
            slots: (0..slot_count).map(|_| WorkerSlot::Empty { fill_at: now }).collect(),
            reload: None,
            trial_boot_time: reloading::FIRST_BOOT_TIME,
            shares: Shares::new(&share_settings, settings.min_share, settings.workers, settings.window),
            supervision: Supervision::new(now, slot_count),
            client,
            settings,
            controls,
            launcher,
            runners,
            event_sender,
            event_receiver,
            writes: JoinSet::new(),
            open_requests: JoinSet::new(),
            reader_changed,
            started_at: now,
            wake_at: now,
            last_request_id: MIN_REQUEST_ID + fastrand::u64(..MIN_REQUEST_ID / 10),
            has_printed: false,
            stopping_since: None,
            is_aborting: false,
            failure: None,
        })
    }

    /// Runs the pool until it has stopped and its workers have ended, and then leaves the groups.
    pub async fn run(mut self) -> Result<(), Error> {
        let controls = self.controls.clone();
        let mut events = Vec::new();
        let mut alarm = pin!(tokio::time::sleep(Duration::ZERO));
        let mut stop = pin!(controls.stop.cancelled());
        let mut abort = pin!(controls.abort.cancelled());
        let mut reload = pin!(controls.reload.notified());
        loop {
            let now = Instant::now();
            self.wake_at = now + LONGEST_SLEEP;
            for event in events.drain(..) {
                self.handle_event(now, event);
            }
            self.run_round(now);
            if self.has_ended() {
                break;
            }
            // An alarm that is set too early is left alone, because it only causes one needless round.
            if alarm.is_elapsed() || self.wake_at < alarm.deadline().into_std() {
                alarm.as_mut().reset(self.wake_at.into());
            }
            tokio::select! {
                _ = self.event_receiver.recv_many(&mut events, usize::MAX) => {}
                Some(Ok(write)) = self.writes.join_next() => self.handle_finished_write(write),
                Some(Ok(request)) = self.open_requests.join_next() => self.handle_closed_request(request),
                () = self.reader_changed.notified() => {}
                () = &mut alarm => {}
                () = &mut reload => {
                    reload.set(controls.reload.notified());
                    self.begin_reload();
                }
                () = &mut stop, if !self.is_stopping() => self.stop(),
                () = &mut abort, if !self.is_aborting => self.abort(),
            }
        }
        self.give_back_remaining_tasks();
        let leave_results = join_all(self.runners.iter().map(|runner| runner.reader.leave())).await;
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        for result in leave_results {
            result?;
        }
        Ok(())
    }

    /// Does everything that is due at `now`, and lowers `wake_at` to the earliest deadline that remains.
    fn run_round(&mut self, now: Instant) {
        // A reader stops by itself after an error such as its group's deletion, and that ends the whole pool.
        if self.runners.iter().any(|runner| runner.reader.is_stopping()) {
            self.stop();
        }
        self.abort_if_grace_is_over(now);
        self.supervise(now);
        self.assign(now);
        self.start_writes();
        self.wake_by(self.supervision.next_check_at);
        self.publish_status();
    }

    fn abort_if_grace_is_over(&mut self, now: Instant) {
        let Some(stopping_since) = self.stopping_since else { return };
        let Some(grace_ends_at) = stopping_since.checked_add(self.settings.grace) else { return };
        if grace_ends_at <= now {
            self.abort();
        } else {
            self.wake_by(grace_ends_at);
        }
    }

    /// Starts a write for each pipeline that has outputs waiting and no write under way.
    fn start_writes(&mut self) {
        for (pipeline, runner) in self.runners.iter_mut().enumerate() {
            let Some(write) = runner.sink.start_write(&self.client, &runner.pipeline.output) else { continue };
            if runner.pipeline.output.is_none() {
                self.has_printed = true;
            }
            self.writes.spawn(essential("write outputs", async move {
                let result = write.await;
                FinishedWrite { pipeline, result }
            }));
        }
    }

    /// Makes sure that a round runs no later than `time`.
    fn wake_by(&mut self, time: Instant) {
        self.wake_at = self.wake_at.min(time);
    }

    /// Converts `time` to seconds since the pool started, which is how [`Shares`] measures time.
    fn seconds_at(&self, time: Instant) -> f64 {
        (time - self.started_at).as_secs_f64()
    }

    /// Returns each worker, after the index of its slot.
    fn workers(&self) -> impl Iterator<Item = (usize, &Worker)> {
        self.slots.iter().enumerate().filter_map(|(index, slot)| Some((index, slot.worker()?)))
    }

    fn has_long_lived_workers(&self) -> bool {
        matches!(self.settings.handler, Handler::LongLived(_))
    }

    fn is_stopping(&self) -> bool {
        self.stopping_since.is_some()
    }

    /// Begins a graceful stop: no new records start, and the running ones may finish.
    fn stop(&mut self) {
        if self.is_stopping() {
            return;
        }
        self.stopping_since = Some(Instant::now());
        for runner in &self.runners {
            runner.reader.stop();
        }
    }

    /// Stops the pool at once, by killing every worker.
    fn abort(&mut self) {
        self.stop();
        self.is_aborting = true;
        // The waits for open requests watch this token, so it must be cancelled even if the abort began here.
        self.controls.abort.cancel();
        for worker in self.slots.iter_mut().filter_map(WorkerSlot::worker_mut) {
            worker.kill(KillReason::Withdrawn);
        }
    }

    /// Stops the pool gracefully because of `error`. Only the first error is kept.
    fn fail(&mut self, error: Error) {
        if self.failure.is_none() {
            self.failure = Some(error);
        }
        self.stop();
    }

    /// Returns true if the pool is stopping and has nothing left to wait for. An abort does not wait for writes.
    fn has_ended(&self) -> bool {
        self.is_stopping()
            && self.slots.iter().all(|slot| slot.worker().is_none())
            && self.open_requests.is_empty()
            && (self.is_aborting || self.runners.iter().all(|runner| runner.sink.is_idle()))
    }

    /// Cancels the writes and drops every task that the pool still holds, which gives their records back untried.
    fn give_back_remaining_tasks(&mut self) {
        self.writes.abort_all();
        self.give_back_resumable_tasks();
        for runner in &mut self.runners {
            runner.sink = Sink::default();
        }
    }

    /// Drops the tasks that wait to run again, which gives their records back untried.
    fn give_back_resumable_tasks(&mut self) {
        for runner in &mut self.runners {
            runner.resumable.clear();
        }
    }

    /// Copies the pool's present state to [`Controls::status`].
    fn publish_status(&self) {
        let mut status = self.controls.status.lock();
        status.workers = self.workers().count();
        status.reason_not_ready = self.reason_not_ready();
        status.replaced = self.supervision.replaced_workers;
        status.has_printed = self.has_printed;
        status.pipelines.clear();
        status.pipelines.extend(self.runners.iter().map(|runner| runner.status));
    }

    /// Returns why the pool cannot take work just now, or `None` if it can.
    fn reason_not_ready(&self) -> Option<&'static str> {
        if self.is_stopping() {
            Some("it is stopping")
        } else if self.runners.iter().any(|runner| !runner.reader.is_connected()) {
            Some("it cannot reach the server")
        } else if self.workers_keep_dying() {
            Some("its workers keep dying")
        } else {
            None
        }
    }
}
