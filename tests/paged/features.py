"""The masks and score options of paged attention, for three or more sequences and four query heads over two."""

import jax.numpy as jnp
import numpy as np

from jbs import masks

RNG = np.random.default_rng(1)
PER_SEQUENCE = np.array([3, 40, 0, 17, 9, 200, 1, 64], np.int32)
TABLE, GATES = (RNG.standard_normal(shape, np.float32) for shape in ((4, 8), (8, 4096)))


def learned(xp):
    def score_mod(score, b, h, i, j):
        return score * (1 + xp.astype(b + h * 0, score.dtype) / 8) + xp.asarray(TABLE)[h, (i - j) % 8]

    return score_mod


def gated(xp):
    return lambda score, b, h, i, j: xp.where(j % 5 == 1, -xp.inf, score + xp.asarray(GATES)[b, j])


def striped(b, h, i, j):
    return (i + 2 * j + b + h) % 3 != 0


def features(batch):
    """For each name, the keyword arguments of `reference.check`."""
    each, rows = PER_SEQUENCE[: len(batch.lengths)], np.arange(len(batch.q), dtype=np.int32)

    def in_range(b, h, i, j):
        row = batch.rows(b).stop - batch.lengths[b] + i
        return (row % 7 <= j) & (j < 3 * row)

    return {
        "not causal": {"is_causal": False, "scale": 0.3},
        "window": {"mask": masks.window(20), "visible": lambda b, h, i, j: i - j <= 20},
        "windows by sequence": {
            "mask": masks.window(each, 2),
            "visible": lambda b, h, i, j: (i - j <= each[b]) & (j - i <= 2),
            "is_causal": False,
        },
        "window or prefix": {
            "mask": masks.window(9) | masks.prefix(4),
            "visible": lambda b, h, i, j: (i - j <= 9) | (j < 4),
        },
        "prefix LM": {
            "mask": masks.causal() | masks.prefix(each),
            "visible": lambda b, h, i, j: (j <= i) | (j < each[b]),
            "is_causal": False,
        },
        "ranges": {"mask": masks.ranges(rows % 7, 3 * rows), "visible": in_range},
        "complement": {"mask": ~masks.window(5), "visible": lambda b, h, i, j: i - j > 5},
        "from_mod": {"mask": masks.from_mod(striped), "visible": striped},
        "sinks": {
            "sinks": np.array([3, -1, 0, 6], np.float32),
            "mask": masks.prefix(each),
            "visible": lambda b, h, i, j: j < each[b],
        },
        "softcap and ALiBi": {"softcap": 2.0, "alibi_slopes": np.array([0.5, 0.1, 0.01, 0], np.float32)},
        "score_mod": {"score_mod": learned(np), "ours": {"score_mod": learned(jnp)}},
        "hiding score_mod": {"score_mod": gated(np), "ours": {"score_mod": gated(jnp)}},
        "scales": {"k_scale": np.array([0.5, 2], np.float32), "v_scale": np.array([3, 0.25], np.float32)},
    }


NAMES = [
    *("not causal", "window", "windows by sequence", "window or prefix", "prefix LM", "ranges", "complement"),
    *("from_mod", "sinks", "softcap and ALiBi", "score_mod", "hiding score_mod", "scales"),
]
