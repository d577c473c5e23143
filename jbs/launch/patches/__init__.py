"""Every patch of a dependency. Each module gives its reason, and the condition for deleting it.

- `compiler` wraps jax-triton's compilation, to apply the next three to jbs's kernels and to no others.
- `packed_integers` splits instructions that ptxas assembles wrongly.
- `gluon` has jax-triton compile and launch warp-specialised kernels correctly.
- `ptx_rewrite` supplies instructions that Gluon cannot write.
- `interpreter` makes Triton's interpreter work without PyTorch, and check what a kernel does.
"""
