"""A selected key must pass the mask too."""

import jax.numpy as jnp
import numpy as np
import pytest

from jbs import masks
from tests.selected.checks import BLOCKS_AND_KEYS, Call
from tests.selected.features import MASKS, SHAPE


@pytest.mark.quick(name="everything at once", route="blocks")
@pytest.mark.parametrize(
    ("name", "route"),
    [
        *((name, "blocks") for name in MASKS),
        ("everything at once", "keys"),
        ("lengths", "wide latent"),
    ],
)
def test_masks(rng, name, route):
    options, visible = MASKS[name]()
    Call.on(route, rng, SHAPE, batch=(2,)).check(visible, **options)


@pytest.mark.slow
@BLOCKS_AND_KEYS
def test_a_mask_may_depend_on_the_head_if_no_head_shares_its_keys(rng, route):
    call, slopes = Call.on(route, rng, heads=(3, 3), n=9), np.array([2, 3, 5], np.int32)
    actual = call.run(mask=masks.from_mod(lambda b, h, i, j: (i + j) % jnp.asarray(slopes)[h] > 0))
    i, j = call.positions
    for head, slope in enumerate(slopes):
        expected = call.expected((i + j) % slope > 0)
        for name, x in actual.items():
            np.testing.assert_allclose(x[:, head], expected[name][:, head], atol=1e-4, err_msg=name)
