"""jbs's own file format for embedding requests: an `.npz` archive, in which each array has a checksum.

In format 1, the array `jbs_requests` holds the version and the number of other arrays. Request `n`, from 0, has:

- `n/indices` and `n/offsets`, in int32;
- if it has weights, `n/weights` in float32, and their own dtype's name in `n/weights_dtype`;
- if it has them, `n/batch_sizes` and `n/features`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.embedding.request import Request

HEADER = "jbs_requests"
VERSION = 1


def write(path: str, requests: Sequence[Request]) -> None:
    """Writes requests whose arrays are NumPy arrays."""
    arrays: dict[str, Any] = {}
    for index, request in enumerate(requests):
        fields = {name: value for name, value in vars(request).items() if value is not None}
        if request.weights is not None:
            fields |= {"weights": request.weights.astype(np.float32), "weights_dtype": request.weights.dtype.name}
        arrays |= {f"{index}/{name}": np.asarray(value) for name, value in fields.items()}
    with open(path, "wb") as file:
        np.savez(file, allow_pickle=False, **{HEADER: np.array([VERSION, len(arrays)])} | arrays)


def read(arrays: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """Checks the archive's header, and returns the fields of each request."""
    header = arrays[HEADER]
    if header.dtype.kind not in "iu" or header.ndim != 1 or header.size == 0:
        raise ValueError(f"its {HEADER} must begin with the format version, got {header!r}")
    if header[0] != VERSION:
        raise ValueError(f"it has format version {header[0]}, and this release reads version {VERSION}: upgrade jbs")
    if header[1:].tolist() != [len(arrays) - 1]:  # The zip directory has no checksum, so count the arrays.
        raise ValueError(f"it is damaged: it has {len(arrays) - 1} arrays, and its {HEADER} is {header.tolist()}")
    found: dict[str, dict[str, np.ndarray]] = {}
    for key, array in arrays.items():
        if key != HEADER:
            index, _, name = key.partition("/")
            found.setdefault(index, {})[name] = array
    if set(found) != set(map(str, range(len(found)))):
        raise ValueError(f"its requests must be numbered from 0, but are {sorted(found)}")
    for fields in found.values():
        if "weights" in fields or "weights_dtype" in fields:
            name = str(fields.pop("weights_dtype", "missing"))
            if "weights" not in fields or name not in (dtype.name for dtype in checks.FLOATS):
                raise ValueError(
                    f"it must have weights and a floating weights_dtype together, and the latter is {name}"
                )
            fields["weights"] = fields["weights"].astype(jnp.dtype(name))
    return [found[str(index)] for index in range(len(found))]
