"""Finds a server that is serving, or else one that answers, among those of a list."""

import asyncio
import os
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import Int32Value

from ._errors import PROXY_ADVICE, Error, foreign_answer, invalid, stated_reason

_DEFAULT_PORT = 7420
_CONNECT_TIMEOUT = 3.0
# A server that has been silent for this long is not taken to be serving, and the next is tried beside it.
_HEALTH_TIMEOUT = 1.0
_SERVING = 1
_OPTIONS = [
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.max_metadata_size", 64 << 10),
    # A frozen server is noticed by its silence to pings.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Or a new channel would inherit an old one's wait before reconnecting.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]


@dataclass(frozen=True)
class Address:
    target: str
    uses_tls: bool

    @staticmethod
    def parse(url: str, default_scheme: str) -> "Address":
        if "@" in url:
            raise invalid("a server's address cannot hold a login; give token= or set WEIRGATE_TOKEN")
        try:
            parts = urlsplit(url if "://" in url else f"{default_scheme}://{url}")
            host, port = parts.hostname, parts.port or _DEFAULT_PORT
            is_plain = parts.path in ("", "/") and not parts.query and " " not in url
            if host and is_plain and parts.scheme in ("http", "https"):
                return Address(f"[{host}]:{port}" if ":" in host else f"{host}:{port}", parts.scheme == "https")
        except ValueError:
            pass
        raise invalid(f"{url!r} is not a server's address; write it as http://HOST:PORT or https://HOST:PORT")

    def __str__(self) -> str:
        return f"{'https' if self.uses_tls else 'http'}://{self.target}"


@dataclass(frozen=True)
class _Failure:
    """This is why a server was passed over."""

    cause: str
    # Whether something other than weirgate answered.
    is_foreign: bool = False


@dataclass(frozen=True)
class Dialed:
    """This is a channel, with its server's place in the list."""

    index: int
    channel: grpc.aio.Channel


class Dialer:
    def __init__(self, servers: str | None, tls_ca: str | os.PathLike[str] | None) -> None:
        if servers is None:
            servers = os.environ.get("WEIRGATE_SERVER") or f"127.0.0.1:{_DEFAULT_PORT}"
        if tls_ca is None:
            tls_ca = os.environ.get("WEIRGATE_TLS_CA")
        self.addresses = [Address.parse(url.strip(), "https" if tls_ca else "http") for url in servers.split(",")]
        plain = [address for address in self.addresses if not address.uses_tls]
        if tls_ca and plain:
            advice = "write https:// for TLS, or leave out tls_ca= and unset WEIRGATE_TLS_CA for plain HTTP"
            raise invalid(f"a CA is given, but {plain[0]} is not encrypted; {advice}")
        uses_tls = self.addresses[0].uses_tls
        if any(address.uses_tls != uses_tls for address in self.addresses):
            raise invalid("a failover would drop TLS; write https:// before every server, or before none")
        self._authorities = _read_authorities(Path(tls_ca)) if tls_ca else None
        self._next = 0

    async def dial(self) -> Dialed:
        """Tries each server, starting after the one last used. It prefers the first that is serving."""
        failures: dict[Address, _Failure] = {}
        if dialed := await self._choose(self._in_turn(), failures, must_serve=False):
            return dialed
        advice = "start one with `weirgate serve`, or name another, as in WEIRGATE_SERVER"
        if any(failure.is_foreign for failure in failures.values()):
            advice = PROXY_ADVICE
        elif any(address.uses_tls for address in self.addresses):
            advice += ". If its certificate is not trusted, give tls_ca= or set WEIRGATE_TLS_CA"
        tried = " or ".join(f"{address} ({failure.cause})" for address, failure in failures.items())
        raise Error("UNAVAILABLE", f"cannot reach a server at {tried}; {advice}")

    async def dial_another(self, present: int) -> Dialed | None:
        """Gives a server that is serving, other than the present one, if there is any."""
        others = [index for index in self._in_turn() if index != present]
        return await self._choose(others, {}, must_serve=True)

    def _in_turn(self) -> list[int]:
        count = len(self.addresses)
        return [(self._next + step) % count for step in range(count)]

    async def _choose(
        self, untried: list[int], failures: dict[Address, _Failure], *, must_serve: bool
    ) -> Dialed | None:
        """Notes in `failures` why each server that gave no answer was passed over."""
        timeout = _HEALTH_TIMEOUT if must_serve else _CONNECT_TIMEOUT
        opened: list[Dialed] = []
        probes: dict[asyncio.Task[bool | _Failure], Dialed] = {}
        chosen: Dialed | None = None
        fallback: Dialed | None = None
        answer_due_at = 0.0
        try:
            while chosen is None and (untried or probes):
                if untried:
                    index = untried.pop(0)
                    dialed = Dialed(index, self._channel(self.addresses[index]))
                    opened.append(dialed)
                    probes[asyncio.create_task(_probe(dialed.channel, timeout))] = dialed
                    answer_due_at = time.monotonic() + _HEALTH_TIMEOUT
                patience = answer_due_at - time.monotonic()
                if patience <= 0 and fallback:
                    break
                await asyncio.wait(
                    probes, timeout=patience if patience > 0 else None, return_when=asyncio.FIRST_COMPLETED
                )
                for probe in [probe for probe in probes if probe.done()]:
                    dialed = probes.pop(probe)
                    answer = probe.result()
                    if isinstance(answer, _Failure):
                        failures[self.addresses[dialed.index]] = answer
                    elif answer:
                        chosen = chosen or dialed
                    elif not must_serve:
                        fallback = fallback or dialed
            chosen = chosen or fallback
        finally:
            for probe in probes:
                probe.cancel()
            for dialed in opened:
                if dialed is not chosen:
                    await dialed.channel.close()
            await asyncio.gather(*probes, return_exceptions=True)
        if chosen:
            self._next = chosen.index + 1
        return chosen

    def _channel(self, address: Address) -> grpc.aio.Channel:
        # The scheme keeps a host such as `unix` from being taken for one.
        target = f"dns:///{address.target}"
        if address.uses_tls:
            return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(self._authorities), _OPTIONS)
        return grpc.aio.insecure_channel(target, _OPTIONS)


async def is_serving(channel: grpc.aio.Channel) -> bool:
    """Asks a server's health service, and waits only briefly."""
    return await _probe(channel, _HEALTH_TIMEOUT) is True


async def _probe(channel: grpc.aio.Channel, timeout: float) -> bool | _Failure:
    """Says whether a server is serving, or why it is of no use.

    A refusal counts as an answer, since a proxy may pass on only other calls.
    """
    check: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/grpc.health.v1.Health/Check")
    try:
        response = await check(b"", timeout=timeout)
    except grpc.aio.AioRpcError as failure:
        if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return _Failure("no answer")
        if failure.code() == grpc.StatusCode.UNAVAILABLE and not stated_reason(failure):
            if answer := foreign_answer(failure):
                return _Failure(answer, is_foreign=True)
            return _Failure((failure.details() or "").rpartition("last error: ")[2])
        return False
    with suppress(DecodeError):
        # A HealthCheckResponse is encoded as an Int32Value is, which saves a dependency.
        return Int32Value.FromString(response).value == _SERVING
    return False


def _read_authorities(path: Path) -> bytes:
    try:
        # gRPC would only say that it cannot connect.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        return path.read_bytes()
    except OSError as error:
        raise invalid(f"cannot read certificates from {path} ({error.strerror}); name a PEM file") from None
