"""Matrices from and to SciPy and files. All of it runs on the host, and calls no kernel."""

from jbs.io.checkpoints import migrate_checkpoint
from jbs.io.files import load, save
from jbs.io.scipy_sparse import from_scipy, to_scipy

__all__ = ["from_scipy", "load", "migrate_checkpoint", "save", "to_scipy"]
