"""The blocking client, which runs the asyncio one in the background."""

import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from . import _producing
from ._arguments import Duration, refuse_lone
from ._async_client import AsyncClient
from ._drain import Drained
from ._producing import Produced, Production
from ._queries import Parameter, Staleness
from ._records import NewRecord, Record
from ._results import Result
from ._settings import GroupSettings
from ._subscription import AsyncSubscription
from ._threads import Handler, run, run_handlers
from ._work import DEFAULT_TIMEOUT


class Client:
    """A connection to weirgate, which threads may share. It connects when first used.

    `servers` is a URL, or a comma-separated list to fail over among; https:// means TLS. With `tls_ca`, a PEM file
    of the certificates to trust, an address with no scheme means TLS too, and http:// is refused.
    The defaults are in WEIRGATE_SERVER, WEIRGATE_TOKEN and WEIRGATE_TLS_CA.
    Durations are seconds, or a timedelta.
    """

    def __init__(
        self, servers: str | None = None, *, token: str | None = None, tls_ca: str | os.PathLike[str] | None = None
    ) -> None:
        self._core = AsyncClient(servers, token=token, tls_ca=tls_ca)

    def __repr__(self) -> str:
        return f"Client({self._core._connection.servers!r})"

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Refuses new calls, and closes the connection once those under way have ended."""
        run(self._core.close())

    def create_stream(self, stream: str, *, partitions: int = 1) -> None:
        """Makes a stream. It fails with STREAM_EXISTS if there is one of that name."""
        run(self._core.create_stream(stream, partitions=partitions))

    def produce(self, stream: str, records: Iterable[NewRecord | bytes | str]) -> Produced:
        """Writes records in order, and returns once all are durable. On the embedded log, a missing stream is made.

        They are sent about a megabyte at a time. Any error after the first of those is PARTLY_WRITTEN, and its
        `produced` says how many are known to be written. Part of the request that failed may have been written too.
        The sizes in a list are checked before anything is sent.
        """
        # The records are taken on this thread, where a generator can neither hold up renewals nor lose its context.
        with Production(self._core._connection) as production:
            for request in _producing.requests(stream, records):
                run(production.send(request))
        return production.result()

    def work(
        self,
        stream: str,
        group: str,
        handler: Handler,
        *,
        concurrency: int = 1,
        settings: GroupSettings | None = None,
        timeout: Duration = DEFAULT_TIMEOUT,
        stop: threading.Event | None = None,
    ) -> None:
        """Runs `handler` on up to `concurrency` threads, and follows the stream. A missing group is made.

        Once `stop` is set, or on Ctrl-C, nothing new starts, and this ends when the running handlers have.
        A handler that has not returned after `timeout` fails its attempt, and is not waited for any longer.
        One that takes long should watch `Job.lease_is_over`.
        """
        work = self._core._new_work(stream, group, concurrency, settings, timeout)
        run_handlers(work.follow, handler, stop)

    def drain(
        self,
        stream: str,
        group: str,
        handler: Handler,
        *,
        concurrency: int = 1,
        settings: GroupSettings | None = None,
        timeout: Duration = DEFAULT_TIMEOUT,
        stop: threading.Event | None = None,
    ) -> Drained:
        """As `work`, until all that is in the stream now is finished, held, or behind a held key.

        It fails with UNFINISHED if it is stopped first, or if retention removes unfinished records meanwhile.
        """
        work = self._core._new_work(stream, group, concurrency, settings, timeout)
        return run_handlers(work.drain, handler, stop)

    def subscribe(
        self,
        stream: str,
        *,
        start: str | int | None = None,
        partition: int | None = None,
        key: bytes | str | None = None,
        cursor: str | None = None,
        cursor_ttl: Duration | None = None,
        drain: bool = False,
    ) -> "Subscription":
        """Reads a stream in order, by itself, or only one `partition` or `key` of it. Use the result in `with`.

        `start` is "start" (the default), "end", "end-N", an offset, "@2026-01-31T09:00:00Z", "@-2h" or
        "kafka-group:NAME". With `cursor` it goes on from that cursor, which is made at `start` where it is missing,
        and deleted once it has been unused for `cursor_ttl`. With `drain` it ends after what the stream holds now.
        """
        return Subscription(
            self._core.subscribe(
                stream, start=start, partition=partition, key=key, cursor=cursor, cursor_ttl=cursor_ttl, drain=drain
            )
        )

    def set_cursor(
        self, stream: str, cursor: str, offset: int, *, partition: int | None = None, ttl: Duration | None = None
    ) -> int:
        """Makes a cursor or moves it forward, and gives its value once that is durable.

        A lower offset changes nothing. `partition` is needed if there are several. With `ttl`, the cursor is deleted
        once it has been unused for that long.
        """
        return run(self._core.set_cursor(stream, cursor, offset, partition=partition, ttl=ttl))

    def get_cursor(self, stream: str, cursor: str, *, partition: int | None = None) -> int | None:
        """The next offset to read, or None if there is no such cursor."""
        return run(self._core.get_cursor(stream, cursor, partition=partition))

    def delete_cursor(self, stream: str, cursor: str, *, partition: int | None = None) -> None:
        """In every partition, unless one is given."""
        run(self._core.delete_cursor(stream, cursor, partition=partition))

    def sql(
        self,
        query: str,
        params: Sequence[Parameter] = (),
        *,
        staleness: Staleness | None = None,
        max_lag: int | None = None,
        after: str | None = None,
        wait: Duration | None = None,
        timeout: Duration | None = None,
    ) -> Result[dict[str, Any]]:
        """Runs a query, with `params` for $1, $2 and so on.

        By default the answer has all that was written before the call. It may instead lack the last `staleness`
        seconds, or `max_lag` offsets; and it must have the mark `after`. If that does not come about within `wait`,
        the call fails with TOO_STALE.
        """
        return run(
            self._core.sql(query, params, staleness=staleness, max_lag=max_lag, after=after, wait=wait, timeout=timeout)
        )

    def lookup(
        self,
        table: str,
        keys: Iterable[bytes | str],
        *,
        staleness: Staleness | None = None,
        max_lag: int | None = None,
        after: str | None = None,
        wait: Duration | None = None,
    ) -> Result[dict[str, Any] | None]:
        """Finds the rows of an upsert table: one for each key, or None. The bounds are those of `sql`.

        If the newest record of any of the keys did not fit the table, the call fails with REJECTED.
        """
        refuse_lone(keys, "keys")
        return run(self._core.lookup(table, list(keys), staleness=staleness, max_lag=max_lag, after=after, wait=wait))


class Subscription:
    """Gives each partition's records in order. If the server goes away it waits, and goes on where it was.

    Entering `with` fixes its position, and leaving saves its cursor. A record is finished when the next is asked for,
    or when it is given to `finished`.

    It follows a seek forward. If the cursor is moved back or deleted, the next read and `close` raise CURSOR_MOVED.
    """

    def __init__(self, core: AsyncSubscription) -> None:
        self._core = core

    def __enter__(self) -> "Subscription":
        run(self._core.__aenter__())
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> "Subscription":
        return self

    def __next__(self) -> Record:
        while (record := self._core._take()) is None:
            if not run(self._core._receive()):
                raise StopIteration
        return record

    def finished(self, record: Record) -> None:
        """Says that `record`, and all before it in its partition, are finished. Call it before a `break`."""
        self._core.finished(record)

    def close(self) -> None:
        """Ends the iteration, even from another thread, and waits until the cursor is past all that is finished.

        The iteration of a drain that has records left ends with UNFINISHED.
        """
        run(self._core.close())
