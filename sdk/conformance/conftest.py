import socket
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest

pytest.register_assert_rewrite("drivers", "servers")

from drivers import CLIENTS, Driver  # noqa: E402
from servers import Server  # noqa: E402


@pytest.fixture
def server(tmp_path: Path) -> Iterator[Server]:
    with Server(tmp_path) as server:
        yield server


@pytest.fixture
def dead_url() -> Iterator[str]:
    """Its port is ours, and refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(params=CLIENTS)
def driver(request: pytest.FixtureRequest, server: Server) -> Iterator[Driver]:
    with closing(Driver(request.param)) as driver:
        driver.defaults["servers"] = server.url
        yield driver
