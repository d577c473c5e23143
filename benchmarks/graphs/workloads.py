"""The matrices that every library gets."""

import numpy as np
import scipy.sparse

from benchmarks.harness.jobs import Job, sized

WIDTH = 128
# The nodes, and the edges that are drawn. "uniform" has the size of ogbn-arxiv.
_RANDOM = {"uniform": sized((169_343, 1_166_243), (60, 300)), "skewed": sized((1_000_000, 20_000_000), (60, 900))}
_SIDE = sized(128, 4)
GRAPHS = (*_RANDOM, "stencil")

SPMM, TRANSPOSED, SDDMM, SPMV, SPMV_64 = PRODUCTS = "SpMM", "transposed SpMM", "SDDMM", "SpMV", "SpMV in float64"
# The heads of each layer, which share the width.
LAYERS = {"GAT, 1 head": 1, "GAT, 4 heads": 4, "dot-product attention, 4 heads": 4}
BAGS, LONG_BAGS = "rows as embedding bags", "8 bags of 500,000"
DYNAMIC, IN_STEPS, ON_CPU = "dynamic", "in three calls", "on a CPU"


def graph(name: str) -> scipy.sparse.csr_array:
    """In float32: random edges, edges whose ends follow a power law, or a 7-point stencil."""
    if name == "stencil":
        offsets, shape = [0, 1, -1, _SIDE, -_SIDE, _SIDE**2, -(_SIDE**2)], (_SIDE**3, _SIDE**3)
        return scipy.sparse.diags_array([6.0] + [-1.0] * 6, offsets=offsets, shape=shape, dtype="f").tocsr()
    (nodes, edges), rng = _RANDOM[name], np.random.default_rng(0)
    if name == "uniform":
        ends = rng.integers(0, nodes, (2, edges))
    else:
        ends = rng.permutation(nodes)[(nodes * rng.random((2, edges)) ** 3).astype(int)]
    return scipy.sparse.coo_array((rng.random(edges, "f"), ends.astype(np.int32)), (nodes, nodes)).tocsr()


def by_column(matrix: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """The transpose, with each entry's position in `matrix` as its value. A peer may prepare this once."""
    positions = np.arange(matrix.nnz, dtype=np.int32)
    return scipy.sparse.csr_array((positions, matrix.indices, matrix.indptr), matrix.shape).T.tocsr()


_GIB = {"uniform": 4, "skewed": 18, "stencil": 20}
JOBS = (
    *(Job("graphs.with_jax.products", gib, ((name,),), label=name) for name, gib in _GIB.items()),
    *(Job("graphs.with_torch.products", gib // 2, ((name,),), label=name) for name, gib in _GIB.items()),
    *(Job("graphs.with_jax.layers", gib + 4, ((name,),), label=name) for name, gib in _GIB.items()),
    Job("graphs.with_jax.long_bags", 6),
    Job("graphs.with_jax.on_cpu", 0, cores=2),
)
