"""How a program finds its table. The facts come from jbs's own code, so they need no clamping."""

import triton
import triton.language as tl

from jbs_kernels.embedding.specs import Facts

FIELDS = tl.constexpr(len(Facts._fields))


@triton.jit
def last_at_most(sorted_ptr: tl.tensor, value: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """The last place whose entry is at most `value`, or 0. A binary search."""
    place = value * 0
    for bit in tl.static_range(30, -1, -1):
        if (1 << bit) < COUNT:
            later = tl.minimum(place + (1 << bit), COUNT - 1)
            place = tl.where(tl.load(sorted_ptr + later * STRIDE) <= value, later, place)
    return place


@triton.jit
def facts_of(facts_ptr: tl.tensor, number: tl.tensor) -> tl.tuple:
    """The fields of one `Facts`. Those that go unused are not read."""
    fields: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        fields = fields + (tl.load(facts_ptr + number * FIELDS + field),)
    return fields


@triton.jit
def feature_of(facts_ptr: tl.tensor, job: tl.tensor, X: tl.constexpr) -> tl.tuple:
    """The facts of a job's feature. Those that change in equal steps are computed, which saves their loads."""
    if X.features == 1:
        number = job * 0
    elif len(X.progressions[0]) == 2:
        number = tl.minimum(job // X.progressions[0][1], X.features - 1)
    else:
        number = last_at_most(facts_ptr, job, X.features, FIELDS)
    stored = facts_of(facts_ptr, number)
    fields: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        if len(X.progressions[field]) == 2:
            fields = fields + (number * X.progressions[field][1] + X.progressions[field][0],)
        else:
            fields = fields + (stored[field],)
    return fields


@triton.jit
def pick(pointers: tl.tuple, slot: tl.tensor) -> tl.tensor:
    """`pointers[slot]`. Arguments cannot be indexed at run time, so this branches to 16 of them, and selects."""
    chosen = pointers[0]
    for first in tl.static_range(0, len(pointers), 16):
        if slot // 16 == first // 16:
            for number in tl.static_range(first, first + 16):
                if number < len(pointers):
                    chosen = tl.where(slot == number, pointers[number], chosen)
    return chosen


@triton.jit
def aligned(width: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """A multiple of `VECTOR`, in a form that shows the compiler so."""
    return width // VECTOR * VECTOR
