"""Launches the kernel that lists the work of paged attention, in arrays that are large enough for any lengths."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jbs.launch.config import power_of_2
from jbs.launch.kernel import launch
from jbs.ops.attention.config import AttentionConfig
from jbs.ops.attention.paged.problem import PagedProblem
from jbs_kernels.attention.specs import WorkSpec
from jbs_kernels.attention.work_items import ITEM_FIELDS
from jbs_kernels.attention.work_list import ROW_FIELDS, paged_work_list_kernel


class WorkList(NamedTuple):
    """`items` and `counts` are those of `specs.PagedInputs`."""

    items: jax.Array
    span_table: jax.Array
    counts: jax.Array


def work_list_of(problem: PagedProblem, spec: WorkSpec) -> WorkList:
    items = spec.most_items
    shapes = (items, ITEM_FIELDS.value), (items, 2 * spec.spans), (2 + spec.split_items // 2,)
    scratch = (ROW_FIELDS.value + 2 * spec.spans, spec.tile_rows)
    *arrays, _ = launch(
        paged_work_list_kernel,
        () if problem.bounds is None else (problem.bounds,),
        problem.is_bad,
        tuple((x.start, x.stop) for x in problem.intervals),
        out=tuple(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in (*shapes, scratch)),
        programs=1,
        config=AttentionConfig(power_of_2(spec.tile_rows, 2, 256), power_of_2(spec.segments, 2, 256), num_warps=8),
        X=spec,
    )
    return WorkList(*arrays)
