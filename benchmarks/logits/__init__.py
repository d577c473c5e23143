"""Log-probabilities and entropy over large vocabularies."""
