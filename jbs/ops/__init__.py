"""The operations: argument checks, results and gradients, one family a file."""
