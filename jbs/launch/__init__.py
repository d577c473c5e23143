"""Launches kernels through jax-triton, or runs them in the interpreter.

Most modules here import Triton, so `toolchain.load` must run before they are imported.
"""
