"""The parts that models are made of, for changing one or writing a new architecture."""

from rwkv_jax.model.architectures import register_architecture
from rwkv_jax.model.block import Block
from rwkv_jax.model.layers import Norm, blend, token_shift, weight_of
from rwkv_jax.model.model import stock_block
from rwkv_jax.model.projections import Dense, LowRank
from rwkv_jax.model.recurrence import recur
from rwkv_jax.model.rwkv7 import BlockState, ChannelMix, TimeMix

__all__ = [
    "Block", "BlockState", "ChannelMix", "Dense", "LowRank", "Norm", "TimeMix", "blend", "recur",
    "register_architecture", "stock_block", "token_shift", "weight_of",
]  # fmt: skip
