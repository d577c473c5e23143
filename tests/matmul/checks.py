"""The check of `jbs.matmul` against its reference, which is the dense product."""

import jax
import numpy as np

import jbs
from tests.support.reference import Input, Pattern, check


def check_product(
    rng, mix, sizes=(40, 56, 48), blocks=(16, 16, 16), *, transposed=(False, False), batches=((), (), ()),
    shared_layouts=False, density=0.6, dynamic=False, dtype="float32", tolerance=None, transform=jax.jit, **options,
):  # fmt: skip
    def pattern(which, first, second):
        shape = (*(() if shared_layouts else batches[which]), sizes[first], sizes[second])
        return Pattern.random(rng, shape, (blocks[first], blocks[second]), density, dynamic)

    patterns = [pattern(0, 0, 1), pattern(1, 1, 2), pattern(2, 0, 2)]
    inputs = [
        Input.random(
            rng, (*batch, *(at.T if flip else at).shape), (at.T if flip else at) if kind == "s" else None, dtype
        )
        for kind, at, flip, batch in zip(mix, patterns, transposed, batches, strict=False)
    ]
    out = patterns[2] if mix[2] == "s" else None
    out_layout = out and out.layout
    if mix == "ssd":
        out = patterns[2].with_mask(patterns[0].mask @ patterns[1].mask)

    def reference(a, b):
        product = (a.mT if transposed[0] else a) @ (b.mT if transposed[1] else b)
        return product if out is None else product * np.ones(out.mask.shape[:-2])[..., None, None]

    def product(a, b):
        return jbs.matmul(a, b, out_layout=out_layout, transpose_a=transposed[0], transpose_b=transposed[1], **options)

    result_type = options.get("preferred_element_type")
    check(product, reference, *inputs, out=out, dtype=result_type, tolerance=tolerance, transform=transform)
