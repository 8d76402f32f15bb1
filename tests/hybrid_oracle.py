"""The RWKV-7/Qwen2 hybrid in float64 NumPy, a token at a time, on ARWKV's tensors."""

import json

import numpy as np
from safetensors.numpy import save_file

WIDTH, HEADS, SIZE = 32, 2, 16
SETTINGS = {
    "model_type": "rwkv_hybrid",
    "num_attention_heads": 4,
    "rope_theta": 100.0,
    "rms_norm_eps": 1e-3,
    "bos_token_id": 7,
    "eos_token_id": 9,
}


def random_tensors(kinds, gate=True, norm=True):
    """`kinds` has "a" for each layer of attention, and "r" for each of RWKV-7."""
    random, tensors = np.random.default_rng(0), {}

    def add(name, shape, spread, centre=0.0):
        tensors[name] = (centre + spread * random.standard_normal(shape)).astype(np.float32)

    def matrix(name, rows, columns):
        add(name, (rows, columns), columns**-0.5)

    add("model.embed_tokens.weight", (256, WIDTH), 1)
    add("model.norm.weight", WIDTH, 0.3, 1)
    matrix("lm_head.weight", 256, WIDTH)
    for index, kind in enumerate(kinds):
        layer = f"model.layers.{index}"
        for name in ("input_layernorm", "post_attention_layernorm"):
            add(f"{layer}.{name}.weight", WIDTH, 0.3, 1)
        for name, shape in (("gate", (48, WIDTH)), ("up", (48, WIDTH)), ("down", (WIDTH, 48))):
            matrix(f"{layer}.mlp.{name}_proj.weight", *shape)
        if kind == "a":
            for letter, rows in zip("qkvo", (WIDTH, 16, 16, WIDTH), strict=True):
                matrix(f"{layer}.self_attn.{letter}_proj.weight", rows, WIDTH)
                if letter != "o":
                    add(f"{layer}.self_attn.{letter}_proj.bias", rows, 0.5)
            continue
        mixer = f"{layer}.self_attn.time_mixer"
        for name in (*(f"x_{q}" for q in "rwkvag"), "k_k", "k_a", "a0", "v0"):
            add(f"{mixer}.{name}", (1, 1, WIDTH), 0.4, 0.5)
        add(f"{mixer}.w0", (1, 1, WIDTH), 3, -2)
        add(f"{mixer}.r_k", (HEADS, SIZE), 0.3)
        for letter, rank in zip("wavg" if gate else "wav", (8, 6, 4, 10), strict=False):
            add(f"{mixer}.{letter}1", (WIDTH, rank), WIDTH**-0.5)
            add(f"{mixer}.{letter}2", (rank, WIDTH), rank**-0.5)
        for name in ("receptance", "key", "value", "output"):
            matrix(f"{mixer}.{name}.weight", WIDTH, WIDTH)
        for name, centre in (("weight", 1), ("bias", 0)) if norm else ():
            add(f"{mixer}.ln_x.{name}", WIDTH, 0.3, centre)
    return tensors


def write_folder(folder, tensors, **settings):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(SETTINGS | settings))
    return folder


def forward(tensors, tokens, capacity=None):
    """Logits [T, V], and each attention layer's list of keys. A full cache keeps its newer half."""
    z = {name: np.array(x, np.float64) for name, x in tensors.items()}
    z = {name: x.ravel() if x.ndim == 3 else x for name, x in z.items()}
    count = sum(name.endswith("input_layernorm.weight") for name in z)
    layers = [{name.removeprefix(f"model.layers.{i}."): x for name, x in z.items()} for i in range(count)]
    states, logits = [{} for _ in layers], []
    for position, token in enumerate(tokens):
        x, shared = z["model.embed_tokens.weight"][token], {}
        for p, state in zip(layers, states, strict=True):
            h = _rms(x, p["input_layernorm.weight"])
            is_attention = "self_attn.q_proj.weight" in p
            x = x + (_attend(p, h, state, position, capacity) if is_attention else _mix(p, h, state, shared))
            h = _rms(x, p["post_attention_layernorm.weight"])
            gate = p["mlp.gate_proj.weight"] @ h
            x = x + p["mlp.down_proj.weight"] @ (gate * _sigmoid(gate) * (p["mlp.up_proj.weight"] @ h))
        logits.append(z["lm_head.weight"] @ _rms(x, z["model.norm.weight"]))
    return np.array(logits), {i: state["keys"] for i, state in enumerate(states) if "keys" in state}


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _rms(x, weight):
    return weight * x / np.sqrt(np.mean(x**2) + SETTINGS["rms_norm_eps"])


def _attend(p, x, state, position, capacity):
    q, k, v = (
        (p[f"self_attn.{n}_proj.weight"] @ x + p[f"self_attn.{n}_proj.bias"]).reshape(-1, 8) for n in "qkv"
    )
    turn = np.exp(1j * position * SETTINGS["rope_theta"] ** (-np.arange(4) / 4))
    q, k = (np.hstack([t.real, t.imag]) for t in ((t[:, :4] + 1j * t[:, 4:]) * turn for t in (q, k)))
    for name, new in (("keys", k), ("values", v)):
        old = state.get(name, [])
        state[name] = [*(old[len(old) - capacity // 2 :] if len(old) == capacity else old), new]
    keys, values, heads = np.array(state["keys"]), np.array(state["values"]), []
    for head, query in enumerate(q):
        weights = np.exp(keys[:, head // 2] @ query / np.sqrt(8))
        heads.append(weights @ values[:, head // 2] / weights.sum())
    return p["self_attn.o_proj.weight"] @ np.concatenate(heads)


def _mix(layer, x, state, shared):
    p = {name.removeprefix("self_attn.time_mixer."): value for name, value in layer.items()}
    xr, xw, xk, xv, xa, xg = (x + (state.get("shift", 0) - x) * p[f"x_{q}"] for q in "rwkvag")
    r, k, v = p["receptance.weight"] @ xr, p["key.weight"] @ xk, p["value.weight"] @ xv
    w = np.exp(-np.exp(-0.5) * _sigmoid(p["w0"] + np.tanh(xw @ p["w1"]) @ p["w2"]))
    a = _sigmoid(p["a0"] + xa @ p["a1"] @ p["a2"])
    u = (k * p["k_k"]).reshape(HEADS, SIZE)
    u /= np.linalg.norm(u, axis=1, keepdims=True)
    k = k * (1 + (a - 1) * p["k_a"])
    v = v + (shared.setdefault("v", v) - v) * _sigmoid(p["v0"] + xv @ p["v1"] @ p["v2"])
    r, w, k, v, a = (t.reshape(HEADS, SIZE) for t in (r, w, k, v, a))
    s, state["shift"] = state.setdefault("s", np.zeros((HEADS, SIZE, SIZE))), x
    for n in range(HEADS):
        s[n] = s[n] @ (np.diag(w[n]) - np.outer(u[n], u[n] * a[n])) + np.outer(v[n], k[n])
    y = np.einsum("hij,hj->hi", s, r)
    if "ln_x.weight" in p:
        y = (y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 64e-5)
        y = y * p["ln_x.weight"].reshape(y.shape) + p["ln_x.bias"].reshape(y.shape)
    y = (y + (r * k * p["r_k"]).sum(1, keepdims=True) * v).ravel()
    return p["output.weight"] @ (y * (_sigmoid(xg @ p["g1"]) @ p["g2"]) if "g1" in p else y)
