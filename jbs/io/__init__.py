"""Conversion from and to SciPy, and saving and loading of files. All of it runs on the host and launches no kernel."""

from jbs.io.checkpoints import migrate_checkpoint
from jbs.io.files import load, save
from jbs.io.scipy_sparse import from_scipy, to_scipy

__all__ = ["from_scipy", "load", "migrate_checkpoint", "save", "to_scipy"]
