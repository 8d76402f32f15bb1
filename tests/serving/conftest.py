import contextlib
import json
import time
from types import SimpleNamespace
from unittest import mock

import httpx
import openai
import pytest
from websockets.sync.client import connect

from rwkv_jax.serving.config import read_config
from rwkv_jax.serving.server import in_background
from rwkv_jax.serving.service import Service


async def pretend(service):
    service.warm = True


def load_of(server):
    """The jobs that run and that wait, when none is between the two."""
    with server.dispatcher._changed:
        return len(server.dispatcher._running), server.dispatcher.waiting


@pytest.fixture(scope="session")
def launch(lm, tmp_path_factory):
    """Starts a server on a free port. All have the same shapes, so only the first compiles."""

    @contextlib.contextmanager
    def launch(model=lm, dumps=None, is_warmed=True, **settings):
        config = read_config(
            None,
            axum={"state_dump": str(dumps or tmp_path_factory.mktemp("dumps") / "states")},
            model={"max_concurrency": 4, "max_batch_count": 6, "max_chunk_count": 64, "max_infer_tokens": 40},
            server={"port": 0, **settings},
        )
        service = Service(model, config)
        with contextlib.ExitStack() as stack:
            if not is_warmed:
                stack.enter_context(mock.patch("rwkv_jax.serving.server.warm_up", pretend))
            url = stack.enter_context(in_background(service))
            http = stack.enter_context(httpx.Client(base_url=url, timeout=60, trust_env=False))
            yield SimpleNamespace(url=url, http=http, service=service, dispatcher=service.dispatcher)

    return launch


@pytest.fixture(scope="session")
def shared_server(launch):
    with launch() as server:
        yield server


@pytest.fixture
def server(shared_server, until):
    yield shared_server
    # A client that has left is noticed a little later, and the next test must not meet its jobs.
    until(lambda: load_of(shared_server) == (0, 0) and not any(shared_server.dispatcher._is_busy.values()))
    for state in shared_server.service.states.listing():
        shared_server.service.states.delete(state)


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


class Socket:
    def __init__(self, connection):
        self.connection = connection

    def send(self, command, data, echo_id="e"):
        self.connection.send(json.dumps({"echo_id": echo_id, "command": command, "data": data}))

    def receive(self):
        return json.loads(self.connection.recv(60))

    def __call__(self, command, data):
        self.send(command, data)
        reply = self.receive()
        assert reply["status"] == "success", reply
        assert (reply["echo_id"], type(reply["duration_ms"])) == ("e", int)
        return reply["result"]

    def error(self, command, data):
        self.send(command, data)
        reply = self.receive()
        assert (reply["echo_id"], reply["status"]) == ("e", "error"), reply
        assert "server failed" not in reply["error"]
        return reply["error"]


@pytest.fixture(scope="session")
def open_socket():
    @contextlib.contextmanager
    def open_socket(url, query="", **options):
        with connect(f"ws{url.removeprefix('http')}/ws{query}", proxy=None, **options) as connection:
            yield Socket(connection)

    return open_socket


@pytest.fixture
def ws(server, open_socket):
    with open_socket(server.url) as socket:
        yield socket


@pytest.fixture(scope="session")
def until():
    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "It never happened."
            time.sleep(0.005)

    return until
