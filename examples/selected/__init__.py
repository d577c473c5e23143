"""Attention to the keys that each token selects.

recipes.py      MoBA and DeepSeek's sparse attention, written with `jbs.top_keys` and `jbs.selected_attention`.
retrieval.py    Trains `jbs.nn.NativeSparseAttention` on a task that a sliding window of the same cost cannot do.
"""
