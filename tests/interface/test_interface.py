from pathlib import Path

import pytest

from tests.interface.listing import listing
from tests.interface.reference import reference

HERE = Path(__file__).parent
FILES = {HERE / "interface.txt": listing, HERE.parents[1] / "docs/api.md": reference}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_what_is_public_is_as_written(path):
    """If the change is meant, run `python -m tests.interface`, and read the difference."""
    assert FILES[path]().splitlines() == path.read_text(encoding="utf-8").splitlines()
