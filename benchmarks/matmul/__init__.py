"""Block-sparse products (SpMM, SDDMM and SpGEMM), beside cuBLAS, PyTorch's BSR kernels and blksprs."""
