"""`ragged_dot` with only a run of the groups' matrices, as a device has in expert parallelism."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jbs
from tests.ragged_dot.checks import check_offset
from tests.ragged_dot.reference import dense_ragged_dot
from tests.support.errors import check_refused, ones
from tests.support.meshes import check_sharded, mesh_of
from tests.support.reference import Input, check

SIZES = [5, 0, 17, 3, 9]


@pytest.mark.quick(offset=3, is_traced=True)
@pytest.mark.parametrize("is_traced", [False, True], ids=["int", "traced"])
@pytest.mark.parametrize("offset", [0, 1, 2, 3, 5, -1, -3, 2**31 - 1, -(2**31)])
def test_any_offset(rng, offset, is_traced):
    check_offset(rng, SIZES, offset, 3, (40, 12, 20), is_traced=is_traced)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_tiles_before_the_first_group(rng, architecture, dtype):
    check_offset(rng, [150, 1, 130, 0, 64], 1, 3, (400, 24, 40), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_float32_result_and_its_gradients(rng, dtype):
    check_offset(rng, SIZES, 2, 3, (40, 24, 40), dtype, result="float32")


@pytest.mark.slow
@given(st.integers(0, 999), st.integers(1, 7), st.integers(-2, 8), st.integers(1, 7), st.integers(1, 60))
def test_any_sizes(seed, groups, offset, matrices, rows):
    rng = np.random.default_rng(seed)
    sizes = rng.multinomial(rows, rng.dirichlet(np.full(groups + 1, 0.5)))[:-1]
    check_offset(rng, sizes, offset, min(matrices, groups), (rows, 9, 17))


@pytest.mark.slow
def test_vmap_over_offsets_and_batches_of_sizes(rng):
    sizes = np.array([[3, 9, 0, 4], [1, 0, 12, 7]])

    def in_parts(x, w):
        def part(w, offset):
            return jbs.ragged_dot(x, w, sizes, group_offset=offset)

        return jax.vmap(part)(w.reshape(2, 2, 5, 7), jnp.array([0, 2])).sum(0)

    inputs = Input.random(rng, (2, 20, 5)), Input.random(rng, (4, 5, 7))
    check(in_parts, lambda x, w: dense_ragged_dot(x, w, sizes), *inputs, jvp=True)


@pytest.mark.slow
def test_each_device_has_a_run_of_the_matrices(rng):
    mesh, specs = mesh_of("auto"), (jax.P(), jax.P("data"), jax.P())

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=jax.P())
    def in_parts(x, w, sizes):
        return jax.lax.psum(jbs.ragged_dot(x, w, sizes, group_offset=jax.lax.axis_index("data") * len(w)), "data")

    arguments = Input.random(rng, (40, 5)).values, Input.random(rng, (8, 5, 7)).values, rng.integers(6, size=8)
    check_sharded(mesh, in_parts, arguments, specs, whole=jbs.ragged_dot)


@pytest.mark.once
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"group_offset": 1.0}, TypeError, "group_offset must be an integer scalar, got float32"),
        ({"group_offset": np.array([0, 1])}, TypeError, "group_offset must be an integer scalar"),
        ({"group_offset": None}, ValueError, r"group_sizes must be \[..., 2\]"),
        ({"group_sizes": [4, 4, 1]}, ValueError, "at most the 8 rows"),
        ({"group_sizes": [-1, 4, 1]}, ValueError, "must not be negative"),
    ],
    ids=str,
)
def test_errors(change, error, message):
    good = {"x": ones(8, 4), "w": ones(2, 4, 4), "group_sizes": [2, 2, 4], "group_offset": 1}
    check_refused(lambda: jbs.ragged_dot(**good | change), error, message)
