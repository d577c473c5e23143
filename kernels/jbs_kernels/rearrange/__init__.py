"""The copy kernel between block-sparse matrices of different shapes or layouts."""
