"""Checks `ring_attention` against the dense reference for the whole sequence."""

import jax
import numpy as np

import jbs
from tests.attention.checks import check_rounded
from tests.attention.reference import dense_attention
from tests.support.ranks import AXIS, bound_axis, on_ranks


def band(positions, left=np.inf, right=0):
    distance = positions[..., None, :, None] - positions[..., None, None, :]
    return (distance <= left) & (distance >= -right)


def same_document(ids):
    return (ids[..., None, :, None] == ids[..., None, None, :]) & (ids[..., None, :, None] >= 0)


def ring(mask=None, *, ranks=4, positions=None, ids=None, named=dict, learned=0, check_vma=True, **options):
    """A function of the whole `[B, T, ...]` q, k and v, and of the `learned` arrays of which `named` makes options."""
    placed = {name: x for name, x in (("positions", positions), ("segment_ids", ids)) if x is not None}

    def own(q, k, v, placed, *values):
        return jbs.ring_attention(q, k, v, mask, axis_name=AXIS, **placed, **named(*values), **options)

    axes = (1, 1, 1, {name: x.ndim - 1 for name, x in placed.items()}, *[None] * learned)
    mapped = on_ranks(own, axes, (1, 1) if options.get("return_lse") else 1, ranks, check_vma)
    return lambda q, k, v, *values: mapped(q, k, v, placed, *values)


def check_ring(qkv, mask=None, visible=True, *learned, named=dict, transform=jax.jit, looseness=3, **setup):
    """Checks the output and the gradients of q, k, v and the `learned` `Input`s."""
    positions = setup.get("positions")
    options = {name: x for name, x in setup.items() if name in ("scale", "softcap", "score_mod")}

    def reference(q, k, v, *values):
        placed = {"q_positions": positions, "kv_positions": positions}
        return dense_attention(q, k, v, visible, **placed, **named(*values), **options)[0]

    ours = ring(mask, named=named, learned=len(learned), **setup)
    with bound_axis(setup.get("ranks", 4)):
        check_rounded(ours, reference, *qkv, *learned, transform=transform, looseness=looseness)
