import re

import pytest
from websockets.exceptions import InvalidStatus

from rwkv_jax.engine.worker import Worker
from tests.test_memory import too_much

ELSEWHERE = "https://elsewhere.example"


def socket_status(open_socket, url, *query, **options):
    try:
        with open_socket(url, *query, **options) as ws:
            return ws("echo", 101)
    except InvalidStatus as error:
        return error.response.status_code


def test_a_key_guards_all_but_health_and_the_page(launch, open_socket):
    with launch(api_key="sesame") as server:
        right, wrong = ({"authorization": f"Bearer {key}"} for key in ("sesame", "sesam"))
        paths = server.http.get("/openapi.json", headers=right).json()["paths"]
        routes = [(method, path) for path in paths.keys() - {"/health"} for method in paths[path]]
        for route in [
            *routes,
            ("get", "/openapi.json"),
            ("get", "/v1/models?api_key=sesame"),
        ]:
            for headers in ({}, wrong):
                response = server.http.request(*route, headers=headers)
                assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
        assert {server.http.get(path).status_code for path in ("/health", "/", "/page.js")} == {200}
        assert socket_status(open_socket, server.url) == 401
        assert socket_status(open_socket, server.url, "?api_key=sesam") == 401
        assert socket_status(open_socket, server.url, "?api_key=sesame") == 101
        assert socket_status(open_socket, server.url, additional_headers=right) == 101


@pytest.mark.parametrize("origin", [ELSEWHERE, "null", "http://127.0.0.1:1"])
def test_pages_from_elsewhere_are_refused(server, open_socket, origin):
    assert server.http.post("/v1/states", json={}, headers={"origin": origin}).status_code == 403
    assert socket_status(open_socket, server.url, origin=origin) == 403
    assert socket_status(open_socket, server.url, origin=server.url) == 101


def test_a_name_that_was_pointed_here_is_refused(server):
    assert server.http.get("/v1/states", headers={"host": "elsewhere.example:5678"}).status_code == 403
    assert server.http.get("/v1/states", headers={"host": "localhost:5678"}).status_code == 200


@pytest.mark.parametrize(
    "header", [{"host": "Host.docker.internal:5678"}, {"origin": "null"}, {"origin": ELSEWHERE}]
)
def test_the_advice_in_a_403_works(server, launch, header):
    advice = server.http.get("/v1/models", headers=header).json()["error"]["message"]
    origin = re.search(r"--allow-origin '?(\S+?)'?[,.]( |$)", advice)[1]
    with launch(allowed_origins=[origin], is_warmed=False) as other:
        assert other.http.get("/v1/models", headers=header).status_code == 200


def test_an_origin_can_be_allowed(launch, open_socket):
    with launch(allowed_origins=[ELSEWHERE + "/"], api_key="k") as server:
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        responses = [
            server.http.options("/v1/states", headers={"origin": ELSEWHERE, **asking}),
            server.http.post(
                "/v1/states", json={}, headers={"origin": ELSEWHERE, "authorization": "Bearer k"}
            ),
        ]
        assert {(r.status_code, r.headers["access-control-allow-origin"]) for r in responses} == {
            (200, ELSEWHERE)
        }
        assert socket_status(open_socket, server.url, "?api_key=k", origin=ELSEWHERE) == 101
        assert socket_status(open_socket, server.url, "?api_key=k", origin="https://third.example") == 403


def test_each_limit_holds(launch, open_socket, lm, until):
    limits = {"max_body_mb": 0.01, "max_prompt_tokens": 100, "max_queue": 2, "max_pipelines": 1}
    with (
        launch(host_states_mb=1.5 * lm._reader.replicas.state_bytes / 2**20, **limits) as server,
        open_socket(server.url) as ws,
    ):

        def status(route, **body):
            return server.http.post(f"/v1/{route}", json=body).status_code

        assert status("completions", user="a" * 11_000) == 413
        assert server.http.post("/v1/completions", content=iter([b" " * 6000] * 2)).status_code == 413
        ws.send("echo", "a" * 11_000)
        assert "limit" in ws.receive()["error"]
        assert [status("completions", prompt="a" * n) for n in (100, 101)] == [200, 413]
        assert status("score", input=["a"] * 3, context="a" * 40) == 413
        assert status("completions", max_tokens=10**6) == status("completions", n=7) == 413

        # Two on the device, and one on the host.
        assert [status("states", id=name) for name in "abcd"] == [200, 200, 200, 429]
        assert "limit" in ws.error("create_state", {"id": "d"})
        assert "limit" in ws.error("update_state", {"states": ["a"], "tokens": "a" * 101})
        parts = {
            "transformers": [[]],
            "sampler": {"type_id": "nucleus", "params": {"top_p": 1, "temp": 1}},
            "terminal": {"type_id": "lengthed", "params": {"length": 1}},
        }
        ws("create_pipeline", {"id": "p", **parts})
        assert "limit" in ws.error("create_pipeline", {"id": "q", **parts})

        hog = {"max_tokens": 30000, "end_ids": [], "n": 6, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=hog):
            response = server.http.post("/v1/completions", json={})
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
            assert "queue is full" in ws.error("infer", {"states": ["a"], "tokens": "a", "pipeline": "p"})
        until(lambda: server.dispatcher.slots_used == 0)
        assert status("completions") == 200


def test_a_reply_has_a_limit(server, monkeypatch):
    monkeypatch.setattr(server.service.limits, "max_prompt_tokens", 100)
    monkeypatch.setattr(server.service.limits, "max_logprobs", 120)

    def status(route="completions", **body):
        return server.http.post(f"/v1/{route}", json={"prompt": "a" * 29, "max_tokens": 1} | body).status_code

    assert status(prompt=["a", "b"], n=129) == 413
    assert [status(echo=True, n=n) for n in (3, 4)] == [200, 413]
    assert [status(echo=True, n=2, logprobs=top) for top in (1, 2)] == [200, 413]
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 6, "top_logprobs": 20}
    assert [status("chat/completions", logprobs=wanted, **chat) for wanted in (False, True)] == [200, 413]


def test_a_prompt_far_past_the_limit_is_not_tokenised_whole(server, ws, monkeypatch):
    tokenizer, text, seen = type(server.service.tokenizer), "a" * 10**6, []
    encode = tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda self, text: seen.append(len(text)) or encode(self, text))
    monkeypatch.setattr(server.service.limits, "max_prompt_tokens", 100_000)
    bodies = {"completions": "prompt", "embeddings": "input", "score": "input", "states": "text"}
    for route, field in bodies.items():
        assert server.http.post(f"/v1/{route}", json={field: text}).status_code == 413
    ws("create_state", {"id": "s"})
    assert "limit" in ws.error("update_state", {"states": ["s"], "tokens": text})
    assert sum(seen) < 5 * 200_000


def test_a_lack_of_memory_names_the_settings_and_the_server_goes_on(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Worker, "_read", too_much)
        response = server.http.post("/v1/completions", json={"prompt": "never seen before"})
    assert (response.status_code, response.json()["error"]["code"]) == (503, "out_of_memory")
    assert "model.max_concurrency" in response.json()["error"]["message"]
    assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
