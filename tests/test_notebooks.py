"""The notebooks run from top to bottom in a real kernel, and what they conclude still holds."""

import gc
import os
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
CONCLUSIONS = {
    "1-tour": """
assert scores.perplexity[0] < scores.perplexity[1] and choices.logprob.argmax() == 0
assert np.abs(logits - expected).max() < 1e-4 * np.abs(expected).max()
assert jax.__version_info__ < (0, 12, 1) or np.linalg.norm(y - exact) < 1e-2 * np.linalg.norm(exact)
""",
    "2-snapshots": """
assert restored.id == docs["Austen"].id
assert list(table.idxmax(axis=1)) == list(table.index)
""",
    "3-batch-scoring": """
assert corpus.kept[corpus.kind == "prose"].all() and not corpus.kept[corpus.kind == "shuffled"].any()
assert (written.perplexity / corpus.perplexity - 1).abs().max() < 1e-4
""",
    "4-inside": """
assert (layer, head) == (4, 1) and max(swapped, key=swapped.get) == "layers.4.state"
assert gains[0] > gains[-1] > 0
""",
    "5-functional-core": """
assert all(history[-1] < history[0] / 2 for history in (state_history, lora_history))
""",
    "6-ablation": """
assert recalled["baseline"] > 0.9 and recalled["no recurrence"] < 0.5
""",
    "7-rewards": """
assert all(means[-1] > means[0] + 0.5 for means in history.values())
""",
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs(path, tmp_path, tmp_path_factory, monkeypatch, request):
    if path.stem == "5-functional-core":
        request.getfixturevalue("optimised")
    # The notebooks compile much the same programs, so they share them, across workers too.
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "notebook-programs"
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", os.environ.get("JAX_COMPILATION_CACHE_DIR", str(shared)))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    notebook = nbformat.read(path, 4)
    # Like this process, the kernel seldom looks for cycles.
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"import gc; gc.set_threshold{gc.get_threshold()}"))
    notebook.cells.append(nbformat.v4.new_code_cell(CONCLUSIONS[path.stem]))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    # IPython shows a display that failed as an output, and carries on.
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [output for output in outputs if output.output_type == "error"] == []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_committed_with_small_outputs(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert sum(cell.source.count('"demo"') for cell in cells) == 1
    assert path.stat().st_size < 200_000
