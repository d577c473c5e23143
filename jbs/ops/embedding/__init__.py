"""Embedding bags, their gradients and optimiser steps. Their public API is the package `jbs.embedding`."""
