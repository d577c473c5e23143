"""Flash attention over the tiles that a plan lists.

A program owns one line: a tile of queries or, for the keys' gradients, of keys. `walk` takes it through
the line's tiles, and `forward`, `backward` and `terms` say what is done at each.
"""
