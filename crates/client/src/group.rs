//! Defines the [`Group`] builder, which joins a group and runs a handler on its records.

use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use weirgate_api::{self as api, CreateGroupRequest, GroupSettings, Join, text};

use crate::drain::Drain;
use crate::handler::run_handler;
use crate::reader::Reader;
use crate::{Client, Drained, Error, Record, Result, Verdict};

const MAX_CONCURRENCY: usize = 100_000;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// Says which of a group's records must run one at a time, in the order of their offsets.
///
/// The order holds across all the group's readers. Set it with [`Group::order`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Records that have the same key run in order, and records that have no key are unordered. This is the default.
    Key,
    /// All the records of a partition run in order, so each partition uses one handler at a time.
    Partition,
    /// Any records may run at the same time, and in any order.
    None,
}

/// Says what becomes of a record that has used up its [attempts](Group::attempts).
///
/// Set it with [`Group::on_failure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFailure {
    /// The record is held, and the later records of its key wait for it. This is the default in an ordered group. The
    /// record is still tried again from time to time, unless its handler panicked or timed out.
    Hold,
    /// The record is copied to the group's stream of dead letters, and the later records of its key go on. This is the
    /// default with [`Order::None`].
    DeadLetter,
    /// The record is dropped with no dead letter, and the later records of its key go on.
    Skip,
}

/// A builder that joins a group and runs a handler on its records.
///
/// A *group* shares a stream's records among any number of readers, in any number of processes, and remembers which
/// records are finished. It retries those that fail. By default it runs the records of each key in order.
///
/// Get a builder from [`Client::group`], chain any settings, and finish with [`work`](Self::work) or
/// [`drain`](Self::drain). Those create the group if it is missing, and apply the settings that you gave to it. The
/// server stores the settings, so they affect all of the group's readers, and a setting that you leave out keeps its
/// value. Only [`timeout`](Self::timeout) and [`until`](Self::until) belong to this reader alone.
#[must_use]
pub struct Group {
    client: Client,
    request: CreateGroupRequest,
    timeout: Duration,
    /// The work stops when this future completes. By default it never does.
    stop: BoxFuture<'static, ()>,
}

/// Says when a group's work ends, if nothing stops it first.
#[derive(Clone, Copy, PartialEq)]
enum RunMode {
    /// The work never ends, but waits for new records.
    Follow,
    /// The work ends once the records that were in the stream at its start have been dealt with.
    Drain,
}

impl Group {
    pub(crate) fn new(client: Client, stream: &str, group: &str) -> Self {
        let request =
            CreateGroupRequest { stream: stream.into(), group: group.into(), or_update: true, ..Default::default() };
        Self { client, request, timeout: DEFAULT_TIMEOUT, stop: std::future::pending().boxed() }
    }

    fn change_settings(mut self, change: impl FnOnce(&mut GroupSettings)) -> Self {
        change(self.request.settings.get_or_insert_default());
        self
    }

    /// Sets the position at which the group starts, if it has to be created. An existing group ignores this.
    ///
    /// [`Subscribe::from`](crate::Subscribe::from) lists the forms of a position. The default is the start of the
    /// stream, except on Kafka, where a group is created only if a position is given.
    pub fn from(mut self, position: &str) -> Self {
        self.request.from = position.into();
        self
    }

    /// Sets which records must run one at a time. The default is [`Order::Key`].
    ///
    /// If the group exists with another order, the work fails with
    /// [`Reason::OrderDiffers`](crate::Reason::OrderDiffers).
    pub fn order(self, order: Order) -> Self {
        self.change_settings(|settings| {
            settings.set_order(match order {
                Order::Key => api::Order::Key,
                Order::Partition => api::Order::Partition,
                Order::None => api::Order::None,
            });
        })
    }

    /// Sets how many times a record may fail before [`on_failure`](Self::on_failure) applies to it.
    ///
    /// The default is 5, and 0 means that there is no limit.
    pub fn attempts(self, attempts: u32) -> Self {
        self.change_settings(|settings| settings.attempts = Some(attempts))
    }

    /// Sets how long a record waits to run again after its first failure. The default is 1 second.
    ///
    /// The wait doubles with each further failure, up to 5 minutes.
    pub fn backoff(self, backoff: Duration) -> Self {
        self.change_settings(|settings| settings.backoff_ms = Some(text::millis(backoff)))
    }

    /// Sets how long a reader that has gone silent keeps its records. The default is 30 seconds.
    ///
    /// The client renews the lease in the background, so it does not limit how long a handler may take. A shorter lease
    /// frees a dead reader's keys sooner, but leaves the server less time to restart without repeating records.
    pub fn lease(self, lease: Duration) -> Self {
        self.change_settings(|settings| settings.lease_ms = Some(text::millis(lease)))
    }

    /// Sets what becomes of a record that has used up its [attempts](Self::attempts).
    ///
    /// The default is [`OnFailure::Hold`] in an ordered group, and [`OnFailure::DeadLetter`] with [`Order::None`].
    pub fn on_failure(self, on_failure: OnFailure) -> Self {
        self.change_settings(|settings| {
            settings.set_on_failure(match on_failure {
                OnFailure::Hold => api::OnFailure::Hold,
                OnFailure::DeadLetter => api::OnFailure::DeadLetter,
                OnFailure::Skip => api::OnFailure::Skip,
            });
        })
    }

    /// Sets how long the handler may take over one record. The default is 5 minutes.
    ///
    /// If the handler takes longer, its future is dropped, and the attempt fails.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Stops the work gracefully when `stop` completes, for example on a signal.
    ///
    /// No more records start after that. The running handlers finish, and the records that had not started go back to
    /// the group without using up an attempt.
    pub fn until(mut self, stop: impl Future<Output = ()> + Send + 'static) -> Self {
        self.stop = stop.boxed();
        self
    }

    /// Runs `handler` on up to `concurrency` records at once, and keeps waiting for new records.
    ///
    /// The handler returns a [`Verdict`], or anything that converts into one, such as `()` or a `Result`. A panic in
    /// the handler counts as a failed attempt. This method returns `Ok` only after the future that was given to
    /// [`until`](Self::until) has completed.
    ///
    /// All calls of the handler run on the task that awaits this method, so the handler may borrow local variables, and
    /// need not be `Send`. For the same reason, blocking or heavy work holds up all the other calls. Move such work to
    /// [`tokio::task::spawn_blocking`].
    ///
    /// # Cancellation
    ///
    /// The handler's future is dropped if it runs past the [`timeout`](Self::timeout). It is also dropped if the server
    /// has been away for nearly the whole [`lease`](Self::lease), because its record may then go to another reader.
    ///
    /// # Errors
    ///
    /// A failed record is no error. Once the work has begun, neither is a lost connection. This method fails if:
    ///
    /// - `concurrency` is not from 1 to 100,000;
    /// - the group cannot be created or joined;
    /// - an error occurs that reconnecting cannot fix, such as the group's deletion;
    /// - after a stop, the server does not confirm the last verdicts within 10 seconds, so those records may run again.
    pub async fn work<V: Into<Verdict>>(self, concurrency: usize, handler: impl AsyncFn(Record) -> V) -> Result<()> {
        self.run(concurrency, handler, RunMode::Follow).await?;
        Ok(())
    }

    /// Runs `handler` as [`work`](Self::work) does, but returns once the records that are in the stream now are done.
    ///
    /// A record is done when it is finished, is held, or waits behind a held record of its key. So `Ok` does not mean
    /// that every record succeeded. Check the returned [`Drained`], which counts the held keys and the dead letters.
    ///
    /// # Errors
    ///
    /// Besides the errors of [`work`](Self::work), this method fails with:
    ///
    /// - [`Reason::Unfinished`](crate::Reason::Unfinished) if it is [stopped](Self::until) before its end, or if
    ///   retention removes records that had not run. [`Error::drained`] then returns the counts so far.
    /// - [`Reason::Stuck`](crate::Reason::Stuck) if the drain cannot end without an operator, for example because many
    ///   records have failed and none has ever succeeded.
    pub async fn drain<V: Into<Verdict>>(
        self,
        concurrency: usize,
        handler: impl AsyncFn(Record) -> V,
    ) -> Result<Drained> {
        self.run(concurrency, handler, RunMode::Drain).await
    }

    /// Creates and joins the group, runs the handlers until the work ends, and leaves the group.
    async fn run<V: Into<Verdict>>(
        self,
        concurrency: usize,
        handler: impl AsyncFn(Record) -> V,
        mode: RunMode,
    ) -> Result<Drained> {
        if !(1..=MAX_CONCURRENCY).contains(&concurrency) {
            return Err(Error::invalid(format!("the concurrency must be from 1 to {MAX_CONCURRENCY}")));
        }
        let Self { client, request, timeout, stop } = self;
        let join = Join {
            stream: request.stream.clone(),
            group: request.group.clone(),
            reader: fastrand::u64(1..),
            ..Join::default()
        };
        let group =
            client.call_idempotent(request, |request| async { client.groups().create_group(request).await }).await?;
        let drain = Drain::of_all_in(group);
        let reader = Reader::join(&client, join, concurrency).await?;

        let handlers: FuturesUnordered<_> = (0..concurrency).map(|_| run_handler(&reader, &handler, timeout)).collect();
        // This future yields `Ok(None)` for a stop, and `Ok(Some(..))` for a drain that has reached its end.
        let wait_for_end = async {
            let ending = tokio::select! {
                () = stop => Ok(None),
                error = reader.failure() => Err(error),
                drained = drain.wait(&client), if mode == RunMode::Drain => drained.map(Some),
            };
            // Stopping the reader makes each handler return once it has finished its present record.
            reader.stop();
            ending
        };
        let (ending, ()) = tokio::join!(wait_for_end, handlers.collect::<()>());
        // The reader leaves even after an error, and that error is then the one to report.
        let leave_result = reader.leave().await;
        let drained = ending?;
        leave_result?;
        match drained {
            Some(drained) if drained.lost > 0 => {
                let lost = text::count(drained.lost, "offset");
                Err(Error::unfinished(format!("retention removed {lost} before the drain had finished them"), drained))
            }
            Some(drained) => Ok(drained),
            None if mode == RunMode::Drain => Err(stopped_drain_error(&drain, &client).await),
            None => Ok(Drained::default()),
        }
    }
}

/// Returns the error for a drain that was stopped early. It has the counts so far, if the server can supply them.
async fn stopped_drain_error(drain: &Drain, client: &Client) -> Error {
    let for_drain = false;
    let so_far = match drain.status(client, for_drain).await {
        Ok(Some(status)) => drain.so_far(&status),
        Ok(None) | Err(_) => Drained::default(),
    };
    Error::unfinished("the drain was stopped before its end; run it again to go on", so_far)
}

impl Client {
    /// Returns a builder for sharing the records of `stream` with the other readers of `group`.
    ///
    /// Nothing happens until you call [`Group::work`] or [`Group::drain`]. The [crate's documentation](crate) has an
    /// example.
    pub fn group(&self, stream: &str, group: &str) -> Group {
        Group::new(self.clone(), stream, group)
    }
}
