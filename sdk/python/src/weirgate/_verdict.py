"""What a handler says of a record."""

from dataclasses import dataclass
from traceback import format_exception_only

from ._arguments import Duration, duration_text, millis
from ._errors import log
from ._proto.reading_pb2 import (
    FAILURE_KIND_CRASH,
    FAILURE_KIND_HOLD,
    FAILURE_KIND_REJECT,
    FAILURE_KIND_RETRY,
    Failure,
    FailureKind,
)
from ._records import Job

_ERROR_BYTES = 1 << 10


@dataclass(frozen=True, repr=False)
class Verdict:
    """What became of a record. A handler may also return None, which acks, or raise, which retries."""

    _failure: Failure | None

    @staticmethod
    def ack() -> "Verdict":
        """It is done."""
        return _ACK

    @staticmethod
    def retry(error: str | BaseException, *, after: Duration | None = None) -> "Verdict":
        """Run it again, `after` so many seconds, or after the group's backoff if that is None or 0. Its key waits."""
        return _failed(FAILURE_KIND_RETRY, error, millis(after, "after"))

    @staticmethod
    def reject(error: str | BaseException) -> "Verdict":
        """It can never succeed. It becomes a dead letter at once, and its key goes on."""
        return _failed(FAILURE_KIND_REJECT, error)

    @staticmethod
    def hold(error: str | BaseException) -> "Verdict":
        """It needs a person. Its key waits for `weirgate group retry` or `weirgate group skip`."""
        return _failed(FAILURE_KIND_HOLD, error)

    def __repr__(self) -> str:
        if self._failure is None:
            return "Verdict.ack()"
        kind = FailureKind.Name(self._failure.kind).removeprefix("FAILURE_KIND_").lower()
        after = f", after={self._failure.delay_ms / 1000}" if self._failure.HasField("delay_ms") else ""
        return f"Verdict.{kind}({self._failure.error!r}{after})"


_ACK = Verdict(None)


def _failed(kind: FailureKind, error: str | BaseException, delay_ms: int | None = None) -> Verdict:
    # Unlike str, this copes with an exception whose own __str__ fails.
    text = "".join(format_exception_only(error)).strip() if isinstance(error, BaseException) else str(error)
    text = text.encode(errors="replace")[:_ERROR_BYTES].decode(errors="ignore")
    return Verdict(Failure(kind=kind, error=text, delay_ms=delay_ms))


def of_result(result: object) -> Verdict:
    if result is None:
        return _ACK
    if isinstance(result, Verdict):
        return result
    # An ack would lose the record of a handler that meant False, or forgot to await.
    raise TypeError(f"the handler returned a {type(result).__name__}; return None to ack, or a Verdict")


def of_exception(job: Job, error: BaseException) -> Verdict:
    if not job.lease_is_over():
        place = f"{job.stream}:{job.partition}:{job.offset}"
        log.warning("the handler failed on %s, attempt %d", place, job.attempt, exc_info=error)
    return Verdict.retry(error)


def timed_out(timeout_ms: int) -> Failure:
    """Gives the failure of a record whose handler has not answered."""
    error = f"the handler gave no answer within the timeout of {duration_text(timeout_ms)}"
    return Failure(kind=FAILURE_KIND_CRASH, error=error)


def kept_waiting(timeout_ms: int, offset: int, abandoned_offset: int) -> Failure:
    """Gives the failure of a record that has waited a whole timeout for an abandoned handler of its key."""
    if offset == abandoned_offset:
        return timed_out(timeout_ms)
    # No handler has seen this record, so it must not run out of attempts and be skipped or made a dead letter.
    advice = "restart its process if it does not return, and run `weirgate group retry`"
    error = f"the handler of offset {abandoned_offset} of this key still runs after its timeout; {advice}"
    return Failure(kind=FAILURE_KIND_HOLD, error=error)
