"""What all operations share: one JAX primitive, its operands, its partitioning, and the choice of backend and GPU."""
