"""The output layer of a language model, fused with its softmax so that the logits never exist whole."""
