"""Small files as their publishers lay them out: names, vocabularies and chat templates."""

import json

import numpy as np
import pytest
from gguf.vocab import bytes_to_unicode

import rwkv_jax as rj
from rwkv_jax.checkpoints.convert import convert
from rwkv_jax.checkpoints.sources import open_source
from rwkv_jax.text import open_tokenizer
from rwkv_jax.text.matching import world_vocabulary
from tests import oracle
from tests.checkpoints import layout_writers
from tests.checkpoints.layout_writers import assert_same, read_all, save, write_folder, write_gguf
from tests.checkpoints.pth_writer import write_pth
from tests.hub_mock import hub_fixture  # noqa: F401

VOCABULARY = "rwkv_vocab_v20230424.txt"
TOKENS = [bytes([byte]) for byte in range(256)] + [b"<|note|>", b"it's \\ \"\xff\n", "é ".encode()]
TEXT = "<|note|>é a"


def in_folder(tensors, layout="official_folder"):
    rename = getattr(layout_writers, f"{layout}_name")
    return {rename(name): x.squeeze() if layout == "linear_attn" else x for name, x in tensors.items()}


def spelt(tokens):
    """In GPT-2's byte-level signs, by llama.cpp's table of them."""
    signs = bytes_to_unicode()
    return {"".join(signs[byte] for byte in token): id_ for id_, token in enumerate(tokens, 1)}


def wordpiece(tokens, size):
    fillers = {f"\ue000{id_}\ue001": id_ for id_ in range(len(tokens) + 1, size)}
    return {
        "added_tokens": [{"id": 0, "content": "<|endoftext|>", "special": True}],
        "normalizer": None,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        "decoder": {"type": "ByteLevel"},
        "model": {
            "type": "WordPiece",
            "unk_token": "<|endoftext|>",
            "continuing_subword_prefix": "",
            "max_input_chars_per_word": 2**31 - 1,
            "vocab": {"<|endoftext|>": 0} | spelt(tokens) | fillers,
        },
    }


def assert_is_own(tokenizer):
    assert [tokenizer.token_bytes(id_) for id_ in range(262)] == [b"", *TOKENS, b"", b""]
    assert tokenizer.encode(TEXT) == [257, 259, 98]


@pytest.fixture(scope="module")
def wider():
    return oracle.random_tensors(vocab=262)


@pytest.fixture(scope="module")
def world_sized():
    return oracle.random_tensors(layers=1, heads=1, size=8, vocab=65536)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "_forward_module.model.", "module._orig_mod."])
def test_a_trainers_prefix_is_no_part_of_a_name(tensors, tmp_path, prefix):
    write_pth(tmp_path / "m.pth", {prefix + name: x for name, x in tensors.items()})
    assert_same(read_all(open_source(tmp_path / "m.pth")), tensors)


@pytest.mark.parametrize("layout", ["model_blocks", "linear_attn"])
def test_transformers_rwkvs_folders_open(wider, tmp_path, layout):
    config = {"model_type": "rwkv", "num_hidden_layers": 2, "group_norm_epsilon": 64e-5}
    folder = write_folder(tmp_path / "m", in_folder(wider, layout), config, shards=2)
    trie = {"type": "RwkvTrie", "vocab": {"<|endoftext|>": 0} | spelt(TOKENS)}
    (folder / "tokenizer.json").write_text(json.dumps({"pre_tokenizer": None, "model": trie}))
    assert_same(read_all(open_source(folder)), wider)
    assert_is_own(rj.load(folder).tokenizer)
    for key, value in {"group_norm_epsilon": 1e-5, "embedding_layer_norm_fused": True}.items():
        (folder / "config.json").write_text(json.dumps(config | {key: value}))
        with pytest.raises(rj.RWKVError, match=key):
            rj.load(folder)


def test_an_official_folder_has_the_world_tokenizer_and_the_g1_template(world_sized, hub, tmp_path):
    world, folder = open_tokenizer("world"), write_folder(tmp_path / "m", in_folder(world_sized), {})
    tokens = [world.token_bytes(id_) for id_ in range(1, 65530)]
    (folder / "tokenizer.json").write_text(json.dumps(wordpiece(tokens, 65536)))
    hub.add("RWKV/RWKV7-1.5B-20260805", {file.name: file.read_bytes() for file in folder.iterdir()})
    lm = rj.load("RWKV/RWKV7-1.5B-20260805")
    assert lm.tokenizer is world
    assert lm.template.name == "g1"


def test_a_tokenizer_json_keeps_its_own_tokens(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(wordpiece(TOKENS, 262)))
    assert_is_own(open_tokenizer(tmp_path))


def test_a_token_that_was_added_to_a_repos_vocabulary_is_used(world_sized, hub, tmp_path):
    vocabulary = world_vocabulary().read_bytes().rstrip() + b"\n65530 '<|note|>' 8\n"
    weights = save(in_folder(world_sized), tmp_path / "model.safetensors").read_bytes()
    hub.add("a/b", {"model.safetensors": weights, "config.json": b"{}", VOCABULARY: vocabulary})
    assert rj.load("a/b").tokenizer.token_bytes(65530) == b"<|note|>"


def test_a_vocabulary_beside_a_pth_is_used_if_it_fits(wider, tensors, world_sized, tmp_path):
    lines = (f"{id_} {token!r} {len(token)}\n" for id_, token in enumerate(TOKENS, 1))
    (tmp_path / VOCABULARY).write_text("".join(lines))
    for name, each in {"own": wider, "bytes": tensors, "world": world_sized}.items():
        write_pth(tmp_path / f"{name}.pth", each)
    assert_is_own(rj.load(tmp_path / "own.pth").tokenizer)
    assert [rj.load(tmp_path / f"{name}.pth").tokenizer.name for name in ("bytes", "world")] == [
        "bytes",
        "world",
    ]


def test_a_gguf_has_its_own_vocabulary_and_name(data, tmp_path):
    tensors = layout_writers.stored(data / "models/v6-random.pth")
    tensors |= {name: np.resize(tensors[name], (262, 48)) for name in ("emb.weight", "head.weight")}
    header = {
        "{}.wkv.head_size": 16,
        "general.name": "RWKV7 1.5B 20260805",
        "tokenizer.ggml.model": "rwkv",
        "tokenizer.ggml.tokens": ["<s>", *(repr(token)[2:-1] for token in TOKENS), "[PAD260]", "[PAD261]"],
        "tokenizer.ggml.token_type": [3, *[1] * len(TOKENS), 5, 5],
    }
    tensors = layout_writers.gguf_rwkv6_tensors(tensors)
    lm = rj.load(write_gguf(tmp_path / "m.gguf", tensors, header))
    assert_is_own(lm.tokenizer)
    assert lm.template.name == "g1"
    other = write_gguf(tmp_path / "other.gguf", tensors, header | {"tokenizer.ggml.model": "llama"})
    with pytest.raises(rj.RWKVError, match="of the kind 'llama'"):
        rj.load(other)
    assert rj.load(other, tokenizer="bytes").tokenizer.name == "bytes"


@pytest.mark.parametrize(
    ("folder", "files", "template"),
    [
        ("m", {}, "world"),
        ("rwkv7-0.4B-g1", {}, "g1"),
        ("RWKV7-1.5B-20260805", {}, "g1"),
        ("m", {"config.json": '{"_name_or_path": "fla-hub/rwkv7-1.5B-g1"}'}, "g1"),
        ("m", {"chat_template.jinja": "{{ 'Assistant: <think' }}"}, "g1"),
        ("m", {"tokenizer_config.json": '{"chat_template": "Assistant: <think></think"}'}, "g1"),
        ("RWKV7-0.1B-20241210", {"chat_template.jinja": "{{ 'Assistant: <think' }}"}, "world"),
        ("g1-trials", {"config.json": '{"_name_or_path": "fla-hub/rwkv7-1.5B-world"}'}, "world"),
    ],
)
def test_the_template_follows_all_that_a_folder_says(tensors, tmp_path, folder, files, template):
    folder = write_folder(tmp_path / folder, in_folder(tensors), {"model_type": "rwkv7"})
    for name, text in files.items():
        (folder / name).write_text(text)
    assert rj.load(folder).template.name == template
    assert rj.load(folder, template="raven").template.name == "raven"


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_folders_own_template_comes_first_and_is_kept(tensors, tmp_path, file):
    source = "{% for m in messages %}[{{ m.content }}]{% endfor %}?"
    folder = write_folder(tmp_path / "rwkv7-g1", in_folder(tensors), {"model_type": "rwkv7"})
    (folder / file).write_text(source if file.endswith("jinja") else json.dumps({"chat_template": source}))
    rj.load(folder).save(tmp_path / "saved")
    for path in (folder, tmp_path / "saved", convert(folder, tmp_path / "converted")):
        assert rj.load(path).template.render([{"role": "user", "content": "Hi"}]) == "[Hi]?"


def test_a_mirrors_bare_404_for_one_file_does_not_lose_the_template(tensors, hub, tmp_path, monkeypatch):
    folder = write_folder(tmp_path / "m", in_folder(tensors), {"model_type": "rwkv7"})
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    hub.add("some/model", {file.name: file.read_bytes() for file in folder.iterdir()})
    answer = hub.answer
    monkeypatch.setattr(
        hub, "answer", lambda path: (404, {}, b"") if answer(path)[0] == 404 else answer(path)
    )
    assert rj.load("some/model").template.name == "own"


def test_a_model_does_not_open_without_a_file_that_failed_to_come(tensors, hub, tmp_path, monkeypatch):
    folder = write_folder(tmp_path / "m", in_folder(tensors), {"model_type": "rwkv7"})
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    hub.add("some/model", {file.name: file.read_bytes() for file in folder.iterdir()})
    answer = hub.answer
    monkeypatch.setattr(hub, "answer", lambda path: (403, {}, b"") if "jinja" in path else answer(path))
    for _ in range(2):  # The weights are downloaded by the second time.
        with pytest.raises(rj.RWKVError, match=r"Cannot fetch chat_template\.jinja"):
            rj.load("some/model")
    with monkeypatch.context() as offline, pytest.raises(rj.RWKVError):
        offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        rj.load("some/model")
    monkeypatch.setattr(hub, "answer", answer)
    assert rj.load("some/model").template.name == "own"


def test_converting_and_saving_keep_the_template_and_the_tokenizer(wider, tmp_path):
    write_pth(source := tmp_path / "rwkv7-g1d-0.1b.pth", wider)
    (tokenizer := tmp_path / "own.json").write_text(json.dumps(wordpiece(TOKENS, 262)))
    (lm := rj.load(source, tokenizer=tokenizer)).save(tmp_path / "saved")
    copies = [tmp_path / "saved"]
    for name, options in {"plain": {}, "small": {"quantize": "int8"}, "fla": {"layout": "fla"}}.items():
        copies.append(convert(source, tmp_path / name, tokenizer=tokenizer, **options))
    for path, copy in zip(copies, map(rj.load, copies), strict=True):
        # With heads of 16, fla's layout holds rescaled weights.
        assert (copy.template.name, copy.fingerprint == lm.fingerprint) == ("g1", path.parent.name != "fla")
        assert_is_own(copy.tokenizer)
    with pytest.raises(rj.RWKVError, match=r"cannot hold the tokenizer own\.json or the chat template g1"):
        lm.save(tmp_path / "m.pth")
    with pytest.warns(UserWarning, match="cannot hold the chat template g1"):
        convert(source, tmp_path / "m.pth")
    with pytest.warns(UserWarning, match="no tokenizer"):
        rj.save_model(lm.model, tmp_path / "bare")
