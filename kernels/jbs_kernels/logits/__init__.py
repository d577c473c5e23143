"""Log-probabilities and entropy over a vocabulary."""
