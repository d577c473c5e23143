"""`plot` and Jupyter's thumbnail, read back from their pixels, legends and SVG."""

import base64
import re
import subprocess
import sys
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from matplotlib.colors import to_rgb

import jbs
from jbs import masks
from jbs.pictures import counting
from jbs.pictures.block_counts import COLOURS, EMPTY_COLOUR
from tests.masks.reference import COMBINED, RandomMasks, by_block, name_of, recipes
from tests.support.meshes import mesh_of, put
from tests.support.reference import Pattern

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("error")]

MILLION = 2**20
EMPTY, PARTIAL, FULL = (np.array(to_rgb(colour)) for colour in (EMPTY_COLOUR, *COLOURS))


@pytest.fixture(autouse=True, scope="module")
def figures():
    matplotlib.use("agg")
    with matplotlib.rc_context({"figure.max_open_warning": 0}):
        yield
    pyplot.close("all")


def legend(ax):
    labels = (re.fullmatch(r"([\d,]+) (\w+)", text.get_text()) for text in ax.get_legend().get_texts())
    return {label[2]: int(label[1].replace(",", "")) for label in labels}


def assert_shows(ax, entries, block, stored=None):
    """Each entry has its block's colour, and is paler if it is not set."""

    def spread(flags):
        return flags.repeat(block[0], 0).repeat(block[1], 1)[: entries.shape[0], : entries.shape[1], None]

    some = by_block(entries, block, np.any, False) if stored is None else stored
    whole = by_block(entries, block, np.all, True)
    partial = np.where(entries[..., None], PARTIAL, EMPTY + 0.3 * (PARTIAL - EMPTY))
    expected = np.where(spread(whole), FULL, np.where(spread(some), partial, EMPTY))
    image = ax.images[0]
    (_, width, height, _), pixels = image.get_extent(), np.asarray(image.get_array())
    rows, columns = np.indices(entries.shape)
    shown = pixels[rows * len(pixels) // int(height), columns * pixels.shape[1] // int(width)]
    np.testing.assert_allclose(shown, expected, atol=1e-9)
    assert (ax.get_ylim(), ax.get_xlim()) == ((entries.shape[0], 0), (0, entries.shape[1]))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", COMBINED, ids=name_of)
def test_masks_by_example_and_head(rng, recipe):
    shape, offset = (70, 150), np.array([50, -9], np.int32)
    mask, dense = RandomMasks(rng, shape, (2,), 3, offset)(recipe)
    panels = jbs.plot(mask, shape=shape, block=(16, 32), q_offset=offset)
    batch = mask.to_dense(shape, q_offset=offset).shape[:-2]
    for panel, matrix in zip(np.ravel(panels), np.broadcast_to(dense, batch + shape).reshape(-1, *shape), strict=True):
        assert_shows(panel, matrix, (16, 32))


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(0, 2**32 - 1), recipes(3), st.tuples(st.integers(1, 200), st.integers(1, 200)))
def test_cells_of_several_blocks_count_them_all(seed, recipe, shape):
    mask, dense = RandomMasks(np.random.default_rng(seed), shape)(recipe)
    dense, block = dense.reshape(shape), (16, 16)
    some, whole = by_block(dense, block, np.any, False), by_block(dense, block, np.all, True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(counting, "CELLS", 3)
        patch.setattr(counting, "_DETAILED", 0)
        ax = jbs.plot(mask, shape=shape, block=block)
    counts = {"full": whole.sum(), "partial": (some & ~whole).sum(), "empty": (~some).sum()}
    assert legend(ax) == {kind: count for kind, count in counts.items() if count}
    is_drawn = np.abs(np.asarray(ax.images[0].get_array()) - EMPTY).max(-1) > 0.1
    np.testing.assert_array_equal(is_drawn, by_block(some, tuple(-(-size // 3) for size in some.shape), np.any, False))


@pytest.mark.slow
def test_layouts_and_arrays(rng, dynamic):
    pattern = Pattern.random(rng, (3, 40, 70), (16, 32), dynamic=dynamic)
    values = rng.normal(size=(3, 40, 70)).astype(np.float32)
    values[:, 5:20, 30:66] = values[1, 32:] = 0
    arrays = jbs.plot(pattern.sparse(values, padding=0))
    for index, (of_layout, of_array) in enumerate(zip(jbs.plot(pattern.layout), arrays, strict=True)):
        assert_shows(of_layout, pattern.entries[index], pattern.block)
        assert_shows(of_array, (pattern.entries & (values != 0))[index], pattern.block, pattern.mask[index])


@pytest.mark.slow
def test_a_boolean_array_brings_its_shape(rng):
    entries = np.tril(rng.random((50, 90)) < 0.999, 30)
    assert_shows(jbs.plot(entries), entries, (16, 16))


@pytest.mark.slow
def test_a_million_tokens():
    block_rows = MILLION // 128
    below = block_rows * (block_rows - 1) // 2
    ax = jbs.plot(masks.causal(), shape=(MILLION, MILLION))
    assert legend(ax) == {"full": below, "partial": block_rows, "empty": below}
    assert ax.images[0].get_array().shape[:2] == (counting.CELLS, counting.CELLS)
    band = jbs.plot(jbs.layouts.banded((MILLION, MILLION), 128, 0, 0)).images[0].get_array()
    np.testing.assert_array_equal(np.abs(band - EMPTY).max(-1) > 0.3, np.eye(counting.CELLS))


@pytest.mark.slow
def test_too_many_masked_blocks_are_not_counted_exactly():
    ax = jbs.plot(masks.tokens(kv=np.arange(MILLION) % 256 == 0), shape=(MILLION, MILLION))
    assert ax.get_legend().get_texts()[0].get_text() == f"up to {8192 * 4096:,} partial"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "count", "last"),
    [((40,), 16, "[15]"), ((2, 8), 8, "[1, 3]"), ((5, 1), 5, "[4, 0]"), ((9, 2), 8, "[3, 1]")],
)
def test_a_large_batch_shows_its_first_matrices(rng, batch, count, last):
    figure, ax = pyplot.subplots()
    panels = jbs.plot(Pattern.random(rng, (*batch, 32, 32)).layout, ax=ax)
    figure.canvas.draw()
    assert (len(panels), panels[-1].get_title(), panels[0].figure) == (count, last, figure)
    assert f"{count} of {np.prod(batch)} matrices" in ax.get_legend().get_title().get_text()


@pytest.mark.slow
def test_a_mask_function_for_each_head_at_given_positions():
    mask = masks.from_mod(lambda b, h, i, j: j < 16 * (h + 1))
    panels = jbs.plot(mask, shape=(16, 64), block=16, heads=2, kv_positions=np.arange(64) % 32)
    legend = panels[0].figure.axes[0].get_legend()
    assert [label.get_text() for label in legend.get_texts()] == ["6 full", "2 empty"]


@pytest.mark.quick(shape=(1, 1))
@pytest.mark.parametrize("shape", [(0, 40), (40, 0), (1, 1)])
def test_degenerate_shapes(shape):
    layout = jbs.Layout.full(shape, 16)
    for x in (layout, jbs.to_sparse(jnp.ones(shape), layout), masks.causal()):
        ax = jbs.plot(x, shape=shape)
        ax.figure.canvas.draw()
        assert legend(ax) == ({"full": 1} if all(shape) else {})
    assert f"shape {shape[0]} x {shape[1]}" in layout._repr_html_()


def test_overflow_is_named():
    layout = jax.jit(lambda mask: jbs.Layout.from_mask(mask, 16, capacity=2))(np.ones((2, 2), bool))
    assert jbs.plot(layout).get_title() == jbs.plot(masks.blocks(layout), shape=(32, 32)).get_title() == "overflowed"
    assert "overflowed" in layout._repr_html_()


@pytest.mark.quick(kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_sharded_arrays(rng, kind):
    pattern, mesh = Pattern.random(rng, (4, 40, 40), dynamic=True), mesh_of(kind)
    plain, lengths = pattern.sparse(np.ones((4, 40, 40), np.float32)), np.array([5, 16, 33, 40], np.int32)
    with jax.set_mesh(mesh):
        x, sharded = put(mesh, [plain, lengths], [jax.P("data")] * 2)
        assert_shows(jbs.plot(x)[3], pattern.entries[3], (16, 16))
        assert_shows(jbs.plot(masks.prefix(sharded), shape=(40, 40))[2], np.tile(np.arange(40) < 33, (40, 1)), (16, 16))
        assert x._repr_html_() == plain._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (masks.causal(), {}, ValueError, "pass shape="),
        (np.ones((4, 4)), {}, TypeError, "pass x != 0"),
        ("causal", {}, TypeError, "got str"),
        (jbs.Layout.full((32, 32), 16), {"shape": (8, 8)}, ValueError, "only a mask needs a shape"),
        (jbs.Layout.full((32, 32), 16), {"block": 32}, ValueError, "are for masks"),
        (jbs.Layout.full((32, 32), 16), {"ax": [1]}, TypeError, "one Matplotlib Axes"),
        (masks.causal(), {"shape": (8, 8), "block": 5}, ValueError, "power of two"),
        (np.ones((0, 4, 4), bool), {}, ValueError, "no matrix"),
    ],
)
def test_bad_arguments_open_no_figure(x, options, error, message):
    before = pyplot.get_fignums()
    with pytest.raises(error, match=message):
        jbs.plot(x, **options)
    assert pyplot.get_fignums() == before


@pytest.mark.slow
def test_traced_values():
    def step(n):
        with pytest.raises(TypeError, match="outside jit"):
            jbs.plot(masks.prefix(n), shape=(8, 8))
        assert jbs.Layout.from_mask(jnp.eye(2) < n, 16, capacity=4)._repr_html_() is None

    jax.jit(step)(3)


@pytest.mark.slow
def test_the_thumbnail_shows_the_blocks_and_the_saving(rng, dynamic):
    pattern = Pattern.random(rng, (500, 1024), (32, 64), density=0.2, dynamic=dynamic)
    x = pattern.sparse(np.ones((3, 500, 1024), jnp.bfloat16))
    page, stored = x._repr_html_(), pattern.mask.sum()
    svg = ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]*)', page)[1]))
    drawn = np.zeros_like(pattern.mask)
    for left, row, right in re.findall(r"M(\d+) (\d+)H(\d+)", svg[1].get("d")):
        drawn[int(row), int(left) : int(right)] = True
    np.testing.assert_array_equal(drawn, pattern.mask)
    saved = (3 * 500 * 1024 * 2 - x.blocks.nbytes - sum(table.nbytes for table in x.layout.tables)) / 2**20
    facts = "shape 3 x 500 x 1,024, bfloat16", "block 32 x 64", f"{stored / 2.56:.1f}%: {stored} of 256 blocks"
    assert all(fact in page for fact in (*facts, f"saves {saved:.1f} MiB of the dense 2.9 MiB"))


@pytest.mark.slow
def test_a_thumbnail_admits_a_loss_and_stays_small():
    assert "bytes more than the dense 4.0 KiB in float32" in jbs.Layout.full((32, 32), 16)._repr_html_()
    assert len(jbs.layouts.random(jax.random.key(0), (MILLION, MILLION), 256, 0.0005)._repr_html_()) < 50_000


@pytest.mark.slow
def test_what_has_no_values_keeps_its_plain_repr():
    x = jbs.to_sparse(jnp.ones((32, 32)), jbs.Layout.full((32, 32), 16).with_capacity(4))
    for other in (jax.eval_shape(lambda: x), jax.tree.map(lambda _: None, x), jax.tree.map(jnp.sum, x)):
        assert other._repr_html_() is None
    x.blocks.delete()
    assert x._repr_html_() is None


@pytest.mark.slow
def test_only_plot_needs_matplotlib():
    code = "import sys; sys.modules['matplotlib'] = None; import jbs; x = jbs.Layout.full((16, 16), 16)\n"
    run = subprocess.run([sys.executable, "-c", f"{code}print(x._repr_html_()); jbs.plot(x)"], capture_output=True)
    assert b"<img" in run.stdout and b"jbs.plot needs Matplotlib" in run.stderr
