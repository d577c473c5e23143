"""How the warps of a program hand each other slots of shared memory.

Each side counts the slots that it has passed. That count gives the slot, and the phase of its barriers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from jbs_kernels.hopper.amendments import emit


class Ring(NamedTuple):
    full: gl.shared_memory_descriptor  # a barrier for each slot
    empty: gl.shared_memory_descriptor


@gluon.jit
def new_ring(SLOTS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    ring = Ring(mbarrier.allocate_mbarrier(SLOTS), mbarrier.allocate_mbarrier(SLOTS))
    for slot in gl.static_range(SLOTS):
        mbarrier.init(ring.full.index(slot), 1)
        mbarrier.init(ring.empty.index(slot), READERS)
    return ring


@gluon.jit
def slot_of(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _lap(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def claim(ring: Ring, count: gl.tensor) -> gl.tensor:
    """The writer's next slot, once all its readers have let go of it."""
    mbarrier.wait(ring.empty.index(slot_of(ring, count)), _lap(ring, count) ^ 1)
    return slot_of(ring, count)


@gluon.jit
def expect(ring: Ring, slot: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Hands over a slot as soon as loads of that size have reported to the barrier that is returned."""
    mbarrier.expect(ring.full.index(slot), BYTES)
    return ring.full.index(slot)


@gluon.jit
def receive(ring: Ring, count: gl.tensor, pred: gl.tensor = True) -> gl.tensor:
    """A reader's next slot, once it is full."""
    mbarrier.wait(ring.full.index(slot_of(ring, count)), _lap(ring, count), pred=pred)
    return slot_of(ring, count)


@gluon.jit
def hold_order(ring: Ring, count: gl.tensor, pred: gl.tensor = True) -> None:
    """Waits again for a slot that is already held.

    ptxas lifts a wait for a product above the arithmetic that should hide it, but not above this loop.
    """
    receive(ring, count, pred)


@gluon.jit
def release(ring: Ring, slot: gl.tensor, pred: gl.tensor = True) -> None:
    mbarrier.arrive(ring.empty.index(slot), pred=pred)


@gluon.jit
def new_notes(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for integers that travel with a slot."""
    return gl.allocate_shared_memory(gl.int32, [COUNT, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def write(notes: gl.shared_memory_descriptor, index: gl.tensor, value: gl.tensor) -> None:
    notes.index(index).store(gl.full([1], value, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))


@gluon.jit
def read(notes: gl.shared_memory_descriptor, index: gl.tensor) -> gl.tensor:
    return gl.max(notes.index(index).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


class Mailbox(NamedTuple):
    """A ring of one slot that holds only notes."""

    ring: Ring
    notes: gl.shared_memory_descriptor


@gluon.jit
def new_mailbox(NOTES: gl.constexpr, READERS: gl.constexpr) -> Mailbox:
    return Mailbox(new_ring(1, READERS), new_notes(NOTES))


@gluon.jit
def post(box: Mailbox, values: gl.tuple) -> None:
    """Fills a mailbox that has been claimed."""
    for index in gl.static_range(len(values)):
        write(box.notes, index, values[index])
    mbarrier.arrive(box.ring.full.index(0))


@gluon.jit
def collect(box: Mailbox, count: gl.tensor) -> gl.tuple:
    receive(box.ring, count)
    values: gl.tuple = ()
    NOTES: gl.constexpr = box.notes.shape[0]
    for index in gl.static_range(NOTES):
        values = values + (read(box.notes, index),)
    return values


@gluon.jit
def next_ticket(tickets_ptr: gl.tensor, CLUSTER: gl.constexpr = 1) -> gl.tensor:
    """A piece of work that no program has taken. Each program's or cluster's first is its own number."""
    return gl.num_programs(0) // CLUSTER + gl.atomic_add(tickets_ptr, 1, sem="relaxed")


@gluon.constexpr_function
def _named_barrier(action: str, group: int) -> str:
    """Triton numbers its own barriers from 0, with one for each partition."""
    return f"bar.{action} {14 + group}, 256;"


@gluon.jit
def await_turn(GROUP: gl.constexpr) -> None:
    """Two warpgroups take turns to start products, so that one's softmax runs during the other's products."""
    emit(_named_barrier("sync", GROUP))


@gluon.jit
def pass_turn(GROUP: gl.constexpr) -> None:
    emit(_named_barrier("arrive", 1 - GROUP))


@gluon.jit
def meet() -> None:
    """Waits for the other warpgroup, in a kernel that takes no turns."""
    await_turn(0)
