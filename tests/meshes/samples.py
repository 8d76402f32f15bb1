import contextlib
import re

import jax
import numpy as np

import rwkv_jax as rj
from rwkv_jax.model.model import map_weights, outline

_COLLECTIVE = re.compile(
    r"= (\(.*?\)|\S+) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def make_model(architecture="rwkv7", dtype="float32", **sizes):
    """Every weight is random. No mesh divides the vocabulary."""
    sizes = {"layers": 2, "width": 32, "head_size": 8, "vocab_size": 259} | sizes
    random = np.random.default_rng(0)

    def draw(name, like):
        if name.endswith((".weight", "down", "up")) and like.ndim > 1:
            values = random.standard_normal(like.shape) / np.sqrt(like.shape[-1 if "weight" in name else -2])
        else:
            values = random.uniform(-1 if "embedding" in name else 0.1, 1, like.shape) - 2 * ("fade" in name)
        return jax.device_put(values.astype(jax.numpy.dtype(dtype)))

    return map_weights(draw, outline(rj.Config(architecture=architecture, **sizes), jax.numpy.dtype(dtype)))


def collectives(program):
    """The kind of each in a compiled program's text, with the shape of each of its results."""
    return [
        (kind, tuple(int(n) for n in shape.split(",") if n))
        for results, kind in _COLLECTIVE.findall(program)
        for shape in re.findall(r"\w+\[([\d,]*)\]", results)
    ]


@contextlib.contextmanager
def compiled_programs(monkeypatch):
    """The text of every program that is compiled meanwhile."""
    programs, compile_ = [], jax._src.compiler.compile_or_get_cached

    def recording(*arguments, **options):
        executable = compile_(*arguments, **options)
        programs.append(executable.hlo_modules()[0].to_string())
        return executable

    with monkeypatch.context() as patch:
        patch.setattr(jax._src.compiler, "compile_or_get_cached", recording)
        yield programs


def bytes_on_fullest_device(tree):
    return sum(max(shard.data.nbytes for shard in leaf.addressable_shards) for leaf in jax.tree.leaves(tree))
