"""Runs a kernel in Triton's interpreter, on NumPy arrays and without PyTorch.

Outputs are first filled with 0xFF bytes, so that a missed write shows, and every access is checked against the bounds
of the buffers.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax_triton
import numpy as np
from triton.tools.tensor_descriptor import TensorDescriptor

from jbs.launch.patches.interpreter import as_tf32, patched

# One thread runs every kernel, because the interpreter keeps its state in globals. It is started at import, because
# XLA's threads, and any that they start, flush subnormal floats to zero, which a GPU does not.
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


def run(kernel: Any, programs: int, out: Any, constants: dict[str, Any], start: Any, *args: Any) -> Any:
    """Runs `programs` programs of `kernel`, and returns the arrays of `start`, and new ones shaped like `out`.

    Unless `start` is None, it holds the initial contents of arrays that the kernel updates.
    """
    buffers: list[_Buffer] = []

    def to_buffer(value: Any) -> Any:
        if isinstance(value, jax_triton.TensorDescriptor):
            base = as_tf32(np.asarray(value.base)) if value.round_f32_to_tf32 else value.base
            return TensorDescriptor(to_buffer(base), list(value.shape), list(value.strides), list(value.block_shape))
        content = None if isinstance(value, jax.ShapeDtypeStruct) else np.asarray(value)
        buffers.append(_Buffer(value.shape, value.dtype, content))
        return buffers[-1]

    inputs = jax.tree.map(to_buffer, args, is_leaf=lambda value: isinstance(value, jax_triton.TensorDescriptor))
    updated, outputs = jax.tree.map(to_buffer, (start, out))

    def interpret() -> None:
        spans = [(buffer.data_ptr(), buffer.data_ptr() + buffer.array.nbytes) for buffer in buffers]
        with patched(spans), np.errstate(all="ignore"):
            kernel[(programs,)](*inputs, *([] if start is None else [updated]), *jax.tree.leaves(outputs), **constants)

    _worker.submit(interpret).result()
    return jax.tree.map(lambda buffer: buffer.array, (updated, outputs))
