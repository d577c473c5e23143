"""What the families of memory-bound operations on block-sparse matrices share, with each other and with parity."""
