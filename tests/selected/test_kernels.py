"""Which kernels each problem takes."""

import pytest

import jbs
from tests.selected.checks import BLOCK_GRADIENTS, BY_BLOCK, BY_TOKEN, EACH_ROUTE, KEY_GRADIENTS, Call

pytestmark = pytest.mark.once

KERNELS = {
    "blocks": BY_BLOCK | BLOCK_GRADIENTS,
    "tokens, then blocks": BY_TOKEN | BLOCK_GRADIENTS,
    "keys": BY_TOKEN | KEY_GRADIENTS,
    "latent": BY_TOKEN | KEY_GRADIENTS,
    "wide latent": {"hopper_selected_latent"} | KEY_GRADIENTS,
}


@pytest.mark.slow
@EACH_ROUTE
def test_each_route_takes_its_kernels(rng, route):
    with jbs.use_backend("triton"):
        assert Call.on(route, rng).kernels("H100") - {"attention_merge"} == KERNELS[route]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "gpu", "reason"),
    [
        ({}, "A100", "compute capability 9.0"),
        ({"dtype": "float32"}, "H100", "must be bfloat16 or float16"),
        ({"value_size": 256}, "H100", "must be 576 and 512"),
    ],
)
def test_the_fast_path_says_why_it_is_not_taken(rng, changes, gpu, reason):
    call = Call.on("wide latent", rng, **changes)

    def attend(q, k, indices):
        return jbs.selected_attention(q, k, None, indices, value_size=call.dout.shape[-1])

    with jbs.use_backend("triton"):
        used = jbs.kernels_used(attend, call.q, call.k, call.indices, gpu=gpu)
    assert used == ["selected_by_token_kernel", "selected_keys_kernel"]
    assert reason in str(used.refusals)
