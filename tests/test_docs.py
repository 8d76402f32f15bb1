"""The manual's examples run, with a small model standing in for the released one on a mock hub."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import rwkv_jax as rj
from tests import oracle
from tests.checkpoints.pth_writer import write_pth
from tests.checks import import_onnxruntime
from tests.hub_mock import hub_fixture  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_FENCE = re.compile(r"(?:`([\w.]+)`:\n\n)?```(\w*)\n(.*?)```", re.DOTALL)


def blocks(page, language):
    return [code for _, kind, code in _FENCE.findall(page.read_text(encoding="utf-8")) if kind == language]


def commands(code):
    # Benchmarks at full size need a GPU; the tests of the command line run them small.
    return list(map(shlex.split, re.findall(r"(?:^|/)rwkv-jax ((?!bench).*)", code, re.MULTILINE)))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") or commands("".join(blocks(page, "sh")))],
    ids=lambda page: page.name,
)
def test_examples_run(page, hub, invoke):
    """From top to bottom. A guide's examples share their names, and any other example stands alone."""
    for folder in ("examples", "configs"):
        shutil.copytree(ROOT / folder, folder)
    text, names = page.read_text(encoding="utf-8"), {}
    if is_released := "rwkv7-world-0.1b" in text:
        write_pth(Path("small.pth"), oracle.random_tensors(vocab=65536))
        repo, filename = rj.list_models()["rwkv7-world-0.1b"].split(":")
        hub.add(repo, {filename: Path("small.pth").read_bytes()})
    for file, language, code in _FENCE.findall(text):
        if language == "toml":
            Path(file).write_text(code, encoding="utf-8")
        elif language == "python":
            if "import onnxruntime" in code:
                import_onnxruntime()
            exec(compile(code, page.name, "exec"), names if page.parent.name == "guides" else {})
        elif language == "sh":
            for command in commands(code):
                invoke(*command, input="Hello\n")  # For the chat.
    assert bool(hub.requests) == is_released
