"""The forward and backward passes around the ring. No step's transfers depend on its kernels, so the two overlap."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jbs.ops.attention.merge import Partial, log_sum_exp, merged
from jbs.ops.attention.operations import Attention
from jbs.ops.attention.problem import Statistics, fold_heads
from jbs.ops.attention.ring.parcel import Parcel
from jbs.ops.attention.ring.schedule import Ring, repeated
from jbs.ops.attention.ring.step import TOKEN_AXES, Block, Step

type _Arrays = list[Any]  # Gradients that are not wanted are None.
type _Gradients = Callable[[Block], tuple[_Arrays, _Arrays]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def around_the_ring(ring: Ring, step: Step, arrays: _Arrays, own: Block) -> tuple[jax.Array, jax.Array]:
    """The output and the log-sum-exp. All the arrays must vary over the same mesh axes."""
    return _forward(ring, step, arrays, own)[:2]


def _forward(ring: Ring, step: Step, arrays: _Arrays, own: Block) -> tuple[jax.Array, jax.Array, jax.Array]:
    def visit(block: Block, found: list[Partial], arriving: Parcel | None) -> tuple[Any, list[Partial]]:
        arriving, part = _overlapped(arriving, functools.partial(step.attend, arrays), block)
        return arriving, [merged(*found, part)]

    def hop(direction: int, state: tuple[Parcel, list[Partial]]) -> tuple[Parcel, list[Partial]]:
        parcel, found = state
        return visit(parcel.opened(), found, ring.shift(parcel, direction))

    block = own
    found: list[Partial] = []
    for direction, hops in ring.legs:
        state = visit(block, found, ring.shift(Parcel.of(own), direction))
        # A transfer cannot write to the buffer that it reads. Two steps at a time alternate between two buffers, where
        # single steps would each make a copy.
        parcel, found = repeated(hops - 1, functools.partial(hop, direction), state, unroll=2)
        block = parcel.opened()
    ((out, row_max, row_sum),) = visit(block, found, None)[1]
    return out.astype(own.v.dtype), *log_sum_exp(row_max[..., 0], row_sum[..., 0])


def _with_residuals(ring: Ring, step: Step, arrays: Any, own: Any) -> Any:
    wanted = [() if x.perturbed else None for x in arrays]  # as a pytree with no leaves
    arrays, own = custom_vjp_primal_tree_values((arrays, own))
    result = [checkpoint_name(x, Attention.checkpoint_name) for x in _forward(ring, step, arrays, own)]
    return tuple(result[:2]), (wanted, arrays, own, result)


def _backward(ring: Ring, step: Step, residuals: Any, cotangents: Any) -> tuple[_Arrays, Block]:
    flags, arrays, own, result = residuals
    wanted, q = tuple(x is not None for x in flags), step.q(arrays)
    dout, dlse = (
        jnp.zeros_like(x) if isinstance(dx, SymbolicZero) else dx for x, dx in zip(result, cotangents, strict=False)
    )
    heads = own.k.shape[-2], q.shape[-2] // own.k.shape[-2]
    lse, residue, dlse = (x.mT.reshape(*x.shape[:-2], *heads, 1, x.shape[-2]) for x in (*result[1:], dlse))
    out, dout = fold_heads(result[0]), fold_heads(dout)
    stats = Statistics.of((out, lse, residue), dout, dlse, heads)

    def gradients(block: Block) -> tuple[_Arrays, _Arrays]:
        return step.gradients(wanted, arrays, block, dout, stats)

    sums = [jnp.zeros_like(x, jnp.float32) if is_wanted else None for x, is_wanted in zip(arrays, wanted, strict=True)]
    chunks = ring.chunks(own.k.shape[-3])
    sums, of_own = (
        _of_block(ring, gradients, own, sums) if chunks == 1 else _in_chunks(ring, gradients, own, sums, chunks)
    )
    return _cast_like(sums, arrays), Block(of_own[0], of_own[1], None, None)


around_the_ring.defvjp(_with_residuals, _backward, symbolic_zeros=True)


def _of_block(ring: Ring, gradients: _Gradients, own: Block, sums: _Arrays) -> tuple[_Arrays, _Arrays]:
    """Adds to the sums for the queries' arrays, and returns them with the whole gradients of the block's k and v.

    A block starts at the far end of a leg, and its gradient follows it home one step behind. The device's own block
    comes last, so that the last transfer has a kernel to overlap too.
    """

    def visit(block: Block, sums: _Arrays, arriving: Parcel | None) -> tuple[Any, _Arrays, _Arrays]:
        arriving, (of_queries, of_block) = _overlapped(arriving, gradients, block)
        return None if arriving is None else arriving.opened(), _sum(sums, of_queries), of_block

    def hop(direction: int, state: tuple[Parcel, _Arrays]) -> tuple[Parcel, _Arrays]:
        """The parcel has the gradient of the last step's block, and this step's block."""
        parcel, sums = state
        (earlier, block), sums, of_block = visit(parcel.opened()[1], sums, ring.shift(parcel, -direction))
        return Parcel.of((_sum(of_block, earlier), block)), sums

    arriving, arrived = None, []
    for direction, hops in ring.legs:
        parcel = ring.shift(Parcel.of(own), direction * hops)
        if hops == 1:
            of_last_leg, sums, carried = visit(parcel.opened(), sums, arriving)
        else:
            of_last_leg = None if arriving is None else arriving.opened()
            block, sums, carried = visit(parcel.opened(), sums, ring.shift(parcel, -direction))
            state = Parcel.of((_sum(carried), block)), sums
            parcel, sums = repeated(hops - 2, functools.partial(hop, direction), state)
            carried, block = parcel.opened()
            earlier, sums, of_block = visit(block, sums, ring.shift(Parcel.of(carried), -direction))
            carried = _sum(of_block, earlier)
        arriving = ring.shift(Parcel.of(carried), -direction)
        arrived.append(of_last_leg)
    of_last_leg, sums, of_own = visit(own, sums, arriving)
    return sums, _cast_like(_sum(of_own, *filter(None, [*arrived, of_last_leg])), own[:2])


def _in_chunks(ring: Ring, gradients: _Gradients, own: Block, sums: _Arrays, chunks: int) -> tuple[_Arrays, _Arrays]:
    """`_of_block`, for one chunk of the keys at a time, which divides the memory of all that travels.

    A chunk has a piece of each half of the block, so that zigzag order still gives the devices equal work.
    """

    def halves(x: jax.Array, axis: int) -> jax.Array:
        return x.reshape(*x.shape[:axis], 2, -1, *x.shape[axis:][1:])

    def of_chunk(chunk: jax.Array, state: tuple[_Arrays, _Arrays]) -> tuple[_Arrays, _Arrays]:
        size = own.k.shape[-3] // (2 * chunks)

        def read(x: jax.Array | None, axis: int) -> jax.Array | None:
            if x is None:
                return None
            piece = jax.lax.dynamic_slice_in_dim(halves(x, axis), chunk * size, size, x.ndim + axis + 1)
            return jax.lax.collapse(piece, x.ndim + axis, x.ndim + axis + 2)

        def written(whole: jax.Array, x: jax.Array) -> jax.Array:
            pieces = halves(whole, -3), halves(x, -3)
            return jax.lax.dynamic_update_slice_in_dim(*pieces, chunk * size, whole.ndim - 2).reshape(whole.shape)

        sums, found = _of_block(ring, gradients, Block(*map(read, own, TOKEN_AXES)), state[0])
        return sums, jax.tree.map(written, state[1], found)

    return jax.lax.fori_loop(0, chunks, of_chunk, (sums, [jnp.zeros_like(own.k), jnp.zeros_like(own.v)]))


def _overlapped[Results](
    arriving: Parcel | None, kernels: Callable[[Block], Results], block: Block
) -> tuple[Any, Results]:
    """Ties a step's kernels to the transfer of its floats.

    XLA might otherwise overlap them with that of the integers, or interleave the steps, which takes more memory.
    """
    if arriving is not None:
        _, positions, ids = jax.lax.optimization_barrier((arriving.integers, block.positions, block.ids))
        block = block._replace(positions=positions, ids=ids)
    return jax.lax.optimization_barrier((arriving, kernels(block)))


def _sum(*terms: _Arrays) -> _Arrays:
    return jax.tree.map(lambda *xs: functools.reduce(jnp.add, (x.astype(jnp.float32) for x in xs)), *terms)


def _cast_like(gradients: _Arrays, arrays: Any) -> _Arrays:
    return [None if x is None else x.astype(like.dtype) for x, like in zip(gradients, arrays, strict=True)]
