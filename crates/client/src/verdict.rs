use std::fmt::Display;
use std::time::Duration;

use weirgate_api::{Failure, FailureKind, limits, text};

/// What became of a record.
///
/// A handler may also return `()`, which acks, or a `Result`, whose error retries.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Verdict(pub(crate) Option<Box<Failure>>);

impl Verdict {
    /// It is done.
    pub fn ack() -> Self {
        Self(None)
    }

    /// Run it again after the group's backoff. Its key waits for it.
    pub fn retry(error: impl Display) -> Self {
        Self::failure(FailureKind::Retry, error, None)
    }

    /// Run it again after `delay`, or after the backoff if that is zero. Its key waits for it.
    pub fn retry_after(delay: Duration, error: impl Display) -> Self {
        Self::failure(FailureKind::Retry, error, Some(text::millis(delay)))
    }

    /// It can never succeed. It becomes a dead letter at once, and its key goes on.
    pub fn reject(error: impl Display) -> Self {
        Self::failure(FailureKind::Reject, error, None)
    }

    /// It needs a person. Its key waits for `weirgate group retry` or `weirgate group skip`.
    pub fn hold(error: impl Display) -> Self {
        Self::failure(FailureKind::Hold, error, None)
    }

    /// Runs it again after `delay` or the backoff, whichever is longer.
    #[doc(hidden)]
    pub fn retry_no_sooner_than(delay: Duration, error: impl Display) -> Self {
        let mut verdict = Self::retry_after(delay, error);
        verdict.0.iter_mut().for_each(|failure| failure.at_least = true);
        verdict
    }

    #[doc(hidden)]
    pub fn crash(error: impl Display) -> Self {
        Self::failure(FailureKind::Crash, error, None)
    }

    #[doc(hidden)]
    pub fn as_failure(&self) -> Option<&Failure> {
        self.0.as_deref()
    }

    fn failure(kind: FailureKind, error: impl Display, delay_ms: Option<u64>) -> Self {
        let error = text::cut(&format!("{error:#}"), limits::ERROR_BYTES).to_owned();
        Self(Some(Box::new(Failure { offset: 0, kind: kind.into(), error, delay_ms, at_least: false })))
    }
}

impl From<()> for Verdict {
    fn from((): ()) -> Self {
        Self::ack()
    }
}

impl<T: Into<Self>, E: Display> From<Result<T, E>> for Verdict {
    fn from(result: Result<T, E>) -> Self {
        result.map_or_else(Self::retry, Into::into)
    }
}
