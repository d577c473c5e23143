"""Runs code in a new Python process, for what depends on how that process starts."""

import os
import subprocess
import sys
import textwrap


def python(code, **variables):
    kept = {name: value for name, value in os.environ.items() if name not in ("JBS_BACKEND", "TRITON_INTERPRET")}
    environment = kept | {"JAX_PLATFORMS": "cpu"} | variables
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], env=environment, capture_output=True, text=True
    )
    return done.stdout + done.stderr
