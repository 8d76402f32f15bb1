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
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    # Benchmarks at full size need a GPU; the tests of the command line run them small.
    found = re.findall(r"(?:^|/)rwkv-jax ((?!bench).*)", "".join(blocks(page, "sh")), re.MULTILINE)
    return [shlex.split(command) for command in found]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") or commands(p)], ids=lambda p: p.name
)
def test_examples_run(page, hub, invoke):
    for folder in ("examples", "configs"):
        shutil.copytree(ROOT / folder, folder)
    shutil.copy(ROOT / "LICENSE", "LICENSE")
    write_pth(Path("small.pth"), oracle.random_tensors(vocab=65536))
    repo, filename = rj.list_models()["rwkv7-world-0.1b"].split(":")
    hub.add(repo, {filename: Path("small.pth").read_bytes()})
    for code in blocks(page, "python"):
        if "import onnxruntime" in code:
            import_onnxruntime()
        exec(compile(code, page.name, "exec"), {})
    for command in commands(page):
        invoke(*command, input="Hello\n")  # For the chat.
    assert hub.requests or "rwkv7-world" not in page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    assert [link for link, _ in links if not (page.parent / link).exists()] == []
    sections = [(page.parent / link if link else page, anchor) for link, anchor in links if anchor]
    assert [(file.name, anchor) for file, anchor in sections if anchor not in anchors(file)] == []
