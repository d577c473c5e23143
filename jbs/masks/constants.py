"""Lets the layers of a model share one copy of a concrete mask's arrays.

`jit` stores a constant once for each array object, and every call of attention would otherwise make new ones.
"""

import hashlib
import weakref
from typing import Any

import jax
import numpy as np

from jbs.base import checks

_arrays: weakref.WeakValueDictionary[Any, jax.Array] = weakref.WeakValueDictionary()


def shared[T](tree: T) -> T:
    """`tree`, with each array replaced by an equal one that is already in use, if there is one."""

    def first_of_its_kind(x: jax.Array) -> jax.Array:
        if checks.is_traced(x) or not x.is_fully_addressable:
            return x
        digest = hashlib.sha256(np.ascontiguousarray(x).view(np.uint8)).digest()
        return _arrays.setdefault((digest, x.shape, x.dtype, x.sharding, x.committed), x)

    return jax.tree.map(first_of_its_kind, tree)
