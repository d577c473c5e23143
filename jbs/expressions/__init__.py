"""Compiles functions of scalars, written in `jax.numpy`, into programs that every backend can run on a tile of scores."""
