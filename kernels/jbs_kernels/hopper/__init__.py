"""Building blocks of the warp-specialized persistent kernels for Hopper (compute capability 9.0), in Gluon.

A program stays on its SM and takes work tiles from a global atomic counter. A scheduler warp fetches the work and a
producer warp loads its operands with TMA. Both run ahead of the consumer warpgroups, which issue the wgmma
instructions. Pipelines of shared-memory stages connect them.
"""
