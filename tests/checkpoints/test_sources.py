from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from rwkv_jax.checkpoints.containers import open_container
from rwkv_jax.checkpoints.sources import list_models, locate
from rwkv_jax.errors import CheckpointError
from tests.checkpoints.pth_writer import write_pth
from tests.hub_mock import hub_fixture  # noqa: F401


@pytest.fixture(autouse=True)
def isolated(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def create(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@pytest.mark.parametrize("name", ["model.pth", "demo", "rwkv7-world-0.1b", "owner/repo"])
def test_an_existing_path_wins(hub, name):
    create(name)
    assert locate(name) == locate(Path(name)) == Path(name)
    assert hub.requests == []


def test_a_folder_gives_its_one_checkpoint(tmp_path):
    create("m/model.safetensors", "m/._model.safetensors", "m/config.json", "m/optimizer.pt")
    assert locate("~/m") == tmp_path / "m/model.safetensors"


@pytest.mark.parametrize(
    "files",
    [
        ["model.safetensors", "config.json", "original.pth", "model.safetensors.index.json"],
        ["model.safetensors", "model.safetensors.index.json", "model-00001-of-00001.safetensors"],
        ["model.safetensors.index.json", "a.safetensors", "b.safetensors", "pytorch_model.bin.index.json"],
        ["pytorch_model.bin.index.json", "pytorch_model-1.bin", "pytorch_model-2.bin"],
        ["pytorch_model.bin", "training_args.bin", "config.json"],
        ["model.gguf", "imatrix.bin"],
        ["model-FP16.bin", "README.md"],
    ],
)
def test_a_folder_gives_the_best_of_its_files(files):
    create(*(f"m/{file}" for file in files))
    assert locate("m").name == files[0]


def test_a_folder_with_several_checkpoints_or_none_is_an_error():
    create("two/b.pth", "two/a.st", "none/config.json")
    with pytest.raises(CheckpointError, match=r"several checkpoints.*\n  a.st\n  b.pth"):
        locate("two")
    with pytest.raises(CheckpointError, match="holds no checkpoint"):
        locate("none")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("models/x.pth", "models/x.pth does not exist"),
        ("rwkv7-world-0.2b", "one of: demo, rwkv7-world-0.1b, .*rwkv7-g1j-13.3b"),
    ],
)
def test_mistakes_are_explained_without_the_hub(hub, source, message):
    with pytest.raises(CheckpointError, match=message):
        locate(source)
    assert hub.requests == []


def test_a_repo_gives_a_file_that_opens(hub):
    write_pth("w.pth", {"w": np.arange(3)})
    hub.add("owner/repo", {"w.pth": Path("w.pth").read_bytes(), "README.md": b""})
    assert open_container(locate("owner/repo")).tensors["w"].read().tolist() == [0, 1, 2]


def test_an_alias_fetches_its_own_file(hub):
    small, large = "RWKV-x070-Pile-168M-20241120-ctx4096.pth", "RWKV-x070-Pile-421M-20241127-ctx4096.pth"
    hub.add("BlinkDL/rwkv-7-pile", {small: b"small", large: b"large"})
    assert locate("rwkv7-pile-168m").read_bytes() == b"small"
    with pytest.raises(CheckpointError, match=f"{small}\n  {large}"):
        locate("BlinkDL/rwkv-7-pile")


def test_each_alias_names_its_files_series_and_size():
    list_models().clear()
    assert len(list_models()) == 20
    for alias, source in list_models().items():
        repo, filename = source.lower().replace("1b6", "1.6b").split(":")
        assert alias[:5] in repo.replace("-", "")
        assert alias[5:] + "-" in filename


G1 = "BlinkDL/rwkv7-g1"
OLD, NEW = (list_models()[alias].split(":")[1] for alias in ("rwkv7-g1j-2.9b", "rwkv7-g1l-2.9b"))


def test_an_alias_outlives_its_files_deletion_from_main(hub):
    beside = list_models()["rwkv7-g1j-13.3b"].split(":")[1]
    hub.add(G1, {OLD: b"old", beside: b"beside"}, revision="99deb1d2c7338c1abdc9b03c32d49dc2c17fb490")
    hub.add(G1, {NEW: b"new"})
    assert locate("rwkv7-g1j-13.3b").read_bytes() == b"beside"
    assert locate("rwkv7-g1j-2.9b").read_bytes() == b"old"
    assert locate("rwkv7-g1l-2.9b").read_bytes() == b"new"  # This hub has lost that one's commit.


@pytest.mark.filterwarnings("ignore:.*Using the downloaded copy")
@pytest.mark.parametrize("hub_is", ["up", "offline"])
def test_a_downloaded_model_opens_after_main_has_moved_on(hub, monkeypatch, hub_is):
    hub.add(G1, {OLD: b"old"})
    path = locate(f"{G1}:{OLD}")
    hub.add(G1, {NEW: b"new"})
    locate(f"{G1}:{NEW}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", hub_is == "offline")
    assert locate(f"{G1}:{OLD}") == path
    hub.requests.clear()
    assert locate("rwkv7-g1j-2.9b") == path
    assert hub.requests == []
    with pytest.raises(CheckpointError):  # Another commit's copy is not what was asked for.
        locate(f"{G1}:{OLD}@main")
