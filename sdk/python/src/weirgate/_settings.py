"""A group's settings."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from ._arguments import Duration, millis, natural
from ._errors import invalid
from ._proto import groups_pb2 as api

T = TypeVar("T")

_ORDERS = {"key": api.ORDER_KEY, "partition": api.ORDER_PARTITION, "none": api.ORDER_NONE}
_ON_FAILURE = {"hold": api.ON_FAILURE_HOLD, "dead-letter": api.ON_FAILURE_DEAD_LETTER, "skip": api.ON_FAILURE_SKIP}


@dataclass(frozen=True, kw_only=True)
class GroupSettings:
    """Those that are given are applied to the group. The rest stay as they are, or take the server's defaults."""

    start: str | int | None = None
    """Where a new group starts, as in `subscribe`. On Kafka it must be given."""
    order: Literal["key", "partition", "none"] | None = None
    """What runs one at a time. It is an error if the group exists with another order."""
    attempts: int | None = None
    """How many times a record may fail; 0 is unlimited."""
    backoff: Duration | None = None
    """The wait after a first failure, which doubles up to 5 minutes."""
    lease: Duration | None = None
    """How long a reader that has gone silent keeps its records."""
    on_failure: Literal["hold", "dead-letter", "skip"] | None = None
    """What becomes of a record whose attempts have run out."""


def start_field(start: str | int | None) -> dict[str, Any]:
    """The field `from`, which Python cannot spell as an argument."""
    return {} if start is None else {"from": str(start)}


def create_request(stream: str, group: str, settings: GroupSettings) -> api.CreateGroupRequest:
    given = api.GroupSettings(
        order=_choose(_ORDERS, settings.order, "order"),
        attempts=natural(settings.attempts, "attempts"),
        backoff_ms=millis(settings.backoff, "backoff"),
        lease_ms=millis(settings.lease, "lease"),
        on_failure=_choose(_ON_FAILURE, settings.on_failure, "on_failure"),
    )
    return api.CreateGroupRequest(
        stream=stream, group=group, settings=given, or_update=True, **start_field(settings.start)
    )


def _choose(choices: dict[str, T], choice: str | None, name: str) -> T | None:
    if choice is not None and choice not in choices:
        raise invalid(f"{name} is {choice!r}; give one of {', '.join(choices)}")
    return None if choice is None else choices[choice]
