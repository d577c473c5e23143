"""Tables: a model's embedding tables for table-batched lookups, and the table that each feature reads."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.ops.embedding.problem import Catalog
from jbs.ops.quantize import api as mx4

# Each table and each optimiser state is a kernel argument, and CUDA has room for 4,095 of those.
MAX_TABLES = 1024


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tables:
    """An immutable pytree whose leaves are the tables. Make one with `from_arrays`.

    Attributes:
        arrays: The tables.
        feature_to_table: The table that each feature reads.

    Example:
        >>> jbs.embedding.Tables.from_arrays([jnp.ones((100, 8)), jnp.ones((5, 3))], feature_to_table=[0, 0, 1])
        Tables(float32[100, 8], float32[5, 3], feature_to_table=(0, 0, 1))
    """

    arrays: tuple[Any, ...]
    feature_to_table: Shape = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_arrays(
        cls, arrays: Sequence[ArrayLike | mx4.MX4], *, feature_to_table: Sequence[int] | None = None
    ) -> Tables:
        """Wraps the arrays without copying them. They may be traced.

        Args:
            arrays: The `[rows, width]` tables, which may differ in shape. All must have the same type: float32,
                bfloat16, float16, or MX4 with one group size.
            feature_to_table: The table that each feature reads. By default each table has one feature.
        """
        if not isinstance(arrays, list | tuple):
            raise TypeError(f"arrays must be a list or tuple with one array a table, got {type(arrays).__name__}")
        arrays = checked_arrays("arrays", arrays)
        features = range(len(arrays)) if feature_to_table is None else feature_to_table
        return cls(arrays, checked_ints("feature_to_table", features, len(arrays) - 1))

    def to_arrays(self) -> list[Any]:
        """The tables, without a copy."""
        return list(self.arrays)

    @property
    def catalog(self) -> Catalog:
        """For the library: the sizes of the tables."""
        heights, widths = zip(*(x.shape[-2:] for x in self.arrays), strict=True)
        return Catalog(heights, widths, getattr(self.arrays[0], "group_size", 0))

    @property
    def batch_shape(self) -> Shape:
        """The leading axes, which all the tables share."""
        return self.arrays[0].shape[:-2]

    def __repr__(self) -> str:
        def shown(x: Any) -> str:
            return f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") and hasattr(x, "shape") else repr(x)

        return f"Tables({', '.join(map(shown, self.arrays))}, feature_to_table={self.feature_to_table})"


def checked_ints(name: str, values: Any, limit: int = checks.MAX_EXTENT) -> Shape:
    """Checks that `values` is a non-empty sequence of ints from 0 to `limit`, and returns it as a tuple."""
    if checks.is_traced(values):
        raise TypeError(f"{name} sets shapes, so it must hold Python ints, not traced values")
    if isinstance(values, np.ndarray | jax.Array):
        values = values.tolist()
    if not isinstance(values, list | tuple | range):
        raise TypeError(f"{name} must be a sequence of ints, got {values!r}")
    if not values:
        raise ValueError(f"{name} must not be empty")
    return tuple(checks.count(f"{name}[{position}]", value, limit) for position, value in enumerate(values))


def checked_table(name: str, x: Any) -> Any:
    """Requires a floating `[..., rows, width]` array, or an MX4 one."""
    if isinstance(x, mx4.MX4):
        x = mx4.checked(name, x)
    else:
        x = checks.dense_array(name, x)
        checks.floating(name, x.dtype)
    if len(x.shape) < 2:
        raise ValueError(f"{name} must be [rows, width], got shape {x.shape}")
    checks.count(f"the width of {name}", x.shape[-1])
    return x


def checked_arrays(name: str, arrays: Sequence[Any]) -> tuple[Any, ...]:
    """Checks that one kernel launch can serve all these tables: they need the same dtype and batch axes."""

    def kind(x: Any) -> str:
        return f"MX4 in groups of {x.group_size}" if isinstance(x, mx4.MX4) else str(x.dtype)

    if not 1 <= len(arrays) <= MAX_TABLES:
        raise ValueError(f"{name} must hold from 1 to {MAX_TABLES:,} tables, got {len(arrays):,}")
    first, *others = arrays = [checked_table(f"{name}[{index}]", x) for index, x in enumerate(arrays)]
    for index, x in enumerate(others, 1):
        if kind(x) != kind(first):
            raise TypeError(f"all tables need one dtype, but {name}[0] is {kind(first)} and [{index}] is {kind(x)}")
        if x.shape[:-2] != first.shape[:-2]:
            raise ValueError(
                f"all tables need the same batch axes, but {name}[0] is {first.shape} and [{index}] is {x.shape}"
            )
    checks.count("the number of rows in all the tables", sum(x.shape[-2] for x in arrays))
    return tuple(arrays)


def checked(tables: Any) -> Tables:
    """Checks a Tables again, because its leaves may have been replaced since it was made."""
    if not isinstance(tables, Tables):
        raise TypeError(f"tables must be Tables, from Tables.from_arrays, got {type(tables).__name__}")
    arrays = checked_arrays("tables", tables.arrays)
    return Tables(arrays, checked_ints("feature_to_table", tables.feature_to_table, len(arrays) - 1))


def checked_trainable(tables: Any) -> Tables:
    """Requires Tables that can have a gradient."""
    tables = checked(tables)
    if tables.catalog.group_size:
        raise TypeError("MX4 tables are for inference: train floating tables, and quantize them afterwards")
    return tables
