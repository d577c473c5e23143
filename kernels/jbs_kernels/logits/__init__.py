"""Online softmax kernels for log-probabilities and entropy over a vocabulary."""
