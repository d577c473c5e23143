"""Launches Hopper's persistent SpMM and SDDMM kernels, and falls back to the portable kernels where they refuse."""

import math
from typing import Any

import jax
from jax.lax import Precision

from jbs.core import device, inspection
from jbs.core.operand import Operand
from jbs.launch.describe import Batches
from jbs.launch.persistent import allocate, launch_persistent
from jbs.launch.tma import matrix_descriptor
from jbs.ops.matmul import config as configs
from jbs.ops.matmul import hopper_row_order, portable
from jbs.ops.matmul.config import MatmulConfig
from jbs.sparse.layout import grid_of
from jbs_kernels.common.epilogue import RowBias
from jbs_kernels.common.specs import Gemm, Matrix
from jbs_kernels.hopper.wgmma import WGMMA_M
from jbs_kernels.matmul.hopper_sddmm import hopper_sddmm_kernel
from jbs_kernels.matmul.hopper_spmm import hopper_spmm_kernel


def matmul(a: Operand, b: Operand, out: Operand, precision: Precision) -> jax.Array:
    result = _try_matmul(a, b, out)
    return portable.matmul(a, b, out, precision) if result is None else result


def linear(x: Operand, weight: Operand, out: Operand, bias: jax.Array, precision: Precision) -> jax.Array:
    result = _try_matmul(x, weight, out, bias)
    return portable.linear(x, weight, out, bias, precision) if result is None else result


def _try_matmul(a: Operand, b: Operand, out: Operand, *bias: jax.Array) -> jax.Array | None:
    """`a @ b` by one of Hopper's kernels, or None if they refuse the problem. Only a dense result takes a bias."""
    # The kernels take the second operand transposed, so swapping the two transposes the result.
    operands = (b.T, a, out.T) if b.is_sparse else (a, b.T, out)
    batches = Batches.of(*operands)
    config = configs.for_hopper(*operands, batches, device.target())
    if isinstance(config, str):
        kinds = ["sparse" if x.is_sparse else "dense" for x in (a, b, out)]
        inspection.refuse(f"{kinds[0]} {a.shape} @ {kinds[1]} {b.shape} with a {kinds[2]} result", config)
        return None
    return _sddmm(*operands, batches, config) if out.is_sparse else _spmm(*operands, batches, config, *bias)


def _spmm(a: Operand, b: Operand, out: Operand, batches: Batches, config: MatmulConfig, *bias: jax.Array) -> jax.Array:
    # For a static layout the order of the row tiles is computed while tracing, so it costs nothing at run time.
    order = (hopper_row_order.row_tile_order(a),) if a.pattern.is_static and batches.summed == 1 else ()
    work_tiles = batches.matrices * math.prod(grid_of(out.shape, (config.block_m, config.block_n * config.num_ctas)))
    spec = Gemm(*_describe_all(a, b, out, batches), batches.summed, work_tiles, epilogue=RowBias() if bias else None)
    return _launch(hopper_spmm_kernel, (a, b, out), (a.csr, order, bias), batches, spec, config)


def _sddmm(a: Operand, b: Operand, out: Operand, batches: Batches, config: MatmulConfig) -> jax.Array:
    groups = portable.group_blocks(out.csr[0], *out.coordinates, config.block_n // out.block[1], config)
    num_groups = groups[0].shape[-1]
    work_tiles = batches.matrices * num_groups * (out.block[0] // config.block_m)
    spec = Gemm(*_describe_all(a, b, out, batches), batches.summed, work_tiles, num_groups)
    return _launch(hopper_sddmm_kernel, (a, b, out), (out.coordinates, groups), batches, spec, config)


def _launch(
    kernel: Any,
    operands: tuple[Operand, ...],
    metadata: tuple[Any, ...],
    batches: Batches,
    spec: Gemm,
    config: MatmulConfig,
) -> jax.Array:
    """Allocates the work counter and the result, and launches `kernel` with the overflow flags added to `metadata`."""
    a, b, out = operands
    overflow = batches.overflow(a.layout, out.layout)
    work_counter, result = allocate([a.data, b.data], 1 + (spec.work_tiles if config.num_ctas > 1 else 0), out.data)
    descriptors = (
        matrix_descriptor(a.data, a.oriented((WGMMA_M.value, config.block_k))),
        matrix_descriptor(b.data, b.oriented((out.block[1] if out.is_sparse else config.block_n, config.block_k))),
    )
    outputs = work_counter, matrix_descriptor(result, (WGMMA_M.value, WGMMA_M.value))
    metadata += (() if overflow is None else (overflow,),)
    launch_persistent(kernel, descriptors, metadata, outputs, work_tiles=spec.work_tiles, config=config, SPEC=spec)
    return jax.freeze(result)


def _describe_all(a: Operand, b: Operand, out: Operand, batches: Batches) -> tuple[Matrix, Matrix, Matrix]:
    """Describes the matrices as having no partial tiles, because TMA handles the edges."""
    return batches.describe(a, (1, 1)), batches.describe(b, (1, 1)), batches.describe(out, (1, 1))
