//! The one task that owns the pool's state. Workers' tasks do the I/O, and tell it what happened.

mod assigning;
mod outcomes;
mod reloading;
mod supervising;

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
use crate::handlers::protocol::LEAST_ID;
use crate::handlers::{Event, Launcher};
use crate::lane::Lane;
use crate::shares::Shares;
use crate::sink::Written;
use crate::task::Task;
use crate::worker::{Cut, Place};
use crate::{Controls, Error, Settings};

const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

pub struct Foreman {
    client: Client,
    settings: Arc<Settings>,
    controls: Arc<Controls>,
    launcher: Launcher,
    lanes: Vec<Lane>,
    /// One for each worker, and last the place where a reload tries the new code.
    places: Vec<Place>,
    reload: Option<Reload>,
    /// How long the next worker on trial is left to start.
    boot_time: Duration,
    shares: Shares,
    supervision: Supervision,
    /// Each event answers something that was sent, which bounds them.
    events: (UnboundedSender<Event>, UnboundedReceiver<Event>),
    /// Gives the lane whose output was written.
    writes: JoinSet<(usize, Written)>,
    /// Gives a task that timed out, with its lane and verdict, once its request has closed. At an abort there is no verdict.
    open_requests: JoinSet<(usize, Task, Option<Verdict>)>,
    work: Arc<Notify>,
    started: Instant,
    wake_at: Instant,
    last_id: u64,
    has_printed: bool,
    stopping_since: Option<Instant>,
    is_aborting: bool,
    failure: Option<Error>,
}

impl Foreman {
    pub async fn start(client: Client, settings: Settings, controls: Arc<Controls>) -> Result<Self, Error> {
        let (settings, work) = (Arc::new(settings), Arc::default());
        let launcher = Launcher::new(settings.clone())?;
        let lanes =
            try_join_all(settings.pipelines.iter().map(|pipeline| Lane::join(&client, &settings, pipeline, &work)))
                .await?;
        let (shares, now): (Vec<_>, _) =
            (settings.pipelines.iter().map(|one| (one.priority, one.weight)).collect(), Instant::now());
        Ok(Self {
            places: (0..=settings.workers).map(|_| Place::Empty(now)).collect(),
            reload: None,
            boot_time: reloading::FIRST_BOOT_TIME,
            shares: Shares::new(&shares, settings.min_share, settings.workers, settings.window),
            supervision: Supervision::new(now, settings.workers + 1),
            client,
            settings,
            controls,
            launcher,
            lanes,
            events: unbounded_channel(),
            writes: JoinSet::new(),
            open_requests: JoinSet::new(),
            work,
            started: now,
            wake_at: now,
            last_id: LEAST_ID + fastrand::u64(..LEAST_ID / 10),
            has_printed: false,
            stopping_since: None,
            is_aborting: false,
            failure: None,
        })
    }

    pub async fn run(mut self) -> Result<(), Error> {
        let (controls, mut events) = (self.controls.clone(), Vec::new());
        let mut alarm = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        let mut stop = std::pin::pin!(controls.stop.cancelled());
        let mut abort = std::pin::pin!(controls.abort.cancelled());
        let mut reload = std::pin::pin!(controls.reload.notified());
        loop {
            let now = Instant::now();
            self.wake_at = now + LONGEST_SLEEP;
            events.drain(..).for_each(|event| self.handle(now, event));
            self.round(now);
            if self.has_ended() {
                break;
            }
            if alarm.is_elapsed() || self.wake_at < alarm.deadline().into_std() {
                alarm.as_mut().reset(self.wake_at.into());
            }
            tokio::select! {
                _ = self.events.1.recv_many(&mut events, usize::MAX) => {}
                Some(Ok((lane, result))) = self.writes.join_next() => self.handle_written(lane, result),
                Some(Ok((lane, task, verdict))) = self.open_requests.join_next() => {
                    self.lanes[lane].count_open_requests(-1);
                    match verdict {
                        Some(verdict) => self.lanes[lane].settle(task, verdict),
                        None => self.lanes[lane].abandon(task),
                    }
                }
                () = self.work.notified() => {}
                () = &mut alarm => {}
                () = &mut reload => {
                    reload.set(controls.reload.notified());
                    self.begin_reload();
                }
                () = &mut stop, if self.stopping_since.is_none() => self.stop(),
                () = &mut abort, if !self.is_aborting => self.abort(),
            }
        }
        self.writes.abort_all();
        self.lanes.iter_mut().for_each(|lane| lane.resumed.clear());
        self.lanes.iter_mut().for_each(|lane| lane.sink = Default::default());
        let left: Result<Vec<()>, _> =
            join_all(self.lanes.iter().map(|lane| lane.reader.leave())).await.into_iter().collect();
        self.failure.map_or(left.map(drop).map_err(Into::into), Err)
    }

    fn round(&mut self, now: Instant) {
        if self.lanes.iter().any(|lane| lane.reader.is_stopping()) {
            self.stop();
        }
        if let Some(over_at) = self.stopping_since.and_then(|since| since.checked_add(self.settings.grace)) {
            if over_at <= now { self.abort() } else { self.wake_by(over_at) }
        }
        self.supervise(now);
        self.assign(now);
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            if let Some(write) = lane.sink.start(&self.client, &lane.pipeline.output) {
                self.has_printed |= lane.pipeline.output.is_none();
                self.writes.spawn(essential("write outputs", async move { (index, write.await) }));
            }
        }
        self.wake_by(self.supervision.next_check);
        self.publish();
    }

    fn wake_by(&mut self, time: Instant) {
        self.wake_at = self.wake_at.min(time);
    }

    fn seconds(&self, time: Instant) -> f64 {
        (time - self.started).as_secs_f64()
    }

    fn stop(&mut self) {
        if self.stopping_since.is_none() {
            self.stopping_since = Some(Instant::now());
            self.lanes.iter().for_each(|lane| lane.reader.stop());
        }
    }

    fn abort(&mut self) {
        self.stop();
        self.is_aborting = true;
        self.controls.abort.cancel();
        self.places.iter_mut().filter_map(Place::worker_mut).for_each(|worker| worker.cut_short(Cut::Withdrawn));
    }

    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.stop();
    }

    fn has_ended(&self) -> bool {
        self.stopping_since.is_some()
            && self.places.iter().all(|place| place.worker().is_none())
            && self.open_requests.is_empty()
            && (self.is_aborting || self.lanes.iter().all(|lane| lane.sink.is_idle()))
    }

    fn publish(&self) {
        let mut status = self.controls.status.lock();
        status.workers = self.places.iter().filter_map(Place::worker).count();
        status.hindrance = match () {
            () if self.stopping_since.is_some() => Some("it is stopping"),
            () if self.lanes.iter().any(|lane| !lane.reader.is_connected()) => Some("it cannot reach the server"),
            () if self.workers_keep_dying() => Some("its workers keep dying"),
            () => None,
        };
        (status.replaced, status.has_printed) = (self.supervision.replaced, self.has_printed);
        status.pipelines.clear();
        status.pipelines.extend(self.lanes.iter().map(|lane| lane.status));
    }
}
