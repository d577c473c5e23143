"""Turns LLVM's SLP vectoriser off for attention's kernels.

Reason: it packs the softmax's values into pairs, which takes registers that those kernels do not have, so they spill.
Triton 3.8 turns it off on Hopper for most of them, for a reason of its own. Triton 3.9 does not, and has no option.

Delete when Triton has such an option, or the tests of spills pass without this.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

from triton._C.libtriton import llvm

_is_off = contextvars.ContextVar("is_off", default=False)


def install() -> None:
    original = llvm.optimize_module

    @functools.wraps(original)
    def optimize_module(*args: Any, **options: Any) -> Any:
        return original(*args, **options | ({"disable_slp_vectorizer": True} if _is_off.get() else {}))

    llvm.optimize_module = optimize_module


@contextlib.contextmanager
def chosen_for(kernel: Any) -> Iterator[None]:
    token = _is_off.set(kernel.fn.__module__.startswith("jbs_kernels.attention."))
    try:
        yield
    finally:
        _is_off.reset(token)
