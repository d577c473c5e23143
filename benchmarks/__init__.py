"""Checks and times jbs beside its peers. Run `python -m benchmarks --help`.

Each family in `registry.py` is a folder with these files:

- `workloads.py` has the shapes, and the `JOBS` that the runner starts. It imports neither JAX nor PyTorch.
- `with_jax.py` times jbs, and the peers that are written in JAX.
- `with_torch.py` times the peers that need PyTorch, if there are any. It runs in a Python of its own.
- `tables.py` has the `REPORT`, which turns the family's results into Markdown.

`harness/` is what the families share, and `results/` holds the run that the manual shows.
"""
