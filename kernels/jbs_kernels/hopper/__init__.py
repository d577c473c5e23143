"""Gluon kernels for compute capability 9.0, in which each warp has one job.

A program stays on its multiprocessor and draws work from a shared counter. Two single warps only load,
with TMA, and run ahead of the warpgroups that multiply. Rings of shared memory lie between them.
"""
