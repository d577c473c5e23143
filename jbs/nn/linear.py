"""A linear layer with a block-sparse weight."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax.lax import PrecisionLike
from jax.nn import initializers
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jbs.base import checks, sharding
from jbs.nn.layout_variable import LayoutVariable
from jbs.ops.convert.api import to_sparse
from jbs.ops.matmul.api import linear, matmul
from jbs.ops.rearrange.api import relayout
from jbs.sparse import padding
from jbs.sparse.array import BlockSparse, checked_layout
from jbs.sparse.layout import Layout

_LECUN = initializers.lecun_normal()


class SparseLinear(nnx.Module):
    """`nnx.Linear` with only the blocks of `layout` in its weight.

    Args:
        in_features: The size of the input's last axis.
        out_features: That of the output's.
        layout: Of shape `(in_features, out_features)`, with no batch axes. Its capacity is the layer's for good.
        use_bias: Whether to add a dense bias.
        dtype: Of the computation. By default, that of the input and the parameters together.
        param_dtype: Of the parameters.
        precision: For float32, as in `jnp.matmul`.
        kernel_init: It is asked for a matrix as tall as the stored part of an average column, so that an initialiser
            which scales by fan-in gives the output the variance of a dense layer's. By default, LeCun normal.
        bias_init: For the bias.
        rngs: Its `params` stream is used.
        kernel_metadata: For the Param, such as its sharding. Sharded blocks are gathered for each call.
        bias_metadata: Likewise.

    Attributes:
        kernel: A Param of `[capacity, bm, bn]` blocks.
        layout: A `LayoutVariable`. A new pattern in it does not recompile.
        bias: A Param, `[out_features]`, or None.

    Example:
        >>> layer = jbs.nn.SparseLinear(64, 64, jbs.layouts.banded((64, 64), 16, 1, 0), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((5, 64))).shape, layer.kernel.shape
        ((5, 64), (7, 16, 16))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        layout: Layout,
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = _LECUN,
        bias_init: Initializer = initializers.zeros,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.in_features = checks.count("in_features", in_features)
        self.out_features = checks.count("out_features", out_features)
        self.use_bias, self.dtype, self.param_dtype, self.precision = use_bias, dtype, param_dtype, precision
        self._check_fit(layout)
        self.kernel = nnx.Param(_blocks(kernel_init, rngs.params(), layout, param_dtype), **(kernel_metadata or {}))
        self.layout = LayoutVariable.of(layout)
        self.bias: nnx.Param[jax.Array] | None = nnx.data(None)
        if use_bias:
            self.bias = nnx.Param(bias_init(rngs.params(), (out_features,), param_dtype), **(bias_metadata or {}))

    def _check_fit(self, layout: Any) -> None:
        shape = (self.in_features, self.out_features)
        if checked_layout("layout", layout).shape != shape or layout.batch_shape:
            raise ValueError(f"layout must be one matrix of shape (in_features, out_features), {shape}, got {layout}")

    @property
    def weight(self) -> BlockSparse:
        """The `[in_features, out_features]` matrix."""
        return BlockSparse(self.kernel[...], self.layout.pattern)

    def __call__(self, inputs: ArrayLike) -> jax.Array:
        """From `[..., in_features]` to `[..., out_features]`."""
        x, bias = checks.features("inputs", inputs, self.in_features), None if self.bias is None else self.bias[...]
        x, blocks, bias = promote_dtype((x, self.kernel[...], bias), dtype=self.dtype)
        weight = BlockSparse(sharding.gathered(blocks), self.layout.pattern)
        if bias is None:
            return matmul(x, weight, precision=self.precision)
        return linear(x, weight, sharding.gathered(bias), self.precision)

    def relayout(self, layout: Layout, *companions: nnx.Variable) -> None:
        """Moves the layer to another pattern, in place. Blocks that stay keep their values, and new ones are zero.

        Args:
            layout: With the layer's block size, and no more blocks than its capacity. It may be traced.
            *companions: Variables shaped like `kernel` that move with it, such as Adam's two moments.
        """
        self._check_fit(layout)
        old, new = self.layout.pattern, self.layout.fitted(layout)
        for variable in companions:
            if not isinstance(variable, nnx.Variable) or jnp.shape(variable.get_value()) != self.kernel.shape:
                raise ValueError(f"each companion must be a Variable of shape {self.kernel.shape}, got {variable!r}")
        variables = self.kernel, *companions
        moved = [_moved(variable[...], old, new) for variable in variables]
        for variable, blocks in zip(variables, moved, strict=True):
            variable.set_value(blocks)
        self.layout.set_value(new)


def _moved(blocks: jax.Array, old: Layout, new: Layout) -> jax.Array:
    moved = relayout(BlockSparse(sharding.gathered(blocks), old), new).blocks
    return jax.reshard(moved, jax.typeof(blocks).sharding) if sharding.explicit_mesh(blocks) else moved


def _blocks(initializer: Initializer, key: jax.Array, layout: Layout, dtype: DTypeLike) -> jax.Array:
    """Cuts them from a matrix of about their own size. For a full layout that is the dense weight."""
    (bm, bn), (rows, columns), capacity = layout.block, layout.shape, layout.capacity
    stored = capacity if checks.is_traced(layout) else int(layout.nnz)
    if stored == 0:
        return jnp.zeros((capacity, bm, bn), dtype)
    share = stored / math.prod(layout.grid)
    if share == 1:
        return to_sparse(initializer(key, (rows, columns), dtype), layout).blocks
    height = max(round(min(share, 1) * rows), 1)
    values = initializer(key, (height, -(-capacity * bm * bn // height)), dtype)
    return padding.clean(values.ravel()[: capacity * bm * bn].reshape(capacity, bm, bn), layout)
