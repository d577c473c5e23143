"""A whole mixture-of-experts layer, with its router, beside SonicMoE."""
