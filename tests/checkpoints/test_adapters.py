"""Other programs' adapters, alone and together, against their merging rules in float64."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import rwkv_jax as rj
from rwkv_jax.checkpoints.convert import convert
from rwkv_jax.checkpoints.names import official_tensors
from rwkv_jax.model.model import map_weights, outline
from tests import hybrid_oracle, oracle
from tests.checkpoints import layout_writers
from tests.checkpoints.pth_writer import write_pth
from tests.checks import assert_equal, assert_identical
from tests.hub_mock import hub_fixture  # noqa: F401
from tests.model.test_quantized import TOKENS, as_int8, as_nf4, rounded

PARTS = "att.receptance", "att.key", "att.value", "att.output", "ffn.key", "ffn.value"
MATRICES = [f"blocks.{layer}.{part}" for layer in range(2) for part in PARTS]
VECTOR, NORM, SMALL = "blocks.1.att.x_k", "blocks.0.ln1.weight", "blocks.1.att.w1"


def trained(tensors, seed, rank=3, whole=(VECTOR, NORM, SMALL)):
    """What RWKV-PEFT and RWKV-LM-LoRA save: factors, and the other tensors that learnt. Exact in float16."""
    random, shapes = np.random.default_rng(seed), {name: tensors[name].shape for name in whole}
    for name in MATRICES:
        outputs, inputs = tensors[f"{name}.weight"].shape
        shapes |= {f"{name}.lora_A": (rank, inputs), f"{name}.lora_B": (outputs, rank)}
    return {name: random.normal(0, 0.1, shape).astype(np.float16) for name, shape in shapes.items()}


def plus(tensors, factors, gain, matrices=MATRICES):
    def product(name):
        return np.float64(factors[f"{name}.lora_B"]) @ np.float64(factors[f"{name}.lora_A"])

    return tensors | {f"{x}.weight": np.float64(tensors[f"{x}.weight"]) + gain * product(x) for x in matrices}


def replaced(tensors, factors):
    return tensors | {name: x for name, x in factors.items() if name in tensors}


def for_web_rwkv(factors):
    renamed = {name.replace("lora_A", "lora.0").replace("lora_B", "lora.1"): x for name, x in factors.items()}
    return {name: x.T.copy() if name.endswith(("lora.0", "w1")) else x for name, x in renamed.items()}


@pytest.fixture
def write(tmp_path):
    def write(name, tensors):
        path = tmp_path / name
        write_pth(path, tensors) if path.suffix == ".pth" else save_file(tensors, path)
        return path

    return write


@pytest.fixture
def check(checkpoint, tensors):
    _, before = oracle.forward(tensors, [1, 2, 3])

    def check(adapters, wanted, merges=(False, True), source=checkpoint, as_it_is=False, **options):
        for merge in merges:
            lora = [{"merge": merge} | adapter for adapter in adapters]
            model = rj.load_model(source, dtype="float32", lora=lora, **options)
            # Each new rank would compile again, so most cases share the plain model's program.
            run = model if as_it_is else rj.merge_lora(model)
            logits, _ = rj.forward(run, TOKENS, rj.import_state(run, before))
            assert_equal(logits[0], oracle.forward(wanted, TOKENS[0], before)[0])
        return model

    return check


def test_each_programs_file_means_the_same(tensors, write, check, tmp_path):
    factors = trained(tensors, 0)
    wanted = plus(replaced(tensors, factors), factors, 6 / 3)
    wrapped = {f"base_model.model.{n}{'.weight' * ('lora' in n)}": x for n, x in factors.items()}
    for path in (write("a.pth", factors), write("a.st", for_web_rwkv(factors)), write("b.pth", wrapped)):
        check([{"path": path, "alpha": 6}], wanted, as_it_is=True)
    path = write("adapter_model.safetensors", wrapped)
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 6}')
    check([{"path": tmp_path}], wanted)
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 6, "use_rslora": true}')
    with pytest.raises(rj.RWKVError, match="use_rslora"):
        check([{"path": path}], wanted)


@pytest.mark.parametrize("layout", ["fla", "official_folder", "model_blocks", "linear_attn", "transformers"])
def test_a_peft_adapter_has_the_names_of_its_folder(tensors, write, check, hub, layout):
    factors, rename = trained(tensors, 0), getattr(layout_writers, f"{layout}_name")
    wanted, theirs = plus(replaced(tensors, factors), factors, 6 / 3), {}
    for name, x in factors.items():
        is_turned = layout == "fla" and name == SMALL
        theirs[rename(name) + ".weight" * ("lora_" in name)] = x.T.copy() if is_turned else x
    if layout == "fla":  # Its low-rank matrices are linear layers, which "all-linear" adapts too.
        down, up = (np.random.default_rng(0).normal(0, 0.3, s).astype("f") for s in ((3, 6), (32, 3)))
        theirs |= {
            f"model.layers.0.attn.a_lora.lora.2.lora_{q}.weight": x for q, x in (("A", down), ("B", up))
        }
        wanted["blocks.0.att.a2"] = np.float64(tensors["blocks.0.att.a2"]) + 2 * (up @ down).T
    path = write("a.safetensors", {f"base_model.model.{name}": x for name, x in theirs.items()})
    hub.add(
        "a/b", {"adapter_model.safetensors": path.read_bytes(), "adapter_config.json": b'{"lora_alpha": 6}'}
    )
    check([{"path": "a/b"}], wanted)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_saved_adapter_keeps_what_it_changed_in_place(tensors, checkpoint, write, tmp_path, quantize):
    def adapter(seed, *whole):
        small = {
            f"model.layers.0.attn.a_lora.lora.2.lora_{q}.weight": np.full(shape, seed / 10, "f")
            for q, shape in (("A", (3, 6)), ("B", (32, 3)))
        }
        return {"path": write(f"{seed}.pth", trained(tensors, seed, whole=whole) | small), "alpha": 6}

    whole = VECTOR, NORM, SMALL, "head.weight", "blocks.0.att.key.weight"
    base = adapter(1, "ln_out.bias") | {"merge": True}
    model = rj.load_model(checkpoint, lora=[base, adapter(2, *whole)], quantize=quantize)
    rj.save_lora(rj.set_lora(model, rj.get_lora(model)), file := tmp_path / "mine.safetensors")
    assert {name for name in load_file(file) if ".lora_" not in name} == {*whole, "blocks.0.att.a2"}
    again = rj.load_model(checkpoint, lora=[base, file], quantize=quantize)
    assert_equal(*([x for x in jax.tree.leaves(m) if x.dtype != "uint8"] for m in (again, model)))


def test_web_rwkvs_names_for_rwkv_6(write):
    config = rj.Config(architecture="rwkv6", layers=1, width=32, head_size=16, vocab_size=256)
    empty, random = outline(config, np.dtype("f")), np.random.default_rng(0)
    old, new = (official_tensors(map_weights(lambda _, x: random.random(x.shape, "f"), empty)) for _ in "ab")
    att, ones = "blocks.0.att", np.ones((32, 1), "f")
    theirs = {
        f"{att}.time_first": new[f"{att}.time_faaaa"],
        f"{att}.time_mix_x": new[f"{att}.time_maa_x"],
        f"{att}.time_mix_w2": new[f"{att}.time_maa_w2"].mT.copy(),
        f"{att}.gate.lora.0": ones,
        f"{att}.gate.lora.1": ones,
    }
    lora = {"path": write("a.st", theirs), "alpha": 2, "merge": True}
    wanted = old | {f"{att}.{x}": new[f"{att}.{x}"] for x in ("time_faaaa", "time_maa_x", "time_maa_w2")}
    wanted[f"{att}.gate.weight"] = old[f"{att}.gate.weight"] + 2
    model = rj.load_model(write("m.safetensors", old), lora=lora, dtype="float32")
    assert_equal(official_tensors(model), wanted)


def test_qwens_names_over_a_quantised_hybrid(write, tmp_path):
    tensors, name = hybrid_oracle.random_tensors("ra"), "model.layers.1.self_attn.k_proj"
    hybrid_oracle.write_folder(tmp_path, tensors)
    outputs, inputs = tensors[f"{name}.weight"].shape
    shapes = {"A": (1, inputs), "B": (outputs, 1)}
    factors = {f"base_model.model.{name}.lora_{q}.weight": np.ones(shapes[q], "f") for q in "AB"}
    lora = {"path": write("a.pth", factors), "alpha": 2}
    model = rj.merge_lora(rj.load_model(tmp_path, dtype="float32", quantize="nf4", lora=lora))
    assert_equal(model.layers[1].att.key.weight, as_nf4(tensors[f"{name}.weight"]) + 2)
    assert (model.head.kind, model.layers[0].ffn.gate.kind) == ("nf4", "nf4")


def test_pissa_takes_away_its_start(tensors, write, check):
    factors, start = trained(tensors, 0), trained(tensors, 1, whole=())
    pissa = write("init.pth", {f"model.{n.replace('lora', 'init_lora')}": x for n, x in start.items()})
    wanted = plus(plus(replaced(tensors, factors), factors, 1), start, -1)
    check([{"path": write("a.pth", factors), "pissa": pissa}], wanted)


def test_the_last_matching_blend_gives_the_alpha(tensors, write, check):
    factors = trained(tensors, 0)
    alphas = {
        ".+": 0,
        r"\.x_|w1": 0.25,
        r"att\.\w+\.weight": 6,
        r"^blocks\.1\..*key": -3,
        r"ffn\.\w+\.w": 1.5,
    }
    blends = [{"pattern": pattern, "alpha": alpha} for pattern, alpha in alphas.items()]
    wanted = plus(tensors, factors, 2, [x for x in MATRICES if "att" in x and x != "blocks.1.att.key"])
    wanted = plus(wanted, factors, -1, ["blocks.1.att.key"])
    wanted = plus(wanted, factors, 0.5, [x for x in MATRICES if "ffn" in x])
    wanted[VECTOR] = 0.75 * np.float64(tensors[VECTOR]) + 0.25 * np.float64(factors[VECTOR])
    wanted[SMALL] = np.float64(tensors[SMALL]) + 0.25 * np.float64(factors[SMALL])
    check([{"path": write("a.st", for_web_rwkv(factors)), "blends": blends}], wanted)


def test_several_apply_in_order_and_save_as_one(tensors, write, check, checkpoint, tmp_path):
    first, second = trained(tensors, 0, 1), trained(tensors, 1, 2, (NORM, "blocks.0.att.key.weight"))
    adapters = [{"path": write("a.pth", first), "alpha": 4}, {"path": write("b.pth", second), "alpha": 1}]
    base = replaced(replaced(tensors, first), second)
    wanted = plus(plus(base, first, 4), second, 0.5)
    apart = check(adapters, wanted, merges=(True, False))
    rj.save_lora(apart, tmp_path / "both.safetensors")
    check([{"path": tmp_path / "both.safetensors"}], wanted, source=write("base.pth", base))
    converted = load_file(convert(checkpoint, tmp_path / "out", lora=adapters, dtype="float32"))
    assert_equal(converted, wanted)


def test_over_a_quantised_base_merging_comes_first(tensors, write, check, checkpoint, tmp_path):
    factors, rules = trained(tensors, 0), {"blocks.0": as_nf4, "blocks.1": as_int8}
    adapter, base = {"path": write("a.pth", factors), "alpha": 6}, replaced(tensors, factors)
    check([adapter], rounded(plus(base, factors, 2), rules), merges=[True], quantize="21")
    rj.save_model(rj.load_model(checkpoint, dtype="float32", quantize="21"), tmp_path / "small")
    for options in ({"quantize": "21"}, {"source": tmp_path / "small"}):
        check([adapter], plus(rounded(base, rules), factors, 2), merges=[False], as_it_is=True, **options)
    with pytest.raises(rj.RWKVError, match="Leave the adapter apart"):
        rj.load(tmp_path / "small", lora=adapter | {"merge": True})


@pytest.mark.parametrize("merge", [False, True])
def test_the_fingerprint_follows_the_adapter_and_not_the_precision(tensors, write, checkpoint, lm, merge):
    lora = {"path": write("a.pth", trained(tensors, 0)), "alpha": 6, "merge": merge}
    plain, small = (rj.load(checkpoint, lora=lora, quantize=quantize) for quantize in (None, "nf4"))
    assert (
        len({x.fingerprint for x in (plain, small, *map(rj.LanguageModel, (plain.model, small.model)))}) == 1
    )
    assert plain.fingerprint not in (
        lm.fingerprint,
        rj.load(checkpoint, lora=lora | {"alpha": 5}).fingerprint,
    )


def test_the_command_line_spells_the_same_options(tensors, write, command, checkpoint, monkeypatch):
    a, b = write("a,1.pth", trained(tensors, 0)), write("b.pth", trained(tensors, 1, whole=()))
    blended = {"path": str(b), "blends": [{"pattern": ".+", "alpha": 2}]}
    loaded, load = [], rj.load

    def note(*arguments, **options):
        loaded.append(load(*arguments, **options).model)
        raise SystemExit(0)

    monkeypatch.setattr("rwkv_jax.lm.load", note)
    options = "--lora", f"{a},alpha=6,merge", "--lora", json.dumps(blended), "--quantize=01"
    b.with_name("in.txt").write_text("text")
    for words in (["generate"], ["chat"], ["score", "in.txt"], ["read", "in.txt", "-o", "out"]):
        command(*words, *options)
    lora = [{"path": a, "alpha": 6, "merge": True}, blended]
    assert_identical(loaded, [rj.load_model(checkpoint, dtype="float32", lora=lora, quantize="01")] * 4)
    assert "12 matrices, and 3 whole" in command("info", *options).stdout
    assert "cannot read" in command("info", "--lora", "a,alpha=x", status=2).stderr


def test_a_tensor_that_would_go_unused_is_named(tensors, write, checkpoint):
    factors, ones = trained(tensors, 0), np.ones((3, 32), "f")
    for more, message in (
        ({"blocks.0.att.key.disha": ones}, "blocks.0.att.key.disha, so it is not plain LoRA"),
        ({"blocks.0.att.extra": ones}, "no place for blocks.0.att.extra"),
        ({"head.lora_A": ones}, "no place for head.lora_A"),
        ({"blocks.0.att.key.init_lora_A": ones}, "PiSSA's starting factors"),
        ({"blocks.0.att.key.lora_A.weight": ones}, "the same tensor"),
        ({"blocks.0.att.key.lora_B": ones}, r"blocks.0.att.key.lora_B.*\(3, 32\) and \(3, 32\)"),
        ({SMALL: factors[SMALL].T.copy()}, rf"{SMALL} has shape \(8, 32\)"),
        ({NORM: np.ones(32, np.int32)}, f"{NORM} holds int32"),
    ):
        with pytest.raises(rj.RWKVError, match=message):
            rj.load(checkpoint, lora={"path": write("bad.safetensors", factors | more), "alpha": 6})


def test_mistakes_in_the_options_are_named(tensors, write, checkpoint):
    path = write("a.pth", trained(tensors, 0))
    for options, message in (
        ({}, "does not state its alpha.*--lora FILE,alpha="),
        ({"blends": [{"pattern": "att", "alpha": 1}]}, "no blend's pattern matches.*blocks.0.ffn.key.lora_A"),
        ({"blends": [{"pattern": "weight", "alpha": 1}]}, f"no blend's pattern matches {SMALL}"),
        ({"blends": [{"pattern": "(", "alpha": 1}]}, "no regular expression"),
        ({"blends": {"pattern": "att"}}, "give a list"),
        ({"alpha": "6"}, "finite number"),
        ({"alpha": 6, "merged": True}, "no option 'merged'"),
        ({"alpha": 6, "pissa": path}, "has no alpha"),
        ({"pissa": path}, "are init_lora_A"),
        ({"path": checkpoint, "alpha": 6}, "no LoRA factors"),
    ):
        with pytest.raises(rj.RWKVError, match=message):
            rj.load(checkpoint, lora={"path": path} | options)
    with pytest.raises(rj.RWKVError, match="give a path"):
        rj.load(checkpoint, lora=[(path, 6)])
    with pytest.warns(UserWarning, match="alpha of 32 also matches vectors"):
        rj.load(checkpoint, lora={"path": path, "blends": [{"pattern": ".*", "alpha": 32}]})


def test_no_adapters_change_nothing(checkpoint, model):
    assert jax.tree.structure(rj.load_model(checkpoint, dtype="float32", lora=[])) == jax.tree.structure(
        model
    )
