"""The server benchmark's clients. They run in a process of their own, with only the standard library."""

import asyncio
import collections
import json
import random
import sys
import time
from typing import Any


async def stream(port: int, body: dict[str, Any], patience: int | None = None) -> tuple[str, int]:
    """How a streamed completion ended, and its tokens. The client hangs up after `patience` chunks."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    head = f"POST /v1/completions HTTP/1.1\r\nhost: 127.0.0.1:{port}\r\ncontent-type: application/json"
    writer.write(f"{head}\r\ncontent-length: {len(content)}\r\n\r\n{content}".encode())
    chunks = tokens = 0
    try:
        while chunks != patience:
            line = await asyncio.wait_for(reader.readline(), 600)
            if line.startswith(b"data: [DONE]"):
                return "finished" if tokens == body["max_tokens"] * body.get("n", 1) else "lost", tokens
            if not line or (line.startswith(b"HTTP/") and b" 200 " not in line):
                return "lost", 0
            if line.startswith(b"data: "):
                chunks += 1
                tokens = json.loads(line[6:]).get("usage", {}).get("completion_tokens", tokens)
        return "left", 0
    except OSError:
        return "lost", 0
    finally:
        writer.close()


async def run(port: int, clients: int, requests: list[tuple[dict[str, Any], int | None]]) -> dict[str, Any]:
    ahead, ends, tokens = iter(requests), collections.Counter[str](), 0

    async def client() -> None:
        nonlocal tokens
        for request in ahead:
            end, count = await stream(port, *request)
            ends[end] += 1
            tokens += count

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return {"seconds": time.perf_counter() - began, "tokens": tokens, "ends": ends}


def mixed_request(chance: random.Random, vocab_size: int) -> tuple[dict[str, Any], int | None]:
    """Any length and any settings. A third of the clients hang up, some before the first token."""
    length = chance.choice([0, 1, 5, 20, 20, 60, 60, 400])
    body = {
        "prompt": [chance.randrange(vocab_size) for _ in range(length)] or "",
        "max_tokens": chance.randint(1, 32),
        "end_ids": [],
        "temperature": chance.choice([0, 0.7, 1]),
        "top_p": chance.choice([1, 0.9]),
        "top_k": chance.choice([0, 0, 40]),
        "presence_penalty": chance.choice([0, 0.5]),
        "n": chance.choice([1, 1, 1, 3]),
        "logprobs": chance.choice([None, None, None, 2]),
        "echo": chance.random() < 0.1,
    }
    return body, chance.randrange(8) if chance.random() < 1 / 3 else None


if __name__ == "__main__":
    json.dump(asyncio.run(run(*json.load(sys.stdin))), sys.stdout)
