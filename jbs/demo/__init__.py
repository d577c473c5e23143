"""Trains a small block-sparse language model. Run `python -m jbs.demo --help`."""
