"""The tile sizes of attention's portable kernels.

Hopper's plain 16-bit and TF32 tiles were measured, and the rest follow from limits. A tile never spans two blocks of a
layout, so that an absent block is never read.
"""

import dataclasses
from collections.abc import Sequence

from jbs.core.device import Device
from jbs.launch.config import LaunchConfig, power_of_2
from jbs.launch.describe import Batches, input_precision
from jbs.masks.rule import Term
from jbs.ops.attention.problem import Problem

_RESERVED_BYTES = 2048
# How much of the tokens that lines stream past stays in L2.
_CACHED_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class AttentionConfig(LaunchConfig):
    """A program holds `block_m` tokens and loops over tiles of `block_n` tokens of the other side.

    It holds queries, except in the kernels for the gradients of the keys and values.
    """

    block_m: int
    block_n: int
    use_tma: bool = False
    swizzle: int = 1  # the heads in an L2 swizzle group, whose programs run together
    num_splits: int = 1  # split-KV: the programs that share one tile row
    pack_gqa: int = 1  # the query heads that share the rows of one tile
    num_resident_stages: int = 1  # on Hopper, the stages of shared memory for the tokens that a program holds


def width_of(problem: Problem) -> int:
    """The wider of the two padded head sizes."""
    return power_of_2(max(problem.size, problem.value_size), 16, 256)


def _limits(problem: Problem, flipped: bool) -> list[int]:
    """The most rows and columns that a tile can use."""
    limits = [
        min([power_of_2(length, 16, 256), *(layout.block[axis] for layout in problem.layouts)])
        for axis, length in enumerate(problem.shape)
    ]
    return limits[::-1] if flipped else limits


def _is_light(problem: Problem) -> bool:
    """Whether a tile of scores needs little beside the two products."""
    extras = (problem.bias, problem.logits, problem.seeds, problem.softcap)
    return all(x is None for x in extras) and not any(term.bitmaps for term in problem.rule.terms)


def _is_tf32(problem: Problem) -> bool:
    return input_precision(problem.q.dtype, problem.precision) == "tf32"


def is_local(term: Term) -> bool:
    """Whether a query is likely to see few keys, and those near each other, as in a window or a document."""
    return bool(term.ids) or term.low is not None


def _suits_large_tiles(problem: Problem) -> bool:
    """Whether lines are long and mostly unmasked. If not, two small programs hide each other's starts."""
    terms = problem.rule.terms
    has_flags = any(term.row_flags is not None or term.column_flags is not None for term in terms)
    return _is_light(problem) and not has_flags and not any(map(is_local, terms)) and min(problem.shape) >= 2048


def _preferred(problem: Problem, result: str, device: Device) -> AttentionConfig:
    """The best tiles for "out", "dq" or "dk", where nothing limits them."""
    width = width_of(problem)
    if _is_tf32(problem) and device.is_hopper and width <= 128 and _is_light(problem):
        if width < 128:
            return AttentionConfig(64, 32 if result == "dk" else 64, num_stages=2)
        if result != "out":
            return AttentionConfig(64, 32, num_stages=3)
        if _suits_large_tiles(problem):
            return AttentionConfig(128, 32, num_warps=8, num_stages=2)
    if problem.q.dtype.itemsize == 4:  # Exact float32 runs on plain FMAs, which the compiler unrolls.
        return AttentionConfig(64 if _is_tf32(problem) else 32, 32, num_warps=8 if width == 256 else 4, num_stages=2)
    if width == 256:
        rows, columns = {"out": (128, 64), "dq": (128, 32), "dk": (64, 64)}[result]
        return AttentionConfig(rows, columns, num_warps=8, num_stages=3)
    if width == 128 and _suits_large_tiles(problem):
        return AttentionConfig(128, 128 if result == "out" and device.is_hopper else 64, num_warps=8, num_stages=3)
    if width == 128:
        return AttentionConfig(64, 64, num_stages=3 if result == "out" and _is_light(problem) else 2)
    if result == "dk" or not _is_light(problem):
        return AttentionConfig(64, 64, num_stages=3)
    # Scattered blocks wait on L2, which a fourth program hides better than a third stage.
    return AttentionConfig(64, 64, num_stages=2 if problem.layouts else 3, maxnreg=168)


def _fitted(
    problem: Problem, config: AttentionConfig, limits: Sequence[int], held: int, device: Device
) -> AttentionConfig:
    """Shrinks tiles to `limits`, and until shared memory takes their stages and `held` tiles of their own side."""
    size, width = problem.q.dtype.itemsize, width_of(problem)
    rows, columns = min(config.block_m, limits[0]), min(config.block_n, limits[1])

    def stages() -> int:
        bias = 0 if problem.bias is None else rows * columns * problem.bias.data.dtype.itemsize
        # Scores change layout through shared memory, and float32 tokens are transposed there.
        scratch = 0 if _is_light(problem) and size == 2 else 4 * rows * columns
        room = device.shared_memory - held * rows * width * size - scratch - _RESERVED_BYTES
        return room // (2 * columns * width * size + bias) - (size == 4)

    while stages() < 2 and max(rows, columns) > 16:
        rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
    warps = 2 if rows * max(width, columns) <= 1024 else config.num_warps if rows == config.block_m else 4
    depth = 1 if problem.distances else min(max(stages(), 1), config.num_stages)
    tma = device.is_hopper and (size == 2 or _is_tf32(problem))  # TMA rounds to TF32 as it loads.
    return dataclasses.replace(config, block_m=rows, block_n=columns, num_warps=warps, num_stages=depth, use_tma=tma)


def _spread(
    config: AttentionConfig, problem: Problem, matrices: int, steps: int, flipped: bool, device: Device
) -> AttentionConfig:
    """Orders the programs, and splits lines of up to `steps` steps if there are too few to fill the GPU."""
    lines = -(-problem.shape[flipped] * config.pack_gqa // config.block_m)
    splits = 1
    if matrices * lines < 2 * device.multiprocessors:
        splits = max(min(4 * device.multiprocessors // (matrices * lines), steps // 4), 1)
    band = matrices if lines == 1 else min(cached_heads(problem, flipped), matrices)
    return dataclasses.replace(config, num_splits=splits, swizzle=band)


def cached_heads(problem: Problem, flipped: bool) -> int:
    """For how many heads the tokens that neighbouring lines stream past stay in L2."""
    reach = problem.shape[not flipped]
    if all(map(is_local, problem.rule.terms)):
        reach = min(reach, 2048)
    return max(_CACHED_BYTES // (2 * reach * width_of(problem) * problem.q.dtype.itemsize), 1)


def _packed_heads(problem: Problem, most_rows: int) -> int:
    """How many query heads share a tile. They must have one mask, and all their queries must fit."""
    varying = [problem.rule.batch_shape, *(layout.batch_shape for layout in problem.layouts)]
    if any(batch and batch[-1] > 1 for batch in varying) or problem.shape[0] > _limits(problem, False)[0]:
        return 1
    return min(
        power_of_2(problem.heads[1], 1, most_rows), max(most_rows // power_of_2(problem.shape[0], 1, most_rows), 1)
    )


def for_forward(problem: Problem, batches: Batches, device: Device) -> AttentionConfig:
    config, limits = _preferred(problem, "out", device), _limits(problem, False)
    heads = _packed_heads(problem, _fitted(problem, config, (64, limits[1]), 1, device).block_m)
    if heads > 1:
        limits[0] = power_of_2(problem.shape[0] * heads, 16, 64)
    if limits[0] == 16 and problem.q.dtype.itemsize == 2 and width_of(problem) <= 128:  # Decoding waits on memory.
        config = AttentionConfig(16, 128, num_stages=3)
    config = dataclasses.replace(_fitted(problem, config, limits, 1, device), pack_gqa=heads)
    matrices = batches.matrices // problem.heads[1] * -(-problem.heads[1] // heads)
    return _spread(config, problem, matrices, -(-problem.shape[1] // config.block_n), False, device)


def for_backward(problem: Problem, batches: Batches, flipped: bool, device: Device) -> AttentionConfig:
    """The config for the gradient of the queries or, if flipped, for those of the keys and values."""
    config = _fitted(
        problem, _preferred(problem, "dk" if flipped else "dq", device), _limits(problem, flipped), 2, device
    )
    steps = batches.summed * -(-problem.shape[not flipped] // config.block_n)
    return _spread(config, problem, batches.matrices, steps, flipped, device)


def for_terms(problem: Problem, flipped: bool, device: Device) -> AttentionConfig:
    """The config for the gradients of a bias and the like."""
    config = _fitted(
        problem, _preferred(problem, "dk", device), [min(64, x) for x in _limits(problem, flipped)], 2, device
    )
    return dataclasses.replace(config, num_stages=1, use_tma=False)
