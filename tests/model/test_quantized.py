"""Quantised models, against the rules worked out a weight at a time and run in float64."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import rwkv_jax as rj
from rwkv_jax.checkpoints.convert import convert
from rwkv_jax.integrations.rwkv import RWKV
from rwkv_jax.model import quantized
from rwkv_jax.model.model import count_weights
from rwkv_jax.model.quantizing import quantization, quantize_matrix
from tests import oracle
from tests.checks import assert_equal, assert_identical, relative_error
from tests.snapshots.samples import FROZEN

TOKENS = np.random.default_rng(0).integers(256, size=(1, 9))
LEVELS = np.array([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023,
    1.0,
])  # fmt: skip


def as_int8(matrix):
    rows = []
    for row in np.array(matrix, np.float32):
        step = np.abs(row).max() / np.float32(127)
        rows.append(np.sign(row) * np.floor(np.abs(row / (step or 1)).astype(float) + 0.5) * step)
    return np.array(rows)


def as_nf4(matrix):
    flat = np.array(matrix, float).ravel()
    for block in np.split(flat, range(64, flat.size, 64)):
        choices = LEVELS * np.abs(block).max()
        block[:] = choices[np.abs(block[:, None] - choices).argmin(1)]
    return flat.reshape(matrix.shape)


def as_fp8(matrix):
    """Three bits after the leading one, down to 2^-6, with each row's largest value at 448."""
    scale = np.abs(matrix).max(-1, keepdims=True) / np.float32(448)
    values = np.float64(matrix / np.where(scale > 0, scale, 1))
    unit = 2 ** (np.floor(np.log2(np.maximum(np.abs(values), 2**-6))) - 3)
    return np.round(values / unit) * unit * scale


def rounded(tensors, by_prefix):
    """The tensors, with the large matrices under each prefix as they are after that rounding."""
    large = [name for name, x in tensors.items() if name.endswith(".weight") and x.ndim == 2]
    rules = {name: rule for prefix, rule in by_prefix.items() for name in large if name.startswith(prefix)}
    return tensors | {name: rule(tensors[name]) for name, rule in rules.items()}


def projection(kind, matrix):
    return jax.device_put(quantize_matrix(kind, matrix, "0" * 32))


def awkward_matrix(shape):
    matrix = np.random.default_rng(0).normal(size=shape).astype("f")
    matrix[:3], matrix[3, :4] = 0, (127, 0.5, -2.5, 1.5)
    return matrix


@pytest.fixture(scope="module")
def mixed(checkpoint):
    return rj.load(checkpoint, dtype="float32", quantize="21")


@pytest.mark.parametrize(
    ("quantize", "rules"),
    [
        ("nf4", {("blocks", "head"): as_nf4}),
        ("21", {"blocks.0": as_nf4, "blocks.1": as_int8}),
    ],
)
def test_logits_are_those_of_the_rounded_matrices(checkpoint, tensors, model, quantize, rules):
    small = rj.load_model(checkpoint, dtype="float32", quantize=quantize)
    _, before = oracle.forward(tensors, [1, 2, 3])
    logits, _ = rj.forward(small, TOKENS, rj.import_state(small, before))
    assert_equal(logits[0], oracle.forward(rounded(tensors, rules), TOKENS[0], before)[0])
    assert (count_weights(small), quantization(small)) == (count_weights(model), quantize)


def test_a_short_string_leaves_the_other_layers_alone(checkpoint, model):
    small = rj.load_model(checkpoint, dtype="float32", quantize="1")
    assert quantization(small) == "10"
    assert_identical((small.layers[1], small.head), (model.layers[1], model.head))
    whole = rj.load_model(checkpoint, dtype="float32", quantize="int8")
    assert_identical((whole.layers[0], whole.embedding), (small.layers[0], model.embedding))
    assert_equal(whole.head.matrix(), as_int8(model.head.weight))


@pytest.mark.parametrize(("kind", "rule"), [("int8", as_int8), ("nf4", as_nf4)])
def test_any_shape_zeros_and_halves_whole_or_in_tiles(kind, rule, monkeypatch):
    matrix, x = awkward_matrix((203, 37)), np.random.default_rng(1).normal(size=(2, 3, 37)).astype("f")
    for tile in (2**20, 64 * 37):
        monkeypatch.setattr(quantized, "_CPU_TILE", tile)
        assert_equal(jax.jit(lambda p, x: p(x))(projection(kind, matrix), x), x @ rule(matrix).T)


@pytest.mark.parametrize(("kind", "rule"), [("int8", as_int8), ("nf4", as_nf4)])
@pytest.mark.parametrize("width", [37, 64])
def test_a_single_token_and_its_gradient_get_the_rounded_matrix_too(kind, rule, width):
    matrix, x = awkward_matrix((11, width)), np.random.default_rng(1).normal(size=(1, 1, width)).astype("f")
    layer, wanted = projection(kind, matrix), x @ rule(matrix).T
    assert_equal(jax.jit(lambda p, x: p(x))(layer, x), wanted)
    y, pull = jax.vjp(jax.jit(layer.__call__), x)
    assert_equal((y, *pull(y)), (wanted, wanted @ rule(matrix)))


@pytest.mark.parametrize(("kind", "rule"), [("int8-activations", as_int8), ("fp8", as_fp8)])
def test_activations_are_rounded_by_token_and_pass_gradients_through(kind, rule):
    matrix, x = awkward_matrix((203, 37)), awkward_matrix((6, 37))
    layer = projection(kind, matrix)
    y, pull = jax.vjp(jax.jit(layer.__call__), x)
    assert_equal(y, rule(x) @ rule(matrix).T)
    assert_equal(layer(x[3]), y[3])
    assert_equal(pull(y)[0], y @ rule(matrix))
    assert np.isnan(layer(np.where(x == 127, np.nan, x))[3, 3:]).all()
    if kind == "fp8":
        assert_equal(layer.replace(is_native=True)(x), y)


@pytest.mark.parametrize(("kind", "share"), [("int8", 0.52), ("nf4", 0.29)])
def test_matrices_stay_small_on_the_device_even_under_a_gradient(kind, share):
    matrix = awkward_matrix((256, 256))
    layers = [projection(kind, matrix)] * 12
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(layers[0])) <= share * 2 * matrix.size

    def loss(x, layers):
        for layer in layers:
            x = jax.numpy.tanh(layer(x))
        return x.sum()

    compiled = jax.jit(jax.value_and_grad(loss)).lower(matrix[:1], layers).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * matrix.nbytes


def test_scoring_and_generation_carry_on_from_the_plain_models_snapshot(mixed, lm, tensors):
    ids, small = TOKENS[0].tolist(), rounded(tensors, {"blocks.0": as_nf4, "blocks.1": as_int8})
    assert_equal(mixed.score(ids).token_logprobs[0], oracle.logprobs(small, [0, *ids]))
    out = mixed.generate([7], after=lm.read(ids), temperature=0, max_tokens=3, end_ids=())
    logits, _ = oracle.forward(small, [7, *out.tokens[:-1]], oracle.forward(tensors, [0, *ids])[1])
    assert list(out.tokens) == logits.argmax(1).tolist()


def test_gradients_by_adapter_and_state_match_finite_differences(mixed, tensors):
    model, random = rj.add_lora(mixed.model, jax.random.key(0), rank=2, alpha=4), np.random.default_rng(0)
    small = rounded(tensors, {"blocks.0": as_nf4, "blocks.1": as_int8})
    weights = {name: random.normal(0, 0.1, x.shape) for name, x in rj.get_lora(model).items()}
    point = [weights, oracle.forward(tensors, [1, 2, 3])[1]]

    def loss(weights, state):
        return rj.forward(rj.set_lora(model, weights), TOKENS, rj.import_state(model, state))[0].std()

    def exact(weights, state):
        changed = dict(small)
        for name in (name.removesuffix(".up") for name in weights if name.endswith(".up")):
            target = f"{name.replace('layers', 'blocks')}.weight"
            changed[target] = small[target] + 2 * weights[f"{name}.up"] @ weights[f"{name}.down"]
        return oracle.forward(changed, TOKENS[0], state)[0].std()

    for index, slopes in enumerate(jax.jit(jax.grad(loss, (0, 1)))(*jax.tree.map(np.float32, point))):
        step = jax.tree.map(lambda slope: 1e-5 * np.float64(slope), slopes)
        high, low = (
            exact(*point[:index], jax.tree.map(move, point[index], step), *point[index + 1 :])
            for move in (np.add, np.subtract)
        )
        rise = sum(1e5 * np.square(x).sum() for x in jax.tree.leaves(step))
        assert rise > 0 and rise == pytest.approx((high - low) / 2, rel=1e-3)


@pytest.mark.parametrize("quantize", ["int8", "int8-activations", "fp8", "nf4", "02"])
def test_it_saves_as_it_is_and_keeps_its_sources_fingerprint(checkpoint, lm, tmp_path, quantize):
    small = rj.load(checkpoint, dtype="float32", quantize=quantize)
    rj.save_model(small.model, tmp_path / "saved")
    converted = convert(checkpoint, tmp_path / "converted", quantize=quantize)
    for path in (tmp_path / "saved", converted, convert(converted, tmp_path / "copied")):
        again = rj.load(path, dtype="float32")
        assert_identical(again.model, small.model)
        assert jax.tree.structure(again.model) == jax.tree.structure(small.model)
        assert again.fingerprint == rj.LanguageModel(again.model).fingerprint == lm.fingerprint
    assert small.fingerprint == lm.fingerprint


def test_a_layout_that_cannot_hold_it_gets_the_expanded_matrices(mixed, tensors, tmp_path):
    rj.save_model(mixed.model, tmp_path)
    with pytest.warns(UserWarning, match="are expanded"):
        plain = rj.load_model(convert(tmp_path, tmp_path / "m.pth"), dtype="float32")
    assert_equal(plain.layers[0].ffn.value.weight, as_nf4(tensors["blocks.0.ffn.value.weight"]))


def test_only_quantised_files_have_the_later_version(model, mixed, tmp_path):
    for saved, version in ((model, "1"), (mixed.model, "2")):
        rj.save_model(saved, tmp_path / "m.safetensors")
        assert safe_open(tmp_path / "m.safetensors", "np").metadata()["rwkv_jax.version"] == version


def test_other_weights_have_another_fingerprint_and_compile_nothing(mixed, other_lm, tmp_path):
    rj.save_model(other_lm.model, tmp_path)
    other, traces = rj.load_model(tmp_path, dtype="float32", quantize="21"), []
    run = jax.jit(lambda model: traces.append(model))
    run(mixed.model), run(other)
    assert len(traces) == 1
    assert rj.LanguageModel(other).fingerprint == other_lm.fingerprint != mixed.fingerprint


def test_a_model_saved_in_format_2_opens():
    lm = rj.load(FROZEN / "model-v2.safetensors", dtype="float32")
    assert (lm.tokenizer.name, lm.fingerprint) == ("bytes", "c3879aa17b944a520342fa51b43c4aa6")
    tensors = rounded(load_file(FROZEN / "model-v1.safetensors"), {"blocks.0": as_nf4, "blocks.1": as_int8})
    assert_equal(rj.forward(lm.model, TOKENS)[0][0], oracle.forward(tensors, TOKENS[0])[0])


def test_a_model_saved_in_format_4_opens_and_is_not_rounded_again():
    path, tensors = FROZEN / "model-v4.safetensors", load_file(FROZEN / "model-v1.safetensors")
    lm = rj.load(path, dtype="float32")
    assert (quantization(lm.model), lm.fingerprint) == ("fp8", "c3879aa17b944a520342fa51b43c4aa6")
    assert_equal(lm.model.layers[1].ffn.key.matrix(), as_fp8(np.float32(tensors["blocks.1.ffn.key.weight"])))
    assert_equal(lm.model.head.weight, tensors["head.weight"])
    with pytest.raises(rj.RWKVError, match=r"already holds .* as fp8"):
        rj.load(path, quantize="int8")


def test_mistakes_are_named(checkpoint, mixed, tmp_path):
    rj.save_model(mixed.model, saved := tmp_path / "m.safetensors")
    (data := tmp_path / "data.txt").write_text("text")
    training = {
        "output": str(tmp_path / "run"),
        "model": {"source": str(saved)},
        "data": {"train": str(data)},
    }
    for mistake, message in (
        (lambda: rj.load(checkpoint, quantize="111"), "3 layers, but the model has 2"),
        (lambda: rj.load(checkpoint, quantize="int4"), "choose int8"),
        (lambda: rj.load(checkpoint, quantize=21), "choose int8"),
        (lambda: rj.load(saved, quantize="int8"), r"already holds blocks\.0.* as nf4"),
        (lambda: rj.save_model(mixed.model, tmp_path / "m.pth"), "cannot hold a quantised"),
        (lambda: convert(saved, saved, quantize="21"), "lose the original"),
        (lambda: convert(checkpoint, tmp_path / "m.st", quantize="21"), "cannot hold a quantised"),
        (lambda: rj.train(training), "is quantised"),
    ):
        with pytest.raises(rj.RWKVError, match=message):
            mistake()


def test_a_damaged_file_is_refused(mixed, tmp_path):
    rj.save_model(mixed.model, file := tmp_path / "m.safetensors")
    tensors, metadata = load_file(file), safe_open(file, "np").metadata()
    table, name = json.loads(metadata["rwkv_jax.quantized"]), "blocks.0.att.key.weight"
    changes = {"kind": "int8"}, {"shape": [32, 64]}, {"shape": None}, {"source": "x"}
    for damaged in ([], {"emb.weight": table[name]}, *(table | {name: table[name] | x} for x in changes)):
        save_file(tensors, file, metadata | {"rwkv_jax.quantized": json.dumps(damaged)})
        with pytest.raises(rj.RWKVError, match="is damaged"):
            rj.load_model(file)


def test_commands_take_it_and_a_job_does_not_mix_precisions(command, mixed, checkpoint):
    Path("in.txt").write_text("hello")
    command("score", "in.txt", "-o", "out.jsonl", "--quantize=21")
    assert_equal(json.loads(Path("out.jsonl").read_text())["logprob"], mixed.score("hello").logprob[0])
    with pytest.raises(rj.RWKVError, match=r"quantize \(was 21, now none\)"):
        command("score", "in.txt", "-o", "out.jsonl")
    command("convert", checkpoint, "saved", "--quantize=21", model=None)
    printed, size = command("info", model="saved").stdout, sum(x.nbytes for x in jax.tree.leaves(mixed.model))
    assert re.search(rf"int8 and nf4.*{count_weights(mixed.model):,}.*quantize +21\n", printed, re.DOTALL)
    assert f"{size / 1e6:.1f} MB on the device" in printed


def test_an_i8_strategy_is_int8(checkpoint):
    assert quantization(RWKV(checkpoint, "cpu fp32i8")._model) == "int8"


@pytest.mark.parametrize("kind", ["int8", "int8-activations", "fp8", "nf4"])
def test_bfloat16_changes_only_the_rounding(kind):
    layer, x = projection(kind, awkward_matrix((203, 37))), awkward_matrix((6, 37)).astype("bfloat16")
    run = jax.jit(lambda layer, x: (layer(x), layer(x, "float32"), layer(x.astype("float32"))))
    narrow, wide, exact = run(layer, x)
    assert (narrow.dtype, wide.dtype) == ("bfloat16", "float32")
    assert relative_error(narrow, exact) < 2**-7 and relative_error(wide, exact) < 2**-7


def test_merging_over_a_quantised_matrix_gives_a_plain_one(mixed, tensors):
    model = rj.add_lora(mixed.model, jax.random.key(0), rank=2, alpha=4)
    model = rj.set_lora(model, {name: np.full(x.shape, 0.5, "f") for name, x in rj.get_lora(model).items()})
    merged = rj.merge_lora(model)
    assert quantization(merged) is None
    assert_equal(merged.layers[0].att.key.weight, as_nf4(tensors["blocks.0.att.key.weight"]) + 1)
