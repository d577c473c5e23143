"""Runs code at the level of the values that it uses, rather than inside whatever loop is being traced."""

import contextlib
from typing import Any

import jax
from jax.extend.core import set_current_trace

from jbs.base import checks


def beside(*values: Any) -> contextlib.AbstractContextManager[Any]:
    """The code inside, which may use only `values`, runs where they were made.

    If they are concrete, it runs at once. If they come from outside a `scan` or a `checkpoint`, so do its results,
    which are then computed only once. XLA would not move them out of a loop.
    """
    tracers = [leaf for leaf in jax.tree.leaves(values) if isinstance(leaf, jax.core.Tracer)]
    traces = {id(x._trace): x._trace for x in tracers}
    if len(traces) != 1 or jax.sharding.get_abstract_mesh().manual_axes:
        return checks.keeping_concrete(values)
    return set_current_trace(*traces.values())
