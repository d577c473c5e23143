"""Flax layers built on jbs's operations. They need the `flax` extra."""

from jbs.nn.attention import attention_fn
from jbs.nn.embedding import EmbeddingBag
from jbs.nn.layout_variable import LayoutVariable
from jbs.nn.linear import SparseLinear
from jbs.nn.moe import MoE

__all__ = ["EmbeddingBag", "LayoutVariable", "MoE", "SparseLinear", "attention_fn"]
