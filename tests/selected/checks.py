"""Random calls of `selected_attention`, and their comparison with the reference."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.selected import reference
from tests.support.reference import TOLERANCE, assert_close

BY_BLOCK, BY_TOKEN = {"selected_by_block", "selected_merge"}, {"selected_keys", "selected_by_token"}
BLOCK_GRADIENTS = {"selected_statistics", "selected_by_block_backward", "selected_sum_dq", "selected_carries"}
KEY_GRADIENTS = {
    "selected_statistics",
    "selected_keys",
    "selected_dscores",
    "selected_dq",
    "selected_dkv",
    "selected_segment_sum",
    "selected_carries",
}

# Sizes that take each set of kernels, as `test_kernels.py` checks. Tests that share one share its compiled kernels.
ROUTES = {
    "blocks": {"block": 16, "heads": (8, 2), "n": 3},
    "tokens, then blocks": {"block": 16, "heads": (16, 1), "n": 3},
    "keys": {"block": 1, "heads": (4, 2), "n": 20},
    "latent": {"block": 2, "heads": (4, 1), "n": 10, "size": 24, "value_size": 16, "latent": True},
    "wide latent": {"heads": (16, 1), "n": 20, "size": 576, "value_size": 512, "latent": True, "dtype": "bfloat16"},
}
EACH_ROUTE = pytest.mark.parametrize("route", ROUTES)
BLOCKS_AND_KEYS = pytest.mark.parametrize("route", ["blocks", "keys"])


def normal(rng, *shape, dtype="float32"):
    return rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def whole(rng, *shape, dtype="float32"):
    """Small integers, whose products and sums are exact."""
    return rng.integers(-3, 4, shape).astype(jnp.dtype(dtype))


@functools.partial(jax.jit, static_argnames="static")
def differentiated(floats, indices, cotangents, traced, static):
    """The results, and the gradient of each of `floats`, by name."""

    def attend(floats):
        return jbs.selected_attention(
            **{"v": None} | floats, indices=indices, return_lse=True, **traced, **dict(static)
        )

    (out, lse), pullback = jax.vjp(attend, floats)
    return {"out": out, "lse": lse} | pullback(cotangents)[0]


@dataclasses.dataclass
class Call:
    """The arrays of a call and of its backward pass. They are NumPy arrays, which a test may edit."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray | None
    indices: np.ndarray
    dout: np.ndarray
    dlse: np.ndarray
    block: int

    @classmethod
    def random(
        cls,
        rng,
        shape=(21, 75),
        *,
        heads=(4, 2),
        size=16,
        value_size=None,
        block=1,
        n=5,
        dtype="float32",
        batch=(),
        latent=False,
        shared=False,
    ):
        """The indices are in no order. Some repeat, and some are just out of range."""
        (length, keys), value_size = shape, value_size or size
        draw = functools.partial(normal, rng, *batch, dtype=dtype)
        lists = (*batch, length, 1 if shared else heads[1], n)
        return cls(
            draw(length, heads[0], size),
            draw(keys, heads[1], size),
            None if latent else draw(keys, heads[1], value_size),
            rng.integers(-1, -(-keys // block) + 1, lists, np.int32),
            draw(length, heads[0], value_size),
            normal(rng, *batch, length, heads[0]),
            block,
        )

    @classmethod
    def on(cls, route, rng, shape=(21, 45), **changes):
        return cls.random(rng, shape, **ROUTES[route] | changes)

    @property
    def positions(self):
        """The rows as a column, and the columns."""
        return np.arange(self.q.shape[-3])[:, None], np.arange(self.k.shape[-3])

    @property
    def listed(self):
        return reference.listed(self.indices, self.block, self.k.shape[-3])

    def arguments(self, **options):
        """Those of `differentiated`. Masks and NumPy values are traced, and Python numbers are not."""
        floats = {"q": self.q, "k": self.k} | ({} if self.v is None else {"v": self.v})
        if isinstance(options.get("scale"), np.generic):
            floats["scale"] = options.pop("scale")
        static = {name: x for name, x in options.items() if type(x) in (bool, int, float, str)}
        traced = {name: x for name, x in options.items() if name not in static}
        static |= {"block": self.block, "value_size": self.dout.shape[-1] if self.v is None else None}
        return floats, self.indices, (self.dout, self.dlse), traced, tuple(static.items())

    def run(self, **options):
        return jax.device_get(differentiated(*self.arguments(**options)))

    def kernels(self, gpu=None, **options):
        *arrays, static = self.arguments(**options)
        names = jbs.kernels_used(functools.partial(differentiated, static=static), *arrays, gpu=gpu)
        return {name.removesuffix("_kernel") for name in names}

    def expected(self, visible=True, scale=None):
        """`visible` is the mask, which broadcasts to `[..., T, S]`."""
        width, scale = self.dout.shape[-1], self.q.shape[-1] ** -0.5 if scale is None else float(scale)
        visible = self.listed & np.atleast_2d(visible)[..., None, :]
        values = self.k[..., :width] if self.v is None else self.v
        results = reference.attention(self.q, self.k, values, visible, scale, self.dout, self.dlse)
        if self.v is None:
            results["k"][..., :width] += results.pop("v")
        return results

    def check(self, visible=True, looseness=1, **options):
        actual = self.run(**options)
        assert all(actual[name].dtype == self.q.dtype for name in actual.keys() - {"lse", "scale"})
        assert_matches(actual, self.expected(visible, options.get("scale")), looseness)
        return actual


def assert_matches(actual, expected, looseness=1):
    """Compares the arrays that `actual` has. The weights and the partial sums are rounded, as well as the results."""
    tolerance = 2 * looseness * TOLERANCE[actual["out"].dtype.name]
    for name, x in actual.items():
        try:
            if name == "lse":
                assert (x.dtype, x.shape) == (np.float32, expected[name].shape)
                np.testing.assert_allclose(x, expected[name], rtol=1e-5, atol=1e-4 if looseness == 1 else tolerance)
            elif name == "scale":  # This is a long sum whose terms cancel, so it is judged against their size.
                assert abs(x - expected[name]) <= 10 * tolerance * np.linalg.norm(expected["q"])
            elif name in "qk" and x.dtype != np.float32:
                # Where one key has most of the weight, a row cancels to less than the output's rounding error.
                assert_close(x, expected[name], 1.5 * tolerance, floor=0.1, neighbours=4)
            else:
                assert_close(x, expected[name], tolerance, floor=0.1)
        except AssertionError as error:
            error.add_note(f"The array that differs is {name!r}.")
            raise


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, x in actual.items():
        assert not np.isnan(reference.wide(x)).any(), name
        np.testing.assert_array_equal(reference.wide(x), reference.wide(expected[name]), name)
