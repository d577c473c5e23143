"""`Relative`: relative position embeddings, as a table indexed by the distance between a query and a key."""

import dataclasses

import jax
from jax.typing import ArrayLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Relative:
    """Adds `q . table[clip(q_position - kv_position, low, high) - low]`, unscaled, to attention's scores.

    It is a pytree, and `table` has a gradient. `attention` checks the fields.

    Attributes:
        table: `[N, high - low + 1, H]`.
        q_positions: `[..., T]` integers. `q_offset` is not added to them.
        kv_positions: `[..., S]` integers.
        low: The least distance with a row of its own, a Python int.
        high: The greatest.
        q_valid: Boolean `[..., T]`. The term is added only where both the query and the key are valid.
        kv_valid: Boolean `[..., S]`.

    Example:
        >>> q = v = jnp.eye(2)[:, None] + 1
        >>> table = jnp.array([[[0.0, 0.0], [50.0, 50.0]]])  # favours the keys before a query
        >>> relative = jbs.Relative(table, jnp.arange(2), jnp.arange(2), 0, 1)
        >>> jbs.attention(q, 0 * q, v, relative=relative)[:, 0]
        Array([[1.5, 1.5],
               [2. , 1. ]], dtype=float32)
    """

    table: ArrayLike
    q_positions: ArrayLike
    kv_positions: ArrayLike
    low: int = dataclasses.field(metadata={"static": True})
    high: int = dataclasses.field(metadata={"static": True})
    q_valid: ArrayLike | None = None
    kv_valid: ArrayLike | None = None
