"""RWKV language models in JAX. The names here are the whole public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from rwkv_jax.errors import RWKVError
from rwkv_jax.version import __version__ as __version__

if TYPE_CHECKING:
    from rwkv_jax import blocks, ops
    from rwkv_jax.checkpoints.adapter_files import save_lora
    from rwkv_jax.checkpoints.files import load_model, save_model
    from rwkv_jax.checkpoints.sources import list_models
    from rwkv_jax.engine.prefix_cache import PrefixCache
    from rwkv_jax.integrations.batch_scorer import BatchScorer
    from rwkv_jax.integrations.export import export_model
    from rwkv_jax.jobs.filtering.job import filter_files
    from rwkv_jax.lm import LanguageModel, load
    from rwkv_jax.model.config import Config
    from rwkv_jax.model.exchange import export_state, import_state, merge_state
    from rwkv_jax.model.forward import forward, head, hidden_states, resolve_mode
    from rwkv_jax.model.init import init_model
    from rwkv_jax.model.logprobs import token_logprobs
    from rwkv_jax.model.lora import add_lora, get_lora, merge_lora, set_lora
    from rwkv_jax.model.model import Model
    from rwkv_jax.model.patching import hook_points, patch
    from rwkv_jax.model.state import State, init_state
    from rwkv_jax.snapshots.comparison import compare
    from rwkv_jax.snapshots.snapshot import Snapshot
    from rwkv_jax.snapshots.store import SnapshotStore
    from rwkv_jax.tasks.generate.results import Generation
    from rwkv_jax.tasks.inspect.results import Trace
    from rwkv_jax.tasks.inspect.tracing import logit_lens, trace
    from rwkv_jax.tasks.score.scores import Scores
    from rwkv_jax.training.run import train

__all__ = [
    "BatchScorer", "Config", "Generation", "LanguageModel", "Model", "PrefixCache", "RWKVError", "Scores",
    "Snapshot", "SnapshotStore", "State", "Trace", "add_lora", "blocks", "compare", "export_model",
    "export_state", "filter_files", "forward", "get_lora", "head", "hidden_states", "hook_points",
    "import_state", "init_model", "init_state", "list_models", "load", "load_model", "logit_lens",
    "merge_lora", "merge_state", "ops", "patch", "resolve_mode", "save_lora", "save_model", "set_lora",
    "token_logprobs", "trace", "train",
]  # fmt: skip

# Each name loads on first use, so that `rwkv-jax --help` need not import JAX.
_HOMES = {
    "checkpoints.adapter_files": ("save_lora",),
    "checkpoints.files": ("load_model", "save_model"),
    "checkpoints.sources": ("list_models",),
    "tasks.generate.results": ("Generation",),
    "tasks.inspect.results": ("Trace",),
    "tasks.inspect.tracing": ("logit_lens", "trace"),
    "integrations.batch_scorer": ("BatchScorer",),
    "integrations.export": ("export_model",),
    "jobs.filtering.job": ("filter_files",),
    "lm": ("LanguageModel", "load"),
    "model.config": ("Config",),
    "model.exchange": ("export_state", "import_state", "merge_state"),
    "model.forward": ("forward", "head", "hidden_states", "resolve_mode"),
    "model.init": ("init_model",),
    "model.logprobs": ("token_logprobs",),
    "model.lora": ("add_lora", "get_lora", "merge_lora", "set_lora"),
    "model.model": ("Model",),
    "model.patching": ("hook_points", "patch"),
    "model.state": ("State", "init_state"),
    "engine.prefix_cache": ("PrefixCache",),
    "tasks.score.scores": ("Scores",),
    "snapshots.comparison": ("compare",),
    "snapshots.snapshot": ("Snapshot",),
    "snapshots.store": ("SnapshotStore",),
    "training.run": ("train",),
}


def __getattr__(name: str) -> Any:
    if name in ("blocks", "ops"):
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
