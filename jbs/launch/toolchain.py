"""Imports Triton and jax-triton at the first launch, and says what to do if they cannot work."""

import functools
import importlib
import os
import re
import sys

from jbs.core import backends

# The releases that work together. Others import, then fail in ways that name no cause.
RELEASES = {"jax": ("0.11", "0.12"), "triton": ("3.8", "3.9"), "jax_triton": ("0.4.1",)}
_ADVICE = (
    "On Linux, run: pip install 'jax>=0.11.2,<0.13' 'triton>=3.8,<3.10' jax-triton==0.4.1. "
    "To do without the kernels, set JBS_BACKEND=xla"
)


@functools.cache
def load() -> None:
    """Makes the kernels importable, or raises RuntimeError."""
    interpret = backends.process_choice() == "interpret"
    if interpret and os.environ.get("TRITON_INTERPRET") != "1":
        if "triton" in sys.modules:
            raise RuntimeError(
                "Triton was imported before the interpret backend could set it up: "
                "start Python with TRITON_INTERPRET=1 as well as JBS_BACKEND=interpret"
            )
        os.environ["TRITON_INTERPRET"] = "1"
    for name, releases in RELEASES.items():
        try:
            version = importlib.import_module(name).__version__
        except Exception as error:
            raise RuntimeError(f"jbs's kernels need {name}, which failed to import ({error}). {_ADVICE}") from error
        if not any(re.match(rf"{re.escape(release)}\b", version) for release in releases):
            raise RuntimeError(f"jbs's kernels need {name} {' or '.join(releases)}, found {version}. {_ADVICE}")
    if not interpret and sys.modules["triton"].knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, so Triton cannot compile: unset it, or set JBS_BACKEND=interpret")
