"""Tells which kernels a computation launches."""

import re
from collections.abc import Callable
from typing import Any

import jax

# The attribute under which each launch carries its kernel's name in the lowered program.
LABEL = "jbs_kernel"


def kernels_used(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> list[str]:
    """The sorted names of the jbs kernels that `jax.jit(fn)(*args, **kwargs)` launches. Nothing is run.

    The names are those that a profiler shows. Those of Hopper's fast path start with "hopper_". The xla backend
    has no kernels. `fn` may be jitted already, and `jax.ShapeDtypeStruct`s may stand in for arrays. Arguments are
    traced, so bind options such as `is_causal` with `functools.partial`.

    Example:
        >>> q = jax.ShapeDtypeStruct((4096, 16, 128), jnp.bfloat16)
        >>> with jbs.use_backend("xla"):
        ...     jbs.kernels_used(jbs.attention, q, q, q)
        []
    """
    jitted = fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)
    return sorted(set(re.findall(rf'\b{LABEL} = "(\w+)"', jitted.lower(*args, **kwargs).as_text())))
