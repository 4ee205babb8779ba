"""Checks and converts what callers give."""

import math
from datetime import timedelta
from itertools import pairwise

from ._errors import invalid

Duration = float | timedelta
"""A number is in seconds."""

_LONGEST_MILLIS = 2**63 - 1


def millis(duration: Duration | None, name: str) -> int | None:
    if duration is None:
        return None
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not seconds >= 0:
        raise invalid(f"{name} is {duration}; give zero or more seconds")
    # Rounded up, since zero often means for ever.
    return math.ceil(round(min(seconds * 1000, _LONGEST_MILLIS), 6))


def duration_text(milliseconds: int) -> str:
    """Writes a duration as the server does, in its two largest units: "5m", or "1s 500ms"."""
    units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")]
    for (size, name), (next_size, next_name) in pairwise(units):
        if milliseconds >= size:
            whole, rest = milliseconds // size, milliseconds % size // next_size
            return f"{whole}{name} {rest}{next_name}" if rest else f"{whole}{name}"
    return f"{milliseconds}ms"


def natural(number: int | None, name: str, bits: int = 32) -> int | None:
    if number is not None and not 0 <= number < 2**bits:
        raise invalid(f"{name} is {number}; give a number from 0 to {2**bits - 1}")
    return number


def as_bytes(data: bytes | str | None) -> bytes | None:
    if data is None or isinstance(data, bytes):
        return data
    if isinstance(data, str):
        return data.encode()
    if isinstance(data, bytearray | memoryview):
        return bytes(data)
    raise TypeError(
        f"a key or value must be bytes, str or None, not {type(data).__name__}; encode it, as with json.dumps"
    )


def refuse_lone(items: object, name: str) -> None:
    """Text and dicts can be iterated too, which would quietly send their letters or keys."""
    if isinstance(items, str | bytes | bytearray | dict):
        raise TypeError(f"{name} is one {type(items).__name__}; give a list")
