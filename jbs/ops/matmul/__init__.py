"""Products of block-sparse and dense matrices: SpMM, SDDMM and SpGEMM."""
