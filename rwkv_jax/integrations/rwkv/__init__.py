"""The interface of the `rwkv` package, so that its scripts run once their imports are changed."""

from rwkv_jax.integrations.rwkv.model import RWKV
from rwkv_jax.integrations.rwkv.utils import PIPELINE, PIPELINE_ARGS

__all__ = ["PIPELINE", "PIPELINE_ARGS", "RWKV"]
