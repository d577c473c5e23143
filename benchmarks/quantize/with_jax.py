"""Times `mx4.quantize` and `mx4.dequantize`."""

from typing import Any

import jax

import jbs
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import normal, record
from benchmarks.quantize.workloads import CHECKED, SHAPE
from jbs import mx4


def last_rows(arrays: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[-CHECKED:], arrays)


def conversions(dtype: str) -> None:
    x = normal(0, SHAPE, dtype)
    with jbs.use_backend("xla"):
        packed = mx4.quantize(x[-CHECKED:])
        restored = mx4.dequantize(packed, dtype)
    q = mx4.quantize(x)
    moved = x.nbytes + q.packed.nbytes
    to, back = (Record(f"{name}, {dtype}", JBS, amount=moved) for name in ("quantize", "dequantize"))
    record(to, mx4.quantize, (x,), packed, part=last_rows)
    record(back, lambda q: mx4.dequantize(q, dtype), (q,), restored, part=last_rows)
