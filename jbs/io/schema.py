"""The format that docs/files.md specifies: a BlockSparse or a Layout as tensors and a line of JSON.

Saved files must open in every later release. Any change therefore needs a new format version, and the earlier
versions must still be read.
"""

import dataclasses
import json
import math
import reprlib
import zlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import safe_open

from jbs.base import checks
from jbs.base.checks import Pair, Shape
from jbs.base.narrowing import jax_dtype
from jbs.io import host
from jbs.sparse.array import BlockSparse
from jbs.sparse.layout import Layout, grid_of

VERSION = 2
# The only key of the metadata. safetensors writes multiple keys in a random order, which would give different files for
# equal values.
KEY = "jbs"

_CODES = {
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"bool": "BOOL", "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64", "complex64": "C64"},
}
_BYTES = (
    *("int2", "int4", "uint2", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e3m4"),
    *("float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    "float8_e8m0fnu",
)
# Maps each dtype to the one that its bits are stored as. That is the same dtype if safetensors can read it into NumPy.
_STORED_AS = {name: name for name in _CODES} | dict.fromkeys(_BYTES, "uint8") | {"complex128": "float64"}


def encode(x: BlockSparse | Layout) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors and metadata for a concrete value. It refuses anything that `decode` would refuse."""
    with checks.keeping_concrete():
        layout = x if isinstance(x, Layout) else x.layout.broadcast_to(x.shape[:-2])
    header: dict[str, Any] = {
        "version": VERSION,
        "shape": layout.shape,
        "block": layout.block,
        "static": layout.is_static,
    }
    rows, columns = (np.asarray(table, order="C") for table in layout.coordinates)
    _check_coordinates(rows, columns, layout.grid, layout.is_static)
    layout.require_undamaged("the layout")
    tensors = {"rows": rows, "columns": columns}
    if not layout.is_static:
        tensors["overflowed"] = np.asarray(np.asarray(layout.tables.overflowed) != 0, order="C")
    name = None if isinstance(x, Layout) else x.dtype.name
    if isinstance(x, BlockSparse):
        if name not in _STORED_AS:
            raise TypeError(f"x must hold booleans or numbers of a dtype that format {VERSION} has, got {x.dtype}")
        tensors["blocks"] = np.asarray(x.blocks, np.dtype(name), order="C").view(_STORED_AS[name])
    header["dtype"] = name
    return tensors, {KEY: json.dumps(header | {"crc32": _checksum(header, tensors)})}


def _checksum(header: dict[str, Any], tensors: dict[str, np.ndarray]) -> int:
    """The CRC-32 of the header's shape, block, static and dtype fields, the tensors' shapes, and their bytes."""
    names = sorted(tensors)
    fields = [header[name] for name in ("shape", "block", "static", "dtype")] + [tensors[name].shape for name in names]
    checksum = zlib.crc32(json.dumps(fields, separators=(",", ":")).encode())
    for name in names:
        checksum = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, checksum)
    return checksum


def decode(file: safe_open) -> BlockSparse | Layout:
    """The value in an open file. Shapes are checked before any tensor is read, and contents before they are used."""
    header = _header(file.metadata() or {})
    shape, block = checks.matrix_shape(header["shape"]), checks.block_shape(header["block"])
    is_static, dtype = header["static"], None if header["dtype"] is None else np.dtype(header["dtype"])
    names = ["rows", "columns"] + ["overflowed"] * (not is_static) + ["blocks"] * (dtype is not None)
    if sorted(names) != sorted(file.keys()):
        raise ValueError(f"it must hold the tensors {sorted(names)}, but holds {reprlib.repr(sorted(file.keys()))}")

    slots, grid = _shape(file, "rows", "int32"), grid_of(shape, block)
    if not slots:
        raise ValueError("rows must be [..., capacity], got a scalar")
    batch, capacity = slots[:-1], checks.count("the capacity", slots[-1])
    _shape(file, "columns", "int32", slots)
    if not is_static:
        _shape(file, "overflowed", "bool", batch)
    host.require_room_for_tables(batch, grid, capacity)
    if dtype is not None:
        _check_blocks(file, dtype, batch, (capacity, *block), is_static)

    tensors = {name: file.get_tensor(name) for name in names}
    rows, columns = tensors["rows"], tensors["columns"]
    _check_coordinates(rows, columns, grid, is_static)
    if header["version"] > 1 and header["crc32"] != _checksum(header, tensors):
        raise ValueError("it is damaged: its contents do not match its checksum")
    with checks.keeping_concrete():
        layout = Layout.from_entries(rows, columns, shape, block, None if is_static else capacity)
        if not is_static:
            flags = jnp.asarray(tensors["overflowed"].astype(np.int32))
            layout = dataclasses.replace(layout, tables=layout.tables._replace(overflowed=flags))
        return layout if dtype is None else BlockSparse(tensors["blocks"].view(dtype), layout)


def _header(metadata: dict[str, str]) -> dict[str, Any]:
    """The fields of the JSON, each of the right type."""
    if KEY not in metadata:
        raise ValueError(f"it is a safetensors file, but not from jbs.save: its metadata has no {KEY!r}")
    try:
        header = json.loads(metadata[KEY])
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise ValueError(f"its metadata must be a JSON object, got {reprlib.repr(metadata[KEY])}")

    def field(name: str, expected: str, is_valid: Callable[[Any], bool]) -> Any:
        if name not in header or not is_valid(header[name]):
            found = reprlib.repr(header[name]) if name in header else "nothing"
            raise ValueError(f"{name} in its metadata must be {expected}, got {found}")
        return header[name]

    def is_pair(value: Any) -> bool:
        return isinstance(value, list) and [type(size) for size in value] == [int, int]

    version = field("version", "a positive int", lambda value: type(value) is int and value > 0)
    if version > VERSION:
        raise ValueError(f"it has format version {version}, but this jbs reads up to version {VERSION}: upgrade jbs")
    field("shape", "two ints", is_pair)
    field("block", "two ints", is_pair)
    field("static", "true or false", lambda value: isinstance(value, bool))
    field("dtype", "null or the name of a JAX dtype", lambda value: value in (None, *_STORED_AS))
    if version > 1:
        field("crc32", "an int", lambda value: type(value) is int)
    return header


def _shape(file: safe_open, name: str, dtype: str, expected: Shape | None = None) -> Shape:
    """The shape of a tensor, which must have that dtype, and the `expected` shape if there is one."""
    tensor = file.get_slice(name)
    shape = tuple(tensor.get_shape())
    if tensor.get_dtype() != _CODES[dtype]:
        raise ValueError(f"{name} must have dtype {_CODES[dtype]}, got {tensor.get_dtype()}")
    if expected is not None and shape != expected:
        raise ValueError(f"{name} must have shape {expected} to match rows, got {shape}")
    return shape


def _check_blocks(file: safe_open, dtype: np.dtype, batch: Shape, end: Shape, is_static: bool) -> None:
    stored = np.dtype(_STORED_AS[dtype.name])
    shape, end = _shape(file, "blocks", stored.name), (*end[:-1], end[-1] * dtype.itemsize // stored.itemsize)
    if shape[-3:] != end:
        raise ValueError(f"blocks must end in {end} to match rows and the block, got shape {shape}")
    if not (checks.broadcasts_to(batch, shape[:-3]) if is_static else batch == shape[:-3]):
        raise ValueError(f"blocks has batch shape {shape[:-3]}, which does not match that of rows, {batch}")
    if jax_dtype(dtype) != dtype:
        raise ValueError(
            f"it holds {dtype}, which JAX would narrow to {jax_dtype(dtype)}: "
            "load it under jax.enable_x64(), or set JAX_ENABLE_X64=1"
        )
    host.require_room(f"blocks of shape {shape}", math.prod(shape) * stored.itemsize)


def _check_coordinates(rows: np.ndarray, columns: np.ndarray, grid: Pair, is_static: bool) -> None:
    """Requires each matrix to list blocks of the grid in row-major order, once each, and then (-1, -1)."""

    def refuse(wrong: np.ndarray, cause: str) -> None:
        if wrong.any():
            position = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            raise ValueError(
                f"the layout's block ({rows[position]}, {columns[position]}), in slot {list(position)}, {cause}"
            )

    used = (rows != -1) | (columns != -1)
    refuse(used & ((rows < 0) | (rows >= grid[0]) | (columns < 0) | (columns >= grid[1])), f"is off the {grid} grid")
    refuse(used & ~np.logical_and.accumulate(used, axis=-1), "follows an unused slot")
    steps = np.diff(rows.astype(np.int64) * grid[1] + columns, axis=-1, prepend=-1)
    refuse(used & (steps == 0), "is repeated")
    refuse(used & (steps < 0), "is not sorted in row-major order")
    if is_static and (max_nnz := used.sum(-1).max(initial=0)) != rows.shape[-1]:
        raise ValueError(f"a static layout's capacity must be its largest block count, {max_nnz}, got {rows.shape[-1]}")
