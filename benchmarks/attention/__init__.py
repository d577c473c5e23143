"""Times attention beside FlexAttention, cuDNN and blksprs."""
