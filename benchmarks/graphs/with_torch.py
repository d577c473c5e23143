"""Times cuSPARSE, through PyTorch's CSR tensors with 32-bit indices."""

from collections.abc import Callable

import torch

from benchmarks.graphs.workloads import SDDMM, SPMM, SPMV, SPMV_64, TRANSPOSED, WIDTH, by_column, graph
from benchmarks.harness.results import Record
from benchmarks.harness.with_torch import normal, on_device, record

type Call = Callable[..., torch.Tensor]


def products(name: str) -> None:
    matrix = graph(name)
    transpose, nodes = by_column(matrix), matrix.shape[0]
    starts, columns, values = map(on_device, (matrix.indptr, matrix.indices, matrix.data))
    column_starts, column_rows, order = map(on_device, (transpose.indptr, transpose.indices, transpose.data))
    a, wide = (torch.sparse_csr_tensor(starts, columns, x, matrix.shape) for x in (values, values.double()))
    x, y = (normal(nodes, WIDTH, dtype=torch.float32) for _ in range(2))
    u, rows = x[:, 0].contiguous(), on_device(matrix.tocoo().row)
    u_wide = u.double()

    def checked(work: str, form: str, call: Call, expected: torch.Tensor, part: Call = lambda x: x) -> None:
        record(Record(f"{name}, {work}", "cuSPARSE", form), lambda: [call()], [expected], part)

    def first_column(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(u).index_add_(0, rows, values * u[columns])

    def sorted_by_column() -> torch.Tensor:
        return torch.sparse_csr_tensor(column_starts, column_rows, values.index_select(0, order), matrix.shape) @ x

    forward, backward, sample = first_column(rows, columns), first_column(columns, rows), slice(None, None, 97)
    checked(SPMM, "", lambda: a @ x, forward, lambda result: result[:, 0])
    checked(TRANSPOSED, "", lambda: a.t() @ x, backward, lambda result: result[:, 0])
    checked(TRANSPOSED, "sorted by column", sorted_by_column, backward, lambda result: result[:, 0])
    products = (x[rows[sample]] * y[columns[sample]]).sum(-1)
    checked(SDDMM, "", lambda: torch.sparse.sampled_addmm(a, x, y.T, beta=0), products, lambda s: s.values()[sample])
    checked(SPMV, "", lambda: a @ u, forward)
    checked(SPMV_64, "", lambda: wide @ u_wide, forward)
