"""The grouped product of a mixture of experts, beside PyTorch's and JAX's own."""
