"""Replaces a file atomically, so that a reader, even after a crash, finds either the old or the new file complete."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields a temporary path to write to. On success it replaces `path`, or the file that `path` links to."""
    target = os.path.realpath(path)
    old = _replaceable(path)
    temporary = os.path.join(os.path.dirname(target), f".jbs-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb"):
            # A writer may put a file of its own here, so note the permissions that `open` gave this one.
            template = old or os.stat(temporary)
        yield temporary
        with open(temporary, "r+b") as file:
            _copy_permissions(template, temporary)
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno:  # The caller knows nothing of the temporary file.
            raise OSError(error.errno, error.strerror, path) from None
        raise
    with contextlib.suppress(OSError):  # The file is in place, and not every system can sync a folder.
        folder = os.open(os.path.dirname(target), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _replaceable(path: str) -> os.stat_result | None:
    """Checks that `path` may be replaced, and returns its status, or None if it does not exist.

    Without the checks, a rename would also replace a device or a read-only file.
    """
    if not os.path.basename(path) or os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, "Expected the name of a file, not of a folder", path)
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Only a regular file can be replaced", path)
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    return status


def _copy_permissions(template: os.stat_result, path: str) -> None:
    """Gives `path` the owner, group and mode of `template`, as far as the user's rights and the file system allow."""
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(path, -1, template.st_gid)
            os.chown(path, template.st_uid, -1)
    with contextlib.suppress(OSError):
        os.chmod(path, stat.S_IMODE(template.st_mode))
