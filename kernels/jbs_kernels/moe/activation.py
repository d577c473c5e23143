"""The GEMM epilogue that applies an expert's activation to its first products."""

import dataclasses
from typing import Any

import triton
import triton.language as tl

from jbs_kernels.common.generated import device_function


@triton.jit
def _activate(tiles: tl.tuple, columns: tl.tensor, row_values: tl.tuple, EPILOGUE: tl.constexpr) -> tl.tuple:
    products = (tiles[0],) if len(tiles) == 1 else (tiles[0], tiles[1])
    hidden = EPILOGUE.activation(None, None, None, None, products + (row_values[0],))[0]
    results = (tl.broadcast(hidden, tiles[0])[0],)
    return products + results if EPILOGUE.saves else results, ()


@dataclasses.dataclass(frozen=True)
class Activation:
    source: str  # of a function of the products and the row's weight
    saves: bool  # whether the products are stored too, before the result

    @property
    def activation(self) -> Any:
        return device_function(self.source)

    @property
    def function(self) -> Any:
        return _activate
