"""A Hugging Face hub on the loopback interface, for the real client to talk to.

For the `hub` fixture, import `hub_fixture` into a test module. Or use `mock_hub` as a context manager.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

LISTING = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?()")
FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


@dataclass
class Hub:
    # For a subprocess, which the patches in this one do not reach.
    environment: dict = field(default_factory=dict)
    repos: dict = field(default_factory=dict)
    gated: set = field(default_factory=set)
    requests: list = field(default_factory=list)
    down: bool = False

    def add(self, repo, files, revision="main"):
        """Publish `files`, a mapping of names to bytes, and give the commit's hash."""
        commit = hashlib.sha1(repr((repo, files)).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys([revision, commit], (commit, files)))
        return commit

    def answer(self, path):
        if self.down:
            return 503, {}, b""
        match = LISTING.fullmatch(path) or FILE.fullmatch(path)
        if not match:
            return 404, {}, b""
        repo, revision, name = map(unquote, match.groups(default="main"))
        if repo in self.gated:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if repo not in self.repos:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if revision not in self.repos[repo]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = self.repos[repo][revision]
        if not name:
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return 200, {}, json.dumps(info).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[name]).hexdigest()}, files[name]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        status, headers, body = hub.answer(path)
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(home):
    """Serve an empty hub, and point the client at it, with its cache under the folder `home`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        server.hub = Hub(
            environment={
                "HF_ENDPOINT": endpoint,
                "HF_HOME": str(home),
                "HF_HUB_CACHE": str(home / "hub"),
                "HF_HUB_OFFLINE": "0",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
                "no_proxy": "127.0.0.1",
            }
        )
        patch.setenv("no_proxy", "127.0.0.1")
        # The client reads its environment once, on import.
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            patch.setattr(constants, name, value)
        huggingface_hub.close_session()
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield server.hub
        finally:
            server.shutdown()
            thread.join()
            huggingface_hub.close_session()


@pytest.fixture(name="hub")
def hub_fixture(tmp_path_factory):
    with mock_hub(tmp_path_factory.mktemp("hf")) as hub:
        yield hub
