"""Gives jbs and blksprs the same float32 inputs, and compares their values and gradients. Nothing is timed."""
