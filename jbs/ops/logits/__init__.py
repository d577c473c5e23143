"""Log-probabilities and entropy from vocabulary logits, by online softmax."""
