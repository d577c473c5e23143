"""Saves and loads a BlockSparse or a Layout, in safetensors."""

import os

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jbs.io import atomic, host, schema
from jbs.sparse.array import BlockSparse, checked, checked_layout
from jbs.sparse.layout import Layout


def save(path: str | os.PathLike[str], x: BlockSparse | Layout) -> None:
    """Writes `x` to a safetensors file, bit for bit. An existing file at `path` is replaced atomically.

    Args:
        path: The file, with no suffix added. If it is a symbolic link, its target is replaced.
        x: A concrete BlockSparse or Layout, static or dynamic.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jbs.save(f"{folder}/band.safetensors", jbs.layouts.banded((64, 64), 16, 1, 0))
        ...     jbs.load(f"{folder}/band.safetensors")
        Layout(shape=(64, 64), block=(16, 16), nnz=7)
    """
    path = checked_path(path)
    if not isinstance(x, BlockSparse | Layout):
        raise TypeError(f"x must be a BlockSparse or a Layout, got {type(x).__name__}")
    host.require_concrete("save", "x", x)
    tensors, metadata = schema.encode(checked_layout("x", x) if isinstance(x, Layout) else checked("x", x))
    with atomic.replacing(path) as temporary:
        try:
            save_file(tensors, temporary, metadata)
        except SafetensorError as error:  # a full disk, say
            raise OSError(f"cannot save {path!r}: {error}") from None


def load(path: str | os.PathLike[str]) -> BlockSparse | Layout:
    """Reads the BlockSparse or Layout that `save` wrote, in this release or an earlier one, onto the default device.

    Raises:
        ValueError: If the file is damaged, was not written by `save`, has a later format version, or holds 64-bit
            values while x64 is off.
        OSError: If it cannot be opened.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jbs.save(f"{folder}/x.safetensors", jbs.from_dense(jnp.eye(40, dtype=jnp.bfloat16), 16, capacity=5))
        ...     jbs.load(f"{folder}/x.safetensors")
        BlockSparse(bfloat16[40, 40], block=(16, 16), capacity=5, dynamic)
    """
    path = checked_path(path)
    open(path, "rb").close()  # Raises Python's clearer errors: safetensors reports a folder as "No such device".
    try:
        # Use pread, because a memory-mapped file that shrinks while it is read would kill the process.
        with safe_open(path, "numpy", backend="pread") as file:
            return schema.decode(file)
    except SafetensorError as error:
        cause = "it is truncated, damaged or not a safetensors file" if os.path.getsize(path) else "it is empty"
        raise ValueError(f"cannot load {path!r}: {cause} ({error})") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path!r}: {error}") from None


def checked_path(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a PathLike, got {type(path).__name__}")
    return os.fsdecode(path)
