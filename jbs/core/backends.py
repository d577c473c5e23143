"""Chooses the backend: Triton with Hopper's kernels, portable Triton, or XLA.

Each family of operations implements the backends in modules that its `dispatch.py` picks from. Their functions take
`Operand`s or plain arrays that all have the same number of batch axes, and the last `Operand` describes the result. JAX
never differentiates or vmaps these functions, because `jbs.core.operation` handles both around them.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax

from jbs.core import callbacks, contexts

# None means the default, which depends on the platform that an operation is compiled for.
type Choice = str | None
# What an operation is lowered to. "interpret" counts as "portable", since it runs the same kernels on the CPU.
type Backend = Literal["triton", "portable", "xla"]

_NAMES = ("triton", "portable", "xla", "interpret")


@functools.cache
def process_choice() -> Choice:
    """The backend that `JBS_BACKEND` names."""
    name = os.environ.get("JBS_BACKEND") or None
    if name is not None and name not in _NAMES:
        raise ValueError(f"JBS_BACKEND must be one of {', '.join(_NAMES)}, or unset, got {name!r}")
    return name


def choice() -> Choice:
    """The backend that is selected at this point.

    A public function reads it once and stores it in its operation, because the gradient rule may run in another
    context.
    """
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


def resolve(chosen: Choice, *, on_cuda: bool) -> Backend:
    """The backend for code that is being compiled for a CUDA GPU, or for another platform."""
    name = chosen or ("triton" if on_cuda else "xla")
    if name in ("triton", "portable") and not on_cuda:
        raise RuntimeError(
            f"the {name} backend needs a CUDA GPU, and this computation is not on one. Install JAX's CUDA "
            "wheels (the cuda13 or cuda12 extra of jbs) and check jax.devices(), or use the xla backend"
        )
    return "xla" if name == "xla" else "triton" if name == "triton" else "portable"


def is_interpreted() -> bool:
    """Whether launches go to Triton's interpreter. In such a process only `kernels_used` can ask for "triton"."""
    return process_choice() == "interpret" and contexts.backend.value != "triton"


def settings(chosen: Choice, module: Any) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Captures the settings that a backend reads, and returns a context manager that restores them.

    This is for code that is traced only later, while XLA compiles `module`.
    """
    kept: list[Callable[[], Any]] = [
        functools.partial(jax.enable_x64, jax.config.jax_enable_x64),
        functools.partial(contexts.device, contexts.device.value),
    ]
    if chosen == "interpret":
        kept.append(callbacks.relay_through(module))

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for context in kept:
                stack.enter_context(context())
            yield

    return restored
