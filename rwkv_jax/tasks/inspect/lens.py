"""The logit lens over a text: what each layer would predict, if it were the last."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rwkv_jax.display import markup
from rwkv_jax.display.words import counted, visible
from rwkv_jax.model.forward import head
from rwkv_jax.model.model import Model
from rwkv_jax.tasks.inspect.results import Trace
from rwkv_jax.text import Tokenizer
from rwkv_jax.text.labels import token_labels

_BLOCK = 64  # Positions whose logits are held at once.
_MOST_SHOWN = 24


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Lens:
    """What `lm.logit_lens` returns. Entry [i, t] is layer i's prediction after `tokens[t]`."""

    tokens: list[str]
    top_ids: Int[np.ndarray, "L T"]
    top_tokens: list[list[str]]
    top_logprobs: Float[np.ndarray, "L T"]
    next_logprobs: Float[np.ndarray, "L T-1"]  # Of the token that did come next.

    def __repr__(self) -> str:
        return f"Lens({counted(len(self.top_ids), 'layer')}, {counted(len(self.tokens), 'token')})"

    def _repr_html_(self) -> str:
        rows, shares = [], np.exp(self.top_logprobs)
        for t in range(len(self.tokens))[-_MOST_SHOWN:]:
            cells = [
                markup.Cell(visible(tokens[t]), share[t], f"probability {share[t]:.3f}")
                for tokens, share in zip(self.top_tokens, shares, strict=True)
            ]
            rows.append((visible(self.tokens[t]), cells))
        header = ["after", *(f"layer {index}" for index in range(len(shares)))]
        some = f", the last {_MOST_SHOWN} of {len(self.tokens):,} tokens" * (len(self.tokens) > _MOST_SHOWN)
        summary = f"each layer's likeliest next token, shaded by its probability{some}"
        return markup.card("Logit lens", summary, markup.grid(header, rows))


def read_lens(model: Model, tokenizer: Tokenizer | None, trace: Trace) -> Lens:
    """`trace` holds each layer's output, and nothing else."""
    length, ends = len(trace.ids), model.replace(layers=())
    extra = -length % _BLOCK
    targets = np.pad(trace.ids[1:], (0, extra + 1)).reshape(-1, _BLOCK)
    layers = [
        _predict(ends, np.pad(stream, [(0, extra), (0, 0)]).reshape(*targets.shape, -1), targets)
        for stream in trace.values()
    ]
    ids, best, actual = (
        np.reshape(part, (len(layers), -1))[:, :length] for part in zip(*layers, strict=True)
    )
    return Lens(
        tokens=trace.tokens,
        top_ids=ids,
        top_tokens=[token_labels(tokenizer, row) for row in ids],
        top_logprobs=best,
        next_logprobs=actual[:, :-1],
    )


@jax.jit
def _predict(ends: Model, streams: Float[Array, "K C D"], targets: Int[Array, "K C"]) -> tuple[Array, ...]:
    def block(pair: tuple[Array, Array]) -> tuple[Array, ...]:
        logprobs = jax.nn.log_softmax(head(ends, ends.last_norm(pair[0].astype(ends.dtype))))
        return logprobs.argmax(-1), logprobs.max(-1), logprobs[jnp.arange(_BLOCK), pair[1]]

    return jax.lax.map(block, (streams, targets))
