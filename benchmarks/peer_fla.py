"""flash-linear-attention (fla), at its fastest settings, on our inputs and weights."""

import math
import re
from collections.abc import Callable

import torch
from fla.models.rwkv7 import RWKV7Config, RWKV7ForCausalLM
from fla.modules import FusedCrossEntropyLoss
from fla.ops.rwkv7 import chunk_rwkv7

from rwkv_jax.model.config import Config

# Official names to fla's, applied in order.
RENAMES = [
    (r"^emb\.", "model.embeddings."),
    (r"^ln_out\.", "model.norm."),
    (r"^head\.", "lm_head."),
    (r"^blocks\.", "model.layers."),
    (r"\.ln0\.", ".pre_norm."),
    (r"\.ln1\.", ".attn_norm."),
    (r"\.ln2\.", ".ffn_norm."),
    (r"\.att\.ln_x\.", ".att.g_norm."),
    (r"\.att\.([rkvo])[a-z]+\.weight", r".att.\1_proj.weight"),
    (r"\.att\.([wavg])0$", r".att.\1_lora.lora.2.bias"),
    (r"\.att\.([wavg])1$", r".att.\1_lora.lora.0.weight"),
    (r"\.att\.([wavg])2$", r".att.\1_lora.lora.2.weight"),
    (r"\.att\.", ".attn."),
]


def wkv7(inputs: list[torch.Tensor], state: torch.Tensor) -> torch.Tensor:
    """`state` is in fla's order, [B, H, key, value]."""
    settings = {"chunk_size": 64, "safe_gate": True, "lower_bound": -math.exp(-0.5)}
    return chunk_rwkv7(*inputs, initial_state=state, output_final_state=True, **settings)[0]


def _model(config: Config, tensors: dict[str, torch.Tensor]) -> RWKV7ForCausalLM:
    shape = RWKV7Config(
        hidden_size=config.width,
        num_hidden_layers=config.layers,
        vocab_size=config.vocab_size,
        head_dim=config.head_size,
        intermediate_size=config.ffn_width,
        decay_low_rank_dim=config.decay_rank,
        a_low_rank_dim=config.rate_rank,
        v_low_rank_dim=config.value_rank,
        gate_low_rank_dim=config.gate_rank,
    )
    with torch.device("meta"):
        model = RWKV7ForCausalLM(shape).eval()
    wanted, weights = model.state_dict(), {}
    for name, tensor in tensors.items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        transposed = "_lora" in name and name.endswith("weight")
        weights[name] = (tensor.T if transposed else tensor).reshape(wanted[name].shape).contiguous()
    model.load_state_dict(weights, assign=True)
    return model


def scorer(config: Config, tensors: dict[str, torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A function from tokens and targets, each [B, T], to the targets' log-probabilities."""
    model, loss = _model(config, tensors), FusedCrossEntropyLoss(reduction="none")

    def score(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        hidden = model.model(tokens, use_cache=False)[0]
        return -torch.stack([loss(model.lm_head(row), ids) for row, ids in zip(hidden, targets, strict=True)])

    return score


def trainer(config: Config, tensors: dict[str, torch.Tensor], remat: bool) -> Callable[..., torch.Tensor]:
    """A function that takes one step of fused AdamW. It keeps no float32 weights, which is fastest."""
    model, loss = _model(config, tensors).train(), FusedCrossEntropyLoss(inplace_backward=True)
    if remat:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-7, fused=True)

    def step(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        hidden = model.model(tokens, use_cache=False)[0]
        value = loss(model.lm_head(hidden).flatten(0, 1), targets.flatten())
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step
