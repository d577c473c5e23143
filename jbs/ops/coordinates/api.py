"""Builds a BlockSparse from the coordinates of its entries, and converts to and from `jax.experimental.sparse`."""

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.base.checks import Pair
from jbs.base.narrowing import narrowed
from jbs.base.sharding import batched
from jbs.ops.matmul.api import matmul
from jbs.sparse import block_csr, padding
from jbs.sparse.array import BlockSparse, checked
from jbs.sparse.block_csr import IndexArray
from jbs.sparse.layout import Layout, checked_capacity
from jbs.sparse.targets import as_int32, wrapped

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO, BCSR


def from_coordinates(
    values: ArrayLike, rows: ArrayLike, columns: ArrayLike, *, shape: Pair, capacity: int | None = None
) -> BlockSparse:
    """The matrix, in blocks of 1, that holds `values[i]` at `(rows[i], columns[i])`. It is differentiable in `values`.

    The entries may come in any order. Repeats add up, and an entry is stored even if its value is 0. A row or column of
    -1 marks padding, which is ignored. Any other coordinate outside the matrix raises ValueError or, if it is traced,
    makes the layout count as overflowed.

    Args:
        values: `[..., n]`, or a scalar for all the entries.
        rows: `[..., n]` integers. The three arrays broadcast against each other.
        columns: `[..., n]` integers.
        shape: `(M, N)`.
        capacity: The most entries that one matrix may store. Makes the layout dynamic. Traced coordinates need it.

    Example:
        >>> x = jbs.from_coordinates(jnp.array([1.0, 2.0, 4.0]), [1, 0, 1], [2, 0, 2], shape=(2, 3))
        >>> jbs.to_dense(x)
        Array([[2., 0., 0.],
               [0., 0., 5.]], dtype=float32)
    """
    shape = checks.matrix_shape(shape)
    terms = _checked_values(values)
    sides = _checked_indices("rows", rows, shape[0]), _checked_indices("columns", columns, shape[1])
    capacity = checked_capacity("rows or columns", sides, capacity)
    try:
        joint = np.broadcast_shapes(terms.shape, sides[0].shape, sides[1].shape)
    except ValueError:
        listed = f"{terms.shape}, {sides[0].shape} and {sides[1].shape}"
        raise ValueError(f"values, rows and columns must broadcast to one shape [..., n], got {listed}") from None
    if not joint:
        raise ValueError("values, rows and columns must be [..., n], but all three are scalars")
    count = checks.count("the number of entries", joint[-1])
    xp = block_csr.namespace(sides)
    batch = np.broadcast_shapes(sides[0].shape, sides[1].shape)[:-1]
    row_index, column_index = (xp.broadcast_to(x, (*batch, count)) for x in sides)
    layout, assembly = _layouts(row_index, column_index, shape, capacity)
    ones = BlockSparse(jnp.ones((*batch, count, 1, 1), terms.dtype), assembly)
    sums = matmul(jnp.broadcast_to(terms, joint)[..., None, :], ones)[..., 0, :-1, None, None]
    return BlockSparse(padding.clean(sums, layout), layout)


def _checked_values(values: Any) -> jax.Array:
    if isinstance(values, np.ndarray | list | tuple):
        values = given = checks.as_array("values", values)
        if not checks.is_traced(given):
            checks.arithmetic("values", given.dtype)
            values = narrowed("values", given, lambda flat: tuple(map(int, np.unravel_index(flat, given.shape))))
    terms = checks.dense_array("values", values)
    checks.arithmetic("values", terms.dtype)
    return terms


def _checked_indices(name: str, value: Any, size: int) -> IndexArray:
    """Coordinates along one axis as int32, in NumPy if they are concrete."""
    index = checks.as_array(name, value)
    if index.size:
        checks.integral(name, index.dtype)
    if checks.is_traced(index):
        return as_int32(index)
    index = np.asarray(index)
    for extreme in (int(index.min()), int(index.max())) if index.size else ():
        if not -1 <= extreme < size:
            raise ValueError(f"{name} must be from 0 to {size - 1}, or -1 for padding, but holds {extreme}")
    return index.astype(np.int32, copy=False)


@batched(1, 1)
def _layouts(rows: IndexArray, columns: IndexArray, shape: Pair, capacity: int | None) -> tuple[Layout, Layout]:
    """The result's layout, and that of a matrix which sends each value to its slot, or padding to one more column."""
    layout = Layout.from_entries(rows, columns, shape, (1, 1), capacity)
    if checks.is_traced(rows, columns):
        is_wrong = (rows < -1) | (rows >= shape[0]) | (columns < -1) | (columns >= shape[1])
        layout = layout.flagged((is_wrong & (rows != -1) & (columns != -1)).any(-1))
    slots, width = block_csr.find(layout.tables, rows, columns), layout.capacity + 1
    indices = block_csr.one_in_each_row(block_csr.namespace(slots).where(slots < 0, width - 1, slots), width)
    return layout, Layout.from_tables((rows.shape[-1], width), (1, 1), layout.is_static, indices)


def from_jax(matrix: "BCOO | BCSR", *, capacity: int | None = None) -> BlockSparse:
    """Converts a BCOO or BCSR array of `jax.experimental.sparse` to blocks of 1. It is differentiable in the values.

    Args:
        matrix: `[..., M, N]`. As in JAX, repeated entries add up, and those past the end are padding.
        capacity: The most entries that one matrix may store. Makes the layout dynamic. If the indices are traced, the
            default is the array's `nse`.

    Example:
        >>> from jax.experimental import sparse
        >>> jbs.from_jax(sparse.BCOO.fromdense(jnp.eye(3)))
        BlockSparse(float32[3, 3], block=(1, 1), nnz=3)
    """
    from jax.experimental import sparse  # `import jax` leaves it out, and so does `import jbs`.

    if not isinstance(matrix, sparse.BCOO | sparse.BCSR):
        raise TypeError(
            f"matrix must be a BCOO or BCSR array of jax.experimental.sparse, got {type(matrix).__name__}; "
            "see jbs.from_scipy and jbs.from_dense"
        )
    if matrix.ndim < 2:
        raise ValueError(f"matrix must have at least 2 axes, got shape {matrix.shape}; reshape it")
    if isinstance(matrix, sparse.BCSR) and not matrix.n_dense:
        with checks.keeping_concrete(matrix.indices, matrix.indptr):
            positions = block_csr.arange_like(matrix.indptr, matrix.nse)
            sides = block_csr.count_below(matrix.indptr[..., 1:], positions + 1), matrix.indices
        values = matrix.data
    else:
        coo = matrix.to_bcoo() if isinstance(matrix, sparse.BCSR) else matrix
        if (coo.n_sparse, coo.n_dense) != (2, 0):
            coo = coo.update_layout(n_batch=coo.ndim - 2, n_dense=0, on_inefficient=None)  # type: ignore[arg-type]
        with checks.keeping_concrete(coo.indices):
            values, sides = coo.data, (coo.indices[..., 0], coo.indices[..., 1])
    shape = checks.matrix_shape(matrix.shape[-2:])
    with checks.keeping_concrete(sides):
        rows, columns = (wrapped(as_int32(jnp.asarray(x)), size) for x, size in zip(sides, shape, strict=True))
    if capacity is None and checks.is_traced(sides):
        capacity = min(values.shape[-1], math.prod(shape))
    values = jnp.broadcast_to(values, (*matrix.shape[:-2], values.shape[-1]))
    return from_coordinates(values, rows, columns, shape=shape, capacity=capacity)


def to_jax(x: BlockSparse) -> "BCOO":
    """Converts `x` to a BCOO array of `jax.experimental.sparse`, with every entry of each stored block.

    It works under `jit` and `grad`. Batch axes stay batch axes, and `sparse.BCSR.from_bcoo` gives the other format. A
    layout that has overflowed raises ValueError or, if it is traced, gives NaN in every row and column. For that, a
    traced layout gets room for at least as many entries as the longer side has.

    Example:
        >>> jbs.to_jax(jbs.from_dense(jnp.eye(4), 2))
        BCOO(float32[4, 4], nse=8)
    """
    from jax.experimental import sparse

    count = checks.count("the number of stored entries", math.prod(checked("x", x).blocks.shape[-3:]))
    if not checks.is_traced(x.layout) and np.any(np.asarray(x.layout.overflowed)):
        x.layout.require_whole("x's layout")
    is_exact, entries = not padding.has_padding(x.layout), _entries(x.blocks, x.layout.sealed(), count)
    if checks.is_traced(x.layout) and 0 not in x.layout.shape:
        entries = _poisoned(*entries, x.layout)
    return sparse.BCOO(
        entries,
        shape=x.shape,
        indices_sorted=is_exact and x.layout.block[0] == 1,
        unique_indices=is_exact,
    )


@batched(3, 1)
def _entries(blocks: jax.Array, layout: Layout, count: int) -> tuple[jax.Array, jax.Array]:
    """The `[..., count]` values and `[..., count, 2]` coordinates. As in JAX, those of padding are the shape."""
    is_stored, batch = padding.is_stored(layout, blocks.ndim), blocks.shape[:-3]
    sides = zip(padding.positions(layout, blocks.ndim), layout.shape, strict=True)
    indices = jnp.stack([jnp.broadcast_to(jnp.where(is_stored, x, size), blocks.shape) for x, size in sides], -1)
    return padding.clean(blocks, layout).reshape((*batch, count)), indices.reshape((*batch, count, 2))


@batched(1, 2, 1)
def _poisoned(values: jax.Array, indices: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array]:
    """Spreads the NaN of an overflowed matrix over all its rows and columns. BCOO would read those it lacks as 0."""
    batch, spare = values.shape[:-1], max(max(layout.shape) - values.shape[-1], 0)
    flags, ends = jnp.broadcast_to(layout.lost, batch), np.array(layout.shape, np.int32)
    values = padding.poison(jnp.pad(values, [(0, 0)] * len(batch) + [(0, spare)]), flags)
    indices = jnp.concatenate([indices, jnp.broadcast_to(ends, (*batch, spare, 2))], -2)
    everywhere = jnp.arange(values.shape[-1], dtype=np.int32)[:, None] % ends[None]
    return values, jnp.where(flags[..., None, None] != 0, padding.with_rank(everywhere, indices.ndim), indices)
