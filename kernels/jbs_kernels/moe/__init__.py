"""What a mixture of experts adds to the grouped GEMM: its top-k, its sort, and the activation as an epilogue."""
