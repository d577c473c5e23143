"""Thread block clusters of two programs, which take their work tiles together and share loads by TMA multicast.

The kernel is compiled as if each program ran alone, and is launched in clusters of `CONFIG.num_ctas`, which is 1 or 2.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jbs_kernels.hopper import pipeline, ptx


@gluon.jit
def rank(CONFIG: gl.constexpr) -> gl.tensor:
    """This program's rank within its cluster."""
    return gl.program_id(0) % CONFIG.num_ctas


@gluon.jit
def publish_barriers(CONFIG: gl.constexpr) -> None:
    """Makes this program's initialised mbarriers visible to its peer, from the next `sync` on."""
    if CONFIG.num_ctas > 1:
        ptx.emit("fence.mbarrier_init.release.cluster;")


@gluon.jit
def sync(CONFIG: gl.constexpr) -> None:
    """A cluster-wide barrier. Every warp calls it first, so that no program accesses a peer that has not started."""
    if CONFIG.num_ctas > 1:
        ptx.emit("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


@gluon.jit
def producer_tail(stages: pipeline.Pipeline, count: gl.tensor, CONFIG: gl.constexpr) -> None:
    """Waits until all `count` stages that the producer warp has filled are released. That warp calls it last.

    The peer's consumers arrive at this program's barriers, so the program must not exit before they have done so.
    """
    if CONFIG.num_ctas > 1:
        for offset in range(CONFIG.num_stages):
            pipeline.producer_acquire(stages, count + offset)


@gluon.jit
def consumer_release(stages: pipeline.Pipeline, stage: gl.tensor, CONFIG: gl.constexpr) -> None:
    """Releases a stage to the producer warps of both programs, since either may load into it."""
    if CONFIG.num_ctas > 1:
        ptx.request_rewrite("arrive_twice")
    pipeline.consumer_release(stages, stage)


@gluon.jit
def multicast_load(
    descriptor: tma.tensor_descriptor,
    coords: gl.tuple,
    barrier: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
    issuer: gl.tensor,
    pred: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """A TMA load into the shared memory of both programs. Both call it, and rank `issuer % num_ctas` issues it."""
    gl.static_assert(tile.shape[0] <= 256 and tile.shape[1] == 64, "a request rewrites one instruction, so one box")
    if CONFIG.num_ctas > 1:
        ptx.request_rewrite("multicast")
    tma.async_load(descriptor, coords, barrier, tile, pred & (issuer % CONFIG.num_ctas == rank(CONFIG)))


@gluon.jit
def first_work_index(CONFIG: gl.constexpr) -> gl.tensor:
    return gl.program_id(0) // CONFIG.num_ctas


@gluon.jit
def next_work_index(work_counter_ptr: gl.tensor, previous_index: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """Fetches the cluster's next work index. Rank 0 increments the work counter and passes the index to its peer.

    The counter is followed in memory by one word for each work tile, which starts as zero. Rank 0 writes the new index
    to the word of `previous_index`, and the peer spins on that word.
    """
    work_index = gl.to_tensor(0)
    if rank(CONFIG) == 0:
        work_index = pipeline.next_work_index(work_counter_ptr, CONFIG.num_ctas)
        if CONFIG.num_ctas > 1:
            gl.atomic_xchg(work_counter_ptr + 1 + previous_index, work_index, sem="relaxed")
    else:
        while work_index == 0:
            work_index = gl.load(work_counter_ptr + 1 + previous_index, volatile=True)
    return work_index
