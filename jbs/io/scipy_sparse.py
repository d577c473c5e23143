"""Converts between SciPy's sparse matrices and BlockSparse on the host."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jbs.base import checks
from jbs.base.checks import Pair, Shape
from jbs.base.narrowing import narrowed
from jbs.io import host
from jbs.sparse import block_csr
from jbs.sparse.array import BlockSparse, checked
from jbs.sparse.layout import Block, Layout, checked_capacity, grid_of

type Index = tuple[np.ndarray, ...]  # the coordinates of some entries, an array for each axis


def from_scipy(
    matrix: scipy.sparse.sparray | scipy.sparse.spmatrix | np.ndarray, block: Block = 1, *, capacity: int | None = None
) -> BlockSparse:
    """Converts a SciPy matrix to a BlockSparse. The dense matrix is never built, and repeated entries are summed.

    In blocks of 1, the result stores the entries that SciPy does, so an explicit zero stays an edge of a graph. Larger
    blocks are stored if they have a nonzero entry. Without x64, 64-bit values are narrowed as `jnp.asarray` narrows
    them, but a value that does not fit raises ValueError.

    Args:
        matrix: A sparse matrix or array of any format, or a NumPy array. Leading axes are batch axes.
        block: An int or `(bm, bn)`.
        capacity: The most blocks that one matrix may store. Makes the layout dynamic.

    Example:
        >>> import scipy.sparse
        >>> jbs.from_scipy(scipy.sparse.eye_array(100))
        BlockSparse(float32[100, 100], block=(1, 1), nnz=100)
        >>> jbs.from_scipy(scipy.sparse.eye_array(100), 32)
        BlockSparse(float32[100, 100], block=(32, 32), nnz=4)
    """
    block = checks.block_shape(block)
    if not (scipy.sparse.issparse(matrix) or isinstance(matrix, np.ndarray)):
        raise TypeError(
            f"matrix must be a SciPy sparse matrix or a NumPy array, got {type(matrix).__name__}; "
            "see jbs.from_dense for a JAX array, and scipy.io.mmread for a Matrix Market file"
        )
    if matrix.ndim < 2:
        raise ValueError(f"matrix must have at least 2 axes, got shape {matrix.shape}; reshape it")
    host.require_numbers("matrix", matrix.dtype)
    batch = tuple(map(int, matrix.shape[:-2]))
    shape = checks.count("matrix.shape[-2]", matrix.shape[-2]), checks.count("matrix.shape[-1]", matrix.shape[-1])
    grid, count = grid_of(shape, block), math.prod(batch)
    capacity = checked_capacity("matrix", None, capacity)
    host.require_room_for_tables(batch, grid, capacity or 0)
    if block == (1, 1) and not batch and not isinstance(matrix, np.ndarray):
        return _from_csr(matrix.tocsr(), shape, capacity)

    index, values = _entries(matrix, keeps_zeros=block == (1, 1))
    values = narrowed("matrix", values, lambda entry: tuple(int(axis[entry]) for axis in index))
    (rows, in_rows), (columns, in_columns) = np.divmod(index[-2], block[0]), np.divmod(index[-1], block[1])
    # A cell is the flat index of a block in the batch of block grids. Sorted cells are in the order of the slots.
    cells, cell_of = np.unique(np.ravel_multi_index((*index[:-2], rows, columns), batch + grid), return_inverse=True)
    matrices, rows, columns = np.unravel_index(cells, (count, *grid))
    slots = np.arange(cells.size) - np.searchsorted(matrices, matrices)
    used = int(slots.max(initial=-1)) + 1
    coordinates = np.full((2, count, used), -1, np.int32)
    coordinates[:, matrices, slots] = rows, columns
    rows, columns = coordinates.reshape((2, *batch, used))
    with checks.keeping_concrete():
        layout = Layout.from_entries(rows, columns, shape, block, capacity)
    capacity = layout.capacity
    host.require_room(
        f"the {count * capacity:,} blocks of {block} for the {values.size:,} entries of matrix",
        count * capacity * math.prod(block) * values.itemsize,
        "; use a smaller block, or reorder the matrix so that its entries share blocks",
    )

    blocks = np.zeros((count * capacity, *block), values.dtype)
    blocks[(matrices * capacity + slots)[cell_of], in_rows, in_columns] = values
    with checks.keeping_concrete():
        return BlockSparse(blocks.reshape((*batch, capacity, *block)), layout)


def _from_csr(given: Any, shape: Pair, capacity: int | None) -> BlockSparse:
    """One matrix in blocks of 1, whose CSR arrays already are what a BlockSparse holds."""
    # A new array leaves the caller's unchanged, and ignores any claim of its that it is sorted.
    matrix = scipy.sparse.csr_array((given.data, given.indices.copy(), given.indptr.copy()), shape)
    matrix.check_format()
    if not matrix.has_canonical_format:
        matrix.data = matrix.data.copy()
        matrix.sum_duplicates()
    values = narrowed(
        "matrix",
        matrix.data,
        lambda entry: (int(matrix.indptr.searchsorted(entry, "right")) - 1, int(matrix.indices[entry])),
    )
    with checks.keeping_concrete():
        indices = block_csr.from_csr(matrix.indptr, matrix.indices, shape, capacity)
        layout = Layout.from_tables(shape, (1, 1), capacity is None, indices)
        return BlockSparse(np.pad(values, (0, layout.capacity - len(values)))[:, None, None], layout)


def _entries(matrix: Any, keeps_zeros: bool) -> tuple[Index, np.ndarray]:
    """The coordinates and values of the entries, after duplicates are summed. A NumPy array's zeros are not entries."""
    if isinstance(matrix, np.ndarray):
        index = np.nonzero(matrix)
        return index, np.asarray(matrix)[index]
    given = matrix.tocoo()
    # Building a new array leaves the caller's unchanged, and ignores any claim of its that it has no duplicates.
    summed = scipy.sparse.coo_array((given.data, given.coords), shape=given.shape)
    summed.sum_duplicates()
    keep = (summed.data != 0) | keeps_zeros
    return tuple(axis[keep] for axis in summed.coords), summed.data[keep]


def to_scipy(x: BlockSparse) -> scipy.sparse.coo_array:
    """The stored entries, as a `scipy.sparse.coo_array` of `x.shape`, batch axes included.

    Zeros are left out, unless the blocks are single entries. The dense matrix is never built. A dtype that SciPy lacks
    is widened exactly: bfloat16 and float16 to float32.

    Args:
        x: Concrete, on a static or dynamic layout that has not overflowed.

    Example:
        >>> matrix = jbs.to_scipy(jbs.from_dense(jnp.eye(40, dtype=jnp.bfloat16), 16))
        >>> matrix.shape, matrix.nnz, matrix.dtype
        ((40, 40), 40, dtype('float32'))
    """
    x = checked("x", x)
    host.require_concrete("to_scipy", "x", x)
    host.require_numbers("x", x.dtype)
    x.layout.require_whole("x's layout")
    blocks = np.asarray(x.blocks).astype(_scipy_dtype(x.dtype), copy=False)
    (rows, row_is_inside), (columns, column_is_inside) = (
        _entry_positions(np.asarray(coordinates), block, size, blocks.shape[:-2])
        for coordinates, block, size in zip(x.layout.coordinates, x.layout.block, x.layout.shape, strict=True)
    )
    keep = row_is_inside[..., :, None] & column_is_inside[..., None, :]
    if x.layout.block != (1, 1):
        keep &= blocks != 0
    *batch, slot, i, j = np.nonzero(keep)
    index = (*batch, rows[(*batch, slot, i)], columns[(*batch, slot, j)])
    return scipy.sparse.coo_array((blocks[keep], index), shape=x.shape)


def _entry_positions(coordinates: np.ndarray, block: int, size: int, slots: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The matrix row (or column) of each row of each slot, `[*slots, block]`, and whether it is inside the matrix."""
    positions = np.broadcast_to(coordinates[..., None] * block + np.arange(block, dtype=np.int32), (*slots, block))
    return positions, (positions >= 0) & (positions < size)


def _scipy_dtype(dtype: np.dtype) -> np.dtype:
    """The narrowest of SciPy's dtypes that holds every value of `dtype`."""
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    if jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits < 8:
        return np.dtype(np.int8 if jnp.issubdtype(dtype, jnp.signedinteger) else np.uint8)
    return dtype
