"""The Triton kernels of jbs. Nothing here imports JAX or jbs."""
