"""Checks any operation against its dense reference in float64. Blocks are packed here by plain loops."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jbs

# The error allowed in any entry, as a share of the largest in its row: one rounding to the dtype, and a little more.
TOLERANCE = {"float32": 2e-5, "bfloat16": 1e-2, "float16": 2e-3}


@dataclasses.dataclass
class Pattern:
    """A block mask, from which a layout and everything expected of it follow."""

    mask: np.ndarray
    block: tuple[int, int]
    shape: tuple[int, int]
    capacity: int | None = None

    @classmethod
    def random(cls, rng, shape, block=16, density=0.6, dynamic=False):
        """For a `[..., M, N]` shape. A dynamic pattern has two slots to spare."""
        block = block if isinstance(block, tuple) else (block, block)
        mask = rng.random((*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))) < density
        return cls(mask, block, shape[-2:], int(mask.sum((-2, -1)).max(initial=0)) + 2 if dynamic else None)

    @classmethod
    def covering(cls, entries, block):
        """The blocks that hold a true entry."""
        (bm, bn), shape = block if isinstance(block, tuple) else (block, block), entries.shape[-2:]
        mask = np.zeros((*entries.shape[:-2], -(-shape[0] // bm), -(-shape[1] // bn)), bool)
        *batch, rows, columns = np.nonzero(entries)
        mask[*batch, rows // bm, columns // bn] = True
        return cls(mask, (bm, bn), shape)

    @property
    def layout(self):
        return jbs.Layout.from_mask(self.mask, self.block, shape=self.shape, capacity=self.capacity)

    @property
    def T(self):
        return Pattern(self.mask.mT, self.block[::-1], self.shape[::-1], self.capacity)

    @property
    def entries(self):
        """True at each stored entry."""
        return self.mask.repeat(self.block[0], -2).repeat(self.block[1], -1)[..., : self.shape[0], : self.shape[1]]

    def with_mask(self, mask):
        return dataclasses.replace(self, mask=mask)

    def pack(self, dense, capacity, padding):
        """The stored blocks of `dense` in row-major order, with `padding` everywhere else."""
        batch, (bm, bn) = dense.shape[:-2], self.block
        masks = np.broadcast_to(self.mask, batch + self.mask.shape[-2:])
        blocks = np.full((*batch, capacity, bm, bn), padding, dense.dtype)
        for index in np.ndindex(batch):
            for slot, (i, j) in enumerate(np.argwhere(masks[index])):
                block = dense[index][i * bm : (i + 1) * bm, j * bn : (j + 1) * bn]
                blocks[index][slot, : block.shape[0], : block.shape[1]] = block
        return blocks

    def sparse(self, dense, padding=np.nan):
        """A BlockSparse of `dense`, with NaN in its padding."""
        layout = self.layout
        return jbs.BlockSparse(self.pack(np.asarray(dense), layout.capacity, padding), layout)


@dataclasses.dataclass
class Input:
    """An argument: dense values, and the pattern to store them on if it is sparse."""

    values: np.ndarray
    pattern: Pattern | None = None

    @classmethod
    def random(cls, rng, shape, pattern=None, dtype="float32"):
        return cls(np.asarray(rng.normal(size=shape)).astype(jnp.dtype(dtype)), pattern)

    @property
    def operand(self):
        return jnp.asarray(self.values) if self.pattern is None else self.pattern.sparse(self.values)


def row_scales(expected, floor=0, neighbours=0, xp=np):
    """What each row's error is judged against: its own largest entry, so that large rows hide no error in small ones.

    A row can be small because its terms cancel, and its error is then not. So it counts as at least a share of the
    median row: all of it for short rows, which cancel by chance. If the whole array is below `floor`, that counts.
    A row also counts as large as that many `neighbours` on either side.
    """
    sizes = xp.where(xp.isfinite(expected), xp.abs(expected), 0).max(-1, keepdims=True, initial=0)
    for _ in range(neighbours if sizes.size else 0):
        padded = xp.pad(sizes.ravel(), 1)
        sizes = xp.maximum(sizes, xp.maximum(padded[:-2], padded[2:]).reshape(sizes.shape))
    nonzero = xp.count_nonzero(sizes)
    median = xp.sort(sizes.ravel())[-1 - nonzero // 2] if sizes.size else 0
    least = median / 4 if expected.shape[-1] >= 16 else median
    return xp.maximum(sizes, xp.where(sizes.max(initial=0) < floor, floor, least))


def assert_close(actual, expected, tolerance=None, floor=0, neighbours=0):
    assert actual.shape == expected.shape
    tolerance = TOLERANCE[actual.dtype.name] if tolerance is None else tolerance
    actual, expected = (np.atleast_1d(np.asarray(x).astype(np.float64)) for x in (actual, expected))
    scales = np.maximum(row_scales(expected, floor, neighbours), 1e-300)
    np.testing.assert_allclose(actual / scales, expected / scales, rtol=0, atol=tolerance)


@contextlib.contextmanager
def _plain_float64():
    promotions = jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard")
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]), promotions[0], promotions[1]:
        yield


def check(
    fn, reference, *inputs, out=None, dtype=None, tolerance=None, floor=0, neighbours=0, transform=jax.jit, jvp=False
):
    """Requires `fn` to match `reference` in its result and in the gradient of every input.

    Padding holds NaN in the inputs and the cotangent, and must be zero in the result and the gradients.

    Args:
        fn: Takes arrays and BlockSparse.
        reference: Takes dense float64 arrays, with zeros in absent blocks.
        *inputs: `Input`s.
        out: The result's `Pattern`, if it is sparse. The reference's result is read only there.
        dtype: The result's dtype, by default the first input's.
        tolerance: By default, that of each array's dtype.
        floor: The least size that the tolerance is a share of, for whole arrays that can cancel to nothing.
        neighbours: As for `row_scales`.
        transform: Wraps the whole computation.
        jvp: Whether to check forward mode too.
    """
    operands = [x.operand for x in inputs]
    layouts = [getattr(x, "layout", None) for x in operands]
    leaves = [getattr(x, "blocks", x) for x in operands]

    def of_leaves(leaves, layouts):
        result = fn(*(x if at is None else jbs.BlockSparse(x, at) for x, at in zip(leaves, layouts, strict=True)))
        assert isinstance(result, jbs.BlockSparse) == (out is not None)
        return (result, None) if out is None else tuple(result)

    def with_gradients(leaves, layouts, cotangent):
        result, pullback, layout = jax.vjp(lambda leaves: of_leaves(leaves, layouts), leaves, has_aux=True)
        return result, layout, pullback(cotangent)[0]

    def stored(x, pattern):
        return x if pattern is None else jnp.where(np.broadcast_to(pattern.entries, x.shape), x, 0)

    def dense_reference(values):
        return stored(reference(*(stored(x, given.pattern) for x, given in zip(values, inputs, strict=True))), out)

    @jax.jit
    def reference_with_gradients(values, cotangent):
        result, pullback = jax.vjp(dense_reference, values)
        return result, pullback(cotangent)[0]

    shape = jax.eval_shape(of_leaves, leaves, layouts)[0]
    assert shape.dtype == (dtype or inputs[0].values.dtype)
    with _plain_float64():
        values = [x.values.astype(np.float64) for x in inputs]
        cotangent = np.random.default_rng(1).normal(size=jax.eval_shape(dense_reference, values).shape)
        cotangent = np.asarray(cotangent).astype(shape.dtype)
        expected, gradients = jax.tree.map(np.asarray, reference_with_gradients(values, cotangent.astype(np.float64)))

    if out is not None:
        cotangent, expected = out.pack(cotangent, shape.shape[-3], np.nan), out.pack(expected, shape.shape[-3], 0)
    result, layout, actual_gradients = transform(with_gradients)(leaves, layouts, jnp.asarray(cotangent))
    if out is not None:
        assert (layout.shape, layout.block) == (out.shape, out.block)
        np.testing.assert_array_equal(*np.broadcast_arrays(np.asarray(layout.to_mask()), out.mask))
    assert_close(result, expected, tolerance, floor, neighbours)
    for x, actual, gradient in zip(inputs, actual_gradients, gradients, strict=True):
        assert actual.dtype == x.values.dtype
        gradient = x.pattern.pack(gradient, actual.shape[-3], 0) if x.pattern else gradient
        assert_close(actual, gradient, tolerance, floor, neighbours)
    if jvp:
        rng = np.random.default_rng(2)
        tangents = [Input.random(rng, x.values.shape, x.pattern, x.values.dtype) for x in inputs]
        with _plain_float64():
            wide = [x.values.astype(np.float64) for x in tangents]
            expected = np.asarray(jax.jit(lambda *x: jax.jvp(dense_reference, *x)[1])((values,), (wide,)))

        def tangent_of(leaves, layouts, tangents):
            return jax.jvp(lambda leaves: of_leaves(leaves, layouts)[0], (leaves,), (tangents,))[1]

        actual = transform(tangent_of)(leaves, layouts, [getattr(x.operand, "blocks", x.operand) for x in tangents])
        assert actual.dtype == shape.dtype
        expected = expected if out is None else out.pack(expected, shape.shape[-3], 0)
        assert_close(actual, expected, tolerance, floor, neighbours)


def portable():
    """Keeps a test of the portable kernels away from Hopper's, and leaves the other backends as they are."""
    name = jbs.current_backend()
    return jbs.use_backend("portable" if name == "triton" else name)


def with_an_empty_row(rng, shape, block=16, dynamic=False, dtype="float32"):
    pattern = Pattern.random(rng, shape, block, 0.7, dynamic)
    pattern.mask[..., 0, :] = False
    return Input.random(rng, shape, pattern, dtype)
