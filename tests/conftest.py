import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

DATA = Path(os.environ.get("RWKV_JAX_DATA", Path(__file__).parents[2] / "shared" / "data")).absolute()


@pytest.fixture(scope="session")
def data():
    """The folder of reference checkpoints and text, which is kept outside the repository."""
    if not DATA.is_dir():
        if os.environ.get("RWKV_JAX_REQUIRE_DATA"):
            pytest.fail("The reference data is required, but ../shared/data is absent.")
        pytest.skip("needs the reference data in ../shared/data")
    return DATA
