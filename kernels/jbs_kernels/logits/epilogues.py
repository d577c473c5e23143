"""GEMM epilogues for a tile of logits: its softmax statistics, and its gradient.

The terms are those of `online_softmax`. `jbs.ops.output_layer.epilogues` says what each one computes.
"""

import dataclasses
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from jbs_kernels.common import generated
from jbs_kernels.common.constants import LOG2_E
from jbs_kernels.logits.online_softmax import LOWEST, clamp_shifted


@triton.jit
def _capped(products: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    if EPILOGUE.is_approximate:
        logistic = generated.fast_logistic(products * (2 / EPILOGUE.softcap))
        products = logistic * (2 * EPILOGUE.softcap) - EPILOGUE.softcap
    elif EPILOGUE.softcap is not None:
        products = libdevice.tanh(products * (1 / EPILOGUE.softcap)) * EPILOGUE.softcap
    return products


@triton.jit
def _times_cap_slope(values: tl.tensor, logits: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    if EPILOGUE.softcap is not None:
        values *= tl.maximum(1.0 - logits * logits * (1 / EPILOGUE.softcap**2), 0.0)
    return values


@triton.jit
def _logit_at(index: tl.tensor, logits: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Each row's logit in the column `index`, or 0. Few tiles have any, and the others skip the search."""
    offsets = index - tl.min(tl.min(columns, 1), 0)
    is_inside = tl.max(((offsets >= 0) & (offsets < logits.shape[1])).to(tl.int32), 1)
    found = is_inside * 0.0
    if tl.max(is_inside, 0) != 0:
        found = tl.sum(tl.where(columns == index, logits, 0.0), 1)
    return found


@triton.jit
def _statistics(tiles: tl.tuple, columns: tl.tensor, row_values: tl.tuple, EPILOGUE: tl.constexpr) -> tl.tuple:
    index, scale = row_values[0], row_values[1] * LOG2_E
    logits = _capped(tiles[0], EPILOGUE)
    sums: tl.tuple = (_logit_at(index, logits, columns),)
    IS_PARTIAL: tl.constexpr = EPILOGUE.classes % 256 != 0  # No tile is wider.
    if EPILOGUE.sums_logits:
        sums = sums + (tl.sum(tl.where(columns < EPILOGUE.classes, logits, 0.0) if IS_PARTIAL else logits, 1),)
    if IS_PARTIAL:
        logits = tl.where(columns < EPILOGUE.classes, logits, float("-inf"))
    tile_max = tl.maximum(tl.max(logits, 1), LOWEST)
    shifted = (logits - tile_max[:, None]) * scale
    weights = tl.exp2(shifted)
    stored: tl.tuple = ()
    if len(row_values) > 2:
        stored = (_times_cap_slope(weights * tl.exp2((tile_max[:, None] - row_values[2]) * scale), logits, EPILOGUE),)
    moments: tl.tuple = (tl.sum(weights, 1),)
    ORDER: tl.constexpr = EPILOGUE.order
    for power in tl.static_range(ORDER):
        weights *= clamp_shifted(shifted)
        moments = moments + (tl.sum(weights, 1) * (1 / LOG2_E) ** (power + 1),)
    return stored, (tile_max,) + moments + sums


@dataclasses.dataclass(frozen=True)
class Statistics:
    classes: int
    softcap: float | None
    order: int
    sums_logits: bool
    is_approximate: bool  # whether there is a cap, whose tanh may have an absolute error of 2^-22

    @property
    def function(self) -> Any:
        return _statistics


@triton.jit
def _gradient(tiles: tl.tuple, columns: tl.tensor, row_values: tl.tuple, EPILOGUE: tl.constexpr) -> tl.tuple:
    row_max, scale, factor = row_values[0], row_values[1] * LOG2_E, row_values[2]
    logits = _capped(tiles[0], EPILOGUE)
    shifted = (logits - row_max) * scale
    if EPILOGUE.has_entropy:
        factor += row_values[3] * (1 / LOG2_E) * clamp_shifted(shifted)
    gradient = tl.exp2(shifted) * factor
    if EPILOGUE.has_mean:
        gradient += row_values[len(row_values) - 1]
    return (_times_cap_slope(gradient, logits, EPILOGUE),), ()


@dataclasses.dataclass(frozen=True)
class Gradient:
    softcap: float | None
    has_entropy: bool
    has_mean: bool
    is_approximate: bool

    @property
    def function(self) -> Any:
        return _gradient
