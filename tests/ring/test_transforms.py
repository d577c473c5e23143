"""`ring_attention` under `vmap`, `scan` and `checkpoint`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbs import masks
from tests.attention.reference import dense_attention
from tests.ring.checks import band, ring
from tests.support.float64 import check_program

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ranks_axis")]
SAVED = jax.checkpoint_policies.save_only_these_names("jbs.attention")


def scanned(fn, q, k, v, policy=None):
    return jax.lax.scan(lambda q, _: (q + jax.checkpoint(fn, policy=policy)(q, k, v), None), q, length=2)[0]


PROGRAMS = {
    "scan": scanned,
    "scan that saves attention": functools.partial(scanned, policy=SAVED),
    "vmap of q": lambda fn, q, k, v: jax.vmap(fn, (0, None, None))(jnp.stack([q, -q]), k, v),
    "vmap of k": lambda fn, q, k, v: jax.vmap(fn, (None, 0, None))(q, jnp.stack([k, -k]), v),
    "only v has a gradient": lambda fn, q, k, v: fn(*jax.lax.stop_gradient((q, k)), v),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(rng, name):
    def program(fn, *qkv):
        return jax.value_and_grad(lambda qkv: jnp.sin(PROGRAMS[name](fn, *qkv)).sum())(qkv)

    def reference(*qkv):
        return dense_attention(*qkv, band(np.arange(32), 12))[0]

    qkv = [rng.standard_normal((1, 32, heads, 8), np.float32) for heads in (2, 1, 1)]
    check_program(program, ring(masks.window(12)), reference, *qkv, tolerance=1e-4, floor=0.1)


@pytest.mark.once
def test_a_saved_output_spares_the_backward_pass_a_forward_ring():
    def merges(policy):
        attend = jax.checkpoint(ring(is_causal=True), policy=policy)
        return str(jax.make_jaxpr(jax.grad(lambda x: attend(x, x, x).sum()))(jnp.ones((1, 32, 1, 8)))).count(
            "name=attend"
        )

    assert 2 * merges(SAVED) == merges(None) > 0
