"""Finds a server that answers, among those of a list."""

import asyncio
import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from ._errors import Error, invalid, stated_reason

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
    def parse(url: str) -> "Address":
        if "@" in url:
            raise invalid("a server's address cannot hold a login; give token= or set WEIRGATE_TOKEN")
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, port = parts.hostname, parts.port or _DEFAULT_PORT
            is_plain = parts.path in ("", "/") and not parts.query and " " not in url
            if host and is_plain and parts.scheme in ("http", "https"):
                return Address(f"[{host}]:{port}" if ":" in host else f"{host}:{port}", parts.scheme == "https")
        except ValueError:
            pass
        raise invalid(f"{url!r} is not a server's address; write it as http://HOST:PORT or https://HOST:PORT")

    def __str__(self) -> str:
        return f"{'https' if self.uses_tls else 'http'}://{self.target}"


class Dialer:
    def __init__(self, servers: str | None, tls_ca: str | os.PathLike[str] | None) -> None:
        if servers is None:
            servers = os.environ.get("WEIRGATE_SERVER") or f"http://127.0.0.1:{_DEFAULT_PORT}"
        self.addresses = [Address.parse(url.strip()) for url in servers.split(",")]
        tls_ca = tls_ca or os.environ.get("WEIRGATE_TLS_CA")
        uses_tls = self.addresses[0].uses_tls
        if any(address.uses_tls != uses_tls for address in self.addresses):
            raise invalid("a failover would drop TLS; write https:// before every server, or before none")
        self._authorities = _read_authorities(Path(tls_ca)) if tls_ca and uses_tls else None
        self._next = 0

    async def dial(self) -> grpc.aio.Channel:
        """Tries each server, starting after the one last used, and takes the first that answers."""
        count = len(self.addresses)
        untried = [(self._next + step) % count for step in range(count)]
        probes: dict[asyncio.Task[str | None], tuple[int, grpc.aio.Channel]] = {}
        failures = []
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
                    failures.append(f"{self.addresses[index]} ({failure})")
                    await channel.close()
        finally:
            for probe, (_, channel) in probes.items():
                probe.cancel()
                await channel.close()
        advice = "start one with `weirgate serve`, or name another, as in WEIRGATE_SERVER"
        if any(address.uses_tls for address in self.addresses):
            advice += ". If its certificate is not trusted, give tls_ca= or set WEIRGATE_TLS_CA"
        raise Error("UNAVAILABLE", f"cannot reach a server at {' or '.join(failures)}; {advice}")

    def _channel(self, address: Address) -> grpc.aio.Channel:
        # The scheme keeps a host such as `unix` from being taken for one.
        target = f"dns:///{address.target}"
        if address.uses_tls:
            return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(self._authorities), _OPTIONS)
        return grpc.aio.insecure_channel(target, _OPTIONS)


async def _probe(channel: grpc.aio.Channel) -> str | None:
    """Says why a server is of no use, if it is not. Any reply will do, even a refusal."""
    check: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/grpc.health.v1.Health/Check")
    try:
        await check(b"", timeout=_CONNECT_TIMEOUT)
    except grpc.aio.AioRpcError as failure:
        if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return "no answer"
        if failure.code() == grpc.StatusCode.UNAVAILABLE and not stated_reason(failure):
            return (failure.details() or "").rpartition("last error: ")[2]
    return None


def _read_authorities(path: Path) -> bytes:
    try:
        # gRPC would only say that it cannot connect.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        return path.read_bytes()
    except OSError as error:
        raise invalid(f"cannot read certificates from {path} ({error.strerror}); name a PEM file") from None
