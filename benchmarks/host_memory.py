"""Peak host memory when loading a large model.

    python benchmarks/host_memory.py [--config configs/rwkv7-1.5b.toml]

Run it from a clone, on Linux. It writes a `.pth` of that shape to the temporary folder.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import rwkv_jax as rj
from rwkv_jax.checkpoints.names import official_name
from rwkv_jax.model.model import count_weights, named_weights, outline

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
from tests.checkpoints.pth_writer import write_pth  # noqa: E402

REPORT = "import atexit, sys; atexit.register(lambda: print(open('/proc/self/status').read()));"


def peak_gb(code: str, *arguments: object) -> float:
    command = [sys.executable, "-c", REPORT + code, *map(str, arguments)]
    status = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return round(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e9, 3)


def write_model(path: Path, config: rj.Config) -> int:
    model, random = outline(config, np.dtype("float32")), np.random.default_rng(0)
    shapes = ((official_name(name), weight.shape) for name, weight in named_weights(model).items())
    write_pth(
        path, ((name, random.random(shape, np.float32).astype(ml_dtypes.bfloat16)) for name, shape in shapes)
    )
    return count_weights(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", type=Path, default=ROOT / "configs/rwkv7-1.5b.toml")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.pth")
        weights = write_model(model, rj.Config.from_toml(arguments.config))
        for dtype, size in (("bfloat16", 2), ("float32", 4)):
            peak = peak_gb(
                "import rwkv_jax; rwkv_jax.load_model(sys.argv[1], dtype=sys.argv[2])", model, dtype
            )
            print(json.dumps({"dtype": dtype, "weights_gb": round(weights * size / 1e9, 2), "peak_gb": peak}))


if __name__ == "__main__":
    main()
