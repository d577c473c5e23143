"""`jax.export`: on a CPU, for a GPU from a machine without one, and with symbolic shapes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs.core import device
from tests.attention.reference import dense_attention
from tests.support.compiling import launches_in, ptxas_13
from tests.support.errors import FULL, INDEX, ones, sparse
from tests.support.reference import assert_close

CHECKS = [jax.export.DisabledSafetyCheck.custom_call("triton_kernel_call_ffi")]
attend = jax.jit(functools.partial(jbs.attention, is_causal=True))


@pytest.mark.once
def test_an_exported_function_and_its_gradient(rng):
    """On a GPU, the shape takes Hopper's fast path."""
    shape, dtype = ((2, 1024, 18, 128), "bfloat16") if device.attached() else ((1, 20, 2, 8), "float32")
    q, k, v = jnp.asarray(rng.normal(size=(3, *shape)), dtype)
    data = jax.export.export(attend, disabled_checks=CHECKS)(q, k, v).serialize(vjp_order=1)
    actual = jax.vjp(lambda v: jax.export.deserialize(data).call(q, k, v), v)
    with jax.enable_x64(), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        wide = [np.asarray(x).astype(np.float64) for x in (q, k, v)]
        out, pullback = jax.vjp(lambda v: dense_attention(*wide[:2], v, np.tri(shape[1], dtype=bool))[0], wide[2])
        expected = np.asarray(out), np.asarray(pullback(wide[0])[0])
    assert_close(actual[0], expected[0], 0.03 if device.attached() else None)
    assert_close(actual[1](q)[0], expected[1], 0.03 if device.attached() else None)


@pytest.mark.compile
def test_an_exported_program_holds_ptx_and_can_be_called_beside_new_launches(monkeypatch):
    monkeypatch.setattr("jbs.launch.builds.find_ptxas", ptxas_13)
    q = jax.ShapeDtypeStruct((64, 1, 16), jnp.float32)
    with jbs.use_backend("triton"), device.assume(device.AMPERE):
        exported = jax.export.export(attend, platforms=["cuda"], disabled_checks=CHECKS)(q, q, q)
        loaded = jax.export.deserialize(exported.serialize())
        both = jax.jit(lambda q: attend(loaded.call(q, q, q), q, q)).trace(q).lower(lowering_platforms=("cuda",))
    launches = launches_in(both)
    assert sorted(b"\x7fELF" in launch for launch in launches) == [False, True]
    assert b".target sm_80" in next(launch for launch in launches if b"\x7fELF" not in launch)


@pytest.mark.once
@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda q: jbs.attention(q, q, q), "2, n, 2, 16"),
        (lambda q: jbs.attention(q, q, q), "n, 32, 2, 16"),
        (jax.vmap(lambda q: jbs.attention(q, q, q)), "n, 32, 2, 16"),
        (lambda x: x @ sparse(32, 32), "n, 32"),
        (lambda x: jbs.softmax(jbs.BlockSparse(x, FULL)), "n, 4, 16, 16"),
        (lambda x: jbs.to_dense(jbs.BlockSparse(x, FULL)), "n, 4, 16, 16"),
        (lambda x: jbs.tile(jbs.BlockSparse(x, FULL), (1, 2)), "n, 4, 16, 16"),
        (lambda x: jbs.gather(jbs.BlockSparse(x, FULL), INDEX, -1), "n, 4, 16, 16"),
        (lambda x: jbs.from_dense(x, 16, capacity=2), "n, 32"),
        (lambda x: jbs.layouts.banded(x.shape, 16, 1, 0), "n, 32"),
        (lambda x: jbs.ragged_dot(x, ones(2, 32, 8), [1, 1]), "n, 32"),
        (jbs.entropy_from_logits, "n, 32"),
        (lambda x: jbs.embedding_bag(ones(4, 8), x.astype(int), np.array([0, 1])), "n"),
        (jbs.mx4.quantize, "n, 32"),
    ],
)
def test_a_symbolic_shape_is_refused(fn, shape):
    with pytest.raises(TypeError, match="jbs cannot take symbolic shapes"):
        jax.export.export(jax.jit(fn))(jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32))
