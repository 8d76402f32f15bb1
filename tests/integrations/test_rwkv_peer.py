"""The same scripts, run on the real `rwkv` package and on ours."""

import copy
import importlib
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.checkpoints.convert import convert
from tests import oracle
from tests.checkpoints.pth_writer import write_pth
from tests.checks import assert_equal

WORLD = "rwkv_vocab_v20230424"
CONTEXT = "The cat, 猫, sat on the mat. " * 30


@pytest.fixture(scope="module")
def torch():
    need = importlib.import_module if os.environ.get("RWKV_JAX_REQUIRE_PEER") else pytest.importorskip
    need("rwkv")
    return need("torch")


@pytest.fixture(scope="module")
def package(torch):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RWKV_V7_ON": "1", "RWKV_JIT_ON": "1", "RWKV_CUDA_ON": "0"}.items():
            patch.setenv(name, value)  # The package reads these on import.
        yield importlib.import_module("rwkv.model")


@pytest.fixture(scope="module")
def both(torch, package, tmp_path_factory):
    """Runs a script on each, and returns our result and the package's."""
    path = tmp_path_factory.mktemp("peer") / "random"
    tensors = oracle.random_tensors(vocab=65536)
    torch.save({name: torch.tensor(x.astype(np.float32)) for name, x in tensors.items()}, f"{path}.pth")
    sides = []
    for prefix in ("rwkv_jax.integrations.rwkv", "rwkv"):
        model = importlib.import_module(f"{prefix}.model").RWKV(model=str(path), strategy="cpu fp32")
        utils = importlib.import_module(f"{prefix}.utils")
        sides.append(
            SimpleNamespace(model=model, pipeline=utils.PIPELINE(model, WORLD), Args=utils.PIPELINE_ARGS)
        )

    def run(script):
        results = []
        for side in sides:
            np.random.seed(0)
            results.append(script(side))
        return results

    return run


def test_deep_embed(torch, tmp_path):
    """The package chooses DeepEmbed when it is imported, so that needs a process of its own."""
    tensors, tokens = oracle.with_deep_embed(oracle.random_tensors()), list(CONTEXT.encode()[:40])
    write_pth(tmp_path / "m.pth", tensors)
    code = (
        "import numpy; from rwkv.model import RWKV\n"
        f"numpy.save('logits', RWKV('m', 'cpu fp32').forward({tokens}, None, True)[0].numpy())"
    )
    flags = {"RWKV_V7_ON": "1", "RWKV_CUDA_ON": "0", "RWKV_DE_VERSION": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | flags, check=True)
    ours, _ = rj.forward(rj.load_model(tmp_path / "m.pth", dtype="float32"), [tokens])
    assert_equal(ours[0], np.load(tmp_path / "logits.npy"))


def test_logits_and_states(both):
    def script(side):
        tokens = side.pipeline.encode(CONTEXT)
        last, context = side.model.forward(tokens, None)
        every, state = side.model.forward(tokens[:9], context, full_output=True)
        one, _ = side.model.forward([5], copy.deepcopy(state), True)
        bare, _ = side.model.forward(5, context)
        return last, every, one, bare, context, state, side.model.generate_zero_state()

    assert_equal(*both(script))


def test_attributes_and_defaults(both):
    def script(side):
        sizes = [getattr(side.model, name) for name in ("n_layer", "n_embd", "n_head", "head_size")]
        return vars(side.model.args), sizes, vars(side.Args()), vars(side.Args(*range(9)))

    ours, theirs = both(script)
    assert ours[0].items() >= theirs[0].items() and ours[1:] == theirs[1:]


def test_a_script_that_uses_torch_on_logits_and_states(both, torch):
    def script(side):
        state = side.model.generate_zero_state()
        state[1] = torch.arange(512).reshape(2, 16, 16).float().requires_grad_() / 512
        out, results = side.model.forward([1, 2], state)[0], []
        for _ in range(3):
            out[0] -= 1e9
            token = torch.argmax(out)
            results += [torch.nn.functional.log_softmax(out.float(), dim=-1)[token].item(), token.item()]
            out, state = side.model.forward([token], [x.clone() for x in state])
        return results, torch.stack([out, out]), torch.topk(input=out, k=3).values, out.cpu().numpy()

    assert_equal(*both(script))


def test_a_script_that_calls_a_tensors_methods_and_saves_a_state(both, torch, tmp_path):
    def script(side):
        out, state = side.model.forward([1, 2], None)
        torch.save(state, tmp_path / "state.pt")
        after, _ = side.model.forward([out.argmax(dim=-1)], torch.load(tmp_path / "state.pt"))
        return after, out.log_softmax(dim=-1), out.topk(2).values, out.to("cpu").unsqueeze(0), out.numel()

    assert_equal(*both(script))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_package_runs_a_converted_model(both, torch, model, tmp_path, dtype):
    rj.save_model(model, tmp_path / "trained")
    file = convert(tmp_path / "trained", tmp_path / "out.pth", dtype=dtype)
    theirs = importlib.import_module("rwkv.model").RWKV(model=str(tmp_path / "out"), strategy="cpu fp32")
    wanted = rj.forward(rj.load_model(file, dtype="float32"), [[5, 6, 7]])[0][0]
    assert_equal(theirs.forward([5, 6, 7], None, full_output=True)[0], wanted)
    assert {str(tensor.dtype) for tensor in torch.load(file).values()} == {f"torch.{dtype}"}


def test_text_methods(both):
    def script(side):
        pipeline = side.pipeline
        texts = ["", " a \r\n\n\u3000b\n", CONTEXT]
        ids = [[], [0], [98, 232], [98, 65535], pipeline.encode(CONTEXT)]
        return (
            [(pipeline.refine_context(text), pipeline.encode(text)) for text in texts],
            [pipeline.decode(tokens) for tokens in ids],
            (pipeline.tokenizer.idx2token, pipeline.tokenizer.decodeBytes([98, 232])),
        )

    ours, theirs = both(script)
    assert ours == theirs


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "alpha_frequency": 0, "alpha_presence": 0},
        # Rewards make tokens repeat, so that the counts and their decay decide the text.
        {"temperature": 0, "alpha_frequency": 1.5, "alpha_presence": -7, "alpha_decay": 0.8},
        {"temperature": 1.3, "top_p": 0.5, "top_k": 20, "chunk_len": 7},
    ],
)
def test_generated_text(both, settings):
    def script(side):
        pieces = []
        _, state = side.model.forward(side.pipeline.encode(CONTEXT), None)
        # The package shows no text after a token that is no whole character, unless the next completes it.
        broken = [token for token in range(65536) if "\ufffd" in side.pipeline.decode([token])]
        args = side.Args(token_ban=broken, **settings)
        return side.pipeline.generate("And then", 40, args, pieces.append, state), pieces

    ours, theirs = both(script)
    assert ours == theirs and len(ours[1]) == 40


def test_digits_stops_and_split_characters(both, torch):
    """A stand-in model prefers a digit, a letter, each byte of a character, and then the stop token."""

    def script(side):
        logits = torch.full((300,), -50.0)
        logits[[50, 98, 0xC3 + 1, 0xA9 + 1, 0]] = torch.tensor([4.0, 9.0, 5.5, 5.4, 1.0])
        pipeline = copy.copy(side.pipeline)
        pipeline.model = SimpleNamespace(forward=lambda tokens, state: (logits.clone(), state))
        return [
            pipeline.generate("a", 12, side.Args(0, 0, 0, 2, presence, 1, token_stop=[0]))
            for presence in (0.1, 5)
        ]

    ours, theirs = both(script)
    assert ours == theirs == ["aaéa1111111", "aé1a"]


@pytest.mark.parametrize("temperature", [0, 0.4, 1, 2.5])
@pytest.mark.parametrize(("top_p", "top_k"), [(0, 0), (0.3, 0), (0.85, 0), (0.85, 5), (0.999, 1000)])
def test_sampling_distribution(both, torch, monkeypatch, temperature, top_p, top_k):
    logits = np.random.default_rng(1).normal(0, 2, 50).astype(np.float32)
    logits[:2] = logits.max() + 0.1  # A tie at the cutoff.
    chances = []
    monkeypatch.setattr(np.random, "choice", lambda a, p: chances.append(p) or 0)
    both(lambda side: side.pipeline.sample_logits(torch.tensor(logits), temperature, top_p, top_k))
    np.testing.assert_allclose(*chances, rtol=1e-5)


@pytest.mark.parametrize("name", ["v7-random", "v7-tiny", "v7-reverse"])
def test_bfloat16_errs_about_as_much_as_the_package(package, data, name):
    # A mean over many inputs, since the largest gap on one varies tenfold by chance.
    tokens, random = np.load(data / f"golden/{name}.npz")["tokens"][:60], np.random.default_rng(0)
    rows = np.stack([tokens, *(random.permutation(tokens) for _ in range(39))])
    exact, ours = (
        rj.forward(rj.load_model(data / f"models/{name}.pth", dtype=dtype), rows)[0]
        for dtype in ("float32", "bfloat16")
    )
    peer = package.RWKV(str(data / "models" / name), "cpu bf16")
    theirs = np.stack([peer.forward(row.tolist(), None, full_output=True)[0].float() for row in rows])
    errors = [float(np.abs(logits - exact).mean()) for logits in (ours, theirs)]
    print(f"{name}: ours {errors[0]:.2g}, the package's {errors[1]:.2g}")
    assert errors[0] < 1.1 * errors[1]


def test_a_script_builds_a_tuned_state_from_the_strategy(torch, both):
    """As ChatRWKV's API_DEMO_CHAT.py does."""
    (strategy, _), tuning = both(lambda side: getattr(side.model, "strategy", None)), 0.1

    def script(side):
        state = [torch.tensor(np.array(part)) + tuning for part in side.model.forward([1], None)[1]]
        for layer in range(side.model.args.n_layer):
            where = {"dtype": strategy[layer].atype, "device": strategy[layer].device}
            state[3 * layer] = state[3 * layer + 2] = torch.zeros(side.model.args.n_embd, **where)
        return np.array(side.model.forward([5, 6], copy.deepcopy(state))[0])

    assert_equal(*both(script))
