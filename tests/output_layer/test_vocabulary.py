"""A vocabulary that devices divide, for the output layer and the functions of logits, against the dense references."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.logits import reference as of_logits
from tests.output_layer import checks
from tests.support.errors import check_refused, ones
from tests.support.float64 import assert_all_close, check_program, in_float64, other_derivatives
from tests.support.meshes import KINDS, MOVES, collective_sizes, mesh_of, put
from tests.support.reference import TOLERANCE

P = jax.P
# The mesh axes of the first axis of the rows, and those of the vocabulary.
LAYOUTS = {"beside the rows": ("data", "model"), "eight ways": (None, ("data", "model"))}
EACH_KIND = pytest.mark.parametrize("kind", [*KINDS, "mixed", "shard_map", "unchecked shard_map"])
ROWS, FEATURES, CLASSES = (4, 6), 16, 72


def on_mesh(kind, fn, specs, out, axes):
    """`fn` for whole arrays. Under `shard_map` it gets `axis_name`."""
    if "shard_map" not in kind:
        return fn
    own = functools.partial(fn, axis_name=axes)
    return jax.shard_map(own, mesh=mesh_of(kind), in_specs=specs, out_specs=out, check_vma=kind == "shard_map")


def with_gradients(fn):
    """The last argument is the index."""

    def scalar(*args):
        return jnp.log1p((result := fn(*args)) ** 2).sum(), result

    return lambda *args: jax.grad(scalar, tuple(range(len(args) - 1)), has_aux=True)(*args)


def check_divided(kind, fn, reference, args, specs, largest, **options):
    """No array may move, and no all-reduce may have more entries than `largest`."""
    mesh = mesh_of(kind)
    expected, args = in_float64(with_gradients(reference), *args), put(mesh, args, specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(fn)).lower(*args).compile()
    gradients, result = compiled(*args)
    assert_all_close((gradients, result), expected, **options)
    assert not [(name, size) for name, size in collective_sizes(compiled) if name in MOVES or size > largest]
    for gradient, x in zip(gradients, args, strict=False):
        assert x.ndim == 0 or gradient.sharding.is_equivalent_to(x.sharding, x.ndim)


def logits_arguments(rng, dtype="float32"):
    """Rows far from 0, one with whole shards of -inf, and indices that repeat, are ignored or lie at the edges."""
    logits = 3 * rng.normal(size=(*ROWS, CLASSES)) + np.resize([0, 1024, -64], 6)[:, None] * (dtype == "float32")
    logits[1, 0, :60] = -np.inf
    index = rng.integers(CLASSES, size=(*ROWS, 4), dtype=np.int32)
    index[0], index[1], index[2] = [0, 71, 36, 35], [60, 71, 63, 62], [5, 5, -100, 9]
    return logits.astype(jnp.dtype(dtype)), checks.positive(rng, *ROWS), index


@pytest.mark.quick(kind="auto", layout="beside the rows", dtype="float32")
@pytest.mark.interpret(kind="shard_map", layout="eight ways", dtype="float32")
@EACH_KIND
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_functions_of_logits(rng, kind, layout, dtype):
    (rows, classes), args = LAYOUTS[layout], logits_arguments(rng, dtype)
    specs = P(rows, None, classes), P(rows), P(rows)
    fn = on_mesh(kind, of_logits.fused, specs, P(rows), classes)
    check_divided(kind, fn, of_logits.reference, args, specs, args[2].size, tolerance=4 * TOLERANCE[dtype], floor=1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
def test_one_result_alone_and_an_index_past_the_end(rng, kind):
    (logits, _, index), specs, mesh = logits_arguments(rng), (P(None, None, "data"), P()), mesh_of(kind)
    index[3, 0, 0] = CLASSES

    def both(logits, index, **options):
        return jbs.selective_log_softmax(logits, index, **options), jbs.entropy_from_logits(logits, **options)

    with jax.set_mesh(mesh):
        log_probs, entropy = jax.jit(on_mesh(kind, both, specs, P(), "data"))(*put(mesh, (logits, index), specs))
    expected = in_float64(of_logits.reference, logits, np.float32(1), index)
    assert_all_close((log_probs, entropy), (expected[..., :-1], expected[..., -1]), floor=1)


def log_probs(fn, hidden, weight, bias, temperature, index, **options):
    return jnp.stack(fn(hidden, weight, index, bias=bias, temperature=temperature, return_entropy=True, **options), -1)


def loss(fn, hidden, weight, bias, weights, labels, **options):
    return fn(hidden, weight, labels, bias=bias, weights=weights, z_loss=0.01, **options)


FORMS = {
    "log-probabilities": (log_probs, "entropy", {}),
    "tied and capped": (log_probs, "entropy", {"transpose_weight": True, "softcap": 3.0}),
    "loss": (loss, "loss", {"label_smoothing": 0.1}),
    "tied loss": (loss, "loss", {"transpose_weight": True, "softcap": 3.0}),
    "smoothed and capped loss": (loss, "loss", {"label_smoothing": 0.1, "softcap": 3.0}),
}


def layer(rng, kind, form, rows, classes, dtype="float32"):
    """jbs's function, its reference, their arguments and those arguments' specs."""
    call, name, options = FORMS[form]
    is_tied = options.get("transpose_weight", False)
    hidden, weight, labels = checks.draw(rng, ROWS, FEATURES, CLASSES, dtype, is_tied)
    args = hidden, weight, checks.normal(rng, CLASSES), checks.positive(rng, *ROWS), labels
    specs = P(rows), P(classes) if is_tied else P(None, classes), P(classes), P(rows), P(rows)
    ours, reference = (functools.partial(call, fn, **options) for fn in checks.functions_of(name))
    if name == "loss" and "shard_map" in kind:  # Each group of rows would have a mean of its own.
        specs = tuple(P() if spec == P(rows) else spec for spec in specs)
    return on_mesh(kind, ours, specs, P() if name == "loss" else P(rows), classes), reference, args, specs


@pytest.mark.quick(kind="auto", form="loss", layout="eight ways")
@pytest.mark.quick(kind="explicit", form="log-probabilities", layout="beside the rows")
@EACH_KIND
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS)
def test_the_output_layer(rng, kind, form, layout):
    rows, classes = LAYOUTS[layout]
    if kind == "mixed" and rows is None:
        pytest.skip("JAX gathers the bias, whose one axis is sharded over both kinds of mesh axis")
    # Devices that divide the rows must sum the weight's gradient.
    largest = FEATURES * (np.prod(ROWS) if rows is None else CLASSES // 2)
    check_divided(kind, *layer(rng, kind, form, rows, classes), largest, tolerance=4 * TOLERANCE["float32"], floor=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("form", ["log-probabilities", "loss"])
@pytest.mark.parametrize("kind", ["auto", "shard_map"])
def test_chunks_in_16_bits(rng, chunks_of, kind, form, dtype):
    chunks_of(8)
    arguments = layer(rng, kind, form, None, "data", dtype)
    check_divided(kind, *arguments, np.prod(ROWS) * FEATURES, tolerance=2 * TOLERANCE[dtype], floor=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["log-probabilities", "loss"])
def test_shards_whose_logits_lie_far_apart(rng, form):
    """The largest logits are beyond the classes that the loss samples, and one shard has only -inf."""
    ours, reference, (hidden, weight, bias, scales, labels), specs = layer(rng, "auto", form, None, "data")
    ours, reference = (functools.partial(fn, label_smoothing=0.0) if form == "loss" else fn for fn in (ours, reference))
    bias = np.repeat(np.array([-np.inf, -128, 0, 128], np.float32), CLASSES // 4)
    args = hidden, weight, bias, scales, np.where(labels < 0, labels, np.maximum(labels, CLASSES // 4))
    check_divided("auto", ours, reference, args, specs, np.prod(ROWS) * FEATURES, tolerance=5e-4, floor=0.1)


def scalar(fn):
    return lambda *args: jnp.exp(fn(*args) / 8).sum()


DERIVATIVES = other_derivatives(
    lambda fn: lambda *x: jax.value_and_grad(scalar(fn), tuple(range(len(x) - 1)))(*x), scalar
)


@pytest.mark.slow
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("form", ["logits", "log-probabilities", "loss"])
@pytest.mark.parametrize("kind", ["auto", "shard_map", "unchecked shard_map"])
def test_other_derivatives(rng, kind, form, derivative):
    if form == "logits":
        args, specs = (
            (checks.normal(rng, *ROWS, CLASSES), *logits_arguments(rng)[1:]),
            (P(None, None, "data"), P(), P()),
        )
        ours, reference = on_mesh(kind, of_logits.fused, specs, P(), "data"), of_logits.reference
    else:
        ours, reference, args, specs = layer(rng, kind, form, None, "data")

    def placed(*args):
        return ours(
            *(
                jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh_of(kind), spec))
                for x, spec in zip(args, specs, strict=True)
            )
        )

    tangents = tuple(checks.normal(rng, *x.shape) / 4 for x in args[:-1])
    check_program(DERIVATIVES[derivative], placed, reference, args[:-1], tangents, args[-1], tolerance=1e-4, floor=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["log-probabilities", "loss"])
def test_vmap_and_scan_inside_shard_map(rng, form):
    _, reference, args, specs = layer(rng, "shard_map", form, None, "data")
    call, name, options = FORMS[form]

    def twice(fn, hidden, *others, **options):
        each = jax.vmap(lambda x: jax.checkpoint(functools.partial(fn, **options))(x, *others))
        return jax.lax.map(each, jnp.stack([hidden, -hidden, 2 * hidden, hidden / 2]).reshape(2, 2, *hidden.shape))

    own = functools.partial(twice, functools.partial(call, checks.functions_of(name)[0], **options))
    ours, reference = on_mesh("shard_map", own, specs, P(), "data"), functools.partial(twice, reference)
    check_divided("shard_map", ours, reference, args, specs, 4 * args[0].size, tolerance=1e-4, floor=0.1)


LOSSES = {
    "linear_cross_entropy": jbs.linear_cross_entropy,
    "linear_log_probs": lambda *args, **options: -jbs.linear_log_probs(*args, **options).mean(),
    "selective_log_softmax": lambda x, w, labels, **options: (
        -jbs.selective_log_softmax(x @ w, labels, **options).mean()
    ),
}


def plain_loss(rng):
    """Arguments, and the loss with its gradients."""
    args = checks.normal(rng, 8, FEATURES), checks.normal(rng, FEATURES, CLASSES) / 4, np.arange(8, dtype=np.int32) * 9

    def reference(x, w, labels):
        return -jax.nn.log_softmax(x @ w)[np.arange(8), labels].mean()

    return args, in_float64(jax.value_and_grad(reference, (0, 1)), *args)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_gathered_tokens_count_once_in_a_gradient_inside_shard_map(rng, name):
    (args, expected), specs = plain_loss(rng), (P("data"), P(None, "data"), P("data"))

    def own(x, w, labels):
        x, labels = jax.lax.all_gather((x, labels), "data", tiled=True)
        return LOSSES[name](x, w, labels, axis_name="data")

    mesh = mesh_of("auto")
    step = jax.shard_map(jax.value_and_grad(own, (0, 1)), mesh=mesh, in_specs=specs, out_specs=(P(), specs[:2]))
    assert_all_close(jax.jit(step)(*put(mesh, args, specs)), expected, floor=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", LOSSES)
def test_a_shard_map_over_the_vocabulary_alone(rng, name, kind):
    if jbs.current_backend() == "interpret":
        pytest.skip("the interpreter's callbacks need a shard_map over all the axes")
    (args, expected), specs = plain_loss(rng), (P(), P(None, "model"), P())
    with jax.set_mesh(mesh := mesh_of(kind)):
        own = functools.partial(LOSSES[name], axis_name="model")
        mapped = jax.shard_map(own, in_specs=specs, out_specs=P(), axis_names={"model"})
        actual = jax.jit(jax.value_and_grad(mapped, (0, 1)))(*put(mesh, args, specs))
    assert_all_close(actual, expected, floor=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_nothing_sharded_on_an_explicit_mesh(rng, name, is_set):
    (args, expected), mesh = plain_loss(rng), mesh_of("explicit")
    with jax.set_mesh(mesh if is_set else None):
        actual = jax.jit(jax.value_and_grad(LOSSES[name], (0, 1)))(*put(mesh, args, [P()] * 3))
    assert_all_close(actual, expected, floor=0.1)


@pytest.mark.once
def test_a_wrong_axis_name_is_refused():
    layer = ones(2, 3), ones(3, 4), ones(2, dtype=np.int32)
    check_refused(
        lambda: jbs.linear_cross_entropy(*layer, axis_name="x"), ValueError, "enclosing jax.shard_map, got 'x'"
    )
    mapped = jax.vmap(functools.partial(jbs.entropy_from_logits, axis_name="x"), axis_name="x")
    check_refused(lambda: mapped(ones(2, 3)), ValueError, "not of a vmap")
