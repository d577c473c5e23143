"""Pairs of programs that take their jobs together, so that one load from L2 can serve both.

Each is compiled as a program on its own, and they are launched as clusters of `TILES.cluster`, which is 1 or 2.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jbs_kernels.hopper import amendments, rings


@gluon.jit
def rank(TILES: gl.constexpr) -> gl.tensor:
    return gl.program_id(0) % TILES.cluster


@gluon.jit
def publish_barriers(TILES: gl.constexpr) -> None:
    """Lets the partner use the barriers that this program has set up, once the two have met."""
    if TILES.cluster > 1:
        amendments.emit("fence.mbarrier_init.release.cluster;")


@gluon.jit
def meet(TILES: gl.constexpr) -> None:
    """Every warp calls this first, so that no program touches one that has not begun."""
    if TILES.cluster > 1:
        amendments.emit("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


@gluon.jit
def drain(ring: rings.Ring, count: gl.tensor, TILES: gl.constexpr) -> None:
    """The streamer calls this last. The program must outlive its partner's releases of those `count` slots."""
    if TILES.cluster > 1:
        for later in range(TILES.stages):
            rings.claim(ring, count + later)


@gluon.jit
def release(ring: rings.Ring, slot: gl.tensor, TILES: gl.constexpr) -> None:
    """Gives a slot back to the streamers of both programs, since either may load into it."""
    if TILES.cluster > 1:
        amendments.request("arrive_twice")
    rings.release(ring, slot)


@gluon.jit
def load_for_all(
    source: tma.tensor_descriptor,
    corner: gl.tuple,
    barrier: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
    turn: gl.tensor,
    pred: gl.tensor,
    TILES: gl.constexpr,
) -> None:
    """A load that both programs ask for, and that the one whose turn it is carries out."""
    gl.static_assert(tile.shape[0] <= 256 and tile.shape[1] == 64, "a request amends one instruction, so one box")
    if TILES.cluster > 1:
        amendments.request("multicast")
    tma.async_load(source, corner, barrier, tile, pred & (turn % TILES.cluster == rank(TILES)))


@gluon.jit
def first_ticket(TILES: gl.constexpr) -> gl.tensor:
    return gl.program_id(0) // TILES.cluster


@gluon.jit
def next_ticket(tickets_ptr: gl.tensor, last: gl.tensor, TILES: gl.constexpr) -> gl.tensor:
    """One program draws, and hands the ticket to any partner. For that, each job has a zero after the counter."""
    ticket = gl.to_tensor(0)
    if rank(TILES) == 0:
        ticket = rings.next_ticket(tickets_ptr, TILES.cluster)
        if TILES.cluster > 1:
            gl.atomic_xchg(tickets_ptr + 1 + last, ticket, sem="relaxed")
    else:
        while ticket == 0:
            ticket = gl.load(tickets_ptr + 1 + last, volatile=True)
    return ticket
