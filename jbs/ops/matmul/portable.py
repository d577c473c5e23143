"""Launches the portable Triton kernels for SpMM, SDDMM and SpGEMM."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs.base.checks import is_traced
from jbs.core import device
from jbs.core.operand import Operand
from jbs.launch.describe import Batches, input_precision
from jbs.launch.kernel import launch
from jbs.ops.common.gemm_config import tile_source
from jbs.ops.matmul import config as configs
from jbs.ops.matmul.config import MatmulConfig
from jbs.sparse import block_csr
from jbs.sparse.block_csr import IndexArray
from jbs.sparse.layout import grid_of
from jbs_kernels.matmul.sddmm import sddmm_kernel
from jbs_kernels.matmul.spgemm import spgemm_kernel
from jbs_kernels.matmul.spmm import spmm_kernel, spmm_multi_tile_kernel


def matmul(a: Operand, b: Operand, out: Operand, precision: Precision) -> jax.Array:
    method = input_precision(a.data.dtype, precision)
    # The kernels take the second operand transposed, so swapping the two transposes the result.
    if a.is_sparse:
        return _spmm(a, b.T, out, method)
    return _spmm(b.T, a, out.T, method) if b.is_sparse else _sddmm(a, b.T, out, method)


def linear(x: Operand, weight: Operand, out: Operand, bias: jax.Array, precision: Precision) -> jax.Array:
    return matmul(x, weight, out, precision) + bias


def _spmm(a: Operand, b: Operand, out: Operand, method: str) -> jax.Array:
    """`a @ b.T` for a sparse `a`. This is an SpMM, or an SpGEMM if `b` is sparse too."""
    batches = Batches.of(a, b, out)
    config = configs.for_spmm(a, b, out, batches, method, device.target())
    program_tile = (config.block_m, config.block_n * config.tiles_per_program)
    if out.is_sparse:
        extent, per_matrix = out.block, out.pattern.capacity * math.prod(grid_of(out.block, program_tile))
    else:
        extent, per_matrix = program_tile, math.prod(grid_of(out.shape, program_tile))
    a_source, a_matrix = tile_source(a, batches.describe(a), config.block_m, config, method)
    b_matrix = batches.describe(b, None if b.is_sparse else (extent[1], a.block[1]))
    b_source, b_matrix = tile_source(b, b_matrix, config.block_n, config, method)
    overflow = batches.overflow(a.layout, b.layout, out.layout)
    run = functools.partial(
        launch, out=out.data, config=config, A=a_matrix, B=b_matrix, OUT=batches.describe(out, extent), PRECISION=method
    )
    if config.pairs_blocks:
        slots, groups = block_csr.slot_grid(b.pattern.tables), group_blocks(out.csr[0], *out.coordinates, 2, config)
        num_groups = groups[0].shape[-1]
        args = a_source, a.csr, b_source, slots.mT if b.transposed else slots, out.coordinates, groups, overflow
        return run(spgemm_kernel, *args, programs=batches.matrices * num_groups, GROUPS=num_groups)
    run = functools.partial(run, programs=batches.matrices * per_matrix)
    if config.tiles_per_program > 1:
        starts = a.csr[0]
        return run(
            spmm_multi_tile_kernel,
            a_source,
            a.csr,
            b_source,
            block_csr.argsort(starts[..., :-1] - starts[..., 1:]),
            overflow,
        )
    b_csr, coordinates = b.csr if b.is_sparse else None, out.coordinates if out.is_sparse else None
    order = block_csr.argsort(out.coordinates[1] // config.swizzle) if out.is_sparse and config.swizzle > 1 else None
    return run(spmm_kernel, a_source, a.csr, b_source, b_csr, coordinates, order, overflow, SUMMED=batches.summed)


def _sddmm(a: Operand, b: Operand, out: Operand, method: str) -> jax.Array:
    """The stored blocks of `a @ b.T` for dense operands. With split-K, XLA sums the float32 partial results."""
    if configs.gathers_better_transposed(a, b, out):
        a, b, out = b, a, out.T
    batches = Batches.of(a, b, out)
    config = configs.for_sddmm(a, b, out, batches, method, device.target())
    starts, columns, *slots = out.csr
    rows = block_csr.take(out.coordinates[0], slots[0]) if slots else out.coordinates[0]
    blocks_per_group = config.block_n // out.block[1]
    groups = group_blocks(starts, rows, columns, blocks_per_group, config) if blocks_per_group > 1 else None
    num_groups = out.pattern.capacity if groups is None else groups[0].shape[-1]
    per_group = math.prod(grid_of(out.block, (config.block_m, config.block_n)))

    a_source, a_matrix = tile_source(
        a, batches.describe(a, (out.block[0], config.block_k)), config.block_m, config, method
    )
    b_source, b_matrix = b.data, batches.describe(b, (out.block[1], config.block_k))
    if groups is None:
        b_source, b_matrix = tile_source(b, b_matrix, config.block_n, config, method)
    dtype = out.data.dtype
    partials = jax.ShapeDtypeStruct(
        (config.num_splits, *out.data.shape), dtype if config.num_splits == 1 else jnp.float32
    )
    result = launch(
        sddmm_kernel,
        a_source,
        b_source,
        (rows, columns, *slots),
        groups,
        batches.overflow(out.layout),
        out=partials,
        programs=config.num_splits * batches.matrices * num_groups * per_group,
        config=config,
        A=a_matrix,
        B=b_matrix,
        OUT=batches.describe(out),
        SUMMED=batches.summed,
        MATRICES=batches.matrices,
        GROUPS=num_groups,
        PRECISION=method,
    )
    return result[0] if config.num_splits == 1 else result.sum(0).astype(dtype)


def group_blocks(
    starts: IndexArray, rows: IndexArray, columns: IndexArray, group_size: int, config: MatmulConfig
) -> tuple[IndexArray, IndexArray]:
    """Splits each block row into groups of up to `group_size` consecutive blocks, which one program computes together.

    Returns each group's first and last position in block CSR order, padded with -1. The unused slots count as one extra
    block row. Within an L2 swizzle group of block rows, the groups are sorted by column, so that programs that run at
    the same time read the same parts of both operands. Half-width groups take half the time, so they come last, where
    they even out the final wave and do not put the other programs out of step.
    """
    xp, block_rows, capacity = block_csr.namespace(rows), starts.shape[-1] - 1, rows.shape[-1]
    positions = block_csr.arange_like(rows, capacity)
    start = block_csr.take(starts, xp.where(rows < 0, block_rows, rows))
    end = xp.where(rows < 0, capacity, block_csr.take(starts, rows + 1))
    max_groups = min(capacity, (capacity + (block_rows + 1) * (group_size - 1)) // group_size)
    firsts, _ = block_csr.select((positions - start) % group_size == 0, max_groups if is_traced(rows) else None)
    lengths = xp.minimum(group_size, end - positions)
    if config.swizzle > 1:
        keys = [columns, rows // config.swizzle] + (
            [(lengths <= group_size // 2).astype(jnp.int32)] if config.half_width else []
        )
        firsts = block_csr.take(firsts, xp.lexsort([block_csr.take(key, firsts) for key in keys], axis=-1))
    return firsts, block_csr.take(positions + lengths - 1, firsts)
