"""Row, indexing and rearranging operations against blksprs: the same results, and the speed."""
