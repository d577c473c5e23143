"""The kernels that plan bounds and segment ids, against the plan in plain JAX, which `tests/masks` checks."""

import functools
import operator
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.interpreters import partial_eval

import jbs
from jbs import masks
from jbs.launch import toolchain
from jbs.masks import plan as plans
from jbs.masks.mask import lower
from tests.masks.reference import RandomMasks

pytestmark = pytest.mark.skipif(jbs.current_backend() == "xla", reason="the xla backend has no kernels")
KINDS = ["causal", "window", "open_window", "documents", "mixed_ids", "lengths", "prefix"]


def check_plan(mask, shape, tile, transposed, q_offset=0):
    toolchain.load()
    from jax_triton.triton_lib import triton_kernel_call_p

    from jbs.ops.attention import plan_kernels

    @jax.jit
    def both(mask, q_offset):
        rule = lower(mask, shape, q_offset)
        assert plan_kernels.can_plan(rule)
        plan = plans.build(rule, tile, transposed)
        assert plan.masked == plan_kernels.MASKED_SPANS
        return plan_kernels.span_table(rule, tile, transposed), jnp.concatenate([plan.ends, plan.shifts], -2).mT

    # jax-triton's rule for dead code fails under JAX 0.12. jbs never meets it, since it launches only while lowering.
    with mock.patch.dict(partial_eval.dce_rules):
        del partial_eval.dce_rules[triton_kernel_call_p]
        np.testing.assert_array_equal(*both(mask, q_offset), strict=True)


@pytest.mark.interpret
@pytest.mark.parametrize("transposed", [False, True])
def test_every_condition_at_once(rng, transposed):
    shape = (300, 333)
    mask = masks.window(np.array([200, 90]), 30) & masks.lengths(np.array([290, 300]), np.array([333, 250]))
    documents, _ = RandomMasks(rng, shape, (2,))("documents")
    check_plan(mask & documents, shape, (32, 16), transposed, 7)


def test_ids_whose_hashes_collide(rng):
    ids = rng.integers(2**31, size=1000, dtype=np.int32).repeat(rng.integers(1, 3, 1000))
    check_plan(masks.segments(ids), (len(ids),) * 2, (16, 16), False)


@given(
    shape=st.tuples(*[st.integers(1, 300)] * 2),
    tile=st.tuples(*[st.sampled_from([16, 64, 128])] * 2),
    kinds=st.lists(st.tuples(st.sampled_from(KINDS), st.sampled_from([(), (2,), (3, 1)])), min_size=1, max_size=3),
    transposed=st.booleans(),
    q_offset=st.integers(-20, 100),
    seed=st.integers(0, 99),
)
def test_random_conditions(shape, tile, kinds, transposed, q_offset, seed):
    rng = np.random.default_rng(seed)
    parts = [RandomMasks(rng, shape, batch)(kind)[0] for kind, batch in [("documents", ()), *kinds]]
    check_plan(functools.reduce(operator.and_, parts), shape, tile, transposed, q_offset)
