"""What a mixture of experts adds to the grouped GEMM: the router's top-k, and the activation as an epilogue."""
