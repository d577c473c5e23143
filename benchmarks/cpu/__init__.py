"""The xla backend on a CPU, beside JAX's dense operations."""
