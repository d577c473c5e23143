"""Lets the layers of a model share one copy of a concrete mask's arrays.

`jit` stores a constant once for each array object, and every call of attention would otherwise make new ones.
"""

import hashlib
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jbs.base import checks

_arrays: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def shared[T](tree: T) -> T:
    """`tree`, with each array replaced by an equal one that is already in use, if there is one."""
    return jax.tree.map(lambda x: x if (key := _key(x)) is None else _arrays.setdefault(key, x), tree)


def computed_once(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, unless its result for equal arguments is still in use. They are hashable values and arrays."""
    leaves, structure = jax.tree.flatten(args)
    keys = [_key(x) if isinstance(x, jax.Array) else x for x in leaves]
    if None in keys:
        return fn(*args)
    key = fn, structure, *keys
    return found if (found := _arrays.get(key)) is not None else _arrays.setdefault(key, fn(*args))


def _key(x: jax.Array) -> Any:
    """What tells a concrete array from all others, or None if its values cannot be read."""
    if checks.is_traced(x) or not x.is_fully_addressable:
        return None
    return hashlib.sha256(np.ascontiguousarray(x).view(np.uint8)).digest(), x.shape, x.dtype, x.sharding, x.committed
