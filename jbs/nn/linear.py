"""A Flax linear layer whose weight is block-sparse, so that its forward pass is an SpMM."""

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
    """Like `nnx.Linear`, but its weight stores only the blocks of `layout`.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        layout: The weight's pattern, of shape `(in_features, out_features)` and with no batch axes. Its capacity fixes
            the most blocks that the layer can ever hold.
        use_bias: Whether to add a dense bias.
        dtype: The dtype of the computation. By default it is promoted from the input and the parameters.
        param_dtype: The dtype of the parameters.
        precision: The precision of float32 products, as in `jnp.matmul`.
        kernel_init: The weight's initialiser, by default LeCun normal. It is called with a fan-in equal to the average
            number of stored entries in a column. An initialiser that scales by fan-in therefore gives the output the
            same variance as in a dense layer.
        bias_init: The bias's initialiser.
        rngs: The random streams. Initialisation uses `params`.
        kernel_metadata: Metadata for the weight's Param, such as its sharding. Sharded blocks are gathered on each
            call.
        bias_metadata: Metadata for the bias's Param, which is gathered in the same way.

    Attributes:
        kernel: A Param of `[capacity, bm, bn]` blocks.
        layout: A `LayoutVariable`. Changing its pattern causes no recompilation.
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
        self.kernel = nnx.Param(
            _init_blocks(kernel_init, rngs.params(), layout, param_dtype), **(kernel_metadata or {})
        )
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
        """Maps `[..., in_features]` inputs to `[..., out_features]` outputs."""
        x, bias = checks.features("inputs", inputs, self.in_features), None if self.bias is None else self.bias[...]
        x, blocks, bias = promote_dtype((x, self.kernel[...], bias), dtype=self.dtype)
        weight = BlockSparse(sharding.gathered(blocks), self.layout.pattern)
        if bias is None:
            return matmul(x, weight, precision=self.precision)
        return linear(x, weight, sharding.gathered(bias), self.precision)

    def relayout(self, layout: Layout, *companions: nnx.Variable) -> None:
        """Moves the layer to another pattern, in place. Blocks that stay keep their values, and new ones are zero.

        Args:
            layout: The new pattern, which may be traced. It must have the layer's block size, and no more blocks than
                the layer's capacity.
            *companions: Variables shaped like `kernel` that move with it, such as Adam's two moments.
        """
        self._check_fit(layout)
        old, new = self.layout.pattern, self.layout.fitted(layout)
        for variable in companions:
            if not isinstance(variable, nnx.Variable) or jnp.shape(variable.get_value()) != self.kernel.shape:
                raise ValueError(f"each companion must be a Variable of shape {self.kernel.shape}, got {variable!r}")
        variables = self.kernel, *companions
        moved = [_relayout_blocks(variable[...], old, new) for variable in variables]
        for variable, blocks in zip(variables, moved, strict=True):
            variable.set_value(blocks)
        self.layout.set_value(new)


def _relayout_blocks(blocks: jax.Array, old: Layout, new: Layout) -> jax.Array:
    moved = relayout(BlockSparse(sharding.gathered(blocks), old), new).blocks
    return jax.reshard(moved, jax.typeof(blocks).sharding) if sharding.explicit_mesh(blocks) else moved


def _init_blocks(initializer: Initializer, key: jax.Array, layout: Layout, dtype: DTypeLike) -> jax.Array:
    """Initialises the blocks from a matrix with about as many entries as they have, and the sparse fan-in.

    For a full layout, that matrix is the dense weight itself.
    """
    (bm, bn), (rows, columns), capacity = layout.block, layout.shape, layout.capacity
    stored = capacity if checks.is_traced(layout) else int(layout.nnz)
    if stored == 0:
        return jnp.zeros((capacity, bm, bn), dtype)
    density = stored / math.prod(layout.grid)
    if density == 1:
        return to_sparse(initializer(key, (rows, columns), dtype), layout).blocks
    height = max(round(min(density, 1) * rows), 1)
    values = initializer(key, (height, -(-capacity * bm * bn // height)), dtype)
    return padding.clean(values.ravel()[: capacity * bm * bn].reshape(capacity, bm, bn), layout)
