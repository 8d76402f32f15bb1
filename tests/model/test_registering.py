"""An architecture is one registration: a user's own, and RWKV-7a."""

import json

import jax
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.checkpoints.convert import convert
from rwkv_jax.model import architectures
from rwkv_jax.model.init import random_model
from tests import oracle, own_architecture
from tests.checkpoints.pth_writer import write_pth
from tests.checks import assert_equal, assert_identical, numbers, random_ids
from tests.model.test_variants import shuffled
from tests.snapshots.samples import FROZEN

SIZES = {"layers": 3, "width": 16, "head_size": 8, "vocab_size": 256}


@pytest.fixture(scope="module")
def own():
    own_architecture.register()
    config = rj.Config(architecture="gated-mean", **SIZES)
    return rj.LanguageModel(random_model(config, jax.random.key(0), dtype="float32"))


@pytest.fixture(scope="module", params=["gated-mean", "rwkv7a"])
def pair(request, own, tensors, tmp_path_factory):
    """A model, and an independent function from ids to its logits."""
    if request.param == "gated-mean":
        return own, lambda ids: own_architecture.logits(own.model, ids)
    write_pth(path := tmp_path_factory.mktemp("7a") / "m.pth", deep := oracle.with_deep_embed(tensors))
    return rj.load(path, dtype="float32"), lambda ids: oracle.forward(deep, ids)[0]


def test_it_scores_generates_and_traces_as_its_equations_say(pair):
    lm, logits = pair

    def logprobs(ids):
        return jax.nn.log_softmax(logits([0, *ids[:-1]]))[np.arange(len(ids)), np.array(ids)]

    texts = random_ids([5, 21, 1])
    assert_equal(list(lm.score(texts).token_logprobs), list(map(logprobs, texts)))
    out = lm.generate(texts[0], max_tokens=4, temperature=0, end_ids=())
    assert_equal(out.logprobs, logprobs(texts[0] + out.tokens)[-4:])
    packed, starts = [texts[0] + texts[1]], np.arange(26)[None] == 5
    expected = np.concatenate([logits(texts[0]), logits(texts[1])])
    assert_equal(rj.forward(lm.model, packed, starts=starts)[0][0], expected)
    values, _ = rj.trace(lm.model, packed, last := f"layers.{len(lm.model.layers) - 1}.output", starts=starts)
    assert_equal(rj.logit_lens(lm.model, values[last])[0], expected)


def test_its_model_and_snapshots_come_back(pair, tmp_path):
    lm, _ = pair
    lm.save(tmp_path / "model")
    again = rj.load(convert(tmp_path / "model", tmp_path / "copy"), dtype="float32")
    assert (again.model.config, again.fingerprint) == (lm.model.config, lm.fingerprint)
    (snapshot := lm.read("One")).save(tmp_path / "one")
    store = rj.SnapshotStore(tmp_path / "store")
    store["one"] = stored = rj.Snapshot.load(tmp_path / "one")
    for after in (stored, store["one"]):
        assert_identical(numbers(again.read(" two", after=after)), numbers(lm.read(" two", after=snapshot)))
    assert not rj.compare(stored, stored).distance.any()
    with pytest.raises(rj.RWKVError, match="cannot hold"):
        convert(tmp_path / "model", tmp_path / "m.st")


def test_without_its_registration_a_file_is_refused_by_name(own, tmp_path, monkeypatch):
    own.save(tmp_path)
    monkeypatch.delitem(architectures._table, "gated-mean")
    with pytest.raises(
        rj.RWKVError, match=r"architecture 'gated-mean', with class GatedMean at layers\.0\.att"
    ):
        rj.load(tmp_path)
    rj.blocks.register_architecture("gated-mean", lambda config, index: rj.blocks.stock_block(config, index))
    with pytest.raises(rj.RWKVError, match="it has class GatedMean"):
        rj.load(tmp_path)


def test_a_released_architecture_and_its_snapshot_open(own):
    lm = rj.load(FROZEN / "registered-v3.safetensors", dtype="float32")
    after = lm.restore(FROZEN / "snapshot-v1-own", force=True)
    assert_equal(lm.read([3], after=after).logits, own_architecture.logits(lm.model, [0, 1, 2, 3])[-1])


def test_wrong_registrations_are_named():
    for name, options, message in (("rwkv7", {}, "library's own"), ("x", {"base": "gpt"}, "no base 'gpt'")):
        with pytest.raises(rj.RWKVError, match=message):
            rj.blocks.register_architecture(name, lambda *_: None, **options)
    with pytest.raises(rj.RWKVError, match=r"no architecture 'x'.*register your own"):
        rj.Config(architecture="x", **SIZES)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "in.jsonl").write_text(f"{json.dumps({'text': 'The cat sat on the mat. ' * 4})}\n" * 4)
    return {
        "output": tmp_path / "run",
        "data": {"train": tmp_path / "in.jsonl", "context": 8},
        "train": {"steps": 20, "batch_size": 4, "remat": False},
        "optimizer": {"learning_rate": 0.02, "warmup_steps": 0},
    }


def test_it_trains_from_a_config(own, run):
    trained = rj.train(run | {"model": {"architecture": "gated-mean", **SIZES, "layers": 1}})
    lm = rj.load(trained.path)
    assert isinstance(lm.model.layers[0].att, own_architecture.GatedMean)
    assert trained.loss < 2 and np.asarray(lm.model.layers[0].att.output.weight).any()


def test_a_model_in_memory_trains_and_is_left_as_it_was(lm, run):
    variant = shuffled(lm.model.replace(layers=lm.model.layers[:1]))
    before = jax.tree.map(np.array, variant)
    trained = rj.train(run, model=rj.LanguageModel(variant, template="g1"))
    assert_identical(variant, before)
    again = rj.load(trained.path, like=variant)
    assert trained.loss < 3 and again.template.name == "g1"
    assert_identical(again.model.layers[0].ffn.order, variant.layers[0].ffn.order)
    with pytest.raises(rj.RWKVError, match="source's weights"):
        rj.train(run, model=lm.model)
    with pytest.raises(rj.RWKVError, match="not both"):
        rj.train(run | {"model": SIZES}, model=variant)
