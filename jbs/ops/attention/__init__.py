"""FlashAttention under a sparse mask. `docs/internals/attention.md` follows one call through these files."""
