"""A sparse Flax layer, and the training step of a whole transformer."""
