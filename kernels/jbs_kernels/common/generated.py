"""Turns source code that `jbs.launch.emitter` wrote into a device function, and has the helpers that it calls."""

import functools
import hashlib
import linecache
import sys
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from jbs_kernels.common.constants import LOG2_E


@functools.cache
def device_function(source: str) -> Any:
    """What `source` defines as `function`. It is renamed, because Triton tells functions apart by name."""
    name = f"function_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    source, path = source.replace("def function(", f"def {name}("), f"<{name}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)  # Triton reads the source back.
    scope = {"__name__": __name__, "tl": tl, "libdevice": libdevice, "helpers": sys.modules[__name__]}
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[name])


@triton.jit
def fast_tanh(x: tl.tensor) -> tl.tensor:
    """The hardware's tanh. Its relative error is at most 2^-11, which is less than a 16-bit weight's rounding."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def fast_logistic(x: tl.tensor) -> tl.tensor:
    """The logistic function in four instructions. A subnormal result becomes 0."""
    divisor = 1.0 + tl.exp2(x * -LOG2_E)
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], tl.float32, True, 1)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Integer `(lax.div, lax.rem)`, with XLA's results where the hardware's are undefined."""
    ones = ~(b ^ b)
    is_negation = (b == ones) & a.dtype.is_int_signed()
    divisor = tl.where((b == 0) | is_negation, ones * ones, b)
    quotient = tl.where(b == 0, ones, tl.where(is_negation, -a, a // divisor))
    return quotient, tl.where(b == 0, a, a % divisor)
