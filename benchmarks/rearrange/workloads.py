"""The operations that move whole blocks or parts of them."""

from benchmarks.harness.blockwise.workloads import Operation, timing_jobs

OPERATIONS = {
    **dict.fromkeys(("tile_batch", "tile_columns", "repeat_batch"), Operation()),
    **dict.fromkeys(("repeat_rows", "repeat_columns"), Operation(shared=False)),
    **dict.fromkeys(("split", "merge", "relayout_finer", "relayout_pattern"), Operation()),
    "relayout_coarser": Operation(blocks=()),
}

JOBS = timing_jobs("rearrange", OPERATIONS)
