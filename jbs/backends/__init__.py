"""The choice of backend. A backend is a package of routines, each under the same name and signature.

Routines take `Operand`s, or for logits, embeddings and MX4 plain arrays, that all have the same number of batch axes.
The last `Operand` describes the result. They are never differentiated or mapped: `jbs.ops.operation` does both.
"""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax

from jbs.backends import contexts

# None means the default, which is settled by the platform that an operation is compiled for.
type Choice = str | None

_NAMES = ("triton", "portable", "xla", "interpret")


@functools.cache
def process_choice() -> Choice:
    """The backend that `JBS_BACKEND` names."""
    name = os.environ.get("JBS_BACKEND") or None
    if name is not None and name not in _NAMES:
        raise ValueError(f"JBS_BACKEND must be one of {', '.join(_NAMES)}, or unset, got {name!r}")
    return name


def choice() -> Choice:
    """The backend asked for here. Public functions read it once: gradient rules may run elsewhere."""
    return contexts.backend.value or process_choice()


def current_backend() -> str:
    """Names the backend for arrays on the default device: "triton", "portable", "xla" or "interpret"."""
    device = jax.config.jax_default_device
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    return choice() or ("triton" if "cuda" in device.client.platform_version.lower() else "xla")


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs the operations called inside on "triton", "portable" or "xla". The choice is part of `jit`'s cache key.

    "portable" is "triton" without the kernels that only Hopper GPUs run.

    Example:
        >>> with jbs.use_backend("xla"):
        ...     jbs.current_backend()
        'xla'
    """
    if name not in _NAMES:
        raise ValueError(f"the backend must be 'triton', 'portable' or 'xla', got {name!r}")
    if name != "xla" and (name == "interpret") != (process_choice() == "interpret"):
        raise ValueError(
            "Triton either interprets or compiles for a whole process: "
            f"start Python with JBS_BACKEND={name} to use {name!r}"
        )
    with contexts.backend(name):
        yield


def routines(chosen: Choice, *, on_cuda: bool) -> ModuleType:
    """The routines for code that is being compiled for a CUDA GPU, or for another platform."""
    name = chosen or ("triton" if on_cuda else "xla")
    if name in ("triton", "portable") and not on_cuda:
        raise RuntimeError(
            f"the {name} backend needs a CUDA GPU, and this computation is not on one. Install JAX's CUDA "
            "wheels (the cuda13 or cuda12 extra of jbs) and check jax.devices(), or use the xla backend"
        )
    if name == "xla":
        return importlib.import_module("jbs.backends.xla")
    importlib.import_module("jbs.backends.toolchain").load(interpret=name == "interpret")
    return importlib.import_module("jbs.backends.hopper" if name == "triton" else "jbs.backends.gpu")


def settings(chosen: Choice, module: Any) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Keeps what routines read from their surroundings, for those that are traced only when XLA compiles `module`."""
    kept = [
        functools.partial(jax.enable_x64, jax.config.jax_enable_x64),
        functools.partial(contexts.device, contexts.device.value),
    ]
    if chosen == "interpret":
        kept.append(importlib.import_module("jbs.backends.callbacks").relay_through(module))

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for context in kept:
                stack.enter_context(context())
            yield

    return restored
