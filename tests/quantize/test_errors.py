"""Bad input to MX4 raises an error that says what to change."""

import jax.numpy as jnp
import pytest

from jbs import mx4

pytestmark = pytest.mark.once


@pytest.mark.quick(message="needs a key")
@pytest.mark.quick(message="q must be an MX4")
@pytest.mark.quick(message="rows of 34 bytes")
@pytest.mark.quick(message="q.packed must be uint8")
@pytest.mark.quick(message="rounding must be one of")
@pytest.mark.quick(message="group_size must be even and positive")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mx4.quantize(jnp.ones(4, jnp.int32)), TypeError, "x must be float32"),
        (lambda: mx4.quantize(1.0), ValueError, "x must have at least 1 axes"),
        (lambda: mx4.quantize(jnp.ones(4), group_size=3), ValueError, "group_size must be even"),
        (lambda: mx4.quantize(jnp.ones(4), group_size=0), ValueError, "group_size must be even and positive"),
        (lambda: mx4.quantize(jnp.ones(4), rounding="up"), ValueError, "rounding must be one of"),
        (lambda: mx4.quantize(jnp.ones(4), rounding="stochastic"), ValueError, "needs a key"),
        (lambda: mx4.dequantize(jnp.ones(17, jnp.uint8)), TypeError, "q must be an MX4"),
        (lambda: mx4.dequantize(mx4.MX4(jnp.ones(17, jnp.int8), 32)), TypeError, "q.packed must be uint8"),
        (lambda: mx4.dequantize(mx4.MX4(jnp.ones(17, jnp.uint8), 33)), ValueError, "rows of 34 bytes"),
        (lambda: mx4.dequantize(mx4.quantize(jnp.ones(4)), jnp.int32), TypeError, "dtype must be float32"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
