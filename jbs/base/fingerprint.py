"""A hash of the code that decides what jbs compiles. It keys whatever outlives a process.

`__version__` would not do, because it stays the same from one commit to the next.
"""

import hashlib
import importlib.util
from pathlib import Path

# The files of each package that are hashed. Those of the two compilers hold their versions, and need no import.
_SOURCES = {"jbs": "**/*.py", "jbs_kernels": "**/*.py", "triton": "__init__.py", "jax_triton": "*.py"}


def of_installed_code() -> str:
    """The hash of the files as they are now."""
    digest = hashlib.sha256()
    for package, pattern in _SOURCES.items():
        spec = importlib.util.find_spec(package)
        for folder in map(Path, (spec and spec.submodule_search_locations) or ()):
            # An editor's lock file may be named like a module, and link to nothing.
            for path in filter(Path.is_file, sorted(folder.glob(pattern))):
                digest.update(repr((package, path.relative_to(folder).as_posix())).encode())
                digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


AT_IMPORT = of_installed_code()
