"""Turns an attention problem into the arguments that its kernels share."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
import numpy as np

from jbs.base import checks
from jbs.base.checks import Pair, Shape
from jbs.core.operand import Operand
from jbs.launch.describe import Batches, input_precision
from jbs.masks import plan as plans
from jbs.masks.rule import Term
from jbs.ops.attention.config import AttentionConfig
from jbs.ops.attention.problem import Problem, Statistics
from jbs.sparse.layout import Layout, grid_of
from jbs_kernels.attention import specs
from jbs_kernels.attention.main_loop import LARGE_SCORE
from jbs_kernels.common.specs import BatchMap, Matrix


@dataclasses.dataclass(frozen=True)
class Pass:
    """One launch over a problem.

    Attributes:
        batches: Its `result` says what a program sums over.
        flipped: Whether lines are tiles of keys.
        cotangent: For a backward pass, the output's cotangent and the statistics.
        for_hopper: Whether to take a fixed layout's longest lines first, and to pad segment ids to whole tiles.
            Loading them then takes few registers.
    """

    problem: Problem
    batches: Batches
    config: AttentionConfig
    flipped: bool = False
    cotangent: tuple[jax.Array, Statistics] | None = None
    for_hopper: bool = False

    @property
    def tile(self) -> Pair:
        """The queries and the keys of a tile."""
        return (
            (self.config.block_n, self.config.block_m) if self.flipped else (self.config.block_m, self.config.block_n)
        )

    @property
    def ragged(self) -> tuple[bool, bool]:
        (queries, keys), tile = self.problem.shape, self.tile
        return queries % tile[0] != 0 or self.config.pack_gqa > 1, keys % tile[1] != 0

    @property
    def matrices(self) -> int:
        group = self.problem.heads[1]
        packs = -(-group // self.config.pack_gqa)
        return self.batches.matrices if self.config.pack_gqa == 1 else self.batches.matrices // group * packs

    @property
    def lines(self) -> int:
        return 1 if self.config.pack_gqa > 1 else grid_of(self.problem.shape, self.tile)[self.flipped]

    @property
    def programs(self) -> int:
        return self.matrices * self.lines * self.config.num_splits

    @property
    def results(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The output, or the gradients of the line's own tokens, with a share for each split."""
        *batch, key_heads, group = self.batches.result
        problem, splits = self.problem, self.config.num_splits
        sizes = (problem.size, problem.value_size)[: 1 + self.flipped] if self.cotangent else (problem.value_size,)
        shape = (splits, *batch, problem.shape[self.flipped], key_heads, group)
        dtype = problem.q.dtype if splits == 1 else jnp.float32
        return tuple(jax.ShapeDtypeStruct((*shape, size), dtype) for size in sizes)

    def arguments(self, *, walks: bool = True) -> tuple[tuple[Any, ...], specs.Call]:
        """For a kernel that walks along lines, or for one that looks at tiles of its own choice."""
        problem, (cotangent, kept) = self.problem, self.cotangent or (None, ())
        plain, statistics = problem.is_plain and problem.q.dtype.itemsize == 2, tuple(kept)[:3]
        if plain and statistics:
            statistics += (_in_base_2(statistics[0]),)
        (q, q_spec), (k, k_spec), (v, v_spec) = map(self._tokens, (problem.q, problem.k, problem.v), (0, 1, 1))
        g, g_spec = ((), None) if cotangent is None else self._tokens(cotangent, 0)
        small = {name: getattr(problem, name) for name in ("scale", "softcap", "slopes", "sinks", "offset", "seeds")}
        arrays = {name: x if isinstance(x, jax.Array) else None for name, x in small.items()}
        # A plan visits only the stored blocks of a lone term, so that its layouts need no search.
        terms = [self._term(term, not walks or len(problem.rule.terms) > 1) for term in problem.rule.terms]
        tables, schedule = self._schedule(walks)
        bias = problem.bias if problem.bias is not None and problem.bias.data.size else None
        flags = problem.overflow(self.batches.result)
        inputs = specs.Inputs(
            q,
            k,
            v,
            g,
            **{name: _or_absent(x) for name, x in arrays.items()},
            statistics=statistics,
            **{name: _or_absent(tables.get(name)) for name in ("records", "order", "ranks")},
            terms=tuple(tuple(given) for given, _ in terms),
            bias=() if bias is None else bias.data,
            bias_lines=bias.csr if bias is not None and bias.is_sparse else (),
            logits=_or_absent(problem.logits),
            distances=tuple((one.rows, one.columns) for one in problem.distances),
            overflow=() if flags is None else jnp.broadcast_to(flags, self.batches.result),
        )
        call = specs.Call(
            q_spec,
            k_spec,
            v_spec,
            g_spec,
            **{name: self._optional_map(x) for name, x in arrays.items()},
            results=tuple(self._result(x.shape) for x in self.results),
            group=problem.heads[1],
            numbers=math.prod(self.batches.joint),
            statistics=tuple(map(self._map, statistics)),
            schedule=schedule,
            plain=plain,
            terms=tuple(spec for _, spec in terms),
            fixed_scale=problem.scale if isinstance(problem.scale, float) else None,
            fixed_softcap=problem.softcap if isinstance(problem.softcap, float) else None,
            bias=None if bias is None else self.matrix(bias),
            logits=None if problem.logits is None else self.matrix(Operand(problem.logits)),
            distances=tuple(
                specs.Distances(self._map(one.rows), self._map(one.columns), one.low, one.high, first)
                for one, first in zip(problem.distances, problem.first_logits, strict=True)
            ),
            dropout_threshold=problem.dropout_threshold,
            dropout_gain=1 / (1 - problem.dropout_rate),
            may_overflow=flags is not None,
            precision=input_precision(problem.q.dtype, problem.precision),
        )
        return tuple(inputs), call

    def matrix(self, x: Operand) -> Matrix:
        """Describes a matrix that is read in tiles of scores."""
        rows, columns = self.ragged
        return dataclasses.replace(self.batches.describe(x, self.tile), partial_rows=rows, partial_columns=columns)

    def _result(self, shape: Shape) -> specs.Heads:
        """Describes one of the `results`, which are numbered by split and matrix."""
        *batch, length, key_heads, group, size = shape
        numbering = Batches((*batch, key_heads, group), (*batch, key_heads, group))
        return _heads(numbering, tuple(batch), length, (key_heads, group), size, self.ragged[self.flipped])

    def _map(self, x: Any) -> BatchMap:
        return self.batches.map_to(x.shape[:-2])

    def _optional_map(self, x: Any) -> BatchMap | None:
        return None if x is None else self._map(x)

    def _tokens(self, x: jax.Array, side: int) -> tuple[Any, specs.Heads]:
        """What the kernel reads an array of the queries (side 0) or keys (1) from, and its description."""
        heads = (self.problem.heads[0], 1) if side else self.problem.heads
        size, length = x.shape[-1] // math.prod(heads), x.shape[-2]
        spec = _heads(self.batches, x.shape[:-4], length, heads, size, self.ragged[side])
        spec = dataclasses.replace(spec, tf32=input_precision(x.dtype, self.problem.precision) == "tf32")
        # The line's own tokens are read once, and sooner without TMA's barriers.
        if not self.config.use_tma or size * x.dtype.itemsize % 16 or side == self.flipped:
            return x, spec
        shape = (math.prod(x.shape[:-2]), spec.heads, length, size)
        strides = (length * x.shape[-1], size, x.shape[-1], 1)
        box = (1, 1, self.tile[side], spec.padded)
        descriptor = jax_triton.TensorDescriptor(x, shape, strides, box, round_f32_to_tf32=spec.tf32)
        return (x, descriptor), dataclasses.replace(spec, tma=self.tile[side])

    def _term(self, term: Term, searches: bool) -> tuple[specs.TermInputs, specs.Term]:
        bounds = [0 if x is None else x for x in term.bounds]
        xp = jnp if any(isinstance(x, jax.Array) for x in bounds) else np
        stacked = xp.stack(xp.broadcast_arrays(*(xp.asarray(x, np.int32) for x in bounds)), axis=-1)
        flags = [None if x is None else x.astype(jnp.int32) for x in (term.row_flags, term.column_flags)]
        layouts = [Operand(None, _with_a_slot(layout)) for layout in term.layouts if searches]
        ids, shape = term.ids, self.problem.shape
        extents = [
            length + -length % step if self.for_hopper else length
            for length, step in zip(shape, self.tile, strict=True)
        ]
        if tuple(extents) != shape:
            ids = tuple((_padded(rows.mT, extents[0]), _padded(columns, extents[1])) for rows, columns in ids)
        given = specs.TermInputs(
            bounds=stacked,
            flags=tuple(map(_or_absent, flags)),
            ids=ids,
            layouts=tuple(x.csr for x in layouts),
            bitmaps=tuple((bitmap.slots, bitmap.words) for bitmap in term.bitmaps),
        )
        return given, specs.Term(
            bounded=tuple(x is not None for x in term.bounds),
            bounds=self.batches.map_to(stacked.shape[:-3]),
            row_flags=self._optional_map(flags[0]),
            column_flags=self._optional_map(flags[1]),
            ids=tuple((self._map(rows), self._map(columns)) for rows, columns in term.ids),
            id_sides=tuple(
                specs.Side(n, ragged and not self.for_hopper) for n, ragged in zip(extents, self.ragged, strict=True)
            ),
            layouts=tuple(map(self.batches.describe, layouts)),
            bitmaps=tuple((self._map(x.slots), self._map(x.words), x.words.shape[-2]) for x in term.bitmaps),
        )

    def _schedule(self, walks: bool) -> tuple[dict[str, Any], specs.Schedule]:
        rule, config, batches = self.problem.rule, self.config, self.batches
        schedule = specs.Schedule(
            self.flipped, self.matrices, self.lines, batches.summed, False, (), 0, 0, None, 0, False
        )
        if not walks:
            return {}, schedule
        plan = plans.build(rule, (max(config.block_m // config.pack_gqa, 16), config.block_n), self.flipped)
        xp = jnp if isinstance(plan.ends, jax.Array) else np
        records, order = xp.concatenate([plan.ends, plan.shifts], axis=-2).mT, plan.order
        varies = np.broadcast_shapes(records.shape[:-2], () if order is None else order.shape[:-1], batches.result)
        is_ranked = self.for_hopper and xp is np and order is not None
        ranks = np.argsort(-plan.ends[..., -1, :], kind="stable").astype(np.int32) if is_ranked else None
        schedule = dataclasses.replace(
            schedule,
            ranked=is_ranked,
            shared=varies == batches.result,
            records=self._map(records),
            spans=plan.ends.shape[-2],
            masked=plan.masked,
            order=None if order is None else batches.map_to(order.shape[:-1]),
            places=0 if order is None else order.shape[-1],
        )
        return {"records": records, "order": order, "ranks": ranks}, schedule


def _in_base_2(lse: jax.Array) -> jax.Array:
    """NaN where the log-sum-exp is too large for a plain call's weights, so that they are made again with care."""
    return jnp.where((jnp.abs(lse) > LARGE_SCORE.value) & (lse != jnp.inf), jnp.nan, lse * math.log2(math.e))


def _padded(ids: jax.Array, length: int) -> jax.Array:
    return jnp.pad(ids, [(0, 0)] * (ids.ndim - 1) + [(0, length - ids.shape[-1])], constant_values=-1)


def _with_a_slot(layout: Layout) -> Layout:
    """The layout, or one whose tables are not empty and can be passed to a kernel."""
    return layout if layout.capacity else layout.with_capacity(1)


def _or_absent(x: Any) -> Any:
    return () if x is None else x


def _heads(batches: Batches, batch: Shape, length: int, heads: Pair, size: int, ragged: bool) -> specs.Heads:
    wide = math.prod((*batch, length, *heads, size)) > checks.MAX_EXTENT
    maps = batches.map_to((*batch, 1, 1)), batches.map_to(heads)
    return specs.Heads(length, math.prod(heads), size, *maps, wide, ragged)
