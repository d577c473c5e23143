"""Log-probabilities and entropy from logits."""
