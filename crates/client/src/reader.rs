//! Defines the [`Reader`], which joins a group and hands out its records as jobs.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};
use weirgate_api::Join;

use crate::driver::Driver;
use crate::inbox::{Forecast, Inbox};
use crate::job::Job;
use crate::reader_state::ReaderState;
use crate::tasks::fail_on_panic;
use crate::{Client, Error, Reason, Result};

/// A reader that leaves waits this long for the server to confirm its last verdicts.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);

/// One reader of a group. It has an inbox, and a task in the background (the driver) that keeps the inbox connected.
///
/// Any number of handlers may take jobs from it at once.
pub struct Reader {
    shared: Arc<ReaderState>,
    /// This holds `None` while the driver runs, and then the driver's result.
    driver_result: watch::Receiver<Option<Result<()>>>,
    driver_task: tokio::task::AbortHandle,
}

impl Reader {
    /// Joins a group, which must exist, with `concurrency` handlers. `join.reader` must be chosen at random.
    pub async fn join(client: &Client, join: Join, concurrency: usize) -> Result<Self> {
        Self::join_with(client, Inbox::new(&join.stream, concurrency), join, Arc::default()).await
    }

    /// Joins a group, as [`Self::join`] does, with an inbox that the caller has set up.
    ///
    /// The reader notifies `changed` when it may have a job, and when it connects, disconnects or stops. If the server
    /// cannot be reached for now, this still succeeds, and the reader keeps trying in the background.
    pub async fn join_with(client: &Client, inbox: Inbox, join: Join, changed: Arc<Notify>) -> Result<Self> {
        let shared = Arc::new(ReaderState::new(inbox, changed));
        let driver = Driver { client: client.clone(), join, shared: shared.clone() };
        let call = driver.connect().await;
        if let Err(error) = &call
            && !error.is_transient()
        {
            return Err(error.clone());
        }
        let (result_sender, driver_result) = watch::channel(None);
        let driver_task = tokio::spawn(async move {
            let result = fail_on_panic("connect a reader", driver.run(call)).await;
            result_sender.send_replace(Some(result));
            driver.shared.stop();
        });
        Ok(Self { shared, driver_result, driver_task: driver_task.abort_handle() })
    }

    /// Waits for a job of one run of records. With `many`, the job may have several runs if records have been quick.
    ///
    /// Returns `None` once the reader is stopping. This method is cancel-safe.
    pub async fn next_job(&self, many: bool) -> Option<Job> {
        loop {
            let mut woken = pin!(self.shared.wake_handler.notified());
            // This handler joins the waiters while the inbox is still locked, so it cannot miss a notification.
            let job = self.take_job(many, || {
                woken.as_mut().enable();
            });
            if job.is_some() || self.is_stopping() {
                return job;
            }
            woken.await;
        }
    }

    /// Returns a job of one run of records, or `None` if no record can start now.
    pub fn try_job(&self) -> Option<Job> {
        let many = false;
        self.take_job(many, || {})
    }

    /// Takes a job from the inbox. If there is none, it calls `if_none` before it unlocks the inbox.
    fn take_job(&self, many: bool, if_none: impl FnOnce()) -> Option<Job> {
        let shared = &self.shared;
        let mut inbox = shared.inbox.lock();
        let had_work = inbox.has_work();
        let Some(span) = inbox.take(shared.now(), many) else {
            // The attempt may have given back records whose lease has ended, and the driver must report those.
            if had_work {
                shared.wake_driver.notify_one();
            }
            if_none();
            return None;
        };
        if inbox.has_credit_to_give() {
            shared.wake_driver.notify_one();
        }
        if inbox.has_work() {
            shared.wake_handler.notify_one();
        }
        Some(Job::new(shared.clone(), span))
    }

    /// Returns what the reader has ready at `now`, and what it expects soon.
    pub fn forecast(&self, now: Instant) -> Forecast {
        self.shared.inbox.lock().forecast(self.shared.millis_at(now))
    }

    /// Says how many of the held runs take up no handler, so that the reader asks for as many others in their place.
    pub fn set_aside(&self, runs: usize) {
        self.shared.inbox.lock().set_aside(runs);
        self.shared.wake_driver.notify_one();
    }

    pub fn is_connected(&self) -> bool {
        self.shared.is_connected.load(Relaxed)
    }

    /// Stops handing out jobs, and gives back the records that no handler has taken. Running records may still finish.
    pub fn stop(&self) {
        self.shared.stop();
    }

    /// Returns true once [`Self::stop`] has been called, or the driver has ended.
    pub fn is_stopping(&self) -> bool {
        self.shared.is_stopping.load(Relaxed)
    }

    /// Waits for an error that connecting again cannot fix, such as the group's deletion. If the reader ends without
    /// an error, this never returns.
    pub async fn failure(&self) -> Error {
        match self.wait_for_driver().await {
            Err(error) => error,
            Ok(()) => std::future::pending().await,
        }
    }

    /// Waits until the driver has ended, and returns its result.
    async fn wait_for_driver(&self) -> Result<()> {
        let mut receiver = self.driver_result.clone();
        let result = receiver.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or_else(|| Err(Error::new(Reason::Unknown, "the reader's task has ended")))
    }

    /// Stops the reader, waits until its last verdicts are confirmed, and leaves the group.
    ///
    /// Drop all jobs first, because the reader cannot leave while a job holds records. It fails if some verdicts are
    /// still unconfirmed after 10 seconds.
    pub async fn leave(&self) -> Result<()> {
        self.stop();
        if let Ok(result) = tokio::time::timeout(LEAVE_TIMEOUT, self.wait_for_driver()).await {
            return result;
        }
        if self.shared.inbox.lock().is_settled() {
            return Ok(());
        }
        let message = "the server did not confirm the last verdicts, so those records may run again";
        Err(Error::new(Reason::Interrupted, message))
    }
}

impl Drop for Reader {
    /// Stops the reader. The driver runs on for a while to give back the held records, so that other readers need not
    /// wait for the lease to end.
    fn drop(&mut self) {
        self.stop();
        let driver_task = self.driver_task.clone();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(weirgate_tasks::catch_panic("end a dropped reader", async move {
                tokio::time::sleep(LEAVE_TIMEOUT).await;
                driver_task.abort();
            }));
        }
    }
}
