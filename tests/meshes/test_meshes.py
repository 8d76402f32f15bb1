"""JAX fixes its devices when it starts, and the other tests expect one, so these have their own process."""

import os
import subprocess
import sys
from pathlib import Path


def test_on_eight_devices():
    files = sorted(map(str, Path(__file__).parent.glob("on_eight_*.py")))
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert result.returncode == 0, result.stdout + result.stderr
