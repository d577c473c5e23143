"""The operations, in one folder for each family. A file has the same job in every family.

- `api.py` has the public functions, which check their arguments.
- `operations.py` has the `Operation`s: the shape of each result, and its gradient.
- `dispatch.py` states what a backend must implement, and picks the module that does.
- `xla.py` computes in plain JAX.
- `portable.py` launches the Triton kernels that any GPU since Ampere runs.
- `portable_csr.py` takes its place for small blocks, which go entry by entry.
- `hopper.py` launches the Gluon kernels of the fast path, or else calls `portable.py`.
- `config.py` chooses tile sizes and launch options.

The kernels are in the folder of the same name in `jbs_kernels`.
"""
