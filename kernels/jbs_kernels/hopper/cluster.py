"""Pairs of programs that take their jobs together, so that one load from L2 can serve both.

Each is compiled as a program on its own, and they are launched as clusters of `CONFIG.num_ctas`, which is 1 or 2.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jbs_kernels.hopper import pipeline, ptx


@gluon.jit
def rank(CONFIG: gl.constexpr) -> gl.tensor:
    return gl.program_id(0) % CONFIG.num_ctas


@gluon.jit
def publish_barriers(CONFIG: gl.constexpr) -> None:
    """Lets the partner use the barriers that this program has set up, once the two have met."""
    if CONFIG.num_ctas > 1:
        ptx.emit("fence.mbarrier_init.release.cluster;")


@gluon.jit
def sync(CONFIG: gl.constexpr) -> None:
    """Every warp calls this first, so that no program touches one that has not begun."""
    if CONFIG.num_ctas > 1:
        ptx.emit("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


@gluon.jit
def producer_tail(stages: pipeline.Pipeline, count: gl.tensor, CONFIG: gl.constexpr) -> None:
    """The streamer calls this last. The program must outlive its partner's releases of those `count` slots."""
    if CONFIG.num_ctas > 1:
        for later in range(CONFIG.num_stages):
            pipeline.producer_acquire(stages, count + later)


@gluon.jit
def consumer_release(stages: pipeline.Pipeline, slot: gl.tensor, CONFIG: gl.constexpr) -> None:
    """Gives a slot back to the streamers of both programs, since either may load into it."""
    if CONFIG.num_ctas > 1:
        ptx.request_rewrite("arrive_twice")
    pipeline.consumer_release(stages, slot)


@gluon.jit
def multicast_load(
    source: tma.tensor_descriptor,
    corner: gl.tuple,
    barrier: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
    turn: gl.tensor,
    pred: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """A load that both programs ask for, and that the one whose turn it is carries out."""
    gl.static_assert(tile.shape[0] <= 256 and tile.shape[1] == 64, "a request amends one instruction, so one box")
    if CONFIG.num_ctas > 1:
        ptx.request_rewrite("multicast")
    tma.async_load(source, corner, barrier, tile, pred & (turn % CONFIG.num_ctas == rank(CONFIG)))


@gluon.jit
def first_work_index(CONFIG: gl.constexpr) -> gl.tensor:
    return gl.program_id(0) // CONFIG.num_ctas


@gluon.jit
def next_work_index(tickets_ptr: gl.tensor, last: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """One program draws, and hands the ticket to any partner. For that, each job has a zero after the counter."""
    ticket = gl.to_tensor(0)
    if rank(CONFIG) == 0:
        ticket = pipeline.next_work_index(tickets_ptr, CONFIG.num_ctas)
        if CONFIG.num_ctas > 1:
            gl.atomic_xchg(tickets_ptr + 1 + last, ticket, sem="relaxed")
    else:
        while ticket == 0:
            ticket = gl.load(tickets_ptr + 1 + last, volatile=True)
    return ticket
