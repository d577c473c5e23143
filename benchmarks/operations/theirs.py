"""The process that runs blksprs. It is timed with layout caches, warm autotuning and no validation."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import blksprs
import numpy as np
import torch
from blksprs import layouting, ops, utils

from benchmarks.operations import catalog, worker
from benchmarks.operations.catalog import EPSILON, HEAD, OPERATIONS, Problem, axis_of, is_sparse, stem_of

DEVICE = "cuda"


def on_device(array: np.ndarray) -> torch.Tensor:
    return torch.tensor(np.ascontiguousarray(array), device=DEVICE)


def packed(dense: torch.Tensor, layout: torch.Tensor) -> torch.Tensor:
    """The stored blocks of the whole batch, by plain indexing."""
    batch, rows, columns = layout.shape
    return dense.reshape(batch, rows, dense.shape[1] // rows, columns, -1).transpose(2, 3)[layout].contiguous()


def unpacked(blocks: torch.Tensor, layout: torch.Tensor, fill: float) -> torch.Tensor:
    blocks, layout = blocks.as_subclass(torch.Tensor), layout.as_subclass(torch.Tensor).bool()
    cells = blocks.new_full((*layout.shape, *blocks.shape[1:]), fill)
    cells[layout] = blocks
    return cells.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def layout_of(mask: np.ndarray, p: Problem) -> torch.Tensor:
    return on_device(np.broadcast_to(mask, (p.batch, *mask.shape[-2:])))


def prepared(name: str, p: Problem, args: list[torch.Tensor]) -> Callable[[], Any]:
    """A call that returns a dense tensor, or blocks with their layout. Operands are already in blksprs's formats."""
    layout, other, block = layout_of(p.mask, p), layout_of(p.other, p), p.block
    finer, dim = layout_of(catalog.expanded(p.mask, 2), p), (axis_of(name) or 0) % 3
    (x, y, *_), cached = [*args, None], {"layout_cache": {}}
    if name in ("row_add", "row_sub"):
        y = y.reshape(p.batch, -1, block, 1)[layout.any(-1)].contiguous()
    if name == "from_dense":
        x = unpacked(x, layout, 0).contiguous()

    def attention() -> tuple[torch.Tensor, torch.Tensor]:
        full = layout.new_ones((*layout.shape[:2], HEAD // block))
        q, k, v = (packed(array, full) for array in args[:3])
        hidden = {"attention_mask": packed(~args[3], other).float(), "sparsity_layout_mask": other}
        return ops.flash_attention(q, full, k, full, v, full, other, block, **hidden), full

    def norm(rows: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.rms_norm(rows, (p.size,), y, EPSILON)

    calls = {
        "attention": attention,
        "matmul": lambda: (ops.matmul(x, layout, y, other, layout, block), layout),
        "linear": lambda: utils.apply_torch_linear(x, layout, block, SimpleNamespace(weight=y, bias=args[2])),
        "to_sparse": lambda: (ops.to_sparse(x, layout, block), layout),
        "to_dense": lambda: ops.to_dense(x, layout, block),
        "softmax": lambda: (ops.softmax(x, layout, block), layout),
        "transpose": lambda: ops.transpose(x, layout, block),
        "from_dense": lambda: layouting.build_sparsity_layout(x, block),
        "with_block": lambda: layouting.build_sparsity_layout_adaption(x, layout, block, 2 * block),
        "row_sum": lambda: ops.misc.row_wise_sum(x, layout, block, True),
        "row_max": lambda: ops.misc.row_wise_max(x, layout, block, True),
        "row_add": lambda: (ops.misc.row_wise_add(x, layout, y, block), layout),
        "row_sub": lambda: (ops.misc.row_wise_sub(x, layout, y, block), layout),
        "map_rows": lambda: (utils.apply_torch_normalisation(x, layout, block, norm), layout),
        "broadcast_add": lambda: (ops.misc.broadcast_add(x, y, layout, block), layout),
        "broadcast_sub": lambda: (ops.misc.broadcast_sub(x, y, layout, block), layout),
        "gather": lambda: (ops.gather(x, layout, dim, y, layout, block, **cached), layout),
        "scatter_sum": lambda: (ops.scatter_reduce(x, layout, dim, y, layout, block, "sum", **cached), layout),
        "scatter_set": lambda: (ops.scatter(x, layout, dim, y, layout, block, **cached), layout),
        "from_targets": lambda: layouting.build_distribution_layout(x, layout, dim, torch.Size(p.shape), block),
        "tile": lambda: ops.repeat(x, layout, (2, 1, 1) if dim == 0 else (1, 1, 2), block, **cached),
        "repeat": lambda: ops.repeat_interleave(x, layout, 2, block, **cached),
        "split": lambda: ops.split(x, layout, 2, 2, block, **cached),
        "merge": lambda: ops.merge(x, layout, 2, 2, block, **cached),
        "relayout_finer": lambda: ops.adapt_layout(x, layout, block, block // 2, finer),
        "relayout_coarser": lambda: ops.adapt_layout(x, layout, block, block * 2),
        "relayout_pattern": lambda: ops.adapt_layout(x, layout, block, block, other),
    }
    return calls.get(name) or calls[stem_of(name)]


def parity(folder: Path, name: str, block: int) -> worker.Answer:
    (p, inputs), operation = worker.load(folder, block), OPERATIONS[name]
    arrays = {key: on_device(inputs[key]) for key in operation.operands}
    floats = {key: x.requires_grad_() for key, x in arrays.items() if operation.gradient and x.is_floating_point()}
    args = [
        packed(x, layout_of(p.other if key == "y" else p.mask, p)) if is_sparse(key) else x for key, x in arrays.items()
    ]
    value = prepared(name, p, args)()
    if isinstance(value, tuple):
        value = unpacked(*value, -torch.inf if name == "row_max" else 0)
    results = {"value": value[..., 0] if name in ("row_sum", "row_max") else value}
    if floats:
        gradients = torch.autograd.grad(value, list(floats.values()), on_device(catalog.cotangent(tuple(value.shape))))
        results |= dict(zip(floats, gradients, strict=True))
    np.savez(folder / f"blksprs-{name}.npz", **{key: x.detach().cpu().numpy() for key, x in results.items()})
    return {}


def operand(key: str, p: Problem) -> torch.Tensor:
    """A random operand made on the device. Indices point at stored entries."""
    count, axis = int(p.mask.sum()), axis_of(key)
    stored = (p.batch * count, p.block, p.block)
    if key == "counts":
        return torch.randint(-100, 100, stored, device=DEVICE, dtype=torch.int32)
    if axis is None:
        shape = stored if is_sparse(key) else p.dense_shape(key)
        return torch.empty(shape, device=DEVICE, dtype=torch.bfloat16).uniform_(-1, 1)
    index = torch.randint(p.batch if axis == -3 else 2**31 - 1, stored, device=DEVICE, dtype=torch.int32)
    if axis != -3:
        choices, counts = map(on_device, p.choices(axis))
        for bits in index.view(p.batch, count, -1):
            bits.copy_(choices.gather(1, (bits // p.block % counts[:, None]).long()) * p.block + bits % p.block)
    return index


@torch.no_grad()
def speed(size: int, batch: int | None, only_warm: bool, name: str, block: int) -> worker.Answer:
    torch.cuda.empty_cache()
    p = Problem.timed(name, block, size, batch)
    call = prepared(name, p, [operand(key, p) for key in OPERATIONS[name].operands])
    if only_warm:
        call()
        return {}
    return {"seconds": worker.seconds_of(call, lambda _: torch.cuda.synchronize()), "version": blksprs.__version__}


def main() -> None:
    args = worker.arguments()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if args.mode == "parity":
        worker.serve(args.jobs, functools.partial(parity, args.folder))
    else:
        utils.disable_validation()
        worker.serve(args.jobs, functools.partial(speed, args.size, args.batch, args.mode == "warm"))


if __name__ == "__main__":
    main()
