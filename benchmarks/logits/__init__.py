"""Log-probabilities and entropy over large vocabularies, beside plain JAX and `torch.compile`."""
