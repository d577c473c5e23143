"""Load balancing for Hopper's SpMM: pairs the 64-row tiles of a static sparse operand and sorts the pairs by length.

Each pair is the rows of one work tile. Two block rows that store the same block column share its load of B.
"""

import numpy as np

from jbs.core.operand import Operand
from jbs.sparse.block_csr import IndexArray
from jbs_kernels.hopper.wgmma import WGMMA_M

# Block rows are paired within windows of this many, which keeps the time linear in the layout's size. It must be even.
_WINDOW = 128


def row_tile_order(a: Operand) -> IndexArray:
    """Each matrix's 64-row tiles in pairs, with the longest pair first. An odd number is padded with one more tile."""
    starts, columns = a.csr[:2]
    num_pairs = -(-a.shape[0] // (2 * WGMMA_M.value))
    order = np.empty((*starts.shape[:-1], num_pairs, 2), np.int32)
    for matrix in np.ndindex(starts.shape[:-1]):
        if a.block[0] == WGMMA_M.value:
            pairs, steps = _pair_block_rows(starts[matrix], columns[matrix])
        else:
            pairs = np.arange(2 * num_pairs).reshape(num_pairs, 2)
            steps = np.diff(starts[matrix])[pairs[:, 0] * WGMMA_M.value // a.block[0]]
        order[matrix] = pairs[np.argsort(-steps, kind="stable")]
    return order.reshape((*starts.shape[:-1], 2 * num_pairs))


def _pair_block_rows(starts: IndexArray, columns: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Greedily pairs block rows that have many columns in common, and counts each pair's distinct columns."""
    starts = np.pad(starts, (0, (len(starts) - 1) % 2), "edge")
    pairs, steps = [], []
    for window_start in range(0, len(starts) - 1, _WINDOW):
        common = _columns_in_common(starts[window_start : window_start + _WINDOW + 1], columns)
        lengths = common.diagonal().copy()
        np.fill_diagonal(common, -1)
        for _ in range(len(common) // 2):
            upper, lower = divmod(int(common.argmax()), len(common))
            pairs.append((window_start + upper, window_start + lower))
            steps.append(lengths[upper] + lengths[lower] - common[upper, lower])
            common[[upper, lower], :] = common[:, [upper, lower]] = -1
    return np.array(pairs), np.array(steps)


def _columns_in_common(starts: IndexArray, columns: IndexArray) -> IndexArray:
    """A square matrix of how many block columns each two of the block rows that begin at `starts` both store."""
    used, column_indices = np.unique(columns[starts[0] : starts[-1]], return_inverse=True)
    is_stored = np.zeros((len(starts) - 1, len(used)), np.float32)
    is_stored[np.repeat(np.arange(len(is_stored)), np.diff(starts)), column_indices] = 1
    return is_stored @ is_stored.T
