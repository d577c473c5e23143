"""Flax layers built on jbs's operations. They need the `flax` extra."""

from jbs.nn.attention import attention_fn
from jbs.nn.embedding import EmbeddingBag
from jbs.nn.layout_variable import LayoutVariable
from jbs.nn.linear import SparseLinear
from jbs.nn.moe import MoE
from jbs.nn.nsa import NativeSparseAttention

__all__ = ["EmbeddingBag", "LayoutVariable", "MoE", "NativeSparseAttention", "SparseLinear", "attention_fn"]
