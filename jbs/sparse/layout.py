"""Layout: the sparsity pattern of a block-sparse matrix, held as block CSR and CSC indices."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.base.checks import Pair, Shape, is_traced
from jbs.sparse import block_csr, patterns
from jbs.sparse.block_csr import BlockIndices, IndexArray

type Block = int | tuple[int, int]

# The most slots that a product of traced layouts of small blocks may get. Nearly all of them would stay unused.
_MOST_SMALL_PRODUCTS = 2**24


def grid_of(shape: Pair, block: Pair) -> Pair:
    """The number of block rows and block columns that cover `shape`."""
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def tile_of(block: Pair) -> Pair:
    """The smallest tile of the tensor cores that holds whole blocks."""
    return max(block[0], checks.MIN_TILE), max(block[1], checks.MIN_TILE)


def covered_shape(name: str, grid: Shape, block: Pair, shape: Any) -> Pair:
    """The matrix shape that `name`, an array over the block grid, stands for."""
    if len(grid) < 2:
        raise ValueError(f"{name} must be [..., block rows, block columns], got shape {grid}")
    whole = (grid[-2] * block[0], grid[-1] * block[1])
    covered = checks.matrix_shape(whole if shape is None else shape)
    if grid_of(covered, block) != grid[-2:]:
        raise ValueError(
            f"{name} must end in {grid_of(covered, block)}, one entry for each {block} block "
            f"of a {covered} matrix, got shape {grid}"
        )
    return covered


def checked_capacity(name: str, value: Any, capacity: Any) -> int | None:
    """Checks `capacity`, which is required if the pattern depends on a traced `value`."""
    if capacity is not None:
        return checks.count("capacity", capacity)
    if is_traced(value):
        raise TypeError(
            f"{name} is traced, so the number of blocks is unknown: pass capacity=n, the most blocks "
            "that one matrix may store, or build the layout outside jit and vmap"
        )
    return None


def _as_table(value: Any) -> IndexArray:
    return block_csr.namespace(value).asarray(value)


class Facts(NamedTuple):
    """What the backends know of a static layout whose indices reach them as data."""

    longest: Pair  # powers of two that bound the blocks in a block row, and in a block column
    fills_slots: bool


_lost_on_device = jax.jit(block_csr.are_lost, static_argnums=1)


def _lasting_array(table: IndexArray) -> jax.Array:
    """A copy on a device, which belongs to no trace and no mesh, so that any later program can use it."""
    with checks.keeping_concrete(leaves_mesh=True), jax.transfer_guard_host_to_device("allow"):
        return jnp.asarray(table)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Layout:
    """Says which blocks of a `[..., M, N]` matrix are stored.

    Build one with `from_mask`, `from_indices`, `full` or `jbs.layouts`.

    A layout built without `capacity` is static. It is a pytree with no leaves and is compared by content, so a new
    pattern causes a recompilation. A layout built with `capacity` is dynamic. Its `tables` are int32 leaves, so it can
    be built inside `jit`.

    Attributes:
        shape: `(M, N)`, in elements.
        block: `(bm, bn)`, the shape of one block.
        is_static: Whether the pattern is fixed at compile time.
        tables: The block CSR and CSC indices that the backends read. Their form is not public.
    """

    shape: Pair
    block: Pair
    is_static: bool
    tables: BlockIndices
    # While it saves or restores, Orbax builds parallel trees of names and settings. This holds whatever replaces
    # `_fingerprint` in such a tree.
    _child: Any = ...
    # Whether traced indices come straight from a constructor, and so need no consistency check. Any pytree
    # transformation clears this flag.
    _is_fresh: bool = False
    _facts: Facts | None = None  # Set only by `sealed`.

    _repr_html_: ClassVar[Callable[[Layout], str | None]]  # `jbs/__init__.py` attaches it.

    __array_ufunc__ = None

    @classmethod
    def from_mask(
        cls, block_mask: ArrayLike, block: Block, *, shape: Pair | None = None, capacity: int | None = None
    ) -> Layout:
        """Builds a layout from a block mask, which has one flag for each block.

        Args:
            block_mask: `[..., ceil(M / bm), ceil(N / bn)]`, boolean or 0/1. A traced mask cannot be
                checked, and anything but 0 counts as 1.
            block: An int or `(bm, bn)`, each a power of two from 1 to 256.
            shape: `(M, N)`. By default, the grid times the block.
            capacity: The most blocks that one matrix may store. Makes the layout dynamic.

        Example:
            >>> jbs.Layout.from_mask([[1, 0, 1], [0, 1, 0]], 16, shape=(30, 48))
            Layout(shape=(30, 48), block=(16, 16), nnz=3)
        """
        block, mask = checks.block_shape(block), _as_table(block_mask)
        shape = covered_shape("block_mask", mask.shape, block, shape)
        capacity = checked_capacity("block_mask", mask, capacity)
        checks.count("the number of blocks in the grid of block_mask", math.prod(mask.shape[-2:]))
        if not is_traced(mask) and mask.dtype != bool:
            wrong = mask[(mask != 0) & (mask != 1)]
            if wrong.size:
                raise ValueError(
                    f"block_mask must be boolean or 0/1, but holds {wrong[0]}; "
                    "pass a comparison such as block_mask != 0"
                )
        indices = block_csr.from_mask(mask.astype(bool, copy=False), capacity)
        return cls.from_tables(shape, block, capacity is None, indices)

    @classmethod
    def from_indices(cls, columns: ArrayLike, block: Block, *, shape: Pair, capacity: int | None = None) -> Layout:
        """Builds a dynamic layout from the block columns of each block row.

        Args:
            columns: `[..., block rows, k]` integers in any order. -1 and repeats are ignored. Other
                values off the grid raise ValueError if they are concrete, and are ignored if they are traced.
            block: An int or `(bm, bn)`.
            shape: `(M, N)`.
            capacity: By default `block rows * k`, or the whole grid if that is smaller.

        Example:
            >>> jbs.Layout.from_indices([[2, 0], [1, -1]], 16, shape=(32, 48)).to_mask().astype(int)
            Array([[1, 0, 1],
                   [0, 1, 0]], dtype=int32)
        """
        shape, block, index = checks.matrix_shape(shape), checks.block_shape(block), _as_table(columns)
        height, width = grid_of(shape, block)
        checks.integral("columns", index.dtype)
        if index.ndim < 2 or index.shape[-2] != height:
            raise ValueError(
                f"columns must be [..., {height}, k], a row for each block row of a {shape} matrix "
                f"with {block} blocks, got shape {index.shape}"
            )
        if not is_traced(index) and (wrong := index[(index < -1) | (index >= width)]).size:
            raise ValueError(f"columns must be from 0 to {width - 1}, or -1 for none, but holds {wrong[0]}")
        k = index.shape[-1]
        capacity = height * min(k, width) if capacity is None else checks.count("capacity", capacity)
        index = index.reshape((*index.shape[:-2], height * k)).astype(np.int32)
        return cls.from_entries(block_csr.arange_like(index, height * k) // max(k, 1), index, shape, block, capacity)

    @classmethod
    def full(cls, shape: Pair, block: Block) -> Layout:
        """The static layout that stores every block of an `(M, N)` matrix."""
        shape, block = checks.matrix_shape(shape), checks.block_shape(block)
        return cls.from_mask(np.broadcast_to(True, grid_of(shape, block)), block, shape=shape)

    @classmethod
    def from_entries(
        cls, rows: IndexArray, columns: IndexArray, shape: Pair, block: Pair, capacity: int | None
    ) -> Layout:
        """For the library's constructors: a layout from unchecked `[..., n]` int32 block coordinates."""
        indices = block_csr.from_entries(rows, columns, grid_of(shape, block), capacity)
        return cls.from_tables(shape, block, capacity is None, indices)

    @classmethod
    def from_tables(cls, shape: Pair, block: Pair, is_static: bool, indices: BlockIndices) -> Layout:
        """For the library's constructors: a layout from indices that `block_csr` has just built."""
        return dataclasses.replace(cls._assemble(shape, block, is_static, indices), _is_fresh=is_traced(indices))

    @classmethod
    def _assemble(cls, shape: Pair, block: Pair, is_static: bool, indices: BlockIndices, *sources: Layout) -> Layout:
        """Wraps new indices in a layout: as read-only NumPy arrays if it is static, and as JAX arrays if not.

        The result counts as overflowed wherever one of `sources` does.
        """
        for source in sources:
            xp, source_indices = block_csr.namespace(indices.overflowed, source.tables), source.tables
            lost = (
                source_indices.overflowed
                if source.is_static or source._is_fresh
                else block_csr.are_lost(source_indices, source.has_small_blocks)
            )
            flags = xp.broadcast_arrays(indices.overflowed, lost)
            indices = indices._replace(overflowed=xp.asarray(xp.maximum(*flags)))
        if is_static:
            indices = BlockIndices(*(np.asarray(table, np.int32, order="C") for table in indices))
            for table in indices:
                table.flags.writeable = False
        else:
            with checks.keeping_concrete(indices):
                indices = BlockIndices(*(map(jnp.asarray, indices)))
        return Layout(shape, block, is_static, indices)

    @property
    def grid(self) -> Pair:
        """The number of block rows and block columns."""
        return grid_of(self.shape, self.block)

    @property
    def has_small_blocks(self) -> bool:
        """For the library: whether the blocks are too small for the tensor cores."""
        return self.tile != self.block

    @property
    def tile(self) -> Pair:
        """For the library: `tile_of` the block."""
        return tile_of(self.block)

    @property
    def facts(self) -> Facts | None:
        """For the library: what is known of the pattern while tracing, which for a dynamic layout is nothing."""
        return self._static_facts if self.is_static else self._facts

    @functools.cached_property
    def _static_facts(self) -> Facts:
        starts = self.tables.row_starts, self.tables.column_starts
        row, column = (1 << (int(np.diff(x).max(initial=1)) - 1).bit_length() for x in starts)
        return Facts((row, column), bool(np.all(self.nnz == self.capacity)))

    @property
    def batch_shape(self) -> Shape:
        """The leading axes, along which the pattern may differ."""
        return tuple(self.tables.rows.shape[:-1])

    @property
    def capacity(self) -> int:
        """The number of slots that each matrix has for blocks."""
        return self.tables.rows.shape[-1]

    @property
    def nnz(self) -> IndexArray:
        """The number of stored blocks in each matrix."""
        return self.tables.row_starts[..., -1][()]

    @property
    def density(self) -> IndexArray:
        """The share of each matrix's blocks that is stored."""
        return self.nnz.astype(float) / float(max(math.prod(self.grid), 1))

    @property
    def overflowed(self) -> IndexArray:
        """Whether each matrix has lost its pattern, so that its results are NaN.

        Either it had more blocks than `capacity`, or arithmetic on a pytree's leaves changed its block indices.
        """
        with checks.keeping_concrete(self):
            return self.lost != 0

    @property
    def lost(self) -> IndexArray:
        """For the library: `overflowed` as int32. Unlike `tables.overflowed`, it also flags damaged indices."""
        if self.is_static or self._is_fresh:
            return self.tables.overflowed
        with checks.keeping_concrete(self):
            return _lost_on_device(self.tables, self.has_small_blocks)

    def sealed(self) -> Layout:
        """For the library: the form in which an operation takes the layout.

        A traced layout that comes straight from a constructor still needs no consistency check after it is flattened
        as a pytree. A static layout of small blocks has indices as large as its values, so they become leaves, which
        all the operations of a program share. Any other layout is returned unchanged.
        """
        if self.is_static:
            return self._on_device if self.has_small_blocks else self
        if not self._is_fresh:
            return self
        return _Sealed(self.shape, self.block, False, self.tables, _is_fresh=True, _facts=self._facts)

    @functools.cached_property
    def _on_device(self) -> Layout:
        tables = BlockIndices(*map(_lasting_array, self.tables))
        return _Sealed(self.shape, self.block, False, tables, _is_fresh=True, _facts=self.facts)

    @functools.cached_property
    def column_positions(self) -> jax.Array:
        """For the library: where each slot of a static layout comes in column-major order, as `[..., 1, capacity]`."""
        return _lasting_array(block_csr.inverse(self.tables.column_slots)[..., None, :])

    def require_undamaged(self, name: str) -> None:
        """For the library: refuses a concrete layout whose CSR and CSC indices are inconsistent."""
        flags = np.zeros(self.batch_shape, np.int32)
        if (
            not self.is_static
            and block_csr.are_lost(self.tables._replace(overflowed=flags), self.has_small_blocks).any()
        ):
            raise ValueError(
                f"the tables of {name} have been changed, as by jax.tree.map, psum or an optimiser. "
                "Apply those to the blocks alone, and build the BlockSparse again"
            )

    def require_whole(self, name: str) -> None:
        """For the library: refuses a concrete layout that has overflowed or whose indices are inconsistent."""
        if np.asarray(self.tables.overflowed).any():
            raise ValueError(f"{name} has overflowed and lost blocks: build it again with a larger capacity")
        self.require_undamaged(name)

    @property
    def coordinates(self) -> tuple[IndexArray, IndexArray]:
        """Each slot's block row and block column, `[..., capacity]`, with -1 in unused slots."""
        return self.tables.rows, self.tables.columns

    @property
    def T(self) -> Layout:
        """The layout of the transposed matrices."""
        return self._static_transpose if self.is_static else self._transpose()

    @functools.cached_property
    def _static_transpose(self) -> Layout:
        return self._transpose()

    def _transpose(self) -> Layout:
        indices = block_csr.transpose(self.tables)
        layout = self._assemble(self.shape[::-1], self.block[::-1], self.is_static, indices, self)
        return dataclasses.replace(layout, _is_fresh=is_traced(indices))  # A second check would need every index.

    def to_mask(self) -> IndexArray:
        """The boolean block mask: a NumPy array if the layout is static, and a JAX array if not."""
        mask = block_csr.slot_grid(self.tables) >= 0
        return mask if self.is_static else jnp.asarray(mask)

    def with_capacity(self, capacity: int | None) -> Layout:
        """The same pattern as a dynamic layout with that capacity or, if `capacity` is None, as a static layout."""
        capacity = checked_capacity("the layout", self, capacity)
        if capacity is None:
            self.require_whole("the layout")
        indices = block_csr.from_entries(*self.coordinates, self.grid, capacity)
        return self._assemble(self.shape, self.block, capacity is None, indices, self)

    def with_block(self, block: Block) -> Layout:
        """The layout with another block size that covers the stored blocks with as few blocks as possible.

        A dynamic capacity is multiplied by the number of new blocks in an old one, and capped at the full grid.

        Example:
            >>> jbs.layouts.banded((64, 64), 32, 0, 0).with_block(16)
            Layout(shape=(64, 64), block=(16, 16), nnz=8)
        """
        block = checks.block_shape(block)
        if block == self.block:
            return self
        return self.rebuilt(*patterns.reblocked(self.tables, self.shape, self.block, block), self.shape, block)

    def rebuilt(
        self, rows: IndexArray, columns: IndexArray, shape: Pair, block: Pair, overflowed: IndexArray = None
    ) -> Layout:
        """For the library: a layout from `[..., n]` coordinates, with room for all of them.

        It is static if this layout is, and inherits its overflow flags. If the batch axes have changed, pass the new
        flags as `overflowed`.
        """
        max_blocks = min(rows.shape[-1], math.prod(grid_of(shape, block)))
        capacity = None if self.is_static else checks.count("the result's capacity", max_blocks)
        layout = self.from_entries(rows, columns, shape, block, capacity)
        return layout if self.is_static else layout.flagged(self.lost if overflowed is None else overflowed)

    def with_tables(self, indices: BlockIndices) -> Layout:
        """For the library: a layout like this one, but with other block CSR and CSC indices."""
        return self._assemble(self.shape, self.block, self.is_static, indices)

    def flagged(self, overflowed: IndexArray) -> Layout:
        """For the library: a dynamic layout that also counts as overflowed for the matrices flagged in `overflowed`."""
        layout = self.with_capacity(self.capacity) if self.is_static else self
        with checks.keeping_concrete(layout, overflowed):
            layout = layout.broadcast_to(np.broadcast_shapes(layout.batch_shape, overflowed.shape))
            flags = layout.tables.overflowed | jnp.broadcast_to(overflowed, layout.batch_shape).astype(np.int32)
        return dataclasses.replace(layout, tables=layout.tables._replace(overflowed=flags), _facts=None)

    def broadcast_to(self, batch_shape: Shape) -> Layout:
        """For the library: broadcasts a dynamic layout's indices to `batch_shape`. A static layout is unchanged."""
        if self.is_static or self.batch_shape == batch_shape:
            return self
        rank = len(self.batch_shape)
        repeated = (jnp.broadcast_to(table, batch_shape + table.shape[rank:]) for table in self.tables)
        layout = dataclasses.replace(self, tables=BlockIndices(*repeated))
        if is_traced(layout):  # Outside a trace, the source's arrays may be donated while this layout lives on.
            vars(layout)["_shared"] = self.shared  # It is not a field, so any change of the layout drops it.
        return layout

    @property
    def shared(self) -> Layout:
        """For the library: the layout of small blocks that this one was just broadcast from, or else this one.

        Blocks with batch axes of their own can use it in this one's place, which saves a copy of its large indices.
        """
        return vars(self).get("_shared", self) if self.has_small_blocks else self

    def reshape_batch(self, batch_shape: Shape) -> Layout:
        """For the library: the same matrices in the same order, on other batch axes."""
        rank = len(self.batch_shape)
        reshaped = (table.reshape(batch_shape + table.shape[rank:]) for table in self.tables)
        return self if batch_shape == self.batch_shape else dataclasses.replace(self, tables=BlockIndices(*reshaped))

    def _check_alike(self, symbol: str, other: Layout) -> None:
        if (self.shape, self.block) != (other.shape, other.block):
            raise ValueError(f"layouts joined by {symbol} need one shape and block, got {self} and {other}")

    def _derive(self, other: Layout, shape: Pair, block: Pair, build: patterns.Builder, bound: int | None) -> Layout:
        """What `build` makes of two layouts. A dynamic result has room for `bound` blocks or, for None, just enough."""
        checks.broadcast_batches(left=self.batch_shape, right=other.batch_shape)
        is_static, grid = self.is_static and other.is_static, grid_of(shape, block)
        capacity = None
        if not is_static and bound is not None:
            capacity = checks.count("the result's capacity", min(bound, math.prod(grid)))
        return self._assemble(shape, block, is_static, build(self.tables, other.tables, grid, capacity), self, other)

    def __or__(self, other: Layout) -> Layout:
        """The union of the two patterns. If the result is dynamic, the capacities add."""
        if not isinstance(other, Layout):
            return NotImplemented
        self._check_alike("|", other)
        if self.is_static and self == other:
            return self
        return self._derive(other, self.shape, self.block, patterns.union, self.capacity + other.capacity)

    def __and__(self, other: Layout) -> Layout:
        """The intersection of the two patterns. If the result is dynamic, it has the smaller capacity."""
        if not isinstance(other, Layout):
            return NotImplemented
        self._check_alike("&", other)
        if self.is_static and self == other:
            return self
        bound = min(self.capacity, other.capacity)
        return self._derive(other, self.shape, self.block, patterns.intersection, bound)

    def __matmul__(self, other: Layout) -> Layout:
        """The blocks that a matrix product can fill.

        If the result is dynamic, the capacities multiply. For concrete layouts of small blocks that would be far too
        many slots, so their product has as many as it fills.
        """
        if not isinstance(other, Layout):
            return NotImplemented
        if (self.shape[1], self.block[1]) != (other.shape[0], other.block[0]):
            raise ValueError(f"layouts joined by @ need the same inner size and block, got {self} and {other}")
        shape, block = (self.shape[0], other.shape[1]), (self.block[0], other.block[1])
        is_small, bound = self.has_small_blocks or other.has_small_blocks, self.capacity * other.capacity
        if is_small and not is_traced(self, other):
            return self._derive(other, shape, block, patterns.product, None)
        if is_small and (worst := min(bound, math.prod(grid_of(shape, block)))) > _MOST_SMALL_PRODUCTS:
            raise ValueError(
                f"under jit, the product of {self} and {other} needs room for all the {worst:,} blocks that it might "
                "fill. Compute a.layout @ b.layout outside jit, and pass the result to matmul as out_layout"
            )
        return self._derive(other, shape, block, patterns.product, bound)

    @functools.cached_property
    def digest(self) -> str:
        """For the library: the hash that identifies a static layout. Checkpoints record it, so it must never change."""
        sizes = np.array([*self.shape, *self.block, len(self.batch_shape), *self.batch_shape], "<i8")
        digest = hashlib.sha256(sizes.tobytes())
        for table in self.coordinates:
            digest.update(table.astype("<i4", copy=False).ravel().data)
        return digest.hexdigest()[:32]

    @functools.cached_property
    def _fingerprint(self) -> tuple[Any, ...]:
        """The only pytree child of a static layout: leafless tuples whose lengths encode 24 bits of the digest.

        This makes Orbax refuse a checkpoint of another pattern. Putting the digest in a key would not work, because a
        partial restore skips unknown keys. Every call of a jitted function traverses the tuples, so they are kept few.
        """
        bits = int(self.digest[:6], 16)
        return tuple(((),) * (1 + (bits >> shift) % 4) for shift in range(0, 24, 2))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Layout) and self.is_static and other.is_static:
            return self.digest == other.digest
        return self is other

    def __hash__(self) -> int:
        return hash(self.digest) if self.is_static else id(self)

    def __repr__(self) -> str:
        fields = f"shape={self.shape}, block={self.block}"
        if not getattr(self.tables.rows, "shape", ()):  # a pytree of something other than tables
            return f"Layout({fields})"
        if self.batch_shape:
            fields += f", batch_shape={self.batch_shape}"
        size = "nnz" if self.is_static and not self.batch_shape else "capacity"
        return f"Layout({fields}, {size}={self.capacity}{'' if self.is_static else ', dynamic'})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        key = jax.tree_util.GetAttrKey("tables")  # Shared by both kinds, so a partial restore sees a mismatch.
        if self.is_static:
            return [(key, self._fingerprint if self._child is ... else self._child)], self
        return [(key, self.tables)], (self.shape, self.block, self._facts)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Layout:
        (child,) = children
        if not isinstance(static, Layout):
            return cls(static[0], static[1], False, child, _is_fresh=cls is _Sealed, _facts=static[2])
        match child:
            case (((), *_), *_) if static._child is ...:  # still the fingerprint
                return static
        return dataclasses.replace(static, _child=child)


@jax.tree_util.register_pytree_with_keys_class
class _Sealed(Layout):
    """A layout inside an operation, where no user can change its leaves."""
