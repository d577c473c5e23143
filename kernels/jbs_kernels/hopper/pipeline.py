"""Producer-consumer pipelines over shared memory, with a full and an empty mbarrier for each stage.

Each side keeps a `count` of the stages that it has passed, which gives both the stage index and the barriers' phase.
The file also has the work counter of the persistent kernels and the barriers for ping-pong scheduling.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from jbs_kernels.hopper.ptx import emit, request_rewrite


class Pipeline(NamedTuple):
    full: gl.shared_memory_descriptor  # an mbarrier for each stage
    empty: gl.shared_memory_descriptor


@gluon.jit
def new_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocates an mbarrier for each stage.

    They must be used. Triton gives the memory of an unused one to a tile, which the initialisation can then overwrite.
    """
    barriers = mbarrier.allocate_mbarrier(STAGES)
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@gluon.jit
def new_pipeline(STAGES: gl.constexpr, CONSUMERS: gl.constexpr, PRODUCERS: gl.constexpr = 1) -> Pipeline:
    return Pipeline(new_barriers(STAGES, PRODUCERS), new_barriers(STAGES, CONSUMERS))


@gluon.jit
def stage_of(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % pipeline.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // pipeline.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def producer_acquire(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    """Waits until all consumers have released the producer's next stage, and returns its index."""
    mbarrier.wait(pipeline.empty.index(stage_of(pipeline, count)), _phase(pipeline, count) ^ 1)
    return stage_of(pipeline, count)


@gluon.jit
def producer_expect(pipeline: Pipeline, stage: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Returns the stage's full barrier, set to complete once TMA loads of `BYTES` bytes in all have arrived at it."""
    mbarrier.expect(pipeline.full.index(stage), BYTES)
    return pipeline.full.index(stage)


@gluon.jit
def producer_commit(pipeline: Pipeline, stage: gl.tensor) -> None:
    """Marks as full a stage that the producer's own threads have written."""
    mbarrier.arrive(pipeline.full.index(stage))


@gluon.jit
def consumer_wait(pipeline: Pipeline, count: gl.tensor, pred: gl.tensor = True) -> gl.tensor:
    """Waits until the consumer's next stage is full, and returns its index."""
    mbarrier.wait(pipeline.full.index(stage_of(pipeline, count)), _phase(pipeline, count), pred=pred)
    return stage_of(pipeline, count)


@gluon.jit
def scheduling_barrier(pipeline: Pipeline, count: gl.tensor, pred: gl.tensor = True) -> None:
    """A scheduling barrier for ptxas: waits again for a stage that the consumer already holds.

    ptxas hoists a wgmma wait above the arithmetic that should overlap with the wgmma, but it does not hoist it above
    the spin loop of an mbarrier wait.
    """
    consumer_wait(pipeline, count, pred)


@gluon.jit
def own_block() -> gl.tensor:
    """A condition that always holds, although the compilers cannot tell.

    ptxas hoists a wgmma wait above the arithmetic that should overlap with the wgmma, unless that is under a branch.
    """
    return gl.inline_asm_elementwise("mov.u32 $0, %nctaid.y;", "=r", [], gl.int32, is_pure=True, pack=1) == 1


@gluon.jit
def consumer_release(pipeline: Pipeline, stage: gl.tensor, pred: gl.tensor = True) -> None:
    mbarrier.arrive(pipeline.empty.index(stage), pred=pred)


@gluon.jit
def warp_commit(pipeline: Pipeline, stage: gl.tensor, pred: gl.tensor = True) -> None:
    """`producer_commit` for a pipeline that counts each warp as a producer, so that no warp waits for another."""
    request_rewrite("arrive_per_warp")
    mbarrier.wait(pipeline.full.index(stage), gl.to_tensor(pred).to(gl.int32))


@gluon.jit
def new_scalars(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocates shared memory for `COUNT` integers that are passed along with pipeline stages."""
    return gl.allocate_shared_memory(gl.int32, [COUNT, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def write_scalar(scalars: gl.shared_memory_descriptor, index: gl.tensor, value: gl.tensor) -> None:
    scalars.index(index).store(gl.full([1], value, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))


@gluon.jit
def read_scalar(scalars: gl.shared_memory_descriptor, index: gl.tensor) -> gl.tensor:
    return gl.max(scalars.index(index).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


class Mailbox(NamedTuple):
    """A pipeline of one stage that holds only integers. The scheduler warp posts work tiles through it."""

    pipeline: Pipeline
    scalars: gl.shared_memory_descriptor


@gluon.jit
def new_mailbox(FIELDS: gl.constexpr, CONSUMERS: gl.constexpr) -> Mailbox:
    return Mailbox(new_pipeline(1, CONSUMERS), new_scalars(FIELDS))


@gluon.jit
def post(mailbox: Mailbox, values: gl.tuple) -> None:
    """Writes `values` to a mailbox and marks it full. The mailbox must be new, or acquired with `producer_acquire`."""
    for index in gl.static_range(len(values)):
        write_scalar(mailbox.scalars, index, values[index])
    producer_commit(mailbox.pipeline, 0)


@gluon.jit
def collect(mailbox: Mailbox, count: gl.tensor) -> gl.tuple:
    """Waits for message number `count` and returns its integers. The caller must release the mailbox."""
    consumer_wait(mailbox.pipeline, count)
    values: gl.tuple = ()
    FIELDS: gl.constexpr = mailbox.scalars.shape[0]
    for index in gl.static_range(FIELDS):
        values = values + (read_scalar(mailbox.scalars, index),)
    return values


@gluon.jit
def next_work_index(work_counter_ptr: gl.tensor, CLUSTER_SIZE: gl.constexpr = 1) -> gl.tensor:
    """Takes the next work index from the global atomic counter.

    Each program or cluster starts with its own index as its first work index, so the counter continues after those.
    """
    return gl.num_programs(0) // CLUSTER_SIZE + gl.atomic_add(work_counter_ptr, 1, sem="relaxed")


@gluon.constexpr_function
def _named_barrier(action: str, warpgroup: int) -> str:
    """PTX for named barrier 14 or 15. Triton numbers its own from 0, with one for each warp partition."""
    return f"bar.{action} {14 + warpgroup}, 256;"


@gluon.jit
def ping_pong_wait(WARPGROUP: gl.constexpr) -> None:
    """Waits for this warpgroup's turn to issue wgmmas, so that one warpgroup's softmax overlaps the other's GEMMs."""
    emit(_named_barrier("sync", WARPGROUP))


@gluon.jit
def ping_pong_arrive(WARPGROUP: gl.constexpr) -> None:
    """Gives the turn to the other warpgroup."""
    emit(_named_barrier("arrive", 1 - WARPGROUP))
