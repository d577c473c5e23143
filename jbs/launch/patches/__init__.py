"""Every patch of a dependency. Each module gives its reason, and the condition for deleting it.

- `compiler` wraps jax-triton's compilation, to cache jbs's kernels and apply the next four to them.
- `packed_integers` splits instructions that ptxas assembles wrongly.
- `gluon` has jax-triton compile and launch warp-specialised kernels correctly.
- `ptx_rewrite` supplies instructions that Gluon cannot write.
- `vectorizer` keeps LLVM from making attention's kernels spill registers.
- `dead_code` mends a rule of jax-triton that JAX 0.12 cannot call.
- `linker` lets JAX lower a program while its kernels compile, and hands it their machine code.
- `interpreter` makes Triton's interpreter work without PyTorch, and check what a kernel does.
"""
