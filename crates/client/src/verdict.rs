//! Defines the [`Verdict`] that a handler returns for each record.

use std::fmt::Display;
use std::time::Duration;

use weirgate_api::{Failure, FailureKind, limits, text};

/// A handler's decision about one record.
///
/// | verdict | the record | the later records of its key |
/// |---|---|---|
/// | [`ack`](Self::ack) | is finished | go on |
/// | [`retry`](Self::retry), [`retry_after`](Self::retry_after) | runs again after a wait | wait for it |
/// | [`reject`](Self::reject) | becomes a dead letter | go on |
/// | [`hold`](Self::hold) | waits for an operator | wait for it |
///
/// A handler may return anything that converts into a `Verdict`. Returning `()` acks the record. Returning a `Result`
/// retries the record on `Err`, and otherwise converts the value in `Ok`.
///
/// The `error` of each verdict other than an ack is kept for operators to see. It is formatted with `{:#}`, which for
/// an `anyhow::Error` includes the causes, and is cut to 1 KiB.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Verdict(
    /// This is `None` for an ack. A failure is boxed so that an ack, which is the usual verdict, stays small.
    pub(crate) Option<Box<Failure>>,
);

impl Verdict {
    /// Finishes the record, which was processed successfully.
    pub fn ack() -> Self {
        Self(None)
    }

    /// Runs the record again after the group's [backoff](crate::Group::backoff).
    ///
    /// The later records of its key wait for it. Once the record has used up its [attempts](crate::Group::attempts),
    /// the group's [`OnFailure`](crate::OnFailure) setting decides what becomes of it.
    pub fn retry(error: impl Display) -> Self {
        Self::failure(FailureKind::Retry, error, None)
    }

    /// Runs the record again after `delay`, in place of the group's backoff.
    ///
    /// A `delay` of zero means the backoff. In all else, this is the same as [`retry`](Self::retry).
    pub fn retry_after(delay: Duration, error: impl Display) -> Self {
        Self::failure(FailureKind::Retry, error, Some(text::millis(delay)))
    }

    /// Gives up on a record that can never succeed.
    ///
    /// The record becomes a dead letter at once, with no retries, and the later records of its key go on.
    pub fn reject(error: impl Display) -> Self {
        Self::failure(FailureKind::Reject, error, None)
    }

    /// Holds a record that needs a person's attention.
    ///
    /// The record and the later records of its key wait until an operator runs `weirgate group retry` or
    /// `weirgate group skip`. Other keys go on.
    pub fn hold(error: impl Display) -> Self {
        Self::failure(FailureKind::Hold, error, None)
    }

    /// Runs the record again after `delay` or the group's backoff, whichever is longer.
    #[doc(hidden)]
    pub fn retry_no_sooner_than(delay: Duration, error: impl Display) -> Self {
        let mut verdict = Self::retry_after(delay, error);
        if let Some(failure) = &mut verdict.0 {
            failure.at_least = true;
        }
        verdict
    }

    /// Says that the record's handler or worker died or timed out. This acts as a retry, except that a record which
    /// ends up held is not tried again without an operator.
    #[doc(hidden)]
    pub fn crash(error: impl Display) -> Self {
        Self::failure(FailureKind::Crash, error, None)
    }

    /// Returns the failure that will be sent to the server, or `None` for an ack.
    #[doc(hidden)]
    pub fn as_failure(&self) -> Option<&Failure> {
        self.0.as_deref()
    }

    fn failure(kind: FailureKind, error: impl Display, delay_ms: Option<u64>) -> Self {
        let error = text::cut(&format!("{error:#}"), limits::ERROR_BYTES).to_owned();
        // The offset is filled in when the verdict is applied to a record.
        Self(Some(Box::new(Failure { offset: 0, kind: kind.into(), error, delay_ms, at_least: false })))
    }
}

/// A handler that returns nothing acks its record.
impl From<()> for Verdict {
    fn from((): ()) -> Self {
        Self::ack()
    }
}

/// An `Err` becomes a [retry](Verdict::retry) with that error. The value in an `Ok` is converted in turn.
impl<T: Into<Self>, E: Display> From<Result<T, E>> for Verdict {
    fn from(result: Result<T, E>) -> Self {
        result.map_or_else(Self::retry, Into::into)
    }
}
