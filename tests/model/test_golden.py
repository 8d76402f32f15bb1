"""Against what the official `rwkv` package computes."""

import json

import jax
import numpy as np
import pytest

import rwkv_jax as rj
from tests import oracle
from tests.checks import assert_equal

OLDER = "v6-random", "v6-tiny", "v5.2-tiny", "v5.1-random", "v5.0-tiny", "v4-random", "v4-tiny"


def golden(data, name):
    entry = json.loads((data / "golden/index.json").read_text())[name]
    return data / entry["model"], np.load(data / f"golden/{name}.npz"), entry


@pytest.mark.parametrize("mode", ["rnn", "parallel"])
@pytest.mark.parametrize("name", ["v7-random", "v7-small", "v7-reverse", "v7-tiny", *OLDER])
def test_float32_matches(data, name, mode):
    path, wanted, _ = golden(data, name)
    model, tokens = rj.load_model(path, dtype="float32"), wanted["tokens"]
    assert model.config.architecture == f"rwkv{name[1:].split('-')[0]}"
    hidden, state = rj.hidden_states(model, tokens[None], mode=mode)
    np.testing.assert_allclose(
        rj.head(model, hidden[0, wanted["logit_positions"]]), wanted["logits"], 0, 1e-4
    )
    np.testing.assert_allclose(
        rj.token_logprobs(model, hidden[0, :-1], tokens[1:]), wanted["logprobs"], 0, 1e-4
    )
    assert_equal(
        rj.export_state(model, state), [wanted[key] for key in sorted(wanted) if key.startswith("state_")]
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the largest gap depends on the device's rounding")
@pytest.mark.parametrize("mode", ["rnn", "parallel", "pallas"])
@pytest.mark.parametrize("name", ["v7-random", "v7-small"])
def test_bfloat16_errs_no_more_than_the_official_package(request, data, name, mode):
    if mode == "pallas":
        request.getfixturevalue("kernel")
    path, wanted, entry = golden(data, name)
    logits, _ = rj.forward(rj.load_model(path, dtype="bfloat16"), wanted["tokens"][None], mode=mode)
    gap = np.abs(logits[0, wanted["logit_positions"]] - wanted["logits"]).max()
    assert gap <= entry["logit_gap_cpu_bf16"]


@pytest.mark.parametrize("mode", ["auto", "parallel"])
def test_on_any_device_the_mean_bfloat16_error_is_below_the_official_packages(data, mode):
    """tests/integrations/test_rwkv_peer.py measures the package's on these inputs."""
    path, wanted, _ = golden(data, "v7-random")
    tokens, random = wanted["tokens"][:60], np.random.default_rng(0)
    rows = np.stack([tokens, *(random.permutation(tokens) for _ in range(39))])
    exact, _ = rj.forward(rj.load_model(path, dtype="float32"), rows, mode="rnn")
    logits, _ = rj.forward(rj.load_model(path, dtype="bfloat16"), rows, mode=mode)
    error = float(np.abs(logits - exact).mean())
    print(f"{mode}: {error:.2g}")
    assert error < 0.020


def test_the_oracle_matches_too(data):
    from rwkv_jax.checkpoints.containers import open_container

    path, wanted, _ = golden(data, "v7-small")
    tensors = {name: tensor.read() for name, tensor in open_container(path).tensors.items()}
    np.testing.assert_allclose(oracle.logprobs(tensors, wanted["tokens"]), wanted["logprobs"], 0, 1e-4)
