"""Patches Triton's interpreter while one of jbs's kernels runs, and restores it afterwards.

| Reason | Delete when |
|---|---|
| It copies its arguments as PyTorch tensors | It accepts any object with `data_ptr` |
| It multiplies bfloat16 as integers, and rounds to it by truncation | It computes in bfloat16 as a GPU does |
| It gives a comparison its operands' type, and Triton 3.9 then refuses it as a mask | It gives it the type `int1` |
| It ignores a TMA descriptor's `round_f32_to_tf32` | It honours that option |
| It patches all of `tl` again for each device function, which takes most of the time | It patches once a launch |
| It patches only the modules that a kernel's own file imports | It also patches `tl.core` for device functions |
| It has neither libdevice nor inline PTX, which compiled functions and one store call | It has them |
| It sorts with a Python call for each comparison | It sorts in NumPy |
| It lets a kernel reach outside its buffers | It checks addresses itself |
"""

import contextlib
import math
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax.numpy as jnp
import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from jbs.launch.emitter import LIBDEVICE
from jbs_kernels.common import access, generated

_STAND_INS: dict[str, Any] = {name: getattr(np, name, None) for name in (*LIBDEVICE, "fmod", "rint")} | {
    "div_rn": np.divide,
    "sqrt_rn": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": lambda x: np.trunc(x + np.copysign(0.5, x.astype(np.float64))),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
}


def _on_tensors(fn: Any) -> Callable[..., Any]:
    def stand_in(*args: Any) -> Any:
        args = tl.broadcast(*args) if len(args) == 2 else args
        data = np.asarray(fn(*(x.handle.data for x in args)), args[0].handle.data.dtype)
        return tl.tensor(interpreter.TensorHandle(data, args[0].dtype), args[0].type)

    return stand_in


def as_tf32(x: np.ndarray) -> np.ndarray:
    """Rounds to 11 significant bits with ties to even, as TMA does. Triton's interpreter ignores that option."""
    with np.errstate(all="ignore"):
        mantissa, exponent = np.frexp(x)
        return np.ldexp(np.rint(mantissa * 2**11), exponent - 11)


@contextlib.contextmanager
def patched(buffers: list[tuple[int, int]]) -> Iterator[None]:
    """Applies the patches. `buffers` has the `(begin, end)` addresses of each buffer that the kernel may access."""
    builder = interpreter.interpreter_builder
    load, store, atomic, dot, cast, binary = (
        builder.create_masked_load,
        builder.create_masked_store,
        builder.create_atomic_rmw,
        builder.create_dot,
        builder.cast_impl,
        builder.binary_op,
    )
    spans = np.array(sorted(buffers), np.uint64)

    def check(pointers: Any, mask: Any) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size and not ((spans[:, 0] <= addresses.min()) & (addresses.max() < spans[:, 1])).any():
            raise IndexError("the kernel reached outside its buffers")

    def checked_load(pointers: Any, mask: Any, *rest: Any, **options: Any) -> Any:
        check(pointers, mask)
        return load(pointers, mask, *rest, **options)

    def checked_store(pointers: Any, value: Any, mask: Any, *rest: Any, **options: Any) -> Any:
        check(pointers, mask)
        return store(pointers, value, mask, *rest, **options)

    def checked_atomic(operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        check(pointers, mask)
        return atomic(operation, pointers, value, mask, *rest)

    # The interpreter holds bfloat16 as uint16. It would multiply those integers, and round by truncation.
    def widened(value: Any) -> Any:
        if value.dtype.scalar != tl.bfloat16:
            return value
        return interpreter.TensorHandle(value.data.view(jnp.bfloat16).astype(np.float32), tl.float32)

    def exact_cast(value: Any, dtype: Any) -> Any:
        if dtype.scalar != tl.bfloat16:
            return cast(widened(value), dtype)
        return interpreter.TensorHandle(widened(value).data.astype(jnp.bfloat16).view(np.uint16), tl.bfloat16)

    def typed_binary(*args: Any) -> Any:
        result = binary(*args)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls a device function without patching all of `tl` again, which takes most of the time."""
        return function.rewrite()(*args, **kwargs)

    patch_language = interpreter._patch_lang
    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        *((libdevice, name, _on_tensors(fn)) for name, fn in _STAND_INS.items()),
        (generated, "fast_tanh", _on_tensors(np.tanh)),
        (generated, "fast_logistic", _on_tensors(lambda x: 1 / (1 + np.exp(-x)))),
        (access, "store_unconverted", lambda *args: tl.store(*args)),
        (tl, "sort", lambda x, descending=False: _on_tensors(lambda y: np.sort(y)[..., :: -1 if descending else 1])(x)),
        (builder, "create_masked_load", checked_load),
        (builder, "create_masked_store", checked_store),
        (builder, "create_atomic_rmw", checked_atomic),
        (builder, "create_dot", lambda a, b, *rest: dot(widened(a), widened(b), *rest)),
        (builder, "cast_impl", exact_cast),
        (builder, "binary_op", typed_binary),
        (interpreter.GridExecutor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs)),
        (interpreter.GridExecutor, "_restore_args_dev", lambda *_: None),
        (interpreter.InterpretedFunction, "__call__", call),
        (interpreter, "_patch_lang", lambda _: patch_language(types.SimpleNamespace(__globals__={0: tl, 1: tl.core}))),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield
