"""The client for weirgate. Start at `Client`, or `AsyncClient` for asyncio."""

from ._async_client import AsyncClient
from ._client import Client, Subscription
from ._drain import Drained
from ._errors import Error
from ._producing import Produced
from ._records import Job, NewRecord, Record
from ._results import Column, Freshness, Result
from ._settings import GroupSettings
from ._subscription import AsyncSubscription
from ._verdict import Verdict

__all__ = [
    "AsyncClient",
    "AsyncSubscription",
    "Client",
    "Column",
    "Drained",
    "Error",
    "Freshness",
    "GroupSettings",
    "Job",
    "NewRecord",
    "Produced",
    "Record",
    "Result",
    "Subscription",
    "Verdict",
]
