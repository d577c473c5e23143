"""Graph attention: attention under a layout of small blocks, in time and memory that follow the stored entries."""
