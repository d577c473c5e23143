"""BlockSparse: the stored blocks of a matrix, with their layout."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.sparse.layout import Layout

_SLICED = -1


class Operators(NamedTuple):
    """The operations that BlockSparse's methods call. They import this module, so it cannot import them."""

    transpose: Callable[[BlockSparse], BlockSparse]
    matmul: Callable[[BlockSparse | ArrayLike, BlockSparse | ArrayLike], Any]
    map_stored: Callable[[BlockSparse, Callable[[jax.Array], jax.Array]], BlockSparse]
    on_union: Callable[[Callable[..., jax.Array], str, BlockSparse, BlockSparse], BlockSparse]
    multiply: Callable[[BlockSparse, BlockSparse], BlockSparse]
    scale: Callable[[Callable[..., jax.Array], str, BlockSparse, ArrayLike], BlockSparse]
    sum: Callable[[BlockSparse, int | Sequence[int] | None, bool], Any]
    diagonal: Callable[[BlockSparse, int], jax.Array]


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class BlockSparse:
    """An immutable `[..., M, N]` array that stores only the blocks that its layout lists.

    It is a pytree, and unpacks as `blocks, layout = x`. Padding means the unused slots, and the part of an edge block
    that lies beyond the shape. It may hold anything, because it affects no result and its gradient is zero.

    Args:
        blocks: `[..., capacity, bm, bn]`. Each matrix's stored blocks come first, in row-major order.
        layout: Where the blocks lie. Its batch shape must broadcast to that of `blocks`.

    Example:
        >>> x = jbs.BlockSparse(jnp.ones((2, 16, 16)), jbs.layouts.banded((32, 32), 16, 0, 0))
        >>> 2 * x + x.mT
        BlockSparse(float32[32, 32], block=(16, 16), nnz=2)
        >>> float((x @ jnp.ones(32))[0])
        16.0
    """

    blocks: jax.Array
    _layout: Layout
    # A static layout has no leaves for `vmap` or `scan` to slice along with the blocks. If it has batch axes, this
    # field records the rank of `blocks`, so that such a slice is noticed. After a slice it stays `_SLICED`, because the
    # axis may come back in another position.
    _rank: int | None

    # `jbs/__init__.py` attaches these two.
    _operators: ClassVar[Operators]
    _repr_html_: ClassVar[Callable[[BlockSparse], str | None]]

    __array_ufunc__ = None  # NumPy arrays then leave `array @ x` and `array * x` to this class.

    def __init__(self, blocks: ArrayLike, layout: Layout) -> None:
        blocks, layout = checks.dense_array("blocks", blocks), checked_layout("layout", layout)
        _check_fit("blocks", blocks.shape, layout)
        rank = blocks.ndim if layout.is_static and layout.batch_shape else None
        vars(self).update(blocks=blocks, _layout=layout.broadcast_to(blocks.shape[:-3]), _rank=rank)

    @property
    def layout(self) -> Layout:
        """Where the `blocks` lie."""
        if self._rank == _SLICED:
            raise _mapped_error("this BlockSparse", self)  # It no longer says where these blocks lie.
        return self._layout

    @property
    def shape(self) -> Shape:
        """`(..., M, N)`, the shape of the dense array."""
        return (*self.blocks.shape[:-3], *self._layout.shape)

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of the blocks."""
        return self.blocks.dtype

    @property
    def ndim(self) -> int:
        """The number of axes of the dense array."""
        return len(self.shape)

    @property
    def mT(self) -> BlockSparse:
        """The transposed matrices. In a product, `matmul`'s `transpose_a` and `transpose_b` avoid this copy."""
        return self._operators.transpose(self)

    @property
    def T(self) -> BlockSparse:
        """The transpose of one matrix. For a batch, use `mT`."""
        if self.ndim > 2:
            raise ValueError(
                f".T reverses every axis, and a BlockSparse of shape {self.shape} is sparse only in its last two: "
                "use .mT to transpose each matrix"
            )
        return self.mT

    def sum(self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Any:
        """Sums the stored entries along some axes, or all, as `jnp.sum` does.

        The result is dense if the rows or the columns are summed. A sum along batch axes alone is a BlockSparse.

        Example:
            >>> jbs.from_dense(jnp.array([[1, 0, 2], [0, 0, 4]]), 1).sum(0)
            Array([1, 0, 6], dtype=int32)
        """
        return self._operators.sum(self, axis, keepdims)

    def diagonal(self, offset: int = 0) -> jax.Array:
        """The dense `[..., length]` diagonal of each matrix, or the one `offset` above it. Absent entries give 0."""
        return self._operators.diagonal(self, offset)

    def astype(self, dtype: DTypeLike) -> BlockSparse:
        """The same matrices in another dtype."""
        return self.map(lambda blocks: blocks.astype(dtype))

    def map(self, fn: Callable[[jax.Array], jax.Array]) -> BlockSparse:
        """Applies an elementwise `fn` to the stored entries. Absent entries stay absent.

        `fn` never sees padding, so the values that it closes over keep finite gradients.
        """
        return self._operators.map_stored(self, fn)

    def __neg__(self) -> BlockSparse:
        return self.map(jnp.negative)

    def __abs__(self) -> BlockSparse:
        return self.map(jnp.abs)

    def __add__(self, other: BlockSparse) -> BlockSparse:
        return self._operators.on_union(jnp.add, "+", self, other)

    def __radd__(self, other: BlockSparse) -> BlockSparse:
        return self._operators.on_union(jnp.add, "+", other, self)

    def __sub__(self, other: BlockSparse) -> BlockSparse:
        return self._operators.on_union(jnp.subtract, "-", self, other)

    def __rsub__(self, other: BlockSparse) -> BlockSparse:
        return self._operators.on_union(jnp.subtract, "-", other, self)

    def __mul__(self, other: BlockSparse | ArrayLike) -> BlockSparse:
        if isinstance(other, BlockSparse):
            return self._operators.multiply(self, other)
        return self._operators.scale(jnp.multiply, "*", self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: ArrayLike) -> BlockSparse:
        return self._operators.scale(jnp.true_divide, "/", self, other)

    def __matmul__(self, other: BlockSparse | ArrayLike) -> Any:
        return self._operators.matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        return self._operators.matmul(other, self)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.blocks, self.layout))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a BlockSparse does not turn dense by itself: call jbs.to_dense(x)")

    def __repr__(self) -> str:
        layout = self._layout
        if not hasattr(self.blocks, "dtype"):  # a pytree of something other than arrays
            return f"BlockSparse({self.blocks!r}, {layout})"
        size = "nnz" if layout.is_static and not layout.batch_shape else "capacity"
        return (
            f"BlockSparse({self.dtype}{list(self.shape)}, block={layout.block}, "
            f"{size}={layout.capacity}{'' if layout.is_static else ', dynamic'})"
        )

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], int | None]:
        key = jax.tree_util.GetAttrKey
        return [(key("blocks"), self.blocks), (key("layout"), self._layout)], self._rank

    @classmethod
    def tree_unflatten(cls, rank: int | None, children: Any) -> BlockSparse:
        x, (blocks, layout) = object.__new__(cls), children
        if rank is not None and isinstance(layout, Layout):  # Other leaves, such as norms or axes, are not slices.
            shape = getattr(blocks, "shape", ())
            rank = _SLICED if len(shape) < rank and shape[-3:] == (layout.capacity, *layout.block) else rank
        vars(x).update(blocks=blocks, _layout=layout, _rank=rank)
        return x


def _mapped_error(name: str, x: BlockSparse) -> ValueError:
    return ValueError(
        f"{name} has gained or lost a batch axis, but its layout is static with batch shape {x._layout.batch_shape}, "
        "which vmap and scan cannot slice or stack. Make the layout dynamic with layout.with_capacity(n)"
    )


def _check_fit(name: str, shape: Shape, layout: Layout) -> None:
    expected = (layout.capacity, *layout.block)
    if shape[-3:] != expected:
        raise ValueError(f"{name} must be [..., capacity, bm, bn], ending in {expected} for {layout}, got {shape}")
    if not checks.broadcasts_to(layout.batch_shape, shape[:-3]):
        raise ValueError(
            f"the layout's batch shape {layout.batch_shape} must broadcast to that of {name}, {shape[:-3]}; "
            "to map or shard along an axis where the pattern differs, use layout.with_capacity(n)"
        )


def checked_layout(name: str, layout: Any) -> Layout:
    """Requires a Layout whose block CSR and CSC indices have the shapes and dtype that its fields imply."""
    if not isinstance(layout, Layout):
        raise TypeError(f"{name} must be a Layout, got {type(layout).__name__}; see Layout.from_mask")
    if not layout.is_static:
        slots, (height, width) = (layout.capacity,), layout.grid
        ends = ((height + 1,), slots, slots, (width + 1,), slots, slots, ())
        for table, end in zip(layout.tables, ends, strict=True):
            if (table.shape, table.dtype) != (layout.batch_shape + end, jnp.int32):
                raise ValueError(
                    f"{name} has a table of {table.dtype}{list(table.shape)} where "
                    f"int32{list(layout.batch_shape + end)} belongs: a layout's leaves must keep their "
                    "dtype, and may be sliced or stacked only along batch axes"
                )
    return layout


def checked(name: str, x: Any) -> BlockSparse:
    """Requires a BlockSparse whose blocks still fit its layout. JAX's transformations rebuild one without checks."""
    if not isinstance(x, BlockSparse):
        raise TypeError(f"{name} must be a BlockSparse, got {type(x).__name__}; see jbs.to_sparse")
    if x._rank is not None and x.blocks.ndim != x._rank:
        raise _mapped_error(name, x)
    _check_fit(f"{name}.blocks", x.blocks.shape, checked_layout(f"{name}.layout", x.layout))
    return x
