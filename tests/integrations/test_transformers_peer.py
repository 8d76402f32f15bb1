"""A hybrid with attention in every layer is a transformer."""

import importlib
import os

import numpy as np
import pytest

import rwkv_jax as rj
from tests.checks import random_ids

REQUIRED = os.environ.get("RWKV_JAX_REQUIRE_PEER")


@pytest.fixture(scope="module")
def peers():
    return [
        (importlib.import_module if REQUIRED else pytest.importorskip)(x) for x in ("torch", "transformers")
    ]


def test_a_random_qwen2_in_shards(peers, tmp_path):
    torch, transformers = peers
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 256}
    config = transformers.Qwen2Config(
        **sizes, num_attention_heads=6, num_key_value_heads=2, rms_norm_eps=1e-4
    )
    theirs, tokens = transformers.Qwen2ForCausalLM(config).eval(), np.array(random_ids([300, 300]))
    with torch.no_grad():
        for weight in theirs.parameters():
            weight.normal_(weight.ndim == 1, 0.2)
        wanted = theirs(torch.tensor(tokens)).logits
    theirs.save_pretrained(tmp_path, max_shard_size="100KB")
    model = rj.load_model(tmp_path, dtype="float32", cache_size=300)
    first, state = rj.forward(model, tokens[:, :20])
    rest, _ = rj.forward(model, tokens[:, 20:], state)
    np.testing.assert_allclose(np.concatenate([first, rest], 1), wanted, 0, 1e-4)


@pytest.mark.skipif(not os.environ.get("RWKV_JAX_DOWNLOAD"), reason="set RWKV_JAX_DOWNLOAD to fetch 270 MB")
def test_the_real_weights_of_smollm2(peers):
    (torch, transformers), name = peers, "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the hub did not serve {name}: {error}")
    lm, text = (
        rj.load(name, dtype="float32", cache_size=64),
        "The capital of France is Paris, and that of Italy is",
    )
    ids = lm.tokenizer.encode(text)
    assert ids == transformers.AutoTokenizer.from_pretrained(name).encode(text)
    assert (lm.tokenizer.start_id, lm.tokenizer.end_ids) == (1, (2,))
    with torch.no_grad():
        wanted = theirs(torch.tensor([[1, *ids]])).logits[0]
    np.testing.assert_allclose(lm.read(text).logits, wanted[-1], 0, 1e-3)
    logprobs = wanted[:-1].log_softmax(-1)[range(len(ids)), ids]
    np.testing.assert_allclose(lm.score(text).token_logprobs[0], logprobs, 0, 1e-3)
