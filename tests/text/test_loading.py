import subprocess
import sys

import pytest

from rwkv_jax.errors import TokenizerError
from rwkv_jax.text import default_tokenizer_name, deserialize_tokenizer, open_tokenizer
from tests.hub_mock import hub_fixture  # noqa: F401


def test_the_vocabulary_size_picks_a_default():
    neox = "EleutherAI/gpt-neox-20b"
    names = [default_tokenizer_name(size) for size in [65536, 256, 50277, 50304, 12]]
    assert names == ["world", "bytes", neox, neox, None]


def test_a_folder_gives_its_best_tokenizer(tmp_path, bpe_file, train_sentencepiece, write_vocabulary):
    for path in [bpe_file, train_sentencepiece(), write_vocabulary()]:
        assert open_tokenizer(tmp_path).name == path.name
        path.unlink()
    with pytest.raises(TokenizerError, match="holds no tokenizer"):
        open_tokenizer(tmp_path)


def test_a_repo_gives_its_tokenizer_and_its_name(hub, bpe_file):
    name = default_tokenizer_name(50277)
    hub.add(name, {"tokenizer.json": bpe_file.read_bytes(), "vocab.json": b"{}", "model.safetensors": b""})
    tokenizer = open_tokenizer(name)
    assert (tokenizer.name, tokenizer.encode("the")) == (name, [258])
    with pytest.raises(TokenizerError, match="has no file"):
        open_tokenizer(f"{name}:absent.json")


def test_an_unknown_name_lists_the_built_in_ones():
    with pytest.raises(TokenizerError, match="one of: world, bytes"):
        open_tokenizer("wrold")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "no token for the byte"),
        ("a.txt", b"\xff\xfe1", "UTF-8"),
        ("a.json", b'{"1": ', "Cannot read"),
        ("a.json", b"[]", "JSON list"),
        ("a.json", b'{"model": {"type": "Other"}}', "not a usable tokenizer.json"),
        ("a.model", b"", "not a sentencepiece model"),
        ("a.model", b"some text", "not a sentencepiece model"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TokenizerError, match=cause) as caught:
        open_tokenizer(tmp_path / name)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"name": "a/b"}', '{"name": "world", "new": 1}', '{"name": "a", "sentencepiece": "a"}'],
)
def test_a_bad_saved_tokenizer_is_refused(text):
    with pytest.raises(TokenizerError, match="saved tokenizer"):
        deserialize_tokenizer(text)


def test_importing_loads_no_heavy_library(pytestconfig):
    code = "import sys, rwkv_jax.text; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=pytestconfig.rootpath)
    assert not {"jax", "tokenizers", "sentencepiece", "huggingface_hub"} & set(modules.split())
