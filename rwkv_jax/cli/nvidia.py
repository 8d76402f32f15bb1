"""What keeps JAX from an NVIDIA GPU, for `rwkv-jax info`."""

import os
import re
import subprocess
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

_DRIVER_FILE = Path("/dev/nvidiactl")


class Extra(NamedTuple):
    name: str
    plugin: str
    driver: int  # The oldest that it runs on, by JAX's installation guide.
    capability: float


_EXTRAS = Extra("cuda", "jax-cuda13-plugin", 580, 7.5), Extra("cuda12", "jax-cuda12-plugin", 525, 5.2)


def unused_gpu() -> str | None:
    """For when JAX has found no GPU: the NVIDIA card that is here, if any, and what it needs."""
    if card := re.match(r"(.+), (\d+)[\d.]*, (\d+\.\d+)", _query_driver()):
        name, driver, capability = card[1], int(card[2]), float(card[3])
        fitting = [extra for extra in _EXTRAS if driver >= extra.driver and capability >= extra.capability]
        return f"{name}, with driver {driver}. {_remedy(fitting)}"
    return f"an NVIDIA GPU. {_remedy(list(_EXTRAS))}" if _DRIVER_FILE.exists() else None


def _remedy(fitting: list[Extra]) -> str:
    if not fitting:
        oldest = _EXTRAS[-1]
        return (
            f"JAX needs driver {oldest.driver} or newer, and compute capability {oldest.capability} or more"
        )
    installed = [extra for extra in _EXTRAS if any(distributions(name=extra.plugin))]
    if not set(installed) & set(fitting):
        removal = "".join(
            f"pip uninstall {x.plugin} {x.plugin.replace('plugin', 'pjrt')}, then " for x in installed
        )
        return f"It needs {removal}pip install '.[{fitting[0].name}]' in the clone"
    if (platforms := os.environ.get("JAX_PLATFORMS")) and not re.search("cuda|gpu", platforms):
        return f"JAX_PLATFORMS={platforms} leaves it out"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible} hides it"
    return "JAX could not start it, and `JAX_PLATFORMS=cuda python -c 'import jax; jax.devices()'` says why"


def _query_driver() -> str:
    command = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
