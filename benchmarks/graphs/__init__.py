"""Graphs and stencils in blocks of 1, beside cuSPARSE, plain JAX and BCOO."""
