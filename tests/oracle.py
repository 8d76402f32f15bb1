"""RWKV-7 in float64 NumPy, a token at a time, on the official tensors. It shares no code with the library."""

import ml_dtypes
import numpy as np


def random_tensors(layers=2, heads=2, size=16, vocab=256, seed=0):
    """Every weight is random, and exact in bfloat16. Keys are long, and the ranks all differ."""
    random, width = np.random.default_rng(seed), heads * size
    tensors = {}

    def add(name, shape, spread, centre=0.0):
        tensors[name] = (centre + spread * random.standard_normal(shape)).astype(ml_dtypes.bfloat16)

    def norm(name):
        add(f"{name}.weight", width, 0.3, 1)
        add(f"{name}.bias", width, 0.3)

    add("emb.weight", (vocab, width), 1)
    add("head.weight", (vocab, width), 2 * width**-0.5)
    norm("blocks.0.ln0")
    norm("ln_out")
    for block in (f"blocks.{i}" for i in range(layers)):
        for name in ("ln1", "ln2", "att.ln_x"):
            norm(f"{block}.{name}")
        for name in (*(f"att.x_{q}" for q in "rwkvag"), "ffn.x_k", "att.k_k", "att.k_a", "att.a0", "att.v0"):
            add(f"{block}.{name}", (1, 1, width), 0.4, 0.5)
        add(f"{block}.att.w0", (1, 1, width), 3, -2)
        add(f"{block}.att.r_k", (heads, size), 0.3)
        for letter, rank in zip("wavg", (8, 6, 4, 10), strict=True):
            add(f"{block}.att.{letter}1", (width, rank), width**-0.5)
            add(f"{block}.att.{letter}2", (rank, width), rank**-0.5)
        for name in ("receptance", "key", "value", "output"):
            add(f"{block}.att.{name}.weight", (width, width), width**-0.5)
        add(f"{block}.ffn.key.weight", (3 * width, width), width**-0.5)
        add(f"{block}.ffn.value.weight", (width, 3 * width), (3 * width) ** -0.5)
    return tensors


def with_deep_embed(tensors, seed=0):
    """RWKV-7a's further tensors."""
    random, (vocab, width), more = np.random.default_rng(seed), tensors["emb.weight"].shape, {}
    for name in (name.removesuffix("key.weight") for name in tensors if name.endswith("ffn.key.weight")):
        wide = len(tensors[f"{name}key.weight"])
        shapes = {"s_emb.weight": (vocab, 1024), "s_emb_x.weight": (1024, width), "s0": (1, 1, wide)}
        for part, shape in (shapes | {"s1": (width, 32), "s2": (32, wide)}).items():
            more[name + part] = random.normal(part == "s0", 0.15, shape).astype(ml_dtypes.bfloat16)
    return tensors | more


def wkv7(r, log_w, k, v, a, b, state, lengths=None, starts=None):
    r, log_w, k, v, a, b, state = (np.array(x, np.float64) for x in (r, log_w, k, v, a, b, state))
    y = np.zeros_like(r)
    for row, s in enumerate(state):
        for t in range(r.shape[1] if lengths is None else lengths[row]):
            if starts is not None and starts[row][t]:
                s[:] = 0
            at = row, t
            erased = s @ a[at][..., None] * b[at][:, None]
            s[:] = s * np.exp(log_w[at])[:, None] + erased + v[at][..., None] * k[at][:, None]
            y[at] = (s @ r[at][..., None])[..., 0]
    return y, state


def forward(tensors, tokens, state=None, key_norm_power=1, group_epsilon=64e-5):
    """Logits [T, V] and the `rwkv` package's list of state. `key_norm_power=2` is rwkv-burn's mistake."""
    z = {name: np.array(x, np.float64) for name, x in tensors.items()}
    z = {name: x.ravel() if x.ndim == 3 else x for name, x in z.items()}
    heads, size = z["blocks.0.att.r_k"].shape
    layers = sum(name.endswith("ln1.bias") for name in z)
    empty = [np.zeros(heads * size), np.zeros((heads, size, size)), np.zeros(heads * size)] * layers
    state = [np.array(x, np.float64) for x in state or empty]

    def within(prefix):
        return {name.removeprefix(prefix): x for name, x in z.items()}

    att, ffn = ([within(f"blocks.{i}.{part}.") for i in range(layers)] for part in ("att", "ffn"))

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def norm(x, name, epsilon=1e-5):
        x = x - x.sum(-1, keepdims=True) / x.shape[-1]
        x = x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + epsilon)
        return x.ravel() * z[f"{name}.weight"] + z[f"{name}.bias"]

    logits = []
    for token in tokens:
        x = embedded = norm(z["emb.weight"][token], "blocks.0.ln0")
        for i in range(layers):
            h, p = norm(x, f"blocks.{i}.ln1"), att[i]
            xr, xw, xk, xv, xa, xg = (h + (state[3 * i] - h) * p[f"x_{q}"] for q in "rwkvag")
            r, k, v = p["receptance.weight"] @ xr, p["key.weight"] @ xk, p["value.weight"] @ xv
            w = np.exp(-np.exp(-np.logaddexp(0, -(p["w0"] + np.tanh(xw @ p["w1"]) @ p["w2"])) - 0.5))
            a = sigmoid(p["a0"] + xa @ p["a1"] @ p["a2"])
            u = (k * p["k_k"]).reshape(heads, size)
            u /= np.maximum(np.linalg.norm(u, axis=1, keepdims=True), 1e-12) ** key_norm_power
            k = k * (1 + (a - 1) * p["k_a"])
            if i == 0:
                first = v
            else:
                v = v + (first - v) * sigmoid(p["v0"] + xv @ p["v1"] @ p["v2"])
            r, w, k, v, a = (t.reshape(heads, size) for t in (r, w, k, v, a))
            s = state[3 * i + 1]
            for n in range(heads):
                s[n] = s[n] @ (np.diag(w[n]) - np.outer(u[n], u[n] * a[n])) + np.outer(v[n], k[n])
            y = norm(np.einsum("hij,hj->hi", s, r), f"blocks.{i}.att.ln_x", group_epsilon)
            y += ((r * k * p["r_k"]).sum(1, keepdims=True) * v).ravel()
            x = x + p["output.weight"] @ (y * (sigmoid(xg @ p["g1"]) @ p["g2"]))
            f = norm(x, f"blocks.{i}.ln2")
            wide = z[f"blocks.{i}.ffn.key.weight"] @ (f + (state[3 * i + 2] - f) * z[f"blocks.{i}.ffn.x_k"])
            wide, p = np.maximum(wide, 0) ** 2, ffn[i]
            if "s0" in p:
                own = p["s_emb.weight"][token] + p["s_emb_x.weight"] @ embedded
                wide *= f @ p["s1"] @ own.reshape(32, 32) @ p["s2"] + p["s0"]
            x = x + p["value.weight"] @ wide
            state[3 * i], state[3 * i + 2] = h, f
        logits.append(z["head.weight"] @ norm(x, "ln_out"))
    return np.array(logits), state


def logprobs(tensors, ids):
    """The log-probability of each id but the first."""
    if len(ids) < 2:
        return np.zeros(0)
    logits, _ = forward(tensors, ids[:-1])
    return logits[np.arange(len(logits)), ids[1:]] - np.logaddexp.reduce(logits, axis=1)
