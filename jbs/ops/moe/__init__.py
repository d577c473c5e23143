"""A mixture of experts (MoE), as grouped GEMMs that gather their tokens."""
