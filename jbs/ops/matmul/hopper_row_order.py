"""The order in which Hopper's kernel takes a static sparse operand, in strips of 64 rows and two strips to a job."""

import numpy as np

from jbs.core.operand import Operand
from jbs.sparse.block_csr import IndexArray
from jbs_kernels.hopper.wgmma import WGMMA_M

# A block row finds its partner among this many, which keeps the time linear in the size of the layout. It is even.
_WINDOW = 128


def order_of(a: Operand) -> IndexArray:
    """Each matrix's strips, with the longest jobs first. One more strip, if needed, makes their number even."""
    starts, columns = a.csr[:2]
    jobs = -(-a.shape[0] // (2 * WGMMA_M.value))
    order = np.empty((*starts.shape[:-1], jobs, 2), np.int32)
    for matrix in np.ndindex(starts.shape[:-1]):
        if a.block[0] == WGMMA_M.value:
            pairs, steps = _matched(starts[matrix], columns[matrix])
        else:
            pairs = np.arange(2 * jobs).reshape(jobs, 2)
            steps = np.diff(starts[matrix])[pairs[:, 0] * WGMMA_M.value // a.block[0]]
        order[matrix] = pairs[np.argsort(-steps, kind="stable")]
    return order.reshape((*starts.shape[:-1], 2 * jobs))


def _matched(starts: IndexArray, columns: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Pairs of block rows with many columns in common, and how many columns each pair stores."""
    starts = np.pad(starts, (0, (len(starts) - 1) % 2), "edge")
    pairs, steps = [], []
    for top in range(0, len(starts) - 1, _WINDOW):
        common = _columns_in_common(starts[top : top + _WINDOW + 1], columns)
        lengths = common.diagonal().copy()
        np.fill_diagonal(common, -1)
        for _ in range(len(common) // 2):
            upper, lower = divmod(int(common.argmax()), len(common))
            pairs.append((top + upper, top + lower))
            steps.append(lengths[upper] + lengths[lower] - common[upper, lower])
            common[[upper, lower], :] = common[:, [upper, lower]] = -1
    return np.array(pairs), np.array(steps)


def _columns_in_common(starts: IndexArray, columns: IndexArray) -> IndexArray:
    """For each two of the block rows that begin at `starts`."""
    used, places = np.unique(columns[starts[0] : starts[-1]], return_inverse=True)
    is_stored = np.zeros((len(starts) - 1, len(used)), np.float32)
    is_stored[np.repeat(np.arange(len(is_stored)), np.diff(starts)), places] = 1
    return is_stored @ is_stored.T
