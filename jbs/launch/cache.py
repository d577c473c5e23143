"""The kernel cache: a folder of files that any number of processes share, and that may be deleted at any time.

An entry is named by its key. It holds a SHA-256 hash of that key and of the data, followed by the data. A failure to
read or write only costs a compilation, so none is an error.
"""

import contextlib
import hashlib
import os
import re
import uuid
from pathlib import Path

MAX_BYTES = 2**29
_HASH_BYTES = 32
# Entries, and the temporary files that a killed process leaves. The folder may hold other files, which are left alone.
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.kernel(\.\w+\.tmp)?")


def folder() -> Path | None:
    """Where the entries are, or None if the cache is turned off or the user has no home."""
    if (chosen := os.environ.get("JBS_CACHE_DIR")) is not None:
        return Path(os.path.expanduser(chosen)) if chosen else None
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "jbs") if os.path.isabs(base) else None


def read(key: str) -> bytes | None:
    """The data under `key`, or None if it is missing or damaged."""
    if (place := folder()) is None:
        return None
    path = place / f"{key}.kernel"
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by this time.
    data = entry[_HASH_BYTES:]
    return data if entry[:_HASH_BYTES] == _hash(key, data) else None


def write(key: str, data: bytes) -> None:
    """Stores an entry atomically, and evicts the least recently used ones that no longer fit."""
    if (place := folder()) is None:
        return
    with contextlib.suppress(OSError):
        place.mkdir(0o700, parents=True, exist_ok=True)
        # A file from `tempfile` would ignore the umask, so no other user could read it in a shared folder.
        temporary = place / f"{key}.kernel.{uuid.uuid4().hex}.tmp"
        try:
            temporary.write_bytes(_hash(key, data) + data)
            os.replace(temporary, place / f"{key}.kernel")
        finally:
            temporary.unlink(missing_ok=True)
        _evict(place)


def _hash(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _evict(place: Path) -> None:
    files, total = {}, 0
    for path in place.iterdir():
        with contextlib.suppress(OSError):  # Another process may be evicting too.
            if _OWN_FILE.fullmatch(path.name):
                files[path] = path.stat()
    for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
        total += files[path].st_size
        if total > MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
