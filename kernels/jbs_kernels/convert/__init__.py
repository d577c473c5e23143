"""Copy kernels that convert between dense and block-sparse matrices."""
