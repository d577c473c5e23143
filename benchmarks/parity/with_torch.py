"""Saves blksprs's values and gradients as dense arrays."""

import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from blksprs import layouting, ops, utils

from benchmarks.harness import channel
from benchmarks.harness.blockwise.with_torch import layout_of, packed, unpacked
from benchmarks.harness.blockwise.workloads import HEAD, Problem, is_sparse
from benchmarks.harness.with_torch import Tensors, on_device
from benchmarks.parity.workloads import FAMILY_OF, OPERATIONS, cotangent, inputs


def prepare(name: str, p: Problem, args: Tensors) -> Callable[[], Any]:
    x, layout, other, block = args[0], layout_of(p.mask, p), layout_of(p.other, p), p.block

    def attention() -> tuple[torch.Tensor, torch.Tensor]:
        full = layout.new_ones((*layout.shape[:2], HEAD // block))
        q, k, v = (packed(array, full) for array in args[:3])
        hidden = {"attention_mask": packed(~args[3], other).float(), "sparsity_layout_mask": other}
        return ops.flash_attention(q, full, k, full, v, full, other, block, **hidden), full

    return {
        "attention": attention,
        "matmul": lambda: (ops.matmul(x, layout, args[1], other, layout, block), layout),
        "linear": lambda: utils.apply_torch_linear(x, layout, block, SimpleNamespace(weight=args[1], bias=args[2])),
        "to_sparse": lambda: (ops.to_sparse(x, layout, block), layout),
        "to_dense": lambda: ops.to_dense(x, layout, block),
        "transpose": lambda: ops.transpose(x, layout, block),
        "from_dense": lambda: layouting.build_sparsity_layout(unpacked(x, layout, 0).contiguous(), block),
        "with_block": lambda: layouting.build_sparsity_layout_adaption(x, layout, block, 2 * block),
    }[name]


def save(name: str) -> None:
    (p, given), operation = inputs(), OPERATIONS[name]
    arrays = {key: on_device(np.ascontiguousarray(given[key])) for key in operation.operands}
    floats = {key: x.requires_grad_() for key, x in arrays.items() if operation.gradient and x.is_floating_point()}
    args = [
        packed(x, layout_of(p.other if key == "y" else p.mask, p)) if is_sparse(key) else x for key, x in arrays.items()
    ]
    value = importlib.import_module(f"benchmarks.{FAMILY_OF[name]}.with_torch").prepare(name, p, args)()
    if isinstance(value, tuple):
        value = unpacked(*value, -torch.inf if name == "row_max" else 0)
    results = {"value": value[..., 0] if name in ("row_sum", "row_max") else value}
    if floats:
        gradients = torch.autograd.grad(value, list(floats.values()), on_device(cotangent(tuple(value.shape))))
        results |= dict(zip(floats, gradients, strict=True))
    np.savez(channel.scratch() / f"blksprs-{name}.npz", **{key: x.detach().cpu().numpy() for key, x in results.items()})
