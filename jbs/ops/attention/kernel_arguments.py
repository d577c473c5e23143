"""Turns a `Problem` into the arguments that all attention kernels share: `specs.Inputs` and `specs.Call`."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
import numpy as np

from jbs.base import checks
from jbs.base.checks import Pair, Shape
from jbs.core.operand import Operand
from jbs.expressions import derivatives
from jbs.expressions.program import Function
from jbs.launch.describe import Batches, input_precision
from jbs.masks import plan as plans
from jbs.masks.rule import Rule, Term
from jbs.ops.attention import plan_kernels
from jbs.ops.attention.config import AttentionConfig, chunk_widths, num_parts
from jbs.ops.attention.function_arguments import FunctionArguments, with_a_slot, with_derivative
from jbs.ops.attention.problem import Cotangent, Problem
from jbs.sparse.layout import grid_of
from jbs_kernels.attention import specs
from jbs_kernels.attention.main_loop import LARGE_SCORE
from jbs_kernels.common.specs import BatchMap

# The weights under this cap span 2^173, of which `hopper_forward.CAP_HEADROOM` lies above 1.
_LARGEST_CAP = 60


@dataclasses.dataclass(frozen=True)
class Pass:
    """One kernel launch over a problem, forward or backward.

    Attributes:
        batches: The batch shapes of the problem and of the result. A program sums over the axes where they differ.
        kv_major: Whether a program owns keys and loops over queries.
        cotangent: For a backward pass, `dout` and the softmax statistics.
        for_hopper: Whether to order a static layout's tile rows longest first, and to pad segment ids to whole tiles so
            that loading them takes few registers.
        differentiated: The numbers of the score function's arrays whose gradients the kernel computes, in place of the
            tokens'.
    """

    problem: Problem
    batches: Batches
    config: AttentionConfig
    kv_major: bool = False
    cotangent: Cotangent | None = None
    for_hopper: bool = False
    differentiated: tuple[int, ...] = ()

    @property
    def tile(self) -> Pair:
        """The numbers of queries and of keys in a tile."""
        return (
            (self.config.block_n, self.config.block_m) if self.kv_major else (self.config.block_m, self.config.block_n)
        )

    @property
    def partial_tile(self) -> tuple[bool, bool]:
        """Whether a tile can reach past the last query, and whether it can reach past the last key."""
        return self.extra_rows > 0, self.problem.shape[1] % self.tile[1] != 0

    @property
    def extra_rows(self) -> int:
        """How far a tile can reach past the last query. With `pack_gqa`, its spare rows all lie there."""
        return self.tile[0] if self.config.pack_gqa > 1 else -self.problem.shape[0] % self.tile[0]

    @property
    def matrices(self) -> int:
        group = self.problem.heads[1]
        packs = -(-group // self.config.pack_gqa)
        return self.batches.matrices if self.config.pack_gqa == 1 else self.batches.matrices // group * packs

    @property
    def tile_rows(self) -> int:
        return 1 if self.config.pack_gqa > 1 else grid_of(self.problem.shape, self.tile)[self.kv_major]

    @property
    def programs(self) -> int:
        return self.matrices * self.tile_rows * self.config.num_splits

    @property
    def results(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The shapes of the output, or of the resident tokens' gradients, with a leading axis for the splits."""
        *batch, key_heads, group = self.batches.result
        problem, splits = self.problem, self.config.num_splits
        head_dims = (
            (problem.head_dim, problem.head_dim_v)[: 1 + self.kv_major] if self.cotangent else (problem.head_dim_v,)
        )
        shape = (splits, *batch, problem.shape[self.kv_major], key_heads, group)
        dtype = problem.q.dtype if splits == 1 else jnp.float32
        return tuple(jax.ShapeDtypeStruct((*shape, head_dim), dtype) for head_dim in head_dims)

    @property
    def forward_results(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """`results`, and then the shapes of each split's `row_max` and `row_sum`."""
        per_query = jax.ShapeDtypeStruct((self.config.num_splits, *self.problem.per_query.shape), jnp.float32)
        return *self.results, per_query, per_query

    def arguments(self, *, uses_plan: bool = True) -> tuple[tuple[Any, ...], specs.Call]:
        """The kernel's `Inputs`, as a plain tuple, and its `Call`.

        `uses_plan` is False for a kernel that chooses its own tiles instead of following the mask's plan.
        """
        problem, (cotangent, stats) = self.problem, self.cotangent or (None, ())
        # A split of a long tile row may hold only very low scores, as with ALiBi, and folding would have it retried.
        folds_scale = problem.q.dtype.itemsize == 2 and (problem.score is None or self.for_hopper)
        statistics = tuple(stats)[:3]
        if folds_scale and statistics:
            statistics += (_in_base_2(statistics[0]),)
        (q, q_spec), ((k, k_spec), (v, v_spec)) = self._tokens(problem.q, 0), self._keys_and_values()
        dout, dout_spec = ((), None) if cotangent is None else self._tokens(cotangent, 0)
        score, gradient_scale = self._score()
        is_approximate = problem.q.dtype.itemsize == 2
        score_arrays, score_spec = self.functions.of(score, is_approximate=is_approximate)
        dropout_arrays, dropout_spec = self.functions.of(problem.dropout)
        # If the mask has one term, its plan visits only stored blocks, so the kernel need not search the layouts.
        terms = [self._term(term, not uses_plan or len(problem.rule.terms) > 1) for term in problem.rule.terms]
        tables, schedule = self._schedule(uses_plan)
        flags = problem.overflow(self.batches.result)
        inputs = specs.Inputs(
            q,
            k,
            v,
            dout,
            statistics=statistics,
            **{name: _or_absent(tables.get(name)) for name in ("span_table", "tile_list", "row_order", "row_ranges")},
            terms=tuple(tuple(term_inputs) for term_inputs, _ in terms),
            score=score_arrays,
            dropout=dropout_arrays,
            sinks=_or_absent(problem.sinks),
            overflow=() if flags is None else jnp.broadcast_to(flags, self.batches.result),
            paged=(),
        )
        call = specs.Call(
            q_spec,
            k_spec,
            v_spec,
            dout_spec,
            results=tuple(self.describe_result(x.shape) for x in self.results),
            shares_latent=problem.v is None,
            group=problem.heads[1],
            num_batch_heads=math.prod(self.batches.joint),
            statistics=tuple(map(self._map, statistics)),
            schedule=schedule,
            folds_scale=folds_scale,
            terms=tuple(spec for _, spec in terms),
            scale=problem.scale,
            score=score_spec,
            is_capped=_is_capped(problem),
            gradient_scale=problem.scale * gradient_scale,
            guards_derivative=score is not None and derivatives.may_be_nan(score.program),
            dropout=dropout_spec,
            sinks=self._optional_map(problem.sinks),
            dropout_scale=1 / (1 - problem.dropout_rate),
            staged=self.config.staged,
            may_overflow=flags is not None,
            precision=input_precision(problem.q.dtype, problem.precision),
        )
        return tuple(inputs), call

    @property
    def functions(self) -> FunctionArguments:
        return FunctionArguments(self.batches, self.problem.shape, self.tile, self.partial_tile, self.extra_rows)

    def _score(self) -> tuple[Function | None, float]:
        """The score function with the derivatives that this kernel needs, and their constant factor."""
        score = self.problem.score
        if score is None or self.cotangent is None:
            return score, 1.0
        if self.differentiated:
            return Function(derivatives.of_arrays(score.program, self.differentiated), score.arrays), 1.0
        return with_derivative(score)

    def describe_result(self, shape: Shape) -> specs.TokenArray:
        """Describes one of the `results`, whose matrices are indexed by split and then by batch-head."""
        *batch, length, key_heads, group, head_dim = shape
        numbering = Batches((*batch, key_heads, group), (*batch, key_heads, group))
        return self._token_array(numbering, (*batch, length), (key_heads, group), head_dim, self.kv_major)

    def _token_array(self, batches: Batches, shape: Shape, heads: Pair, head_dim: int, side: int) -> specs.TokenArray:
        """`shape` is the batch's and the length."""
        wide = math.prod((*shape, *heads, head_dim)) > checks.MAX_EXTENT
        maps = batches.map_to((*shape[:-1], 1, 1)), batches.map_to(heads)
        widths = self._widths(head_dim)
        return specs.TokenArray(
            shape[-1], math.prod(heads), head_dim, widths, num_parts(self.problem), *maps, wide, self.partial_tile[side]
        )

    def _widths(self, head_dim: int) -> tuple[int, ...]:
        problem, widest = self.problem, self.config.widest_chunk
        if problem.v is not None:
            return chunk_widths(problem, head_dim, widest, self.for_hopper)
        # The values are then the keys' first chunks.
        widths = (256, 256, 64) if self.for_hopper else chunk_widths(problem, problem.head_dim, widest)
        return widths[: 1 + sum(end < head_dim for end in itertools.accumulate(widths))]

    def _map(self, x: Any) -> BatchMap:
        return self.batches.map_to(x.shape[:-2])

    def _optional_map(self, x: Any) -> BatchMap | None:
        return None if x is None else self._map(x)

    def _keys_and_values(self) -> list[tuple[Any, specs.TokenArray]]:
        return [self._tokens(x, 1) for x in (self.problem.k, self.problem.v)]

    def _tokens(self, x: jax.Array, side: int) -> tuple[Any, specs.TokenArray]:
        """The kernel argument for an array of queries (side 0) or of keys (side 1), and its description."""
        heads = (self.problem.heads[0], 1) if side else self.problem.heads
        head_dim, length = x.shape[-1] // math.prod(heads), x.shape[-2]
        spec = self._token_array(self.batches, (*x.shape[:-4], length), heads, head_dim, side)
        spec = dataclasses.replace(spec, tf32=input_precision(x.dtype, self.problem.precision) == "tf32")
        # Resident tiles are loaded only once, and arrive sooner without TMA's barriers.
        if not self.config.use_tma or head_dim * x.dtype.itemsize % 16 or side == self.kv_major:
            return x, spec
        shape = (math.prod(x.shape[:-2]), spec.heads, length, head_dim)
        strides = (length * x.shape[-1], head_dim, x.shape[-1], 1)
        descriptors = tuple(
            jax_triton.TensorDescriptor(x, shape, strides, (1, 1, self.tile[side], width), round_f32_to_tf32=spec.tf32)
            for width in spec.widths
        )
        return (x, descriptors), dataclasses.replace(spec, tma=self.tile[side])

    def _term(self, term: Term, searches_layouts: bool) -> tuple[specs.TermInputs, specs.Term]:
        stacked = plan_kernels.stacked_bounds(term) if any(x is not None for x in term.bounds) else None
        flags = [None if x is None else x.astype(jnp.int32) for x in (term.row_flags, term.column_flags)]
        layouts = [Operand(None, with_a_slot(x)) for x in term.layouts if searches_layouts or x.has_small_blocks]
        ids, shape = term.ids, self.problem.shape
        functions, excluded = (
            [*map(self.functions.of, term.functions(shape))],
            [self._term(other, True) for other in term.excluded],
        )
        extents = [
            length + -length % step if self.for_hopper else length
            for length, step in zip(shape, self.tile, strict=True)
        ]
        if tuple(extents) != shape:
            ids = tuple((_padded(rows.mT, extents[0]), _padded(columns, extents[1])) for rows, columns in ids)
        term_inputs = specs.TermInputs(
            bounds=_or_absent(stacked),
            flags=tuple(map(_or_absent, flags)),
            ids=ids,
            layouts=tuple(x.csr for x in layouts),
            bitmaps=tuple((bitmap.slots, bitmap.words) for bitmap in term.bitmaps),
            functions=tuple(arrays for arrays, _ in functions),
            excluded=tuple(tuple(other) for other, _ in excluded),
        )
        return term_inputs, specs.Term(
            bounded=tuple(x is not None for x in term.bounds),
            bounds=None if stacked is None else self.batches.map_to(stacked.shape[:-3]),
            row_flags=self._optional_map(flags[0]),
            column_flags=self._optional_map(flags[1]),
            ids=tuple((self._map(rows), self._map(columns)) for rows, columns in term.ids),
            id_sides=tuple(
                specs.Side(n, partial_tile and not self.for_hopper)
                for n, partial_tile in zip(extents, self.partial_tile, strict=True)
            ),
            layouts=tuple(map(self.batches.describe, layouts)),
            bitmaps=tuple((self._map(x.slots), self._map(x.words), x.words.shape[-2]) for x in term.bitmaps),
            functions=tuple(spec for _, spec in functions),
            excluded=tuple(spec for _, spec in excluded),
        )

    def _schedule(self, uses_plan: bool) -> tuple[dict[str, Any], specs.Schedule]:
        """Builds the mask's plan for this tile size. Returns its arrays, by their names in `Inputs`, and its spec."""
        rule, config, batches = self.problem.rule, self.config, self.batches
        schedule = specs.Schedule(
            self.kv_major, self.matrices, self.tile_rows, batches.summed, False, (), 0, 0, None, 0, False
        )
        if not uses_plan:
            return {}, schedule
        tile = max(config.block_m // config.pack_gqa, 16), config.block_n
        span_table, masked_spans, tile_list = _planned(rule, tile, self.kv_major)
        spans = span_table.shape[-1] // 2
        varies = np.broadcast_shapes(
            span_table.shape[:-2], () if tile_list is None else tile_list.shape[:-1], batches.result
        )
        longest_first = self.for_hopper and isinstance(span_table, np.ndarray) and tile_list is not None
        row_order = np.argsort(-span_table[..., spans - 1], kind="stable").astype(np.int32) if longest_first else None
        schedule = dataclasses.replace(
            schedule,
            longest_first=longest_first,
            shares_plan=varies == batches.result,
            span_table=self._map(span_table),
            num_spans=spans,
            masked_spans=masked_spans,
            tile_list=None if tile_list is None else batches.map_to(tile_list.shape[:-1]),
            tile_list_length=0 if tile_list is None else tile_list.shape[-1],
        )
        tables = {"span_table": span_table, "tile_list": tile_list, "row_order": row_order}
        return tables | ({"row_ranges": plans.row_ranges(span_table)} if config.is_ordered else {}), schedule


def _planned(rule: Rule, tile: Pair, transposed: bool) -> tuple[Any, int, Any]:
    """The span table of the mask's plan, how many of its spans need masking, and its tile list."""
    if plan_kernels.can_plan(rule):
        return plan_kernels.span_table(rule, tile, transposed), plan_kernels.MASKED_SPANS, None
    plan = plans.build(rule, tile, transposed)
    xp = jnp if isinstance(plan.ends, jax.Array) else np
    return xp.concatenate([plan.ends, plan.shifts], axis=-2).mT, plan.masked, plan.tile_list


def _is_capped(problem: Problem) -> bool:
    """Whether the last thing done to a score is a soft cap whose whole range bfloat16 weights can span."""
    if problem.score is None or problem.q.dtype != jnp.bfloat16:
        return False
    program = problem.score.program
    return program.nodes[program.outputs[0]].op == "tanh" and problem.scale <= _LARGEST_CAP


def _in_base_2(lse: jax.Array) -> jax.Array:
    """The lse in base 2. It is NaN where it is too large to fold the scale into exp2, which forces a NaN retry."""
    return jnp.where((jnp.abs(lse) > LARGE_SCORE.value) & (lse != jnp.inf), jnp.nan, lse * math.log2(math.e))


def _padded(ids: jax.Array, length: int) -> jax.Array:
    return jnp.pad(ids, [(0, 0)] * (ids.ndim - 1) + [(0, length - ids.shape[-1])], constant_values=-1)


def _or_absent(x: Any) -> Any:
    return () if x is None else x
