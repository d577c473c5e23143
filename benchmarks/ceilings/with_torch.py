"""Times a copy and a dense product in PyTorch."""

import torch

from benchmarks.ceilings.workloads import COPY, DENSE_PRODUCT
from benchmarks.harness.patterns import BATCH, SIZE
from benchmarks.harness.results import Record
from benchmarks.harness.with_torch import normal, record


def ceilings() -> None:
    a, b, source = normal(SIZE, SIZE), normal(SIZE, SIZE), normal(BATCH * SIZE * SIZE)
    record(Record(DENSE_PRODUCT, "PyTorch", amount=2 * SIZE**3), lambda: [a @ b], [a.float() @ b.float()])
    target = torch.empty_like(source)
    record(Record(COPY, "PyTorch", amount=2 * source.nbytes), lambda: [target.copy_(source)], [source])
