"""Ring attention, expert parallelism and a sharded vocabulary: one device's kernels, and programs for many."""
