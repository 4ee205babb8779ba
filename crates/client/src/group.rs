//! Runs a handler on a group's records.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::time::Duration;

use futures::future::{BoxFuture, poll_immediate};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use weirgate_api::{self as api, CreateGroupRequest, GroupSettings, Join, text};

use crate::drain::Drain;
use crate::job::{Job, TimeUp};
use crate::reader::Reader;
use crate::{Client, Drained, Error, Record, Result, Verdict};

const MAX_CONCURRENCY: usize = 100_000;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// Which records must run one at a time, in the order of their offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Those with one key. The default.
    Key,
    /// Those of one partition.
    Partition,
    /// No two.
    None,
}

/// What becomes of a record whose attempts have run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFailure {
    /// Its key waits. The default where there is order.
    Hold,
    /// It becomes a dead letter, and its key goes on. The default where there is no order.
    DeadLetter,
    /// It is dropped, and its key goes on.
    Skip,
}

/// A group to work in. It is made if it is missing, and the settings that are given are applied to it.
#[must_use]
pub struct Group {
    client: Client,
    request: CreateGroupRequest,
    timeout: Duration,
    stop: BoxFuture<'static, ()>,
}

impl Group {
    pub(crate) fn new(client: Client, stream: &str, group: &str) -> Self {
        let request =
            CreateGroupRequest { stream: stream.into(), group: group.into(), or_update: true, ..Default::default() };
        Self { client, request, timeout: DEFAULT_TIMEOUT, stop: std::future::pending().boxed() }
    }

    fn set(mut self, change: impl FnOnce(&mut GroupSettings)) -> Self {
        change(self.request.settings.get_or_insert_default());
        self
    }

    /// Where a new group starts, as in [`crate::Subscribe::from`]. On Kafka it must be given.
    pub fn from(mut self, position: &str) -> Self {
        self.request.from = position.into();
        self
    }

    /// It is an error if the group exists with another order.
    pub fn order(self, order: Order) -> Self {
        self.set(|settings| {
            settings.set_order(match order {
                Order::Key => api::Order::Key,
                Order::Partition => api::Order::Partition,
                Order::None => api::Order::None,
            });
        })
    }

    /// How often a record may fail; 0 is unlimited. The default is 5.
    pub fn attempts(self, attempts: u32) -> Self {
        self.set(|settings| settings.attempts = Some(attempts))
    }

    /// The wait after a first failure, which doubles up to 5 minutes. The default is 1 second.
    pub fn backoff(self, backoff: Duration) -> Self {
        self.set(|settings| settings.backoff_ms = Some(text::millis(backoff)))
    }

    /// How long a reader that has gone silent keeps its records. The default is 30 seconds.
    pub fn lease(self, lease: Duration) -> Self {
        self.set(|settings| settings.lease_ms = Some(text::millis(lease)))
    }

    /// What becomes of a record whose attempts have run out.
    pub fn on_failure(self, on_failure: OnFailure) -> Self {
        self.set(|settings| {
            settings.set_on_failure(match on_failure {
                OnFailure::Hold => api::OnFailure::Hold,
                OnFailure::DeadLetter => api::OnFailure::DeadLetter,
                OnFailure::Skip => api::OnFailure::Skip,
            });
        })
    }

    /// A handler that takes longer over a record is dropped, and the attempt fails. The default is 5 minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Once `stop` completes, nothing new starts, and the work ends when the running handlers have.
    pub fn until(mut self, stop: impl Future<Output = ()> + Send + 'static) -> Self {
        self.stop = stop.boxed();
        self
    }

    /// Runs `handler` on up to `concurrency` records at once, and follows the stream.
    ///
    /// Handlers share the task that awaits this, so they may borrow; blocking or heavy work belongs
    /// in `spawn_blocking`. A panic is a failed attempt. A handler is dropped if the server has been
    /// away for nearly the whole lease, since its record may then go to another reader.
    pub async fn work<V: Into<Verdict>>(self, concurrency: usize, handler: impl AsyncFn(Record) -> V) -> Result<()> {
        self.run(concurrency, handler, false).await.map(drop)
    }

    /// As [`Self::work`], until all that is in the stream now is finished, held, or behind a held key.
    ///
    /// It fails with [`crate::Reason::Unfinished`] if it is stopped first, or if retention removes records that had not run.
    pub async fn drain<V: Into<Verdict>>(
        self,
        concurrency: usize,
        handler: impl AsyncFn(Record) -> V,
    ) -> Result<Drained> {
        self.run(concurrency, handler, true).await
    }

    async fn run<V: Into<Verdict>>(
        self,
        concurrency: usize,
        handler: impl AsyncFn(Record) -> V,
        drains: bool,
    ) -> Result<Drained> {
        if !(1..=MAX_CONCURRENCY).contains(&concurrency) {
            return Err(Error::invalid(format!("the concurrency must be from 1 to {MAX_CONCURRENCY}")));
        }
        let Self { client, request, timeout, stop } = self;
        let join = Join { stream: request.stream.clone(), group: request.group.clone(), reader: fastrand::u64(1..) };
        let group =
            client.call_safely(request, |request| async { client.groups().create_group(request).await }).await?;
        let (drain, reader) = (Drain::of_all_in(group), Reader::join(&client, join, concurrency).await?);

        let handlers: FuturesUnordered<_> = (0..concurrency).map(|_| take_turns(&reader, &handler, timeout)).collect();
        let control = async {
            let result = tokio::select! {
                () = stop => Ok(None),
                error = reader.failure() => Err(error),
                drained = drain.wait(&client), if drains => drained.map(Some),
            };
            reader.stop();
            result
        };
        let (result, ()) = tokio::join!(control, handlers.collect::<()>());
        let left = reader.leave().await;
        let drained = result?;
        left?;
        match drained {
            Some(drained) if drained.lost > 0 => {
                let lost = text::count(drained.lost, "offset");
                Err(Error::unfinished(format!("retention removed {lost} before the drain had finished them"), drained))
            }
            None if drains => {
                let now = drain.status(&client, false).await.ok().flatten();
                let so_far = now.map(|now| drain.so_far(&now)).unwrap_or_default();
                Err(Error::unfinished("the drain was stopped before its end; run it again to go on", so_far))
            }
            drained => Ok(drained.unwrap_or_default()),
        }
    }
}

async fn take_turns<V: Into<Verdict>>(reader: &Reader, handler: &impl AsyncFn(Record) -> V, timeout: Duration) {
    while let Some(mut job) = reader.next_job(true).await {
        run_job(&mut job, handler, timeout).await;
        drop(job);
        tokio::task::coop::consume_budget().await;
    }
}

async fn run_job<V: Into<Verdict>>(job: &mut Job, handler: &impl AsyncFn(Record) -> V, timeout: Duration) {
    while let Some(record) = job.start_next() {
        // The handler has been dropped by the time that its verdict is given.
        let result = {
            let mut running = pin!(AssertUnwindSafe(async { handler(record).await.into() }).catch_unwind());
            // A handler that is done at once costs no lock and no timer.
            match poll_immediate(&mut running).await {
                Some(result) => result,
                None => {
                    job.report();
                    tokio::select! {
                        biased;
                        result = running => result,
                        ending = job.time_up(timeout) => match ending {
                            TimeUp::Lease => return,
                            TimeUp::Timeout => {
                                let timeout = text::duration(text::millis(timeout));
                                Ok(Verdict::crash(format_args!("the handler gave no answer within the timeout of {timeout}")))
                            }
                        },
                    }
                }
            }
        };
        job.settle(result.unwrap_or_else(|panic| {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Verdict::crash(format_args!("the handler panicked: {}", message.unwrap_or("no message")))
        }));
        if job.is_report_due() {
            job.report();
            tokio::task::yield_now().await;
        }
    }
}

impl Client {
    /// Prepares to share a stream with the other readers of a group.
    pub fn group(&self, stream: &str, group: &str) -> Group {
        Group::new(self.clone(), stream, group)
    }
}
