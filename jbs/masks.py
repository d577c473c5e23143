"""Masks: which entries of a matrix take part, down to the single element."""

import dataclasses

import jax

__all__ = ["Mask", "causal"]


class Mask:
    """A rule that says whether row `i` sees column `j`. Masks are pytrees."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Causal(Mask):
    """`j <= i`."""


def causal() -> Mask:
    """The mask `j <= i`, aligned at the top left as in `jax.nn.dot_product_attention`."""
    return Causal()
