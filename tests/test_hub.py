from pathlib import Path

import pytest
from huggingface_hub import constants

from rwkv_jax.errors import DataError
from rwkv_jax.hub import Reference, Wanted, find_file, parse_reference
from tests.hub_mock import hub_fixture  # noqa: F401

NOTE = Wanted("note", DataError, (("*.txt",), ("*.md",)), ("memo",))


@pytest.fixture(autouse=True)
def isolated(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a/b-1.5", Reference("a/b-1.5")),
        ("a/b:sub/c 1%.pth", Reference("a/b", "sub/c 1%.pth")),
        ("a/b@refs/pr/1", Reference("a/b", None, "refs/pr/1")),
        ("a/b:c.pth@v1", Reference("a/b", "c.pth", "v1")),
        *[(text, None) for text in ["a", "a/b.pth", "./b", "../b", "/a/b", "~/b", "a/b/c", "a/b/", "a/b:"]],
    ],
)
def test_references_are_told_from_paths(text, expected):
    assert parse_reference(text) == expected


def test_a_file_is_downloaded_once(hub):
    hub.add("a/b", {"sub/50% c.txt": b"one", "d.txt": b"two"})
    for _ in range(2):
        assert find_file("a/b:sub/50% c.txt", NOTE).read_bytes() == b"one"
    assert [method for method, _ in hub.requests].count("GET") == 1


def test_the_best_kind_of_file_is_chosen_at_the_revision_named(hub):
    hub.add("a/b", {"c.txt": b"new", "README.md": b""})
    commit = hub.add("a/b", {"old.md": b"old"}, revision="refs/pr/1")
    assert find_file("a/b", NOTE).read_bytes() == b"new"
    for source in ["a/b@refs/pr/1", f"a/b@{commit}", "a/b:old.md@refs/pr/1"]:
        assert find_file(source, NOTE).read_bytes() == b"old"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a/b", r"several notes. Name one as a/b:filename:\n  c.txt\n  d.txt"),
        ("a/empty", r"holds no note \(\*.txt, \*.md\)"),
        ("a/b:e.txt", "has no file 'e.txt'"),
        ("a/b@v9", "has no revision 'v9'"),
        ("a/b:c.txt@v9", "has no revision 'v9'"),
        ("a/absent", "neither a path nor a repo"),
        ("a/absent:c.txt", "neither a path nor a repo"),
        ("a/gated:c.txt", "is gated"),
        ("a/b--c", "valid repo name"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, source, message):
    hub.add("a/b", {"d.txt": b"", "c.txt": b""})
    hub.add("a/empty", {"config.json": b"{}"})
    hub.gated.add("a/gated")
    with pytest.raises(DataError, match=message):
        find_file(source, NOTE)


@pytest.mark.parametrize("outage", ["offline mode", "server down"])
def test_the_cache_serves_without_the_hub(hub, monkeypatch, outage):
    hub.add("a/b", {"c.txt": b"new"})
    hub.add("a/b", {"old.txt": b"old"}, revision="v1")
    paths = {source: find_file(source, NOTE) for source in ["a/b", "a/b:c.txt", "a/b@v1"]}
    hub.down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline mode")
    assert {source: find_file(source, NOTE) for source in paths} == paths


@pytest.mark.parametrize("source", ["a/b", "a/b:c.txt"])
def test_offline_with_an_empty_cache_is_an_error(monkeypatch, source):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DataError, match="the cache has no copy"):
        find_file(source, NOTE)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        *[(path, "does not exist") for path in ["c.txt", "a/c.txt", "./a/b", "here/b", Path("a/b")]],
        ("memmo", "No note is called 'memmo'.*one of: memo"),
        ("", "Expected one note's name"),
        (None, "Expected one note's name"),
    ],
)
def test_local_mistakes_make_no_request(hub, source, message):
    Path("here").mkdir()
    with pytest.raises(DataError, match=message):
        find_file(source, NOTE)
    assert hub.requests == []
