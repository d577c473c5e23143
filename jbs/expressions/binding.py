"""Binds functions of `(b, h, i, j)` to a batch of score matrices, and hoists what need not be done for each score.

A value that depends only on the head, the row, the column or the distance is computed beforehand in plain JAX, as an
array that the kernels load. JAX then also carries that array's gradient back to whatever the function closed over.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks, sharding
from jbs.base.checks import Pair, Shape
from jbs.expressions.builder import Builder
from jbs.expressions.gather import gather
from jbs.expressions.program import (
    ARITHMETIC,
    ELEMENTARY,
    LEAVES,
    Function,
    Node,
    apply,
    evaluate,
    kind_of,
    needed,
    widened,
)

# Lengths, offsets and positions stay below this, so that a position plus a window's reach fits int32.
MAX_POSITION = 2**29
# The most arithmetic that costs a kernel less than a load does, for a value that depends only on that.
_CHEAP = {"head": 0, "row": 2, "column": 2, "distance": 6}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Coordinates:
    """What `b`, `h`, `i` and `j` are at each entry of a batch of `(T, S)` matrices. Arrays are int32."""

    shape: Pair = dataclasses.field(metadata={"static": True})
    offset: int | jax.Array = 0  # 0, or `[...]`
    q_positions: jax.Array | None = None  # `[..., 1, T, 1]`, or `[T, 1]`
    kv_positions: jax.Array | None = None  # `[..., 1, 1, S]`, or `[1, S]`
    batch: Shape = dataclasses.field(default=(), metadata={"static": True})
    heads: int = dataclasses.field(default=1, metadata={"static": True})
    sequences: jax.Array | None = None  # `[T, 1]`: each row's `b`, if the rows of several sequences are packed together
    num_sequences: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def has_positions(self) -> bool:
        return self.q_positions is not None or self.kv_positions is not None

    @property
    def batches(self) -> dict[str, Shape]:
        """The batch shape of each argument that places the tokens, by name."""
        positions = {"q_positions": self.q_positions, "kv_positions": self.kv_positions}
        return {"q_offset": jnp.shape(self.offset)} | {
            name: x.shape[:-3] for name, x in positions.items() if x is not None
        }

    @property
    def offsets(self) -> jax.Array:
        """The offset, with a head axis if it is batched, and two more axes."""
        offset = jnp.asarray(self.offset, jnp.int32)
        return jnp.expand_dims(offset, (-3, -2, -1) if offset.ndim else (-2, -1))

    def i(self) -> jax.Array:
        """Each query's position, as a column."""
        if self.q_positions is not None:
            return self.q_positions
        with jax.numpy_rank_promotion("allow"):
            return self.offsets + jnp.arange(self.shape[0], dtype=jnp.int32)[:, None]


class Binder(Builder):
    """Builds a function of one entry of a score matrix. Its arrays broadcast to `[..., heads, rows, columns]`."""

    def __init__(self, at: Coordinates) -> None:
        super().__init__()
        self.at, within = at, (-MAX_POSITION - 1, MAX_POSITION + 1)
        self.product = self.add(Node("product", "float32"))
        self.row, self.column = (
            self.add(Node(op, "int32"), (0, n - 1)) for op, n in zip(("row", "column"), at.shape, strict=True)
        )
        self.b, self.h = self._numbered((*at.batch, 1)), self._numbered((at.heads,))
        self.b = self.b if at.sequences is None else self.load(at.sequences, (0, at.num_sequences - 1))
        self.i = self.row if isinstance(at.offset, int) else self.apply("add", self.row, self.load(at.offsets, within))
        self.i = self.i if at.q_positions is None else self.load(at.q_positions, within)
        self.j = self.column if at.kv_positions is None else self.load(at.kv_positions, within)

    def _numbered(self, batch: Shape) -> int:
        """Each matrix's number in an array, which stays the same when the batch is sharded or `vmap` extends it."""
        count = math.prod(batch)
        numbers = np.arange(count, dtype=np.int32).reshape(*batch, 1, 1)
        return self.constant(0, "int32") if count == 1 else self.load(numbers, (0, count - 1))

    def load(self, array: Any, bounds: Pair | None = None) -> int:
        return self.read("load", array, bounds=bounds)

    def call(self, function: Function, *leading: int) -> int:
        """The result of a traced function of `(*leading, b, h, i, j)`."""
        return self.inline(function, (*leading, self.b, self.h, self.i, self.j))[0]

    def index(self, array: Any, indices: Sequence[int]) -> int:
        """An axis that `b`, `h`, the row or the column runs along stays an axis. The others form a table."""
        fixed = [self.value_of(index) for index in indices]
        sizes = math.prod(self.at.batch), self.at.heads, *self.at.shape
        lengths = dict(zip((self.b, self.h, self.row, self.column), sizes, strict=True))
        if self.at.sequences is not None:
            del lengths[self.b]
        along = {}
        for axis, index in enumerate(indices):
            if fixed[axis] is None and index in lengths and index not in along:
                along[index] = axis
        rest = [axis for axis in range(array.ndim) if fixed[axis] is None and axis not in along.values()]
        if rest:
            rest = sorted(rest + [along.pop(index) for index in (self.row, self.column) if index in along])
        sharded = {axis for axis, mesh_axes in enumerate(sharding.spec_of(array)) if mesh_axes}
        if not sharded <= {along.get(self.b), along.get(self.h)}:
            array = sharding.gathered(array)
        starts = [int(x or 0) for x in fixed]
        limits = [size if x is None else int(x) + 1 for x, size in zip(fixed, array.shape, strict=True)]
        for index, axis in along.items():
            limits[axis] = lengths[index]
        order = [along[index] for index in lengths if index in along] + rest
        array = jax.lax.slice(array, starts, limits).transpose(
            [*(x for x in range(array.ndim) if x not in order), *order]
        )
        batch = (*self.at.batch,) * (self.b in along) + (self.at.heads if self.h in along else 1,) * (
            self.b in along or self.h in along
        )
        if not rest:
            return self.load(
                array.reshape(batch + tuple(lengths[x] if x in along else 1 for x in (self.row, self.column)))
            )
        flat = self.constant(0, "int32")
        for axis in rest:
            flat = self.apply("add", self.apply("mul", flat, self.constant(limits[axis], "int32")), indices[axis])
        size = checks.count(
            "the number of entries in a table that a function indexes", math.prod(limits[x] for x in rest)
        )
        return self.read("gather", array.reshape((*batch, 1, size)), flat)

    def bind(self, output: int) -> Function:
        """The finished function, with the hoisted values computed."""
        function = self.finish(output)
        function = Function(
            function.program, tuple(jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in function.arrays)
        )
        nodes, hoisted = function.program.nodes, _to_hoist(function)
        if not hoisted or 0 in self.at.shape:
            return function
        builder = Builder()
        builder.nodes, builder.arrays = list(nodes), list(function.arrays)
        values = _computed(builder.finish(*hoisted), self.at.shape)
        for (index, level), value in zip(hoisted.items(), values, strict=True):
            builder.arrays.append(value)
            op = "by_distance" if level == "distance" else "load"
            builder.nodes[index] = Node(op, nodes[index].dtype, value=len(builder.arrays) - 1)
        return builder.finish(*function.program.outputs)


def _to_hoist(function: Function) -> dict[int, str]:
    """The nodes to compute beforehand, each with the one thing besides the head that it depends on, or "head"."""
    nodes = function.program.nodes
    depends: list[set[str]] = []
    costs: list[float] = []
    for node in nodes:
        kind = kind_of(node, function.arrays[node.value]) if node.op == "load" else node.op
        own = {kind} if node.op in LEAVES and node.op != "gather" else set()
        depends.append(own.union(*(depends[arg] for arg in node.args)))
        # Arithmetic on a value that has to be loaded anyway is free to hoist.
        is_loaded = any(nodes[arg].op == "load" and depends[arg] != {"head"} for arg in node.args)
        cost = 1 if node.op in ARITHMETIC and not is_loaded else math.inf
        alike = [arg for arg in node.args if depends[arg] - {"head"} == depends[-1] - {"head"}]
        costs.append(cost + sum(costs[arg] for arg in alike) if node.args else 0)

    def level(index: int) -> str | None:
        found, *others = depends[index] - {"head"} or depends[index] or {"constant"}
        is_worthwhile = costs[index] > _CHEAP.get(found, math.inf) and widened(nodes[index].dtype) == nodes[index].dtype
        return found if is_worthwhile and not others else None

    kept = needed(nodes, function.program.outputs, lambda index: level(index) is not None)
    return {index: found for index in kept if (found := level(index))}


@functools.partial(jax.jit, static_argnums=1)
def _computed(function: Function, shape: Pair) -> list[jax.Array]:
    queries, keys = shape

    def leaf(node: Node, *index: jax.Array) -> jax.Array:
        if node.op == "load":
            return function.arrays[node.value]
        if node.op == "gather":
            return _gathered(function.arrays[node.value].astype(node.dtype), *index)
        if node.op == "distance":
            return jnp.arange(1 - keys, queries, dtype=jnp.int32)[None]
        return jax.lax.broadcasted_iota(jnp.int32, *(((queries, 1), 0) if node.op == "row" else ((1, keys), 1)))

    with jax.numpy_rank_promotion("allow"):
        return evaluate(function.program, leaf, _apply_guarded)


def _apply_guarded(node: Node, *args: jax.Array) -> jax.Array:
    """Applies a node, whose gradient is 0 wherever its cotangent is.

    Hoisted values include those of hidden rows and distances. The derivative there may be NaN, as that of
    `w * log(i - j)` is.
    """
    if not node.is_float or node.op not in ("mul", "custom", *ELEMENTARY):
        return apply(node, *args)

    def backward(args: Any, cotangent: jax.Array) -> tuple[jax.Array, ...]:
        gradients = jax.vjp(functools.partial(apply, node), *args)[1](cotangent)
        return tuple(jnp.where(cotangent == 0, 0, x) for x in gradients)

    guarded = jax.custom_vjp(lambda *args: apply(node, *args))
    guarded.defvjp(lambda *args: (apply(node, *args), args), backward)
    return guarded(*sharding.varying_alike(*args))


@sharding.batched(2, 2, gives=2)
def _gathered(table: jax.Array, index: jax.Array) -> jax.Array:
    found = gather(table[..., 0, :], jax.lax.collapse(index, -2))
    return found.reshape(found.shape[:-1] + index.shape[-2:])
