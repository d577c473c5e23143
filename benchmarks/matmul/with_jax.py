"""Times jbs's products and their gradients, in bfloat16."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jbs
from benchmarks.harness.patterns import SIZE, on_pattern
from benchmarks.harness.results import JBS, PORTABLE, Record
from benchmarks.harness.with_jax import blocks_of, masked, normal, portable, record
from benchmarks.matmul.workloads import PRODUCTS, product_masks, steps_of


class Step(NamedTuple):
    label: Record
    fn: Callable[..., Any]
    args: Sequence[Any]
    expected: Any


def steps(product: str, block: int, density: float, size: int = SIZE, dtype: Any = jnp.bfloat16) -> list[Step]:
    """A product, and then its gradients."""
    masks, operations = product_masks(product, block, density, size)
    layouts = [jbs.Layout.from_mask(m, block) if x else None for m, x in zip(masks, PRODUCTS[product], strict=True)]

    def stored(dense: jax.Array, which: int) -> Any:
        layout = layouts[which]
        return dense if layout is None else jbs.BlockSparse(blocks_of(dense, masks[which]), layout)

    def gradients(a: Any, b: Any, g: Any) -> Any:
        return jax.vjp(multiply, a, b)[1](g)

    a, b, g = (masked(normal(which, (size, size), dtype), masks[which]) for which in range(3))
    multiply = functools.partial(jbs.matmul, out_layout=layouts[2])
    args = [stored(dense, which) for which, dense in enumerate((a, b, g))]
    forward, backward = (on_pattern(name, block, density) for name in steps_of(product))
    return [
        Step(Record(forward, JBS, amount=operations), multiply, args[:2], stored(a @ b, 2)),
        Step(Record(backward, JBS, amount=2 * operations), gradients, args, (stored(g @ b.T, 0), stored(a.T @ g, 1))),
    ]


def products(product: str, block: int, density: float) -> None:
    """Times the portable kernels too, if the default ones are others."""
    for label, fn, args, expected in steps(product, block, density):
        record(label, fn, args, expected)
        if any(name.startswith("hopper_") for name in jbs.kernels_used(fn, *args)):
            with portable():
                record(label._replace(form=PORTABLE), fn, args, expected)
