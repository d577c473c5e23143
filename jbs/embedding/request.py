"""Request: the bags of one batch, for every feature."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs import checks
from jbs.checks import Shape
from jbs.embedding.tables import numbers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """An immutable pytree of bags, feature by feature: bag `b` holds `indices[offsets[b] : offsets[b + 1]]`.

    Attributes:
        indices: `[N]` rows, each within its feature's table. Those past `offsets[-1]` are padding.
        offsets: One for each bag of each feature, and one more.
        weights: None, or `[N]` floats that multiply the rows.
        batch_sizes: None if all features have the same number of bags. Otherwise that of each, as Python ints.
        features: Their number, if known. It is checked against the tables, and lets `load_requests` pick features.

    Example:
        >>> request = jbs.embedding.Request(jnp.array([7, 2, 5]), jnp.array([0, 2, 2, 3]), batch_sizes=[2, 1])
        >>> request.batch_sizes, request.features
        ((2, 1), 2)
    """

    indices: Any
    offsets: Any
    weights: Any = None
    batch_sizes: Shape | None = dataclasses.field(default=None, metadata={"static": True})
    features: int | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})

    def __post_init__(self) -> None:
        # The arrays are checked where they are used: here they may be axes, shardings or other stand-ins.
        fields = {"indices": _narrowed(self.indices), "offsets": _narrowed(self.offsets)}
        if self.features is not None:
            fields["features"] = checks.count("features", self.features)
        if self.batch_sizes is not None:
            sizes = fields["batch_sizes"] = numbers("batch_sizes", self.batch_sizes)
            if fields.setdefault("features", len(sizes)) != len(sizes):
                raise ValueError(f"features is {self.features}, but batch_sizes has {len(sizes)} entries")
        vars(self).update(fields)


def _narrowed(x: Any) -> Any:
    """JAX would wrap a 64-bit index around, perhaps into its table."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.dtype.itemsize == 8:
        return np.clip(x, max(np.iinfo(x.dtype).min, -(2**31)), 2**31 - 1).astype(np.int32)
    return x


def checked(request: Any) -> Request:
    """Requires a Request whose arrays fit together. NumPy arrays stay on the host."""

    def array(name: str, x: Any) -> Any:
        x = x if isinstance(x, np.ndarray) else checks.dense_array(name, x)
        if x.ndim == 0:
            raise ValueError(f"{name} must have at least one axis, got a scalar")
        checks.count(f"the length of {name}", x.shape[-1])
        if name == "weights":
            checks.floating(name, jax.dtypes.canonicalize_dtype(x.dtype))
        elif not jnp.issubdtype(x.dtype, jnp.integer):
            raise TypeError(f"{name} must hold integers, got {x.dtype}")
        return x

    if not isinstance(request, Request):
        raise TypeError(f"request must be a Request, got {type(request).__name__}")
    indices, offsets = array("indices", request.indices), array("offsets", request.offsets)
    weights = None if request.weights is None else array("weights", request.weights)
    if weights is not None and weights.shape[-1] != indices.shape[-1]:
        raise ValueError(f"weights must have one entry for each index, got {weights.shape} for indices {indices.shape}")
    if offsets.shape[-1] == 0:
        raise ValueError("offsets must have one entry for each bag and one more, got none")
    request = dataclasses.replace(request, indices=indices, offsets=offsets, weights=weights)
    if request.features is not None:
        batch_sizes(request, request.features)
    return request


def batch_sizes(request: Request, features: int) -> Shape:
    """The number of bags of each feature."""
    bags = request.offsets.shape[-1] - 1
    if request.features not in (None, features):
        name = "features" if request.batch_sizes is None else "the length of batch_sizes"
        raise ValueError(f"{name} is {request.features} in the request, but there are {features} features")
    if request.batch_sizes is None:
        if features == 0 or bags % features:
            raise ValueError(f"offsets must have features * B + 1 entries, got {bags + 1} for {features} features")
        return (bags // features,) * features
    if sum(request.batch_sizes) != bags:
        raise ValueError(
            f"offsets must have sum(batch_sizes) + 1 = {sum(request.batch_sizes) + 1} entries, got {bags + 1}"
        )
    return request.batch_sizes


def batch_shapes(request: Request) -> dict[str, Shape]:
    """The leading axes of each of its arrays."""
    arrays = {"indices": request.indices, "offsets": request.offsets, "weights": request.weights}
    return {name: x.shape[:-1] for name, x in arrays.items() if x is not None}
