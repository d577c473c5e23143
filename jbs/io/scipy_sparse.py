"""Converts between SciPy's sparse matrices and BlockSparse on the host, through COO entries."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.io import host
from jbs.sparse.array import BlockSparse, checked
from jbs.sparse.layout import Block, Layout, grid_of

type Index = tuple[np.ndarray, ...]  # the coordinates of some entries, an array for each axis


def from_scipy(matrix: scipy.sparse.sparray | scipy.sparse.spmatrix | np.ndarray, block: Block) -> BlockSparse:
    """Converts a SciPy matrix to a BlockSparse on a static layout, storing the blocks that have a nonzero entry.

    The dense matrix is never built. Repeated entries are summed, and explicit zeros store no block. Without x64, 64-bit
    values are narrowed as `jnp.asarray` narrows them, but a value that does not fit raises ValueError.

    Args:
        matrix: A sparse matrix or array of any format, or a NumPy array. Leading axes are batch axes.
        block: An int or `(bm, bn)`.

    Example:
        >>> import scipy.sparse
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
    host.require_room_for_tables(batch, grid, 0)

    index, values = _nonzero_entries(matrix)
    values = _narrowed(values, index)
    (rows, in_rows), (columns, in_columns) = np.divmod(index[-2], block[0]), np.divmod(index[-1], block[1])
    # A cell is the flat index of a block in the batch of block grids. Sorted cells are in the order of the slots.
    cells, cell_of = np.unique(np.ravel_multi_index((*index[:-2], rows, columns), batch + grid), return_inverse=True)
    matrices, rows, columns = np.unravel_index(cells, (count, *grid))
    slots = np.arange(cells.size) - np.searchsorted(matrices, matrices)
    capacity = int(slots.max(initial=-1)) + 1
    host.require_room(
        f"the {count * capacity:,} blocks of {block} for the {values.size:,} entries of matrix",
        count * capacity * math.prod(block) * values.itemsize,
        "; use a smaller block, or reorder the matrix so that its entries share blocks",
    )

    coordinates = np.full((2, count, capacity), -1, np.int32)
    coordinates[:, matrices, slots] = rows, columns
    rows, columns = coordinates.reshape((2, *batch, capacity))
    blocks = np.zeros((count * capacity, *block), values.dtype)
    blocks[(matrices * capacity + slots)[cell_of], in_rows, in_columns] = values
    with checks.keeping_concrete():
        layout = Layout.from_entries(rows, columns, shape, block, None)
        return BlockSparse(blocks.reshape((*batch, capacity, *block)), layout)


def _nonzero_entries(matrix: Any) -> tuple[Index, np.ndarray]:
    """The coordinates and values of the entries that are nonzero after duplicates are summed."""
    if isinstance(matrix, np.ndarray):
        index = np.nonzero(matrix)
        return index, np.asarray(matrix)[index]
    given = matrix.tocoo()
    # Building a new array leaves the caller's unchanged, and ignores any claim of its that it has no duplicates.
    summed = scipy.sparse.coo_array((given.data, given.coords), shape=given.shape)
    summed.sum_duplicates()
    keep = summed.data != 0
    return tuple(axis[keep] for axis in summed.coords), summed.data[keep]


def _narrowed(values: np.ndarray, index: Index) -> np.ndarray:
    """`values` in JAX's dtype for them. They may be rounded, but must not wrap around or become infinite."""
    dtype = host.jax_dtype(values.dtype)
    if dtype == values.dtype:
        return values
    with np.errstate(all="ignore"):
        narrow = values.astype(dtype)
    if dtype.kind in "iu":
        lost = narrow != values
    else:
        lost = (np.isinf(narrow.real) & np.isfinite(values.real)) | (np.isinf(narrow.imag) & np.isfinite(values.imag))
    if lost.any():
        first = lost.argmax()
        raise ValueError(
            f"matrix holds {values[first]} at {tuple(int(axis[first]) for axis in index)}, which does not fit {dtype}: "
            f"keep {values.dtype} with jax.enable_x64() or JAX_ENABLE_X64=1, or scale the matrix"
        )
    return narrow


def to_scipy(x: BlockSparse) -> scipy.sparse.coo_array:
    """The stored entries that are not zero, as a `scipy.sparse.coo_array` of `x.shape`, batch axes included.

    The dense matrix is never built. A dtype that SciPy lacks is widened exactly: bfloat16 and float16 to float32.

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
    keep = (blocks != 0) & row_is_inside[..., :, None] & column_is_inside[..., None, :]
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
