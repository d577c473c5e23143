"""Turns a `PagedProblem` into the arguments of attention's forward kernels."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jbs.core import backends, device
from jbs.launch.describe import Batches, input_precision
from jbs.ops.attention.kernel_arguments import Pass
from jbs.ops.attention.paged.config import Launch
from jbs.ops.attention.paged.problem import PagedProblem
from jbs.ops.attention.paged.work_list import WorkList, work_list_of
from jbs_kernels.attention import specs


@dataclasses.dataclass(frozen=True)
class PagedPass(Pass):
    """One launch over the work items of the sequences that `spec` picks."""

    problem: PagedProblem
    spec: specs.WorkSpec = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, problem: PagedProblem, launch: Launch, *, for_hopper: bool = False) -> "PagedPass":
        batches = Batches(problem.batch, problem.batch)
        return cls(problem, batches, launch.config, spec=launch.spec, for_hopper=for_hopper)

    @functools.cached_property
    def work_list(self) -> WorkList:
        return work_list_of(self.problem, self.spec)

    @property
    def extra_rows(self) -> int:
        return 1

    @property
    def matrices(self) -> int:
        return self.batches.matrices // self.spec.pack_gqa

    @property
    def tile_rows(self) -> int:
        return self.spec.most_items

    @property
    def partial_size(self) -> int:
        """The entries of the partial results that this launch needs."""
        return self.spec.split_items * self.matrices * self.spec.rows * (self.problem.head_dim_v + 2)

    def arguments(self, *, uses_plan: bool = True) -> tuple[tuple[Any, ...], specs.Call]:
        raw_inputs, call = super().arguments()
        problem, work = self.problem, self.work_list
        scale = () if problem.value_scale is None else problem.value_scale
        paged = specs.PagedInputs(problem.page_table, work.items, work.counts, scale)
        paging = specs.Paging(
            num_pages=problem.k.shape[-2] // problem.pool.page_size,
            page_size=problem.pool.page_size,
            max_pages=problem.page_table.shape[-1],
            float8=None if problem.k.dtype == problem.q.dtype else problem.k.dtype.name,
            converts_float8=device.target().capability >= 89 and not backends.is_interpreted(),
            value_scale=self._optional_map(problem.value_scale),
            work=self.spec,
            packed_out=self.packed(call.results[0]) if self.for_hopper else None,
        )
        return tuple(specs.Inputs(*raw_inputs)._replace(paged=tuple(paged))), dataclasses.replace(call, paging=paging)

    def packed(self, x: specs.TokenArray) -> specs.TokenArray:
        """q or the output as an array of a work item's rows. Hopper's kernel packs all the heads or none."""
        pack = self.spec.pack_gqa
        return x if pack == 1 else dataclasses.replace(x, length=x.length * pack, heads=1, head_map=())

    def _keys_and_values(self) -> list[tuple[Any, specs.TokenArray]]:
        """No tile is partial, since the loader stays within the sequence, and the mask hides what lies past it."""
        problem, slots = self.problem, self.problem.k.shape[-2:-1]
        is_tf32 = input_precision(problem.k.dtype, problem.precision) == "tf32"
        k, v = (
            self._token_array(self.batches, slots, (problem.heads[0], 1), head_dim, 1)
            for head_dim in (problem.head_dim, problem.head_dim_v)
        )
        k, v = (dataclasses.replace(x, partial_tile=False, tf32=is_tf32) for x in (k, v))
        if problem.v is None:
            return [(problem.k, k), ((), v)]
        in_pairs = problem.v.dtype.itemsize == 1 and v.head_dim % 2 == 0 and min(v.widths) >= 32
        return [(problem.k, k), (problem.v, dataclasses.replace(v, in_pairs=in_pairs))]

    def _schedule(self, uses_plan: bool) -> tuple[dict[str, Any], specs.Schedule]:
        spans, has_functions = self.spec.spans, any(x.predicates or x.excluded for x in self.problem.rule.terms)
        masked = spans if has_functions else 2 * self.spec.terms
        schedule = specs.Schedule(False, self.matrices, self.tile_rows, 1, True, (), spans, masked, None, 0, False)
        return {"span_table": self.work_list.span_table}, schedule


def results_of(*passes: PagedPass) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The output, the log-sum-exp, and partial results that are large enough for each of the launches in turn."""
    problem, size = passes[0].problem, max(1, *(x.partial_size for x in passes))
    return problem.output, problem.per_query, jax.ShapeDtypeStruct((size,), jnp.float32)
