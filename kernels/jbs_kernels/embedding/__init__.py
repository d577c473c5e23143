"""Table-batched embedding (TBE) kernels: pooled lookups, and segment sums of their gradients by row."""
