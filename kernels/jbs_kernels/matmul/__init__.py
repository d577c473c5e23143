"""Block-sparse matrix products: SpMM, SDDMM and SpGEMM."""
