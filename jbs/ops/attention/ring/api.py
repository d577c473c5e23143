"""The public `ring_attention` and `zigzag`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbs import masks
from jbs.base import checks, sharding
from jbs.base.checks import Pair
from jbs.core import backends
from jbs.core.precision import resolve_precision
from jbs.expressions.binding import MAX_POSITION
from jbs.masks.intervals import FARTHEST
from jbs.masks.kinds import ArrayFunction
from jbs.masks.mask import Combined, Mask, as_mask, integers
from jbs.ops.attention.arguments import Arguments
from jbs.ops.attention.merge import Partial, merged
from jbs.ops.attention.problem import Structure
from jbs.ops.attention.ring.passes import around_the_ring
from jbs.ops.attention.ring.schedule import Ring
from jbs.ops.attention.ring.step import Block, Queries, Step
from jbs.ops.attention.scores import ScoreTerms
from jbs.sparse import padding


def ring_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: Mask | None = None,
    *,
    axis_name: str | tuple[str, ...],
    positions: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    is_causal: bool = False,
    scale: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[..., Any] | None = None,
    precision: Any = None,
    return_lse: bool = False,
) -> Any:
    """Self-attention over a sequence whose tokens are divided among devices. Call it inside `jax.shard_map`.

    The keys and values go from device to device, so a device's memory depends only on its own number of tokens.

    Args:
        q: `[..., T, N, H]`, for this device's `T` tokens.
        k: `[..., T, K, H]`, for the same tokens.
        v: `[..., T, K, Hv]`.
        mask: A mask that goes by position: causal, a window, a prefix, ranges, a function, or any combination of them.
        axis_name: The mesh axis along which the tokens are divided, or a tuple of axes.
        positions: `[..., T]` integers: the tokens' positions in the whole sequence. A negative one marks an unused
            slot. By default each device's tokens follow those of the device before it.
        segment_ids: `[..., T]` integers. A query sees only the keys that have its id. A negative id is padding.
        is_causal: ANDs `masks.causal()` into the mask. Shard the tokens in `zigzag` order to even out the work.
        scale: As in `attention`.
        alibi_slopes: As in `attention`.
        softcap: As in `attention`.
        sinks: As in `attention`.
        score_mod: As in `attention`. Its `i` and `j` are positions in the whole sequence.
        precision: As in `attention`.
        return_lse: Also returns the float32 `[..., T, N]` log-sum-exp of the scores and sinks.

    Returns:
        `[..., T, N, Hv]` for this device's tokens, or that and the log-sum-exp.

    Example:
        >>> mesh = jax.make_mesh((1,), ("tokens",))
        >>> @jax.shard_map(mesh=mesh, in_specs=jax.P("tokens"), out_specs=jax.P("tokens"))
        ... def attend(q, v):
        ...     return jbs.ring_attention(q, q, v, axis_name="tokens", is_causal=True)
        >>> q, v = jnp.zeros((4, 1, 8)), jnp.arange(4.0).reshape(4, 1, 1)
        >>> attend(*jax.device_put((q, v), jax.NamedSharding(mesh, jax.P("tokens")))).tolist()
        [[[0.0]], [[0.5]], [[1.0]], [[1.5]]]
    """
    if not (axes := sharding.named_axes(axis_name)):
        raise ValueError(f"axis_name must name the mesh axis that divides the tokens, got {axis_name!r}")
    checked = Arguments(q, k, v, resolve_precision(precision))
    length, rank = checked.shape[0], jax.lax.axis_index(axes)
    if checked.shape[1] != length:
        raise ValueError(f"q and k must be of the same tokens, got q {checked.q.shape} and k {checked.k.shape}")
    checks.count("the number of tokens on all devices", length * jax.lax.axis_size(axes), MAX_POSITION)
    mask = _checked_mask(mask, is_causal)
    ring = Ring.of(axes, _devices_seen(mask if positions is None else None, length))

    positions = rank * length + jnp.arange(length, dtype=jnp.int32) if positions is None else positions
    positions, ids = integers("positions", positions, 1), None
    checked.per_token("positions", positions, 0)
    if segment_ids is not None:
        checked.per_token("segment_ids", ids := integers("segment_ids", segment_ids, 1), 0)
    checked.rule(mask, False, checked.coordinates(0, positions, positions))  # Its data may widen the batch.
    slopes, sinks = checked.per_head("alibi_slopes", alibi_slopes), checked.per_head("sinks", sinks)
    terms = ScoreTerms(checked.scale(scale), checked.softcap(softcap), None, slopes, (), checked.score_mod(score_mod))

    q = jnp.broadcast_to(checked.q, checked.batch + checked.q.shape[-3:])
    structure, operands = Structure.of(Queries(q, positions, ids, mask, terms))
    step, block = Step(backends.choice(), checked.precision, structure), Block(checked.k, checked.v, positions, ids)
    out, lse = _run(ring, step, [x.data for x in operands], block, sinks)
    return (out, lse) if return_lse else out


def zigzag(length: int, devices: int) -> np.ndarray:
    """An order of the tokens that gives every device the same work under a causal mask.

    Each device gets one run from the first half of the sequence, and the run that mirrors it in the second half. Shard
    `x[order]`, and pass the shards of `order` to `ring_attention` as `positions`. `np.argsort(order)` undoes the order.

    Args:
        length: The number of tokens in the whole sequence.
        devices: The number of devices, which must divide `length`.

    Returns:
        A permutation of `range(length)`, as an int32 NumPy array.

    Example:
        >>> jbs.zigzag(8, 2).tolist()
        [0, 1, 6, 7, 2, 3, 4, 5]
    """
    length, devices = checks.count("length", length, MAX_POSITION), checks.count("devices", devices)
    if devices == 0 or length % devices:
        raise ValueError(f"devices must divide length, {length}, got {devices}")
    half, tokens = length // devices // 2, np.arange(length, dtype=np.int32)
    early, late = (x.reshape(devices, len(x) // devices) for x in np.split(tokens, [half * devices]))
    return np.concatenate([early, late[::-1]], axis=1).ravel()


def _checked_mask(mask: Any, is_causal: bool) -> Mask | None:
    mask = None if mask is None else as_mask("mask", mask)
    for part in jax.tree.leaves(mask, is_leaf=lambda x: isinstance(x, Mask) and not isinstance(x, Combined)):
        if not (part.is_by_position or isinstance(part, ArrayFunction)):
            raise TypeError(
                "ring_attention's mask must go by position, so it cannot hold segments, lengths, tokens, a layout or "
                "a boolean array. Pass documents as segment_ids, mark padding with a negative id, and write other "
                "masks with masks.from_mod"
            )
        if isinstance(part, ArrayFunction) and checks.is_traced(part.sources()[1]):
            raise TypeError("in ring_attention, masks.from_fn must get traced arrays as arguments, not close over them")
    return mask if not is_causal else masks.causal() if mask is None else masks.causal() & mask


def _devices_seen(mask: Mask | None, length: int) -> Pair:
    """How many devices before and after its own a query may see, if each has `length` consecutive positions."""
    before, after = (-(-side // max(length, 1)) for side in ((FARTHEST,) * 2 if mask is None else mask.extent))
    return before, after


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    ring: Ring, step: Step, arrays: list[jax.Array], block: Block, sinks: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    arrays, block = sharding.varying_along(ring.axes, (arrays, block.broadcast()))
    if (q := step.q(arrays)).size == 0:  # XLA crashes on an empty residual that leaves a `shard_map`.
        return jnp.zeros_like(q, shape=(*q.shape[:-1], block.v.shape[-1])), jnp.zeros_like(q[..., 0], jnp.float32)
    out, lse = around_the_ring(ring, step, arrays, block)
    if sinks is None:
        return out, lse
    sinks = padding.with_rank(sinks[..., None, :, :, 0], out.ndim)
    found = merged(Partial(out, lse[..., None]), Partial(jnp.zeros((), out.dtype), sinks))
    # The cotangent of a query that sees no key may be NaN, which must not reach the sinks.
    out = jnp.where(lse[..., None] == -jnp.inf, 0, found.out).astype(out.dtype)
    return out, (found.row_max + jnp.log(found.row_sum))[..., 0]
