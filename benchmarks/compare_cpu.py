"""Time rwkv-jax, the `rwkv` package and llama.cpp on a CPU, on the same random weights.

    python benchmarks/compare_cpu.py [--job prefill|scoring|decode]... [--quantize KIND]... [--llama-cpp BIN]

It needs torch and rwkv beside this package, and gguf for llama.cpp, which has no scoring here. The runners
take turns, so that a busy machine slows them alike: a rate is the median over the rounds, and a ratio is the
median of the ratios within each round.
"""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
import peer_rwkv
import torch
from measuring import report

import rwkv_jax as rj
from rwkv_jax.bench.models import random_lm
from rwkv_jax.checkpoints.names import official_tensors

ROWS, LENGTH, NEW_TOKENS = 4, 512, 32
TOKENS = {"prefill": LENGTH, "scoring": ROWS * LENGTH, "decode": NEW_TOKENS}
OURS, PEER = "rwkv-jax float32", "rwkv float32"

Runners = dict[str, Callable[[], float]]  # For each job, a function that does it and returns the seconds.


def our_runners(lm: rj.LanguageModel, ids: np.ndarray) -> Runners:
    start = functools.cache(lambda: lm.read(ids[0, :1]))

    def decode() -> None:
        out = lm.generate("", after=start(), max_tokens=NEW_TOKENS, seed=0, end_ids=[], keep_state=False)
        assert len(out.tokens) == NEW_TOKENS, "The sample ended early."

    return _timed(
        prefill=lambda: jax.block_until_ready(lm.read(ids[0, :-1], start_token=False).logits),
        scoring=lambda: lm.score(ids, start_token=False),
        decode=decode,
    )


def rwkv_runners(model: Any, ids: np.ndarray) -> Runners:
    return _timed(
        prefill=lambda: model.forward(ids[0, :-1].tolist(), None),
        scoring=lambda: peer_rwkv.score(model, torch.tensor(ids[:, :-1]), torch.tensor(ids[:, 1:])),
        decode=lambda: peer_rwkv.generate(model, NEW_TOKENS),
    )


def memory_runners(tensors: dict[str, np.ndarray]) -> Runners:
    """The limit of float32 decoding: for each token, only a sum of as many numbers as it reads weights."""
    weights = torch.ones(sum(tensor.size for name, tensor in tensors.items() if name != "emb.weight"))
    return _timed(decode=lambda: [weights.sum() for _ in range(NEW_TOKENS)])


def llama_runners(programs: Path, config: rj.Config, tensors: Any, folder: Path) -> dict[str, Runners]:
    import peer_llama_cpp

    def runners(model: Path) -> Runners:
        run = functools.partial(peer_llama_cpp.seconds, programs, model, torch.get_num_threads())
        return {"prefill": lambda: run(read=LENGTH), "decode": lambda: run(generate=NEW_TOKENS)}

    models = peer_llama_cpp.write_models(programs, config, tensors, folder)
    return {f"llama.cpp {model.stem}": runners(model) for model in models}


def _timed(**jobs: Callable[[], Any]) -> Runners:
    def seconds(job: Callable[[], Any]) -> float:
        began = time.perf_counter()
        job()
        return time.perf_counter() - began

    return {name: functools.partial(seconds, job) for name, job in jobs.items()}


def take_turns(job: str, everyone: dict[str, Runners], rounds: int) -> None:
    runners = {name: jobs[job] for name, jobs in everyone.items() if job in jobs}
    times: dict[str, list[float]] = {name: [] for name in runners}
    for name, run in runners.items():
        if not name.startswith("llama.cpp"):  # Its program warms itself up.
            run()
    for _ in range(rounds):
        for name, run in runners.items():
            times[name].append(run())
    for name, seconds in times.items():
        rates = TOKENS[job] / np.array(seconds)
        figures: dict[str, Any] = {"tokens_per_second": round(statistics.median(rates), 1)}
        figures["range"] = [round(rates.min(), 1), round(rates.max(), 1)]
        if name != PEER:
            other = PEER if name == OURS else OURS
            figures[f"against {other}"] = round(statistics.median(np.divide(times[other], seconds)), 2)
        report(f"{job} {name}", figures)


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    lm = random_lm(arguments.config)
    config = lm.model.config
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(ROWS, LENGTH + 1))
    tensors = {name: np.asarray(tensor) for name, tensor in official_tensors(lm.model).items()}
    peer = peer_rwkv.load({name: torch.tensor(tensor) for name, tensor in tensors.items()}, "cpu fp32")
    logits = lm.read(ids[0, :8], start_token=False).logits
    gap = np.abs(peer.forward(ids[0, :8].tolist(), None)[0].numpy() - logits).max()
    report("agreement with rwkv", {"largest_logit_gap": float(gap)})

    everyone = {OURS: our_runners(lm, ids), PEER: rwkv_runners(peer, ids)}
    everyone["memory limit"] = memory_runners(tensors)
    if arguments.quantize:
        rj.save_model(lm.model, folder / "model.safetensors")
    for kind in arguments.quantize:
        everyone[f"rwkv-jax {kind}"] = our_runners(rj.load(folder / "model.safetensors", quantize=kind), ids)
    if arguments.llama_cpp:
        everyone |= llama_runners(arguments.llama_cpp, config, tensors, folder)
    for job in arguments.job or TOKENS:
        take_turns(job, everyone, arguments.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", type=Path, help="a model's shape; by default, the 0.1B")
    parser.add_argument("--job", action="append", choices=TOKENS, help="only these")
    parser.add_argument("--quantize", action="append", default=[], help="time ours in this kind too")
    parser.add_argument("--llama-cpp", type=Path, help="the folder with llama-bench and llama-quantize")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    versions = {name: version(name) for name in ("jax", "torch", "rwkv")}
    report("versions", versions | {"threads": torch.get_num_threads()})
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        compare(arguments, Path(folder))


if __name__ == "__main__":
    main()
