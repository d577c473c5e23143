"""Times blksprs and PyTorch's BSR kernels.

Each peer gets its operands in its own format, with transposes and layout caches prepared beforehand.
"""

import functools
from typing import Any

import blksprs
import torch
from torch.sparse._triton_ops import bsr_dense_mm, sampled_addmm

from benchmarks.harness.patterns import SIZE, on_pattern
from benchmarks.harness.results import Record
from benchmarks.harness.with_torch import Tensors, normal, on_device, record
from benchmarks.matmul.workloads import PRODUCTS, product_masks, steps_of


def products(product: str, block: int, density: float) -> None:
    masks = [on_device(mask) for mask in product_masks(product, block, density)[0]]

    def masked(dense: torch.Tensor, which: int) -> torch.Tensor:
        return dense * masks[which].repeat_interleave(block, 0).repeat_interleave(block, 1)

    def blocks(dense: torch.Tensor, which: int) -> torch.Tensor:
        return dense.reshape(SIZE // block, block, -1, block).transpose(1, 2)[masks[which]].contiguous()

    a, b, g = (masked(normal(SIZE, SIZE), which) for which in range(3))
    expected = [masked(g @ b.T, 0), masked(a.T @ g, 1), masked(a @ b, 2)]  # da, db, the result

    def both(library: str, forward: Any, backward: Any, wanted: Tensors) -> None:
        for name, call, results in zip(steps_of(product), (forward, backward), (wanted[2:], wanted[:2]), strict=True):
            record(Record(on_pattern(name, block, density), library), call, results)

    x, y = blocks(a, 0).requires_grad_(), blocks(b, 1).requires_grad_()
    layouts, cotangent = [mask[None] for mask in masks], blocks(g, 2)
    multiply = functools.partial(blksprs.ops.matmul, x, layouts[0], y, *layouts[1:], block, layout_cache={})
    result = multiply()
    both(
        "blksprs",
        torch.no_grad()(lambda: [multiply()]),
        lambda: torch.autograd.grad(result, (x, y), cotangent, retain_graph=True),
        [blocks(dense, which) for which, dense in enumerate(expected)],
    )

    if all(PRODUCTS[product]):  # PyTorch has no product of two BSR tensors.
        return
    which = PRODUCTS[product].index(True)
    sparse, transposed = ([a, b, g][which].to_sparse_bsr(block), [a, b, g][which].T.contiguous().to_sparse_bsr(block))
    expected[which] = blocks(expected[which], which)

    def sampled(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return sampled_addmm(sparse, left, right, beta=0).values()

    # These kernels have no autograd, so the gradients are written out with them.
    forward, backward = [
        (lambda: [bsr_dense_mm(sparse, b)], lambda: [sampled(g, b.T), bsr_dense_mm(transposed, g)]),
        (lambda: [bsr_dense_mm(transposed, a.T).T], lambda: [bsr_dense_mm(sparse, g.T).T, sampled(a.T, g)]),
        (lambda: [sampled(a, b)], lambda: [bsr_dense_mm(sparse, b.T), bsr_dense_mm(transposed, a).T]),
    ][which]
    both("PyTorch BSR", forward, backward, expected)
