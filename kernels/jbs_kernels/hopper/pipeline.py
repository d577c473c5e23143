"""How the warps of a program hand each other slots of shared memory.

Each side counts the slots that it has passed. That count gives the slot, and the phase of its barriers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from jbs_kernels.hopper.ptx import emit


class Pipeline(NamedTuple):
    full: gl.shared_memory_descriptor  # a barrier for each slot
    empty: gl.shared_memory_descriptor


@gluon.jit
def new_pipeline(SLOTS: gl.constexpr, READERS: gl.constexpr) -> Pipeline:
    pipeline = Pipeline(mbarrier.allocate_mbarrier(SLOTS), mbarrier.allocate_mbarrier(SLOTS))
    for slot in gl.static_range(SLOTS):
        mbarrier.init(pipeline.full.index(slot), 1)
        mbarrier.init(pipeline.empty.index(slot), READERS)
    return pipeline


@gluon.jit
def stage_of(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % pipeline.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // pipeline.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def producer_acquire(pipeline: Pipeline, count: gl.tensor) -> gl.tensor:
    """The writer's next slot, once all its readers have let go of it."""
    mbarrier.wait(pipeline.empty.index(stage_of(pipeline, count)), _phase(pipeline, count) ^ 1)
    return stage_of(pipeline, count)


@gluon.jit
def producer_expect(pipeline: Pipeline, slot: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Hands over a slot as soon as loads of that size have reported to the barrier that is returned."""
    mbarrier.expect(pipeline.full.index(slot), BYTES)
    return pipeline.full.index(slot)


@gluon.jit
def consumer_wait(pipeline: Pipeline, count: gl.tensor, pred: gl.tensor = True) -> gl.tensor:
    """A reader's next slot, once it is full."""
    mbarrier.wait(pipeline.full.index(stage_of(pipeline, count)), _phase(pipeline, count), pred=pred)
    return stage_of(pipeline, count)


@gluon.jit
def hold_order(pipeline: Pipeline, count: gl.tensor, pred: gl.tensor = True) -> None:
    """Waits again for a slot that is already held.

    ptxas lifts a wait for a product above the arithmetic that should hide it, but not above this loop.
    """
    consumer_wait(pipeline, count, pred)


@gluon.jit
def consumer_release(pipeline: Pipeline, slot: gl.tensor, pred: gl.tensor = True) -> None:
    mbarrier.arrive(pipeline.empty.index(slot), pred=pred)


@gluon.jit
def new_scalars(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for integers that travel with a slot."""
    return gl.allocate_shared_memory(gl.int32, [COUNT, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def write_scalar(scalars: gl.shared_memory_descriptor, index: gl.tensor, value: gl.tensor) -> None:
    scalars.index(index).store(gl.full([1], value, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))


@gluon.jit
def read_scalar(scalars: gl.shared_memory_descriptor, index: gl.tensor) -> gl.tensor:
    return gl.max(scalars.index(index).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


class Mailbox(NamedTuple):
    """A ring of one slot that holds only scalars."""

    pipeline: Pipeline
    scalars: gl.shared_memory_descriptor


@gluon.jit
def new_mailbox(NOTES: gl.constexpr, READERS: gl.constexpr) -> Mailbox:
    return Mailbox(new_pipeline(1, READERS), new_scalars(NOTES))


@gluon.jit
def post(box: Mailbox, values: gl.tuple) -> None:
    """Fills a mailbox that has been claimed."""
    for index in gl.static_range(len(values)):
        write_scalar(box.scalars, index, values[index])
    mbarrier.arrive(box.pipeline.full.index(0))


@gluon.jit
def collect(box: Mailbox, count: gl.tensor) -> gl.tuple:
    consumer_wait(box.pipeline, count)
    values: gl.tuple = ()
    NOTES: gl.constexpr = box.scalars.shape[0]
    for index in gl.static_range(NOTES):
        values = values + (read_scalar(box.scalars, index),)
    return values


@gluon.jit
def next_work_index(tickets_ptr: gl.tensor, CLUSTER: gl.constexpr = 1) -> gl.tensor:
    """A piece of work that no program has taken. Each program's or cluster's first is its own number."""
    return gl.num_programs(0) // CLUSTER + gl.atomic_add(tickets_ptr, 1, sem="relaxed")


@gluon.constexpr_function
def _named_barrier(action: str, group: int) -> str:
    """Triton numbers its own barriers from 0, with one for each partition."""
    return f"bar.{action} {14 + group}, 256;"


@gluon.jit
def ping_pong_wait(GROUP: gl.constexpr) -> None:
    """Two warpgroups take turns to start products, so that one's softmax runs during the other's products."""
    emit(_named_barrier("sync", GROUP))


@gluon.jit
def ping_pong_arrive(GROUP: gl.constexpr) -> None:
    emit(_named_barrier("arrive", 1 - GROUP))


@gluon.jit
def sync_warpgroups() -> None:
    """Waits for the other warpgroup, in a kernel that takes no turns."""
    ping_pong_wait(0)
