"""Which cases of `ragged_dot` take Hopper's kernels, and that those compile to something that fits. Needs no GPU."""

import jax
import jax.numpy as jnp
import pytest

import jbs
from tests.support.compiling import check_fit, chosen

pytestmark = pytest.mark.compile


def experts(rows=65536, shape=(64, 2048, 1024), dtype="bfloat16", batch=()):
    sizes = jnp.zeros((*batch, shape[0]), jnp.int32)
    args = [jax.ShapeDtypeStruct(x, dtype) for x in ((*batch, rows, shape[1]), shape)]
    return lambda x, w: jbs.ragged_dot(x, w, sizes), args


@pytest.mark.quick(options={})
@pytest.mark.parametrize(
    "options",
    [{}, {"rows": 9999, "shape": (7, 1480, 1208), "dtype": "float16", "batch": (3,)}],
    ids=["whole", "partial"],
)
def test_ragged_dot_fits(options):
    check_fit(*experts(**options), {"hopper_ragged_dot_kernel", "hopper_ragged_dot_dw_kernel"})


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"rows": 64}, {"shape": (64, 2048, 1023)}], ids=str)
def test_ragged_dot_that_takes_the_portable_kernels(options):
    assert "hopper_ragged_dot_kernel" not in chosen(*experts(**options))


@pytest.mark.slow
def test_a_float32_result_with_an_offset_fits():
    def product(x, w, sizes, offset):
        return jbs.ragged_dot(x, w, sizes, preferred_element_type=jnp.float32, group_offset=offset)

    args = [*experts()[1], jnp.zeros(128, jnp.int32), jnp.int32(64)]
    check_fit(product, args, {"hopper_ragged_dot_kernel", "hopper_ragged_dot_dw_kernel"})
