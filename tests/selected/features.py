"""Masks for a batch of two, each as the options of a call and as the booleans that they stand for."""

import jax.numpy as jnp
import numpy as np

from jbs import masks

SHAPE = 21, 45
_B, _I, _J = np.indices((2, *SHAPE), np.int32, sparse=True)
_RNG = np.random.default_rng(0)
_Q_IDS, _KV_IDS = (_RNG.integers(-1, 2, (2, length), np.int32) for length in SHAPE)
_SAME = (_Q_IDS[..., None] == _KV_IDS[:, None]) & (_Q_IDS[..., None] >= 0)
_STARTS, _PAIR = _RNG.integers(-5, 45, (2, 21), np.int32), np.array([9, 20], np.int32)
_IN_RANGE = (_STARTS[..., None] <= _J) & (_STARTS[..., None] + 17 > _J)
_FLAGS = _RNG.random(45) < 0.2


def _function():
    return masks.from_mod(lambda b, h, i, j: ((i - j + b) % 3 > 0) | jnp.asarray(_FLAGS)[j])


MASKS = {
    "window": lambda: ({"mask": masks.window(7, 2), "q_offset": 12}, (_I + 5 <= _J) & (_J <= _I + 14)),
    "lengths": lambda: ({"mask": masks.lengths(_PAIR, _PAIR + 10)}, (_PAIR[_B] > _I) & (_PAIR[_B] + 10 > _J)),
    "segments": lambda: ({"mask": masks.segments(_Q_IDS, _KV_IDS)}, _SAME),
    "ranges": lambda: ({"mask": masks.ranges(_STARTS, _STARTS + 17)}, _IN_RANGE),
    "from_mod": lambda: ({"mask": _function(), "q_offset": _PAIR}, ((_I + _PAIR[_B] - _J + _B) % 3 > 0) | _FLAGS),
    "or": lambda: (
        {"mask": masks.causal() | masks.prefix(_PAIR) | masks.tokens(kv=_FLAGS)},
        (_J <= _I) | (_PAIR[_B] > _J) | _FLAGS,
    ),
    "complement": lambda: ({"mask": ~(masks.segments(_Q_IDS, _KV_IDS) & masks.causal())}, ~(_SAME & (_J <= _I))),
    "everything at once": lambda: (
        {
            "mask": (masks.segments(_Q_IDS, _KV_IDS) | ~masks.ranges(_STARTS, _STARTS + 17)) & _function(),
            "is_causal": True,
            "q_offset": _PAIR,
        },
        (_SAME | ~_IN_RANGE) & (((_I + _PAIR[_B] - _J + _B) % 3 > 0) | _FLAGS) & (_I + _PAIR[_B] >= _J),
    ),
}
