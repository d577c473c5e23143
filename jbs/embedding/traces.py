"""Reads the named arrays of an `.npz` or `.pt` trace, which may be gzipped. It never runs code from the file."""

import gzip
import importlib
import io
import pickle
import zipfile
import zlib
from collections.abc import Callable, Collection
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from jbs.io import host

_GZIP, _ZIP, _PICKLE = b"\x1f\x8b", b"PK", b"\x80"
# The exceptions that the zip and gzip readers raise on corrupt input.
_CORRUPT = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, LookupError, SyntaxError, MemoryError)

type Wanted = Callable[[str, Collection[str]], bool]  # takes an array's name and all the names in the file


def read(path: str, is_wanted: Wanted) -> dict[str, np.ndarray]:
    """Reads a file's arrays, detecting its format from its content. Arrays that are not wanted come back empty."""
    with open(path, "rb") as file:
        try:
            return _read(_decompress(file) if file.peek(2)[:2] == _GZIP else file, is_wanted)
        except _CORRUPT as error:
            raise ValueError(f"it is truncated or damaged ({error})") from None


def _decompress(file: IO[bytes]) -> IO[bytes]:
    """Decompresses into memory, because both formats need random access."""
    result = io.BytesIO()
    with gzip.open(file) as stream:
        while result.write(stream.read(2**24)):
            host.require_room("its content", 2 * result.tell())
    result.seek(0)
    return result


def _read(file: IO[bytes], is_wanted: Wanted) -> dict[str, np.ndarray]:
    magic = file.read(2)
    file.seek(0)
    if magic.startswith(_PICKLE):
        return _from_torch(file, is_wanted)
    if magic != _ZIP:
        raise ValueError("it is neither an .npz archive nor a PyTorch .pt file" if magic else "it is empty")
    with zipfile.ZipFile(file) as archive:
        if not any(name.endswith("/data.pkl") for name in archive.namelist()):
            return _from_npz(archive, is_wanted)
        host.require_room("its arrays", sum(member.file_size for member in archive.infolist()))
    file.seek(0)
    return _from_torch(file, is_wanted)


def _from_npz(archive: zipfile.ZipFile, is_wanted: Wanted) -> dict[str, np.ndarray]:
    members = {}
    for member in archive.infolist():
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/"):
            archive.open(member).close()  # This detects a corrupt name, which would otherwise be skipped as unwanted.
            members[member.filename.removesuffix(".npy")] = member
    wanted = {name: member for name, member in members.items() if is_wanted(name, members)}
    host.require_room("its arrays", sum(member.file_size for member in wanted.values()))
    return dict.fromkeys(members, np.empty(0)) | {name: _member(archive, x.filename) for name, x in wanted.items()}


def _member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        try:
            array = np.lib.format.read_array(member, allow_pickle=False)
        except Exception as error:  # A damaged header can fail anywhere in Python's parser.
            raise ValueError(f"its {name} is damaged, or is no plain array of numbers ({error})") from None
        if member.read(1):  # zipfile verifies the checksum only when a read reaches the end.
            raise ValueError(f"its {name} is damaged: it is longer than its header says")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _from_torch(file: IO[bytes], is_wanted: Wanted) -> dict[str, np.ndarray]:
    """Reads a dict of tensors, or FBGEMM's tuple of indices, offsets, and then lengths or weights."""
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise ImportError(
            "reading a .pt trace needs PyTorch: install it, or save the indices and offsets with numpy.savez"
        ) from error

    def to_numpy(tensor: Any) -> np.ndarray:
        if tensor.dtype == torch.bfloat16:
            return tensor.detach().float().numpy().astype(jnp.bfloat16)
        return tensor.detach().numpy()

    try:
        saved = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it is damaged, or holds objects other than tensors, which could run code") from None
    except Exception as error:  # Its readers fail in many ways.
        raise ValueError(f"it is truncated or damaged ({error})") from None
    if isinstance(saved, dict):
        tensors = {str(name): x for name, x in saved.items() if torch.is_tensor(x)}
        return {name: to_numpy(x) if is_wanted(name, tensors) else np.empty(0) for name, x in tensors.items()}
    given = [x for x in saved if x is not None] if isinstance(saved, tuple | list) else []
    if len(given) < 2 or not all(map(torch.is_tensor, given)):
        raise ValueError("it must hold a tuple of tensors that begins with indices and offsets, or a dict of them")
    names = ["indices", "offsets", *("weights" if x.is_floating_point() else "lengths" for x in given[2:])]
    if len(set(names)) < len(names):
        raise ValueError(f"it holds {len(names)} tensors, but only lengths and weights may follow indices and offsets")
    return dict(zip(names, map(to_numpy, given), strict=True))
