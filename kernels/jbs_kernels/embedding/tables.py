"""Device functions that find a program's metadata and table in a table-batched embedding (TBE) kernel.

The metadata is built by jbs and holds no user data, so the indices in it need no clamping.
"""

import triton
import triton.language as tl

from jbs_kernels.embedding.specs import Metadata

METADATA_FIELDS = tl.constexpr(len(Metadata._fields))


@triton.jit
def last_at_most(sorted_ptr: tl.tensor, value: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Binary search: the last position whose entry is at most `value`, or 0 if there is none."""
    position = value * 0
    for bit in tl.static_range(30, -1, -1):
        if (1 << bit) < COUNT:
            probe = tl.minimum(position + (1 << bit), COUNT - 1)
            position = tl.where(tl.load(sorted_ptr + probe * STRIDE) <= value, probe, position)
    return position


@triton.jit
def load_metadata(meta_ptr: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Loads row `index` of the metadata as a tuple. The compiler drops the loads of fields that go unused."""
    fields: tl.tuple = ()
    for field in tl.static_range(METADATA_FIELDS):
        fields = fields + (tl.load(meta_ptr + index * METADATA_FIELDS + field),)
    return fields


@triton.jit
def feature_metadata(meta_ptr: tl.tensor, work_index: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The `Metadata` of the feature that owns a work item.

    A field that changes in equal steps from feature to feature is computed, which saves its load.
    """
    if SPEC.features == 1:
        index = work_index * 0
    elif len(SPEC.progressions[0]) == 2:
        index = tl.minimum(work_index // SPEC.progressions[0][1], SPEC.features - 1)
    else:
        index = last_at_most(meta_ptr, work_index, SPEC.features, METADATA_FIELDS)
    stored = load_metadata(meta_ptr, index)
    fields: tl.tuple = ()
    for field in tl.static_range(METADATA_FIELDS):
        if len(SPEC.progressions[field]) == 2:
            fields = fields + (index * SPEC.progressions[field][1] + SPEC.progressions[field][0],)
        else:
            fields = fields + (stored[field],)
    return fields


@triton.jit
def select_pointer(pointers: tl.tuple, slot: tl.tensor) -> tl.tensor:
    """Returns `pointers[slot]` for a `slot` that is known only at run time.

    Kernel arguments cannot be indexed at run time, so this branches to a group of 16 and selects within it.
    """
    chosen = pointers[0]
    for first in tl.static_range(0, len(pointers), 16):
        if slot // 16 == first // 16:
            for index in tl.static_range(first, first + 16):
                if index < len(pointers):
                    chosen = tl.where(slot == index, pointers[index], chosen)
    return chosen


@triton.jit
def as_multiple_of(width: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Returns `width`, a multiple of `VECTOR`, in a form from which the compiler can prove that alignment."""
    return width // VECTOR * VECTOR
