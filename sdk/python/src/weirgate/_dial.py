"""Finds a server that answers, among those of a list."""

import asyncio
import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from ._errors import PROXY_ADVICE, Error, foreign_answer, invalid, stated_reason

_DEFAULT_PORT = 7420
_CONNECT_TIMEOUT = 3.0
# When a server has been silent for this long, the next is tried beside it.
_HEAD_START = 1.0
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

    async def dial(self) -> grpc.aio.Channel:
        """Tries each server, starting after the one last used, and takes the first that answers."""
        count = len(self.addresses)
        untried = [(self._next + step) % count for step in range(count)]
        probes: dict[asyncio.Task[_Failure | None], tuple[int, grpc.aio.Channel]] = {}
        failures: dict[Address, _Failure] = {}
        try:
            while untried or probes:
                if untried:
                    index = untried.pop(0)
                    channel = self._channel(self.addresses[index])
                    probes[asyncio.create_task(_probe(channel))] = index, channel
                done, _ = await asyncio.wait(probes, timeout=_HEAD_START, return_when=asyncio.FIRST_COMPLETED)
                for probe in done:
                    failure, (index, channel) = probe.result(), probes.pop(probe)
                    if failure is None:
                        self._next = index + 1
                        return channel
                    failures[self.addresses[index]] = failure
                    await channel.close()
        finally:
            for probe, (_, channel) in probes.items():
                probe.cancel()
                await channel.close()
        advice = "start one with `weirgate serve`, or name another, as in WEIRGATE_SERVER"
        if any(failure.is_foreign for failure in failures.values()):
            advice = PROXY_ADVICE
        elif any(address.uses_tls for address in self.addresses):
            advice += ". If its certificate is not trusted, give tls_ca= or set WEIRGATE_TLS_CA"
        tried = " or ".join(f"{address} ({failure.cause})" for address, failure in failures.items())
        raise Error("UNAVAILABLE", f"cannot reach a server at {tried}; {advice}")

    def _channel(self, address: Address) -> grpc.aio.Channel:
        # The scheme keeps a host such as `unix` from being taken for one.
        target = f"dns:///{address.target}"
        if address.uses_tls:
            return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(self._authorities), _OPTIONS)
        return grpc.aio.insecure_channel(target, _OPTIONS)


async def _probe(channel: grpc.aio.Channel) -> _Failure | None:
    """Says why a server is of no use, if it is not. A refusal will do, since a proxy may pass on only other calls."""
    check: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/grpc.health.v1.Health/Check")
    try:
        await check(b"", timeout=_CONNECT_TIMEOUT)
    except grpc.aio.AioRpcError as failure:
        if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return _Failure("no answer")
        if failure.code() == grpc.StatusCode.UNAVAILABLE and not stated_reason(failure):
            if answer := foreign_answer(failure):
                return _Failure(answer, is_foreign=True)
            return _Failure((failure.details() or "").rpartition("last error: ")[2])
    return None


def _read_authorities(path: Path) -> bytes:
    try:
        # gRPC would only say that it cannot connect.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        return path.read_bytes()
    except OSError as error:
        raise invalid(f"cannot read certificates from {path} ({error.strerror}); name a PEM file") from None
