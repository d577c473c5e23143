"""Bounds checks for an embedding request, which run on the host and report the first bad offset or index."""

import numpy as np

from jbs.base import checks
from jbs.embedding import request as requests
from jbs.embedding.request import Request
from jbs.embedding.tables import Tables, checked
from jbs.io import host


def validate(tables: Tables, request: Request) -> None:
    """Checks a request against its tables, and raises ValueError if an offset or an index is bad.

    The error names the first bad offset or, if all offsets are valid, the first index outside its table. An index of -1
    is accepted as a pruned row. Padding must be all 0 or all negative. The request must not be traced.

    Example:
        >>> tables = jbs.embedding.Tables.from_arrays([jnp.ones((4, 2))])
        >>> jbs.embedding.validate(tables, jbs.embedding.Request(jnp.array([3, -1, 4]), jnp.array([0, 1, 3])))
        Traceback (most recent call last):
        ValueError: indices[2] is 4, but bag 1 of feature 0 reads table 0, which has 4 rows
    """
    tables = checked(tables)
    host.require_concrete("validate", "request", request)
    request = requests.checked(request)
    first_bags = np.cumsum((0, *requests.batch_sizes(request, len(tables.feature_to_table))))
    batch = checks.broadcast_batches(**requests.batch_shapes(request))
    indices, offsets = (np.broadcast_to(x, batch + x.shape[-1:]) for x in (request.indices, request.offsets))
    for position in np.ndindex(batch):
        try:
            check_offsets(offsets[position], indices.shape[-1])
            requests.check_padding(Request(indices[position], offsets[position]))
            _check_indices(tables, indices[position], offsets[position], first_bags)
        except ValueError as error:
            raise ValueError(f"in request {list(position)} of the batch, {error}" if batch else str(error)) from None


def check_offsets(offsets: np.ndarray, count: int) -> None:
    """Requires offsets that begin at 0, never decrease, and stay within `count` indices."""
    if offsets[0] != 0:
        raise ValueError(f"offsets[0] is {_shown(offsets[0])}, but the first bag must begin at 0")
    (bad,) = np.nonzero((offsets[1:] < offsets[:-1]) | (offsets[1:] > count))
    if bad.size:
        before, value = offsets[bad[0] : bad[0] + 2]
        cause = f"less than the {before} before it" if value < before else f"past the end of the {count} indices"
        raise ValueError(f"offsets[{bad[0] + 1}] is {_shown(value)}, which is {cause}")


def _check_indices(tables: Tables, indices: np.ndarray, offsets: np.ndarray, first_bags: np.ndarray) -> None:
    for feature, table in enumerate(tables.feature_to_table):
        start, stop = offsets[first_bags[feature : feature + 2]].tolist()
        feature_indices, height = indices[start:stop], tables.arrays[table].shape[-2]
        (bad,) = np.nonzero((feature_indices < -1) | (feature_indices >= height))
        if bad.size:
            position = start + bad[0]
            bag = np.searchsorted(offsets, position, side="right") - 1 - first_bags[feature]
            raise ValueError(
                f"indices[{position}] is {_shown(indices[position])}, but bag {bag} of feature {feature} reads "
                f"table {table}, which has {height} rows"
            )


def _shown(value: np.integer) -> str:
    """Formats a value for an error. A Request clips 64-bit values, so one at a limit of int32 may lie beyond it."""
    return f"{value}{ {2**31 - 1: ' or more', -(2**31): ' or less'}.get(int(value), '') }"
