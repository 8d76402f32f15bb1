"""llama.cpp, through its own `llama-bench`, which leaves out loading and sampling."""

import json
import re
import subprocess
from pathlib import Path

import gguf
import numpy as np

from rwkv_jax import Config

_MODULES = {
    "emb": "token_embd",
    "blocks.0.ln0": "token_embd_norm",
    "ln_out": "output_norm",
    "head": "output",
    "ln1": "attn_norm",
    "ln2": "attn_norm_2",
    "att.ln_x": "time_mix_ln",
    "ffn.x_k": "channel_mix_lerp_k",
    "att.": "time_mix_",
    "ffn.": "channel_mix_",
    "blocks": "blk",
}


def write_models(programs: Path, config: Config, tensors: dict[str, np.ndarray], folder: Path) -> list[Path]:
    """The model in float32 and in Q8_0, with no vocabulary."""
    plain, small = folder / "F32.gguf", folder / "Q8_0.gguf"
    writer = gguf.GGUFWriter(plain, "rwkv7")
    writer.add_tokenizer_model("none")
    writer.add_layer_norm_eps(1e-5)
    for key, value in {
        "vocab_size": config.vocab_size,
        "context_length": 2**20,
        "block_count": config.layers,
        "embedding_length": config.width,
        "feed_forward_length": config.ffn_width,
        "wkv.head_size": config.head_size,
        "attention.head_count": 0,
        "attention.decay_lora_rank": config.decay_rank,
        "attention.iclr_lora_rank": config.rate_rank,
        "attention.value_residual_mix_lora_rank": config.value_rank,
        "attention.gate_lora_rank": config.gate_rank,
    }.items():
        writer.add_uint32(f"rwkv7.{key}", value)
    for name, tensor in _gguf_tensors(config, tensors).items():
        writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    _run(programs / "llama-quantize", plain, small, "Q8_0")
    return [plain, small]


def seconds(programs: Path, model: Path, threads: int, *, read: int = 0, generate: int = 0) -> float:
    """The time to read, or to generate, that many tokens."""
    options = "-t", threads, "-p", read, "-n", generate, "-r", 1, "-ngl", 0, "-o", "json"
    (result,) = json.loads(_run(programs / "llama-bench", "-m", model, *options))
    return result["avg_ns"] / 1e9


def _gguf_tensors(config: Config, official: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    tensors, written = dict(official), {}
    for layer in range(config.layers):
        shares = [tensors.pop(f"blocks.{layer}.att.x_{letter}") for letter in "rwkvag"]
        written[f"blk.{layer}.time_mix_lerp_fused.weight"] = np.stack(shares)
    # It wants these in the first layer too, in the shape of the rate's, and never reads them.
    tensors |= {f"blocks.0.att.v{digit}": tensors[f"blocks.0.att.a{digit}"] for digit in "012"}
    for name, tensor in tensors.items():
        for old, new in _MODULES.items():
            name = name.replace(old, new)
        if name.endswith((".weight", ".bias")):
            written[name] = tensor
        else:
            written[f"{name}.weight"] = tensor.T if re.search("[wavg][12]$", name) else tensor.ravel()
    return written


def _run(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout
