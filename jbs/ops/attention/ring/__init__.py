"""Ring attention, on `jbs.attention`'s kernels and JAX's collectives. `docs/internals/sharding.md` describes it."""
