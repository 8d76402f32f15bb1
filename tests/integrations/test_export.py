"""Exported graphs, run by onnxruntime and by `jax.export`, against the goldens and `forward`."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import rwkv_jax as rj
from rwkv_jax.integrations import export
from tests import hybrid_oracle, oracle
from tests.checks import assert_equal, import_onnxruntime, random_ids

TOKENS = np.array(random_ids([7, 7]))
FIELDS = "att_shift", "wkv", "ffn_shift"
NAMES = [f"state.{layer}.{field}" for layer in range(2) for field in FIELDS]


class Onnx:
    def __init__(self, path):
        onnx.checker.check_model(path, full_check=True)
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.names = [x.name for x in self.session.get_inputs()]
        self.start = load_file(f"{path}.start.safetensors")

    def __call__(self, tokens, state=None):
        if state is None:
            state = [self.start[name].repeat(len(tokens), 0) for name in self.names[1:]]
        arrays = np.asarray(tokens, np.int64), *map(np.asarray, jax.tree.leaves(state))
        logits, *state = self.session.run(None, dict(zip(self.names, arrays, strict=True)))
        return logits, state


def exported(model, folder, **options):
    return Onnx(rj.export_model(model, folder / "model.onnx", **options)[0])


def stablehlo(path):
    return jax.export.deserialize(bytearray(Path(path).read_bytes()))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def used(model):
    return rj.forward(model, TOKENS[::-1], rj.init_state(model, 2))[1]


@pytest.mark.parametrize(
    "name", ["v7-random", "v6-random", "v5.2-tiny", "v5.1-random", "v5.0-tiny", "v4-random"]
)
def test_onnxruntime_reproduces_the_goldens(data, tmp_path, name):
    model, wanted = rj.load_model(data / f"models/{name}.pth"), np.load(data / f"golden/{name}.npz")
    run, step = exported(model, tmp_path), exported(model, tmp_path, step=True)
    tokens, positions = wanted["tokens"], wanted["logit_positions"]
    end = [wanted[key][None] for key in sorted(wanted) if key.startswith("state_")]

    logits, state = run([tokens])
    np.testing.assert_allclose(logits[0, positions], wanted["logits"], 0, 1e-4)
    assert_equal(state, end)

    # Again as the middle of three rows, in pieces that the two graphs hand to each other.
    rows, pieces, state = np.stack([tokens[::-1], tokens, np.roll(tokens, 5)]), [], None
    for graph, piece in zip((step, run, step, run, run), np.split(rows, [1, 100, 101, 102], 1), strict=True):
        logits, state = graph(piece, state)
        pieces.append(logits[1])
    np.testing.assert_allclose(np.concatenate(pieces)[positions], wanted["logits"], 0, 1e-4)
    assert_equal([leaf[1:2] for leaf in state], end)


def test_the_command_writes_the_promised_names(command, tensors):
    assert command("export", "out/m.onnx").stderr.split()[1::2] == [
        "out/m.onnx",
        "out/m.onnx.start.safetensors",
    ]
    run = Onnx("out/m.onnx")
    assert run.names == ["tokens", *NAMES]
    assert [x.name for x in run.session.get_outputs()] == ["logits", *(f"new_{name}" for name in NAMES)]
    assert run.session.get_outputs()[0].shape == ["batch", "length", 256]
    assert_equal(run(TOKENS)[0][1], oracle.forward(tensors, TOKENS[1])[0])
    for bad in (-1, 256, 2**32 + 5):
        assert np.isnan(run([[bad], [5]])[0]).all((1, 2)).tolist() == [True, False]

    with pytest.raises(rj.RWKVError, match="--overwrite"):
        command("export", "out/m.onnx", "--step")
    assert "Scan" in {node.op_type for node in onnx.load("out/m.onnx").graph.node}
    command("export", "out/m.onnx", "--step", "--overwrite")
    assert "Scan" not in {node.op_type for node in onnx.load("out/m.onnx").graph.node}


def test_adapters_patches_and_a_tuned_state_are_kept(model, used, tmp_path):
    changed = rj.add_lora(rj.merge_state(model, used[0]), jax.random.key(0), rank=2, alpha=4)
    changed = rj.set_lora(changed, {name: np.sin(x + 0.1) for name, x in rj.get_lora(changed).items()})
    direction = np.linspace(-1, 1, 32, dtype=np.float32)
    changed = rj.patch(changed, {"layers.0.output": lambda x: 2 * x + direction})
    wanted = rj.forward(changed, TOKENS)
    assert_equal(exported(changed, tmp_path)(TOKENS), wanted)

    graph, start = rj.export_model(changed, tmp_path / "model.stablehlo")
    state = [load_file(start)[name].repeat(2, 0) for name in NAMES]
    assert_equal(stablehlo(graph).call(TOKENS, *state), wanted)


def test_quantised_matrices_keep_their_values(checkpoint, used, tmp_path):
    model = rj.load_model(checkpoint, quantize="12", dtype="float32")
    with pytest.warns(UserWarning, match="full size"):
        run = exported(model, tmp_path)
    assert_equal(run(TOKENS, used), rj.forward(model, TOKENS, used))
    with pytest.raises(rj.RWKVError, match="int8-activations"):
        exported(rj.load_model(checkpoint, quantize="int8-activations"), tmp_path)


def test_bfloat16_is_widened_for_onnx_and_kept_in_stablehlo(checkpoint, used, tmp_path):
    narrow = rj.load_model(checkpoint, dtype="bfloat16")
    wanted = rj.forward(jax.tree.map(np.float32, narrow).replace(dtype=np.dtype("float32")), TOKENS, used)
    with pytest.warns(UserWarning, match="float32"):
        assert_equal(exported(narrow, tmp_path)(TOKENS, used), wanted)
    graph = stablehlo(rj.export_model(narrow, tmp_path / "model.stablehlo")[0])
    assert "xbf16>" in graph.mlir_module()
    assert [x.dtype for x in graph.out_avals] == [np.float32] * 7


def test_a_hybrid_is_exported_unless_it_has_attention(tmp_path):
    tensors = hybrid_oracle.random_tensors("rr")
    run = exported(rj.load_model(hybrid_oracle.write_folder(tmp_path, tensors), dtype="float32"), tmp_path)
    assert_equal(run(TOKENS)[0][0], hybrid_oracle.forward(tensors, TOKENS[0])[0])
    hybrid_oracle.write_folder(tmp_path, hybrid_oracle.random_tensors("ra"))
    with pytest.raises(rj.RWKVError, match="attention layers"):
        rj.export_model(rj.load_model(tmp_path), tmp_path / "model.stablehlo")


@pytest.mark.parametrize("name", ["v7-random", "v4-random"])
def test_stablehlo_reproduces_the_goldens(data, tmp_path, name):
    model = rj.load_model(data / f"models/{name}.pth", dtype="float32")
    wanted = np.load(data / f"golden/{name}.npz")
    graph, tokens = stablehlo(rj.export_model(model, tmp_path / "m.stablehlo")[0]), wanted["tokens"]
    state, pieces = jax.tree.leaves(rj.init_state(model, 2)), []
    for half in np.split(np.stack([tokens[::-1], tokens]).astype(np.int32), 2, 1):
        logits, *state = graph.call(half, *state)
        pieces.append(np.asarray(logits)[1])
    logits = np.concatenate(pieces)[wanted["logit_positions"]]
    np.testing.assert_allclose(logits, wanted["logits"], 0, 1e-4)


def test_large_weights_lie_beside_the_graph_and_move_with_it(model, used, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_MOST_INLINE_BYTES", 1000)
    wanted = rj.forward(model, TOKENS, used)
    written = [
        path.name
        for name in ("m.onnx", "m.stablehlo")
        for path in rj.export_model(model, tmp_path / "a" / name)
    ]
    folder = (tmp_path / "a").rename(tmp_path / "b")
    assert sorted(written) == sorted(contents(folder))
    assert (folder / "m.onnx.data").stat().st_size > 2 * model.embedding.nbytes
    assert_equal(Onnx(folder / "m.onnx")(TOKENS, used), wanted)
    weights = load_file(folder / "m.stablehlo.weights.safetensors")
    assert_equal(
        stablehlo(folder / "m.stablehlo").call(TOKENS, *jax.tree.leaves(used), weights=weights), wanted
    )


@pytest.mark.parametrize("weights", ["m.onnx.data", "m.stablehlo.weights.safetensors"])
def test_an_older_exports_weights_do_not_stay(model, tmp_path, weights):
    (tmp_path / weights).write_text("old")
    written = rj.export_model(model, tmp_path / ".".join(weights.split(".")[:2]), step=True)
    assert sorted(written) == sorted(tmp_path.iterdir())


@pytest.mark.parametrize("failing", range(6))
def test_a_failed_export_leaves_the_old_files(model, tmp_path, monkeypatch, failing):
    monkeypatch.setattr(export, "_MOST_INLINE_BYTES", 1000)
    for name in ("m.onnx", "m.onnx.data", "m.onnx.start.safetensors"):
        (tmp_path / name).write_text(name)
    before, replace, moves = contents(tmp_path), Path.replace, iter(range(99))

    def faulty(source, destination):
        if tmp_path in (source.parent, destination.parent) and next(moves) == failing:
            raise OSError(28, "No space left on device")
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", faulty)
    with pytest.raises(rj.RWKVError, match="No space left"):
        rj.export_model(model, tmp_path / "m.onnx")
    assert contents(tmp_path) == before


def test_what_cannot_be_exported_is_refused(command, model, tmp_path, monkeypatch):
    Path("old.onnx").write_text("old")
    with pytest.raises(rj.RWKVError, match="`sort`"):
        rj.export_model(rj.patch(model, {"layers.1.output": jnp.sort}), "old.onnx")
    assert contents(tmp_path) == {"old.onnx": b"old"}
    with pytest.raises(rj.RWKVError, match="Expected a model"):
        rj.export_model("demo", "m.onnx")

    Path("folder.onnx").mkdir()
    Path("m.onnx.start.safetensors").mkdir()
    for arguments, message in [
        (["m.txt"], r"\.onnx or a \.stablehlo"),
        (["folder.onnx"], "is a folder"),
        (["m.onnx"], "safetensors is a folder"),
        (["old.onnx/m.onnx"], "Cannot write"),
        (["m.onnx", "--mode=parallel"], "only rnn"),
        (["m.onnx", "--dtype=bfloat16"], "is float32"),
    ]:
        with pytest.raises(rj.RWKVError, match=message):
            command("export", *arguments)

    monkeypatch.setitem(sys.modules, "flatbuffers", None)
    with pytest.raises(rj.RWKVError, match=r"pip install '\.\[export\]'"):
        command("export", "m.stablehlo")
