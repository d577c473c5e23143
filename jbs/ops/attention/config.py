"""Chooses the tile sizes, split-KV, GQA packing and L2 swizzle of attention's portable kernels.

The tile sizes for 16-bit and TF32 inputs without score modifiers were measured on Hopper, and the rest follow from
hardware limits. A tile spans two blocks of a layout only if they are small, so an absent block is not read.
"""

import dataclasses
from collections.abc import Sequence

from jbs.base.checks import Pair
from jbs.core.device import Device
from jbs.core.operand import Operand
from jbs.expressions.program import ELEMENTARY
from jbs.launch.config import LaunchConfig, power_of_2
from jbs.launch.describe import Batches, input_precision
from jbs.masks.rule import Term
from jbs.ops.attention.problem import Problem

_RESERVED_BYTES = 2048
# How many bytes of streamed tokens can be expected to stay in L2.
_CACHED_BYTES = 2**25
_LAST_ROUNDS = 4
_ORDERED_HEADS = 32
_ORDERED_TOKENS = 2**18  # of all those heads together
MERGED_ENTRIES = 4096


@dataclasses.dataclass(frozen=True)
class AttentionConfig(LaunchConfig):
    """A program keeps `block_m` tokens resident, and streams tiles of `block_n` tokens past them.

    The resident tokens are queries, except in the kv_major kernels, where they are keys.
    """

    block_m: int
    block_n: int
    use_tma: bool = False
    swizzle: int = 1  # the heads in an L2 swizzle group, whose programs run together
    last_group: int = 1  # the least heads in the last such group
    num_splits: int = 1  # split-KV: the programs that share one tile row
    pack_gqa: int = 1  # the query heads that share the rows of one tile
    num_resident_stages: int = 1  # on Hopper, the stages of shared memory for the resident tiles
    staged: int | None = None  # on Hopper, the number of a matrix of the score function that TMA loads, such as a bias
    held_chunks: int = 0  # on Hopper, how many chunks of each resident tile stay in registers
    loads_directly: bool = False  # on Hopper, whether those chunks bypass shared memory
    stores_directly: bool = False  # on Hopper, whether the results do
    num_slices: int = 1  # on Hopper, the work tiles that share a tile row, each summing one part of the columns
    widest_chunk: int = 256  # of a head
    num_writers: int = 0  # the warps that add to dQ, in Hopper's fused backward kernel
    is_ordered: bool = False  # whether they add in a fixed order

    @property
    def num_consumers(self) -> int:
        """On Hopper, the consumer warpgroups. One more warpgroup holds the scheduler and producer warps."""
        return self.num_warps // 4 - 1

    @property
    def is_paired(self) -> bool:
        """On Hopper, whether two consumers divide the products of the same 64 rows."""
        return self.block_m < 64 * self.num_consumers


def num_parts(problem: Problem) -> int:
    """The parts of equal width that every head is cut into, so that a warpgroup can sum one part in its registers."""
    return 1 if max(problem.head_dim, problem.head_dim_v) <= 256 else 2


def chunk_widths(problem: Problem, head_dim: int, widest: int = 256, for_hopper: bool = False) -> tuple[int, ...]:
    """`TokenArray.widths`. A part over 64 may have two widths, such as 64 and 16, or 128 and 64."""
    part = -(-head_dim // num_parts(problem))
    whole = power_of_2(part, 16, 512)
    rest = power_of_2(part - whole // 2, 16, 512)
    widths: tuple[int, ...] = (
        (whole,) if part <= (128 if for_hopper else 64) or 2 * rest == whole else (whole // 2, rest)
    )
    if for_hopper and num_parts(problem) == 2 and widths[-1] == 32:  # `hopper_backward_paired` says why.
        widths = (*widths[:-1], 16, 16)
    return tuple(min(width, widest) for width in widths for _ in range(0, width, widest)) * num_parts(problem)


def padded_dims(problem: Problem, for_hopper: bool = False) -> Pair:
    """The widths of a tile of keys and of a tile of values."""
    keys, values = (chunk_widths(problem, x, for_hopper=for_hopper) for x in (problem.head_dim, problem.head_dim_v))
    return sum(keys), sum(values)


def _tile_limits(problem: Problem, kv_major: bool) -> list[int]:
    """The largest useful `block_m` and `block_n`, given the sequence lengths and the layouts' blocks."""
    limits = [
        min([power_of_2(length, 16, 256), *(layout.tile[axis] for layout in problem.layouts)])
        for axis, length in enumerate(problem.shape)
    ]
    return limits[::-1] if kv_major else limits


def _has_cheap_scores(problem: Problem) -> bool:
    """Whether a tile needs little work besides its two matmuls and the softmax."""
    score = problem.score
    is_cheap = score is None or (
        set(score.kinds) <= {"head"} and not any(x.op in ELEMENTARY for x in score.program.nodes)
    )
    return is_cheap and problem.dropout is None and not any(term.bitmaps for term in problem.rule.nested_terms)


def _function_arrays(problem: Problem) -> list[tuple[str, int]]:
    """The kind and the item size of each array that a tile's functions read."""
    of_mask = (function for term in problem.rule.nested_terms for function in term.functions(problem.shape))
    return [
        (kind, (x.data if isinstance(x, Operand) else x).dtype.itemsize)
        for function in filter(None, (problem.score, problem.dropout, *of_mask))
        for kind, x in zip(function.kinds, function.arrays, strict=True)
    ]


def _is_tf32(problem: Problem) -> bool:
    return input_precision(problem.q.dtype, problem.precision) == "tf32"


def is_local(term: Term) -> bool:
    """Whether a query is likely to see few keys, and those near each other, as in a window or a document."""
    has_ranges = term.interval is not None and term.interval.positions is None
    return bool(term.ids) or term.low is not None or has_ranges


def _suits_large_tiles(problem: Problem) -> bool:
    """Whether tile rows are long and mostly unmasked. If not, two small programs hide each other's prologues."""
    terms = problem.rule.terms
    has_flags = any(term.row_flags is not None or term.column_flags is not None for term in terms)
    return _has_cheap_scores(problem) and not has_flags and not any(map(is_local, terms)) and min(problem.shape) >= 2048


def preferred(problem: Problem, result: str, device: Device) -> AttentionConfig:
    """The best config for computing "out", "dq" or "dk", before any limit is applied."""
    head_dim = power_of_2(max(padded_dims(problem)), 16, 512)
    if head_dim == 512:  # The warps divide the columns of the results among them.
        return AttentionConfig(
            32 if result == "out" and problem.q.dtype.itemsize == 2 else 16, 32, num_warps=8, num_stages=3
        )
    if _is_tf32(problem) and device.is_hopper and head_dim <= 128 and _has_cheap_scores(problem):
        if head_dim < 128:
            return AttentionConfig(64, 32 if result == "dk" else 64, num_stages=2)
        if result != "out":
            return AttentionConfig(64, 32, num_stages=3)
        if _suits_large_tiles(problem):
            return AttentionConfig(128, 32, num_warps=8, num_stages=2)
    if problem.q.dtype.itemsize == 4:  # Exact float32 runs on plain FMAs, which the compiler unrolls.
        return AttentionConfig(64 if _is_tf32(problem) else 32, 32, num_warps=8 if head_dim == 256 else 4, num_stages=2)
    if head_dim == 256:
        block_m, block_n = {"out": (128, 64), "dq": (128, 32), "dk": (64, 64)}[result]
        return AttentionConfig(block_m, block_n, num_warps=8, num_stages=3)
    if head_dim == 128 and _suits_large_tiles(problem):
        return AttentionConfig(128, 128 if result == "out" and device.is_hopper else 64, num_warps=8, num_stages=3)
    if head_dim == 128:
        return AttentionConfig(64, 64, num_stages=3 if result == "out" and _has_cheap_scores(problem) else 2)
    if result == "dk" or not _has_cheap_scores(problem):
        return AttentionConfig(64, 64, num_stages=3)
    # Scattered blocks are bound by L2 latency, which a fourth program on the SM hides better than a third stage.
    return AttentionConfig(64, 64, num_stages=2 if problem.layouts else 3, maxnreg=168)


def shrink_to_fit(
    problem: Problem, config: AttentionConfig, limits: Sequence[int], resident_tiles: int, device: Device
) -> AttentionConfig:
    """Shrinks the tiles to `limits`, and then until shared memory holds two stages and the resident tiles."""
    itemsize, head_dim = problem.q.dtype.itemsize, max(padded_dims(problem))
    block_m, block_n = min(config.block_m, limits[0]), min(config.block_n, limits[1])

    arrays = _function_arrays(problem)
    is_plain = _has_cheap_scores(problem) and all(kind in ("head", "row", "column") for kind, _ in arrays)

    def stages() -> int:
        entries = {"head": 0, "row": max(block_m, block_n), "column": max(block_m, block_n)}
        loaded = sum(size * entries.get(kind, block_m * block_n) for kind, size in arrays)
        # Scores change layout through shared memory, and float32 tokens are transposed there.
        scratch = 0 if is_plain and itemsize == 2 else 4 * block_m * block_n
        room = device.shared_memory - resident_tiles * block_m * head_dim * itemsize - scratch - _RESERVED_BYTES
        return room // (2 * block_n * head_dim * itemsize + loaded) - (itemsize == 4)

    while stages() < 2 and max(block_m, block_n) > 16:
        block_m, block_n = (block_m // 2, block_n) if block_m > block_n else (block_m, block_n // 2)
    warps = config.num_warps if block_m == config.block_m or head_dim > 256 else 4
    warps = 2 if block_m * max(head_dim, block_n) <= 1024 else warps
    num_stages = 1 if any(kind == "table" for kind, _ in arrays) else min(max(stages(), 1), config.num_stages)
    tma = device.is_hopper and (itemsize == 2 or _is_tf32(problem))  # TMA rounds to TF32 as it loads.
    return dataclasses.replace(
        config, block_m=block_m, block_n=block_n, num_warps=warps, num_stages=num_stages, use_tma=tma
    )


def _with_split_and_swizzle(
    config: AttentionConfig, problem: Problem, matrices: int, steps: int, kv_major: bool, device: Device
) -> AttentionConfig:
    """Sets the L2 swizzle, and splits tile rows of up to `steps` steps if they are too few to fill the GPU."""
    tile_rows = -(-problem.shape[kv_major] * config.pack_gqa // config.block_m)
    num_splits = 1
    if matrices * tile_rows < 2 * device.multiprocessors:
        num_splits = max(min(4 * device.multiprocessors // (matrices * tile_rows), steps // 4), 1)
    config = dataclasses.replace(config, num_splits=num_splits)
    if tile_rows == 1:
        return dataclasses.replace(config, swizzle=matrices)
    return with_swizzle(config, problem, matrices, kv_major, device)


def with_swizzle(
    config: AttentionConfig, problem: Problem, matrices: int, kv_major: bool, device: Device
) -> AttentionConfig:
    """Groups as many heads as have room in L2 for their streamed tokens.

    Each group starts with its longest tile rows. The last group therefore needs several rounds of work for the whole
    GPU, or those rows would still be running after all the others.

    Tile rows that add to dQ in a fixed order queue behind those of the same head, so many heads run together. Rows that
    follow each other closely need little of L2, but very long ones drift apart.
    """
    reach = problem.shape[not kv_major]
    if all(map(is_local, problem.rule.terms)):
        reach = min(reach, 2048)
    cached = max(_CACHED_BYTES // (reach * sum(padded_dims(problem)) * problem.q.dtype.itemsize), 1)
    cached = min(max(_ORDERED_TOKENS // reach, 1), _ORDERED_HEADS) if config.is_ordered else cached
    swizzle = max(cached // problem.heads[1], 1) if kv_major else cached * problem.heads[1]
    per_matrix = -(-problem.shape[kv_major] // config.block_m) * config.num_slices
    last_group = max(_LAST_ROUNDS * device.multiprocessors // per_matrix, 1)
    return dataclasses.replace(config, swizzle=min(swizzle, matrices), last_group=min(last_group, matrices))


def _packed_heads(problem: Problem, max_rows: int) -> int:
    """How many query heads share a tile (`pack_gqa`). They must have one mask, and all their queries must fit."""
    varying = [problem.rule.batch_shape, *(layout.batch_shape for layout in problem.layouts)]
    if any(batch and batch[-1] > 1 for batch in varying) or problem.shape[0] > _tile_limits(problem, False)[0]:
        return 1
    return min(power_of_2(problem.heads[1], 1, max_rows), max(max_rows // power_of_2(problem.shape[0], 1, max_rows), 1))


def for_forward(problem: Problem, batches: Batches, device: Device) -> AttentionConfig:
    config, limits = preferred(problem, "out", device), _tile_limits(problem, False)
    heads = _packed_heads(problem, shrink_to_fit(problem, config, (64, limits[1]), 1, device).block_m)
    if heads > 1:
        limits[0] = power_of_2(problem.shape[0] * heads, 16, 64)
    # Decoding is bound by memory bandwidth.
    if limits[0] == 16 and problem.q.dtype.itemsize == 2 and max(padded_dims(problem)) <= 128:
        config = AttentionConfig(16, 128, num_stages=3)
    config = dataclasses.replace(shrink_to_fit(problem, config, limits, 1, device), pack_gqa=heads)
    matrices = batches.matrices // problem.heads[1] * -(-problem.heads[1] // heads)
    return _with_split_and_swizzle(config, problem, matrices, -(-problem.shape[1] // config.block_n), False, device)


def for_merge(problem: Problem, num_splits: int) -> AttentionConfig:
    """The config of the kernel that merges split-KV's results: `block_m` rows, and `block_n` splits at a time."""
    rows = MERGED_ENTRIES // power_of_2(problem.head_dim_v, 16, 512)
    block_n = power_of_2(num_splits, 1, rows)
    return AttentionConfig(rows // block_n, block_n, num_splits=num_splits)


def backward_fits(problem: Problem, device: Device) -> bool:
    """Whether shared memory holds the least that a backward kernel needs: 16 tokens each of q, k, v and dout."""
    return 32 * sum(padded_dims(problem)) * problem.q.dtype.itemsize + 4 * _RESERVED_BYTES <= device.shared_memory


def for_backward(problem: Problem, batches: Batches, kv_major: bool, device: Device) -> AttentionConfig:
    """The config of the dQ kernel or, if `kv_major`, of the dK/dV kernel."""
    config = shrink_to_fit(
        problem, preferred(problem, "dk" if kv_major else "dq", device), _tile_limits(problem, kv_major), 2, device
    )
    steps = batches.summed * -(-problem.shape[not kv_major] // config.block_n)
    return _with_split_and_swizzle(config, problem, batches.matrices, steps, kv_major, device)


def for_score_gradients(
    problem: Problem, kv_major: bool, device: Device, *, is_by_tile: bool = False
) -> AttentionConfig:
    """The config of the kernels for the gradients of the score function's arrays. The tiles are square."""
    limits = [min(64, x) for x in _tile_limits(problem, kv_major)]
    config = shrink_to_fit(problem, preferred(problem, "dk", device), limits, 2, device)
    side = min(config.block_m, config.block_n)
    config = dataclasses.replace(config, block_m=side, block_n=side)
    return dataclasses.replace(config, num_stages=1, use_tma=False) if is_by_tile else config
