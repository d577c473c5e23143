"""Chooses between working token by token and block by block, and the tiles and chunks of each.

The tile sizes for 16-bit inputs were measured on Hopper. Others are halved until they fit in shared memory.
"""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.core.device import Device
from jbs.launch.config import HOPPER_WARPS, power_of_2
from jbs.launch.describe import Batches
from jbs.ops.attention.config import AttentionConfig, padded_dims
from jbs.ops.attention.selected.problem import ScoringProblem, SelectedProblem
from jbs_kernels.attention.selected.specs import Selections

# A chunk's partial results take as much memory as the queries do, or else this much.
LEAST_CHUNK_BYTES = 2**28
SCORE_BYTES = 2**27  # in a chunk of `top_keys`
_RESERVED_BYTES = 8192
_SLICES_PER_SM = 8
_MAX_COUNT = 2**30  # of selections, of blocks and of a chunk's rows, so that the kernels count them in int32


@dataclasses.dataclass(frozen=True)
class SlicedConfig(AttentionConfig):
    """For a kernel that takes one slice of a head at a time."""

    widths: tuple[int, ...] = ()  # of the chunks of a slice


def _fitted[C: AttentionConfig](config: C, device: Device, needs: Callable[[C], int], *sides: str) -> C:
    """Halves the larger of `sides`, and then stops pipelining, until the config `needs` no more than there is."""
    while needs(config) + _RESERVED_BYTES > device.shared_memory:
        side = max(sides, key=lambda name: getattr(config, name))
        if getattr(config, side) == 16:
            return dataclasses.replace(config, num_stages=1)
        config = dataclasses.replace(config, **{side: getattr(config, side) // 2})
    return config


def _buffers(config: AttentionConfig) -> int:
    """The tiles that a pipeline holds. Triton gives half of its stages to the load of the indices."""
    return (config.num_stages + 1) // 2


def _block(problem: SelectedProblem, most_bytes: int) -> int | None:
    """The keys that a program holds block by block, if the problem can be served so."""
    fitting = most_bytes // (sum(padded_dims(problem)) * problem.q.dtype.itemsize)
    block = min(problem.block, 1 << fitting.bit_length() - 1)
    return block if block >= 16 and problem.v is not None and max(padded_dims(problem)) <= 256 else None


def forward_block(problem: SelectedProblem, device: Device) -> int | None:
    """The block of the forward pass, or None to work token by token.

    For each slot, that reads the block's keys and values. Block by block moves a group's rows three times instead,
    and pays only if the blocks are selected by enough rows to fill tiles, which in decoding they are not.
    """
    block, (length, keys), group = _block(problem, device.shared_memory // 3), problem.shape, problem.heads[1]
    rows_per_block = length * problem.indices.shape[-1] * group * problem.block // keys
    least = group * (8 if problem.q.dtype == jnp.float16 else 4)  # Its partial results are float32.
    return block if block and block >= least and rows_per_block >= 64 else None


def backward_block(problem: SelectedProblem, device: Device) -> int | None:
    """The block of the backward pass, or None to work token by token. float32 tiles are kept in both orientations."""
    return _block(problem, device.shared_memory // (3 if problem.q.dtype.itemsize == 2 else 6))


def by_block(problem: SelectedProblem, block: int, device: Device) -> AttentionConfig:
    keys, values = (x * problem.q.dtype.itemsize for x in padded_dims(problem))

    def needs(config: AttentionConfig) -> int:
        return block * (keys + values) + config.block_m * (_buffers(config) * keys + 2 * values + 4 * block)

    rows = 64 if problem.q.dtype.itemsize == 2 else 32
    return _fitted(AttentionConfig(rows, block, num_stages=5), device, needs, "block_m")


def by_block_backward(problem: SelectedProblem, block: int, device: Device) -> AttentionConfig:
    """A thread holds at most 128 of the block's sums."""
    size, width = problem.q.dtype.itemsize, sum(padded_dims(problem))

    def needs(config: AttentionConfig) -> int:
        tokens = size // 2 * block + config.block_m * (_buffers(config) + size // 2)
        return (tokens * width + 2 * block * config.block_m) * size

    if block * width > 2**14:
        has_tensor_memory = device.capability // 10 in (10, 11)  # Its 512 columns must hold all five products.
        config = AttentionConfig(64 if width <= 256 and not has_tensor_memory else 32, block, num_warps=8, num_stages=3)
    else:
        config = AttentionConfig(32, block, num_stages=5 if size == 2 else 3)
    return _fitted(config, device, needs, "block_m")


def for_merge(problem: SelectedProblem) -> AttentionConfig:
    return AttentionConfig(1024 // power_of_2(problem.head_dim_v, 16, 256), 4)


def for_sum_dq(problem: SelectedProblem) -> AttentionConfig:
    return AttentionConfig(1024 // power_of_2(problem.head_dim, 16, 256), 1)


def _with_splits(problem: SelectedProblem, config: AttentionConfig, programs_at_once: int) -> AttentionConfig:
    """Split-KV, for when there are too few selections to fill the GPU."""
    programs = math.prod(problem.batch[:-1]) * problem.shape[0] * -(-problem.heads[1] // config.block_m)
    steps = problem.indices.shape[-1] * problem.block // config.block_n
    return dataclasses.replace(config, num_splits=max(min(programs_at_once // programs, steps // 2), 1))


def by_token(problem: SelectedProblem, device: Device) -> AttentionConfig:
    size = problem.q.dtype.itemsize
    keys, values = (x * size for x in padded_dims(problem))
    streamed = keys if problem.v is None and size == 2 else keys + values

    def needs(config: AttentionConfig) -> int:
        return config.block_m * (keys + 4 * config.block_n) + _buffers(config) * config.block_n * streamed

    rows = power_of_2(problem.heads[1], 16, 64 if values <= 512 else 16)
    slots = power_of_2(problem.indices.shape[-1] * problem.block, 16, 64 if streamed <= 512 else 32)
    config = _fitted(AttentionConfig(rows, slots, num_stages=3), device, needs, "block_m", "block_n")
    return _with_splits(problem, config, 4 * device.multiprocessors)


def for_hopper(problem: SelectedProblem, device: Device) -> AttentionConfig | str:
    """The config of Hopper's kernel for a shared latent, or the reason why it cannot run."""
    if device.hopper_refusal:
        return device.hopper_refusal
    if problem.q.dtype.itemsize != 2:
        return f"the dtype must be bfloat16 or float16, and is {problem.q.dtype}"
    if (problem.head_dim, problem.head_dim_v) != (576, 512):
        return f"the head sizes must be 576 and 512, and are {problem.head_dim} and {problem.head_dim_v}"
    return _with_splits(problem, AttentionConfig(64, 64, num_warps=HOPPER_WARPS, num_stages=2), device.multiprocessors)


def _sliced(block_m: int, block_n: int, head_dim: int, size: int) -> SlicedConfig:
    """The config of a GEMM that sums one slice of a head in `block_m` rows, `block_n` terms at a time.

    Its loop is short, so it is kept small enough for two programs to share an SM and hide each other's latency.
    """
    widths = (128, 64) if head_dim % 192 == 0 and size == 2 else (power_of_2(head_dim, 16, 256 // size),)
    config = SlicedConfig(block_m, block_n, widths=widths, num_slices=-(-head_dim // sum(widths)), num_stages=2)
    return dataclasses.replace(config, num_warps=8, maxnreg=128) if block_m == 128 else config


def by_token_backward(problem: SelectedProblem, device: Device) -> tuple[SlicedConfig, SlicedConfig, SlicedConfig]:
    """The configs of the kernels for the scores, for dQ, and for dK and dV. The first has the most slots in a tile."""
    size, widest = problem.q.dtype.itemsize, max(problem.head_dim, problem.head_dim_v)
    heads = power_of_2(problem.heads[1], 16, 256 // size)
    slots = power_of_2(problem.indices.shape[-1] * problem.block, 16, 256 // size)
    width = power_of_2(widest, 16, 128 // size)

    def needs(config: SlicedConfig) -> int:
        return config.num_stages * (2 * config.block_m + (1 if problem.v is None else 2) * slots) * width * size

    scores = _fitted(SlicedConfig(heads, slots, widths=(width,), num_stages=3), device, needs, "block_m")
    return (
        dataclasses.replace(scores, num_warps=8 if scores.block_m == 128 else 4),
        _sliced(heads, min(slots, 64), problem.head_dim, size),
        _sliced(slots, min(heads, 64), widest, size),
    )


def for_segment_sum(width: int) -> AttentionConfig:
    return AttentionConfig(32, power_of_2(width, 16, 64), num_warps=1)


def for_carries(size: int) -> AttentionConfig:
    return AttentionConfig(4, power_of_2(size, 128, 1024))


def for_keys(slots: int) -> AttentionConfig:
    block_n = power_of_2(slots, 32, 1024)
    return AttentionConfig(1, block_n, num_warps=max(block_n // 256, 1))


def selections(problem: SelectedProblem, batch: Shape, block: int) -> Selections:
    """Describes the selections as one chunk, with slots of `block` keys."""
    matrices, num_blocks = math.prod(batch[:-1]), -(-problem.shape[1] // block)
    total = checks.count("the number of queries times their key heads", matrices * problem.shape[0], _MAX_COUNT)
    checks.count("the number of blocks times their key heads", matrices * num_blocks, _MAX_COUNT)
    slots = problem.indices.shape[-1] * problem.block // block
    width = problem.head_dim + (0 if problem.v is None else problem.head_dim_v)
    scale = None if problem.traced_scale is None else Batches(batch, batch).map_to(problem.traced_scale.shape[:-2])
    return Selections(total, total, slots, block, num_blocks, matrices, scale, width=width)


def in_chunks(problem: SelectedProblem, whole: Selections, pair_bytes: int, device: Device) -> Selections:
    """Cuts the selections into equal chunks, given the bytes of partial results for each pair, and those into slices.

    The chunks grow with the problem, so that each still has many pairs for every block that it reads.
    """
    group = problem.heads[1]
    budget = max(whole.total * group * problem.head_dim * problem.q.dtype.itemsize, LEAST_CHUNK_BYTES)
    most = max(min(budget // pair_bytes, _MAX_COUNT // group) // whole.slots, 1)
    chunk = -(-whole.total // -(-whole.total // most))
    least, largest = (32, 256) if whole.block == 1 else (256 // power_of_2(group, 1, 128), 2048)
    pairs = power_of_2(chunk * whole.slots / (_SLICES_PER_SM * device.multiprocessors), least, largest)
    return dataclasses.replace(whole, chunk=chunk, slice_pairs=pairs)


def scored_tokens(problem: ScoringProblem) -> int:
    """The tokens in a chunk of `top_keys`, in whole tiles if there is room for one."""
    tokens = max(SCORE_BYTES // (4 * math.prod(problem.batch[:-1]) * max(problem.k.shape[-2], 1)), 1)
    return min(tokens // 64 * 64 or tokens, problem.shape[0])


def for_key_scores(problem: ScoringProblem, device: Device) -> AttentionConfig:
    size = problem.q.dtype.itemsize
    row = padded_dims(problem)[0] * size

    def needs(config: AttentionConfig) -> int:
        return max(row * (config.block_n + config.num_stages * config.block_m), 4 * config.block_m * config.block_n)

    rows, columns = power_of_2(scored_tokens(problem), 16, 64), power_of_2(problem.k.shape[-2], 16, 256 // size)
    return _fitted(AttentionConfig(rows, columns, num_stages=3), device, needs, "block_n", "block_m")


def for_top_k(width: int) -> AttentionConfig:
    """A warp holds 1,024 scores."""
    block_n = power_of_2(width, 32, 2**14)
    return AttentionConfig(1, block_n, num_warps=max(block_n // 1024, 1))
