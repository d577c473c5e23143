"""Compiles functions of scalars, written in `jax.numpy`, into programs that run on a tile of scores."""
