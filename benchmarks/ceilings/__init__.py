"""The GPU's own limits, a device copy and cuBLAS's dense product. The families that need them list these jobs."""
