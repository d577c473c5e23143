"""Runs a kernel in Triton's interpreter, on NumPy arrays and without PyTorch.

Outputs are poisoned first, so that a missed write shows, and every access is checked against the
buffers. The interpreter is patched only while one of our kernels runs.
"""

import contextlib
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import jax_triton
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

# One thread runs every kernel, as the interpreter keeps its state in globals. It starts here, because XLA's threads,
# and any that they start, flush subnormal floats to zero, which a GPU does not.
_worker = ThreadPoolExecutor(1)
_worker.submit(int).result()


class _Buffer:
    """An aligned array that looks enough like a PyTorch tensor."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, content: Any = None) -> None:
        self.dtype = np.dtype(dtype)
        size = int(np.prod(shape)) * self.dtype.itemsize
        # Bytes of 0xFF are NaN in every float, and -1 or the maximum in every integer.
        memory = np.full(size + 16, 0xFF, np.uint8)
        self.array = memory[-memory.ctypes.data % 16 :][:size].view(self.dtype).reshape(shape)
        if content is not None:
            self.array[...] = content

    def data_ptr(self) -> int:
        return self.array.ctypes.data


def _as_tf32(x: np.ndarray) -> np.ndarray:
    """Rounds to 11 significant bits with ties to even, as TMA does. Triton's interpreter ignores that option."""
    with np.errstate(all="ignore"):
        mantissa, exponent = np.frexp(x)
        return np.ldexp(np.rint(mantissa * 2**11), exponent - 11)


def run(kernel: Any, programs: int, out: Any, constants: dict[str, Any], start: Any, *args: Any) -> Any:
    """Runs `programs` programs of `kernel`, and returns arrays shaped like the leaves of `out`.

    They begin as `start`, unless that is None.
    """
    buffers: list[_Buffer] = []

    def bring(value: Any) -> Any:
        if isinstance(value, jax_triton.TensorDescriptor):
            base = _as_tf32(np.asarray(value.base)) if value.round_f32_to_tf32 else value.base
            return TensorDescriptor(bring(base), list(value.shape), list(value.strides), list(value.block_shape))
        content = None if isinstance(value, jax.ShapeDtypeStruct) else np.asarray(value)
        buffers.append(_Buffer(value.shape, value.dtype, content))
        return buffers[-1]

    inputs = jax.tree.map(bring, args, is_leaf=lambda value: isinstance(value, jax_triton.TensorDescriptor))
    outputs = jax.tree.map(bring, out if start is None else start)

    def interpret() -> None:
        with _patched(buffers), np.errstate(all="ignore"):
            kernel[(programs,)](*inputs, *(jax.tree.leaves(outputs) if start is None else [outputs]), **constants)

    _worker.submit(interpret).result()
    return jax.tree.map(lambda buffer: buffer.array, outputs)


@contextlib.contextmanager
def _patched(buffers: list[_Buffer]) -> Iterator[None]:
    builder = interpreter.interpreter_builder
    load, store, atomic, dot, cast = (
        builder.create_masked_load,
        builder.create_masked_store,
        builder.create_atomic_rmw,
        builder.create_dot,
        builder.cast_impl,
    )
    spans = np.array(
        sorted((buffer.data_ptr(), buffer.data_ptr() + buffer.array.nbytes) for buffer in buffers), np.uint64
    )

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

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls a device function without patching all of `tl` again, which takes most of the time."""
        return function.rewrite()(*args, **kwargs)

    patch_language = interpreter._patch_lang
    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        (builder, "create_masked_load", checked_load),
        (builder, "create_masked_store", checked_store),
        (builder, "create_atomic_rmw", checked_atomic),
        (builder, "create_dot", lambda a, b, *rest: dot(widened(a), widened(b), *rest)),
        (builder, "cast_impl", exact_cast),
        (interpreter.GridExecutor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs)),
        (interpreter.GridExecutor, "_restore_args_dev", lambda *_: None),
        (interpreter.InterpretedFunction, "__call__", call),
        (interpreter, "_patch_lang", lambda _: patch_language(types.SimpleNamespace(__globals__={0: tl, 1: tl.core}))),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield
