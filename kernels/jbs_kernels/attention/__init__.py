"""FlashAttention kernels that visit only the tiles that a mask's plan lists.

A program computes one tile row. It keeps a tile of queries resident and streams tiles of keys and values past it. The
kernels for dK and dV are `kv_major`: they keep keys and values resident, and stream the queries.

`main_loop` takes a portable kernel through a tile row, and `forward`, `backward` and `score_gradients` say what it does
at each tile. The `hopper_*` modules are the warp-specialised versions, in Gluon.

A paged cache goes through the same forward pass. `work_items` places its tile rows, and `paged_kv` loads its keys.
"""
