"""Seeded random functions of `(score, b, h, i, j)`, written in `jax.numpy`."""

import operator

import jax
import jax.numpy as jnp
import numpy as np

# Each keeps values near 1, and is smooth or has its kinks where random values do not fall.
UNARY = {
    "neg": operator.neg,
    "abs": abs,
    "tanh": jnp.tanh,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "tan": lambda x: jnp.tan(jnp.tanh(x)),
    "atan": jnp.arctan,
    "asin": lambda x: jnp.arcsin(jnp.sin(x) / 2),
    "acos": lambda x: jnp.arccos(jnp.sin(x) / 2),
    "sinh": lambda x: jnp.sinh(jnp.sin(x)),
    "cosh": lambda x: jnp.cosh(jnp.sin(x)),
    "asinh": jnp.arcsinh,
    "acosh": lambda x: jnp.arccosh(2 + x * x),
    "atanh": lambda x: jnp.arctanh(jnp.sin(x) / 2),
    "exp": lambda x: jnp.exp(-jnp.square(x)),
    "exp2": lambda x: jnp.exp2(jnp.cos(x)),
    "expm1": lambda x: jnp.expm1(jnp.sin(x)),
    "log": lambda x: jnp.log(1 + x**2),
    "log2": lambda x: jnp.log2(1 + x**4) / 2,
    "log1p": lambda x: jnp.log1p(x * x),
    "sqrt": lambda x: jnp.sqrt(1 + x * x),
    "rsqrt": lambda x: jax.lax.rsqrt(1 + x * x),
    "cbrt": lambda x: jnp.cbrt(1 + x * x),
    "reciprocal": lambda x: (2 + jnp.sin(x)) ** -3,
    "erf": jax.scipy.special.erf,
    "erfc": jax.scipy.special.erfc,
    "clip": lambda x: jnp.clip(x, -0.71, 0.53),
    "scaled": lambda x: 3 * (x / 7),
    "detached": lambda x: x * jax.lax.stop_gradient(jnp.cos(x)),
    **{name: getattr(jax.nn, name) for name in ("relu", "relu6", "sigmoid", "softplus", "log_sigmoid", "silu", "gelu")},
    **{name: getattr(jax.nn, name) for name in ("elu", "selu", "celu", "leaky_relu", "soft_sign", "hard_tanh", "mish")},
}
BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": lambda x, y: jnp.tanh(x) * y,
    "div": lambda x, y: x / (2 + jnp.sin(y)),
    "pow": lambda x, y: (2 + jnp.sin(x)) ** jnp.cos(y),
    "maximum": lambda x, y: jnp.maximum(x, y + 0.01),
    "minimum": lambda x, y: jnp.minimum(x, y + 0.01),
    "logaddexp": jnp.logaddexp,
    "atan2": lambda x, y: jnp.arctan2(x, 1 + y * y),
    "hypot": lambda x, y: jnp.hypot(x, 1 + y * y),
    "select": lambda x, y: (
        jnp.select([x > y, x > -y], [x, 2 * y], x - y) + jnp.argmin(jnp.array([x, y + 0.01, 0.3])).astype(x.dtype)
    ),
    "loop": lambda x, y: (
        jax.lax.fori_loop(0, 3, lambda n, z: jnp.sin(z) + y * n, x)
        * jnp.searchsorted(jnp.float32([-1, 0.3]), x.astype("f"))
    ),
    "cond": lambda x, y: jax.lax.cond(x > 0.1, lambda: jnp.sqrt(x) * y, lambda: jnp.sin(y)),
    "vector": lambda x, y: jnp.stack([x, y, x - y]).mean() + jnp.sin(jnp.array([x, y])) @ jnp.cos(jnp.array([y, x])),
}
INTEGER = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": lambda a, b: a * (b % 3),
    "floordiv": lambda a, b: (a + 1) // b,  # XLA turns `a // a` into 1 in only some programs, which matters at 0.
    "mod": operator.mod,
    "div": lambda a, b: jax.lax.div(a + 1, b),
    "rem": jax.lax.rem,
    "by 8": lambda a, b: a // 8 - b % 4,
    "by -3": lambda a, b: a // -3 + b % -5,
    "bits": lambda a, b: (a & b) - (a | 3) + (~a ^ b),
    "shifts": lambda a, b: (a << (b & 1)) + (a >> b) + (jax.lax.shift_right_logical(a, b) & 7),
    "extremes": lambda a, b: jnp.maximum(a, b) - jnp.minimum(abs(a), 9) * jnp.sign(-b),
    "narrow": lambda a, b: (
        (a.astype(jnp.int8) * jnp.int8(37)).astype(jnp.int32) + b.astype(jnp.uint8).astype(jnp.int32)
    ),
    "search": lambda a, b: (
        jnp.searchsorted(jnp.int32([-9, -2, 0, 0, 3, 17]), a) - jnp.digitize(b, jnp.int32([-4, 1, 5]))
    ),
    "rounding": lambda a, b: (jnp.round(_float(a) / 4) + jnp.floor(_float(b) / 8) - jnp.ceil(_float(a) / 2) / 2).astype(
        jnp.int32
    ),
}
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
ARRAYS = {"number": (), "vector": (13,), "table": (3, 11)}


def _float(x):
    return x.astype(jnp.float32)


class RandomFunctions:
    """Each method returns a function of a dict that holds the arguments and the `ARRAYS`."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def _pick(self, choices):
        choices = list(choices.values() if isinstance(choices, dict) else choices)
        return choices[self.rng.integers(len(choices))]

    def _node(self, fn, *parts):
        return lambda given: fn(*(part(given) for part in parts))

    def integer(self, depth):
        if depth == 0:
            return self._pick([*map(operator.itemgetter, "bhiijj"), lambda given: given["i"] - given["j"]])
        if self.rng.random() < 0.2:
            return self._node(jnp.where, self.boolean(depth - 1), self.integer(depth - 1), self.integer(depth - 1))
        return self._node(self._pick(INTEGER), self.integer(depth - 1), self.integer(depth - 1))

    def boolean(self, depth):
        if depth == 0 or self.rng.random() < 0.5:
            return self._node(self._pick(COMPARISONS), self.integer(depth), self.integer(0))
        join = self._pick([operator.and_, operator.or_, operator.xor, operator.eq, lambda a, b: a & ~b])
        return self._node(join, self.boolean(depth - 1), self.boolean(depth - 1))

    def real(self, depth):
        kind = self.rng.random()
        if depth == 0:
            return self._leaf(kind)
        if kind < 0.35:
            return self._node(self._pick(UNARY), self.real(depth - 1))
        if kind < 0.85:
            return self._node(self._pick(BINARY), self.real(depth - 1), self.real(depth - 1))
        return self._node(jnp.where, self.boolean(1), self.real(depth - 1), self.real(depth - 1))

    def _leaf(self, kind):
        first, second, get = self.integer(self.rng.integers(2)), self.integer(self.rng.integers(2)), operator.itemgetter
        if kind < 0.4:
            return get("score" if kind < 0.33 else "number")
        if kind < 0.5:
            return lambda given: jnp.sin(first(given).astype(given["score"].dtype) + 0.5)
        if kind < 0.7:  # Negative indices count from the end.
            return self._node(lambda vector, n: vector[n % 26 - 13], get("vector"), first)
        lookups = [
            lambda table, m, n: table[m % 3, jnp.clip(n, -11, 10)],
            lambda table, m, n: table[m % 3][n % 11],
            lambda table, m, n: table.at[m, n].get(mode="clip"),
            lambda table, m, n: table.at[m, n].get(mode="fill", fill_value=0.25),
            lambda table, m, n: jnp.tanh(table)[:, m % 11] @ table[:, n % 11],
        ]
        return self._node(self._pick(lookups), get("table"), first, second)
