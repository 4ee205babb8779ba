//! One reader of a group: an inbox, a task that keeps it connected, and those who take work from it.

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

/// How long leaving waits for the server to confirm the last verdicts.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Reader {
    shared: Arc<ReaderState>,
    /// Set when the driver has ended.
    ending: watch::Receiver<Option<Result<()>>>,
    driver: tokio::task::AbortHandle,
}

impl Reader {
    /// Joins a group that exists. `join.reader` must be chosen at random.
    pub async fn join(client: &Client, join: Join, concurrency: usize) -> Result<Self> {
        Self::join_with(client, Inbox::new(&join.stream, concurrency), join, Arc::default()).await
    }

    /// `work` is notified when there may be a job, and when the reader connects, is cut off or stops.
    pub async fn join_with(client: &Client, inbox: Inbox, join: Join, work: Arc<Notify>) -> Result<Self> {
        let shared = Arc::new(ReaderState::new(inbox, work));
        let driver = Driver { client: client.clone(), join, shared: shared.clone() };
        let call = driver.connect().await;
        if let Err(error) = &call
            && !error.is_transient()
        {
            return Err(error.clone());
        }
        let (ended, ending) = watch::channel(None);
        let driver = tokio::spawn(async move {
            let result = fail_on_panic("connect a reader", driver.run(call)).await;
            ended.send_replace(Some(result));
            driver.shared.stop();
        });
        Ok(Self { shared, ending, driver: driver.abort_handle() })
    }

    /// Waits for one run of records; with `many`, for several if they have been quick.
    /// `None` once the reader is stopping. Safe to cancel.
    pub async fn next_job(&self, many: bool) -> Option<Job> {
        loop {
            let mut work = pin!(self.shared.work.notified());
            let job = self.take(many, || _ = work.as_mut().enable());
            if job.is_some() || self.is_stopping() {
                return job;
            }
            work.await;
        }
    }

    /// One run of records, if there is one now.
    pub fn try_job(&self) -> Option<Job> {
        self.take(false, || {})
    }

    fn take(&self, many: bool, if_none: impl FnOnce()) -> Option<Job> {
        let (shared, mut inbox) = (&self.shared, self.shared.inbox.lock());
        let had_work = inbox.has_work();
        let span = inbox.take(shared.now(), many);
        // Taking can also give back records whose lease has ended.
        if span.is_some() && inbox.has_credit_to_give() || span.is_none() && had_work {
            shared.news.notify_one();
        }
        match span {
            Some(_) if inbox.has_work() => shared.work.notify_one(),
            Some(_) => {}
            None => if_none(),
        }
        span.map(|span| Job::new(shared.clone(), span))
    }

    pub fn forecast(&self, now: Instant) -> Forecast {
        self.shared.inbox.lock().forecast(self.shared.millis_at(now))
    }

    /// As [`Inbox::set_aside`].
    pub fn set_aside(&self, runs: usize) {
        self.shared.inbox.lock().set_aside(runs);
        self.shared.news.notify_one();
    }

    pub fn is_connected(&self) -> bool {
        self.shared.is_connected.load(Relaxed)
    }

    /// Starts nothing new, and gives back what has not started.
    pub fn stop(&self) {
        self.shared.stop();
    }

    pub fn is_stopping(&self) -> bool {
        self.shared.is_stopping.load(Relaxed)
    }

    /// Waits for an error that no reconnecting can mend, such as the group's deletion.
    pub async fn failure(&self) -> Error {
        match self.ended().await {
            Err(error) => error,
            Ok(()) => std::future::pending().await,
        }
    }

    async fn ended(&self) -> Result<()> {
        let mut ending = self.ending.clone();
        let ended = ending.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        ended.unwrap_or_else(|| Err(Error::new(Reason::Unknown, "the reader's task has ended")))
    }

    /// Waits until the last verdicts are confirmed, and leaves the group. Drop all jobs first.
    pub async fn leave(&self) -> Result<()> {
        self.stop();
        tokio::time::timeout(LEAVE_TIMEOUT, self.ended()).await.unwrap_or_else(|_| {
            let message = "the server did not confirm the last verdicts, so those records may run again";
            if self.shared.inbox.lock().is_settled() { Ok(()) } else { Err(Error::new(Reason::Interrupted, message)) }
        })
    }
}

impl Drop for Reader {
    /// The driver gets a while to hand back what is held, so that no one waits for the lease.
    fn drop(&mut self) {
        self.stop();
        let driver = self.driver.clone();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(weirgate_tasks::catch_panic("end a dropped reader", async move {
                tokio::time::sleep(LEAVE_TIMEOUT).await;
                driver.abort();
            }));
        }
    }
}
