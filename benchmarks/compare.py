"""Time rwkv-jax, fla and the `rwkv` package in one run, on the same inputs and weights.

    python benchmarks/compare.py [--config configs/rwkv7-1.5b.toml] [--input CORPUS]... [--peer fla|rwkv]
    python benchmarks/compare.py --wkv7 --peer fla

It needs an NVIDIA GPU, and torch, flash-linear-attention and rwkv beside this package. From cold, fla takes
about five minutes to tune its kernels, and `rwkv` one or two to build its own.
"""

import argparse
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave torch some memory.

import jax
import numpy as np
import peer_rwkv
import torch
from measuring import report, to_torch, torch_seconds

import rwkv_jax as rj
from rwkv_jax.bench.models import random_lm
from rwkv_jax.bench.score import bench_score
from rwkv_jax.bench.timing import seconds_per_call
from rwkv_jax.bench.wkv7 import bench_wkv7, relative_error, typical_inputs
from rwkv_jax.checkpoints.names import official_tensors
from rwkv_jax.model.model import count_weights

BATCH, LENGTH, HEADS = 8, 4096, 32
PACKAGES = {"fla": ("triton", "fla-core"), "rwkv": ("rwkv",)}


def compare_wkv7(batch: int, length: int, modes: list[str]) -> None:
    """Ours has document starts. fla has none, which is its fastest case."""
    import peer_fla

    x, state, _ = typical_inputs(batch, length, HEADS, "bfloat16")
    inputs, start = [to_torch(t) for t in x], to_torch(state.mT, torch.float32).contiguous()
    theirs = 1e3 * torch_seconds(lambda: peer_fla.wkv7(inputs, start))
    gap = relative_error(peer_fla.wkv7(inputs, start).float().cpu().numpy(), rj.ops.wkv7(*x, state)[0])
    report("wkv7 fla", {"milliseconds": round(theirs, 3), "y_gap": gap})
    for mode in modes:
        ours = bench_wkv7(batch, length, HEADS, mode=mode)
        report("wkv7 rwkv-jax", ours | {"ours_is_faster_by": round(theirs / ours["milliseconds"], 2)})


def arithmetic_limit(model: rj.Model) -> dict[str, int]:
    """The rate if a token cost only its products, at the speed of one large square product."""
    square = jax.random.normal(jax.random.key(0), (8192, 8192), "bfloat16")
    flops = 2 * 8192**3 / seconds_per_call(lambda: square @ square)
    weights = count_weights(model) - model.embedding.size
    return {"teraflops": round(flops / 1e12), "tokens_per_second": round(flops / (2 * weights))}


def compare(config: Path, inputs: list[str], document: int | None, peers: list[str]) -> None:
    # Scoring goes first, so that its compile time is from cold and its memory peak is its own.
    lm = random_lm(config)
    ours = bench_score(lm, BATCH, LENGTH, inputs, document)
    report("score rwkv-jax", ours)
    report("score limit", arithmetic_limit(lm.model))

    ids = np.random.default_rng(0).integers(lm.model.config.vocab_size, size=(BATCH, LENGTH + 1))
    logprobs = lm.score(ids, start_token=False, batch_size=BATCH, step_tokens=LENGTH).token_logprobs
    exact = rj.LanguageModel(lm.model.replace(dtype=np.dtype("float32")), lm.tokenizer)
    wanted = exact.score(ids[0], start_token=False, batch_size=1, step_tokens=LENGTH).token_logprobs[0]

    def error(got: np.ndarray) -> float:
        return round(float(np.abs(got - wanted).mean()), 4)

    report("score rwkv-jax", {"mean_error_against_float32": error(logprobs[0])})
    tensors = {name: to_torch(tensor) for name, tensor in official_tensors(lm.model).items()}
    tokens, targets = (torch.tensor(part, device="cuda") for part in (ids[:, :-1], ids[:, 1:]))

    def peer(name: str, score: Callable[..., torch.Tensor], rows: int) -> None:
        rate = rows * LENGTH / torch_seconds(lambda: score(tokens[:rows], targets[:rows]))
        figures = {
            "tokens_per_second": round(rate),
            "ours_is_faster_by": round(ours["tokens_per_second"] / rate, 2),
            "mean_error_against_float32": error(score(tokens[:rows], targets[:rows])[0].cpu().numpy()),
        }
        report(f"score {name}", figures)

    if "fla" in peers:
        import peer_fla

        peer("fla", peer_fla.scorer(lm.model.config, tensors), BATCH)
    if "rwkv" in peers:
        peer("rwkv", peer_rwkv.scorer(tensors), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", type=Path, default=Path(__file__).parents[1] / "configs/rwkv7-1.5b.toml")
    parser.add_argument("--input", action="append", default=[], help="a corpus to time from file to file")
    parser.add_argument("--document", type=int, help="the tokens of one long document to time")
    parser.add_argument("--wkv7", action="store_true", help="the recurrence alone, against fla's")
    parser.add_argument("--peer", choices=PACKAGES, help="only this one")
    arguments = parser.parse_args()
    peers = [arguments.peer] if arguments.peer else list(PACKAGES)
    names = "jax", "torch", *(name for peer in peers for name in PACKAGES[peer])
    report("versions", {name: version(name) for name in names})
    jax.config.update("jax_enable_compilation_cache", False)
    with torch.no_grad():
        if arguments.wkv7:
            compare_wkv7(BATCH, LENGTH, ["pallas"])
            compare_wkv7(1, 16384, ["pallas"])
        else:
            compare(arguments.config, arguments.input, arguments.document, peers)


if __name__ == "__main__":
    main()
