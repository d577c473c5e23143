"""save and load: round trips, files of format 1, atomic replacement, and files that must be refused."""

import errno
import json
import os
import stat
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jbs
from jbs import BlockSparse, Layout
from tests.support.paths import DATA
from tests.support.reference import Pattern

pytestmark = pytest.mark.once

MASK = np.array([[[1, 0, 1], [0, 1, 0]], [[0, 0, 0], [0, 0, 1]]], bool)
OLD, NEW = Layout.full((16, 16), 16), Layout.full((32, 32), 16)
DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128
    int2 int4 uint2 uint4 float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz
    float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.safetensors"


def assert_same(actual, expected):
    """The same pytree, with the same bits in every leaf. A static layout is compared as part of the structure."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert isinstance(a, jax.Array) and (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def round_trip(path, x):
    jbs.save(path, x)
    return jbs.load(path)


def overflowed_layout():
    return jax.jit(lambda mask: Layout.from_mask(mask, (16, 32), shape=(20, 70), capacity=2))(MASK)


@pytest.mark.quick(dynamic=False)
@given(
    batch=st.lists(st.integers(0, 3), max_size=2),
    shape=st.tuples(st.integers(0, 70), st.integers(0, 70)),
    block=st.sampled_from([16, (32, 16), (16, 256)]),
    density=st.sampled_from([0.5, 0, 1]),
    shared=st.booleans(),
)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_round_trip(tmp_path_factory, dynamic, batch, shape, block, density, shared):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("files") / "x"
    pattern = Pattern.random(rng, shape if shared else (*batch, *shape), block, density, dynamic)
    x = pattern.sparse(rng.normal(size=(*batch, *shape)).astype(np.float32))
    assert_same(round_trip(path, x), x)
    assert_same(round_trip(str(path), pattern.layout), pattern.layout)


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_every_dtype_keeps_its_bits(path, rng, dtype):
    limit = {"bool": 2, "int2": 4, "uint2": 4, "int4": 16, "uint4": 16, "float4_e2m1fn": 16}.get(dtype, 256)
    blocks = rng.integers(0, limit, (4, 16, 16 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    with jax.enable_x64():
        x = round_trip(path, BlockSparse(blocks, NEW))
    assert x.dtype == dtype and np.asarray(x.blocks).tobytes() == blocks.tobytes()


@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64", "complex128"])
def test_64_bits_are_not_narrowed(path, dtype):
    with jax.enable_x64():
        jbs.save(path, BlockSparse(np.ones((1, 16, 16), dtype), OLD))
    with pytest.raises(ValueError, match=f"x.safetensors.* holds {dtype}.*enable_x64"):
        jbs.load(path)


def test_overflow_is_kept(path):
    layout = overflowed_layout()
    for value in (layout, layout.T, layout.with_capacity(5), BlockSparse(np.ones((2, 2, 16, 32), np.float32), layout)):
        assert_same(round_trip(path, value), value)
    assert np.isnan(jbs.to_dense(jbs.load(path))).all((1, 2)).tolist() == [True, False]


def test_leaves_that_a_transformation_left(path, rng):
    """NumPy arrays in another order, and a dynamic layout that is not yet broadcast."""
    layout, blocks = OLD.with_capacity(2), np.asfortranarray(rng.normal(size=(3, 2, 16, 16)).astype(np.float32))
    leaves, tree = jax.tree.flatten(BlockSparse(blocks[0], layout))
    assert_same(round_trip(path, tree.unflatten([blocks, *leaves[1:]])), BlockSparse(blocks, layout))


def test_concrete_values_under_jit(path):
    x = BlockSparse(np.ones((2, 16, 16), np.float32), OLD.with_capacity(2))
    jax.jit(lambda: assert_same(round_trip(path, x), x))()


def test_equal_values_give_equal_files(path):
    assert len({jbs.save(path, NEW) or path.read_bytes() for _ in range(5)}) == 1


def ramp(*shape):
    return np.arange(np.prod(shape)).reshape(shape) % 29 - 14


@pytest.mark.parametrize(
    ("name", "pattern", "blocks"),
    [
        ("static_layout", Pattern(MASK, (16, 32), (20, 70)), None),
        ("static_float32", Pattern(MASK[0], (16, 16), (20, 40)), ramp(3, 16, 16).astype("float32")),
        ("dynamic_bfloat16", Pattern(MASK, (16, 16), (20, 40), 4), ramp(2, 4, 16, 16).astype("bfloat16")),
        ("shared_float8", Pattern(MASK[1], (16, 32), (20, 70)), ramp(2, 1, 16, 32).astype("float8_e4m3fn")),
        ("static_complex128", Pattern(MASK[1], (16, 16), (20, 40)), ramp(1, 16, 16) / 3 + 1j * (ramp(1, 16, 16) + 1)),
    ],
)
def test_files_of_format_1(name, pattern, blocks):
    """These files stand for those that users have. Never write them again."""
    with jax.enable_x64("128" in name):
        expected = pattern.layout if blocks is None else BlockSparse(blocks, pattern.layout)
        assert_same(jbs.load(DATA / f"format1_{name}.safetensors"), expected)


def test_an_overflowed_file_of_format_1():
    layout = jbs.load(DATA / "format1_overflowed_layout.safetensors")
    assert (layout.shape, layout.block, layout.is_static) == ((20, 70), (16, 32), False)
    assert np.array(layout.coordinates).tolist() == [[[0, 0], [1, -1]], [[0, 2], [2, -1]]]
    assert layout.overflowed.tolist() == [True, False]


def ints(*values):
    return np.array(values, np.int32)


# One value, as the documentation says that it is stored.
HEADER = {"version": 1, "shape": [20, 40], "block": [16, 16], "static": False, "dtype": "float32"}
TENSORS = {
    "rows": ints(0, 1, -1),
    "columns": ints(2, 0, -1),
    "overflowed": np.array(False),
    "blocks": ramp(3, 16, 16).astype(np.float32),
}
ABSENT = object()


def write(path, **changes):
    tensors = TENSORS | {name: value for name, value in changes.items() if name not in HEADER}
    header = HEADER | {name: value for name, value in changes.items() if name in HEADER}
    tensors, header = ({k: v for k, v in part.items() if v is not ABSENT} for part in (tensors, header))
    save_file(tensors, path, {"jbs": json.dumps(header)})


def test_the_documented_format(path):
    x = BlockSparse(TENSORS["blocks"], Layout.from_mask([[0, 0, 1], [1, 0, 0]], 16, shape=(20, 40), capacity=3))
    write(path)
    assert_same(jbs.load(path), x)
    jbs.save(path, x)
    with safe_open(path, "numpy") as file:
        facts = b'[[20,40],[16,16],false,"float32",[3,16,16],[3],[],[3]]'
        checksum = zlib.crc32(facts + b"".join(TENSORS[name].tobytes() for name in sorted(TENSORS)))
        assert json.loads(file.metadata()["jbs"]) == HEADER | {"version": 2, "crc32": checksum}
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), load_file(path), TENSORS)


def test_a_file_of_format_2():
    """It stands for those that users have. Never write it again."""
    layout = Layout.from_mask([[0, 0, 1], [1, 0, 0]], 16, shape=(20, 40), capacity=3)
    expected = BlockSparse(np.arange(768, dtype="f").reshape(3, 16, 16), layout)
    assert_same(jbs.load(DATA / "format2_dynamic_float32.safetensors"), expected)


@pytest.mark.slow
def test_any_flipped_bit_is_noticed(path):
    jbs.save(
        path, BlockSparse(np.ones((1, 16, 16), "u1"), Layout.from_mask([[0, 0, 1]], 16, shape=(9, 40), capacity=1))
    )
    whole = path.read_bytes()
    for position, bit in np.ndindex(len(whole), 8):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1 << bit]) + whole[position + 1 :])
        with pytest.raises(ValueError, match="cannot load"):
            jbs.load(path)


def no_slots(*batch):
    empty = np.zeros((*batch, 0), np.int32)
    return dict(rows=empty, columns=empty, static=True, overflowed=ABSENT, dtype=None, blocks=ABSENT)


WRONG = [
    (dict(version=3, shape="of another form", extra=ints()), "format version 3.*upgrade"),
    (dict(version=2), "crc32 .* got nothing"),
    (dict(version="1"), "version .* positive int"),
    (dict(version=ABSENT), "version .* got nothing"),
    (dict(shape=[20, 40, 1]), "shape .* two ints"),
    (dict(shape=[20.0, 40]), "shape .* two ints"),
    (dict(shape=[-1, 40]), r"shape\[0\] must be from 0"),
    (dict(shape=[20, 10**30]), r"shape\[1\] must be from 0"),
    (dict(block=[0, 16]), "power of two"),
    (dict(static=0), "true or false"),
    (dict(dtype="object"), "name of a JAX dtype"),
    (dict(dtype=["float32"]), "name of a JAX dtype"),
    (dict(blocks=ABSENT), "must hold the tensors"),
    (dict(extra=ints()), "must hold the tensors"),
    (dict(rows=ints(0, 2, -1)), r"\(2, 0\), in slot \[1\], is off the \(2, 3\) grid"),
    (dict(columns=ints(3, 0, -1)), "off the"),
    (dict(columns=ints(2, 0, 1)), "off the"),
    (dict(rows=ints(0, 1, -2), columns=ints(2, 0, -2)), "off the"),
    (dict(rows=ints(1, 0, -1)), "not sorted"),
    (dict(rows=ints(0, 0, -1)), "not sorted"),
    (dict(rows=ints(0, 0, -1), columns=ints(2, 2, -1)), "repeated"),
    (dict(rows=ints(0, -1, 1), columns=ints(2, -1, 0)), "follows an unused slot"),
    (dict(static=True, overflowed=ABSENT), "largest block count, 2, got 3"),
    (dict(rows=np.array([0, 1, -1], np.int64)), "rows must have dtype I32, got I64"),
    (dict(rows=np.zeros(3, "float8_e5m2")), "rows must have dtype I32"),
    (dict(rows=np.array(0, np.int32)), "got a scalar"),
    (dict(columns=ints(2, 0)), r"columns must have shape \(3,\)"),
    (dict(overflowed=np.array([False])), r"overflowed must have shape \(\)"),
    (dict(blocks=np.zeros((3, 16, 16), np.float16)), "blocks must have dtype F32, got F16"),
    (dict(blocks=np.zeros((2, 16, 16), np.float32)), "blocks must end in"),
    (dict(blocks=np.zeros((3, 16, 32), np.float32)), "blocks must end in"),
    (dict(blocks=np.zeros((2, 3, 16, 16), np.float32)), "blocks has batch shape"),
    (no_slots(2) | dict(dtype="int8", blocks=np.zeros((3, 0, 16, 16), np.int8)), "blocks has batch shape"),
    (no_slots(2**50), "tables .* would take"),
    (no_slots(0, 2**50), "tables .* would take"),
    (no_slots(*[1] * 32), "number of batch axes"),
    (no_slots(2**20) | dict(shape=[2**30, 2**30]), "tables .* would take"),
    (no_slots() | dict(rows=np.zeros((0, 2**40), np.int32)), "capacity must be from 0"),
]


@pytest.mark.parametrize(("changes", "cause"), WRONG, ids=[case[1] for case in WRONG])
def test_a_file_that_contradicts_itself(path, changes, cause):
    write(path, **changes)
    with pytest.raises(ValueError, match=f"x.safetensors.*{cause}"):
        jbs.load(path)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("%%MatrixMarket matrix coordinate real general\n"), "not a safetensors file"),
        (lambda path: save_file(TENSORS, path), "not from jbs.save"),
        (lambda path: save_file(TENSORS, path, {"format": "pt"}), "not from jbs.save"),
        (lambda path: save_file(TENSORS, path, {"jbs": "1"}), "JSON object"),
        (lambda path: save_file(TENSORS, path, {"jbs": "[" * 10**5}), "JSON object"),
    ],
)
def test_a_foreign_file(path, make, cause):
    make(path)
    with pytest.raises(ValueError, match=f"x.safetensors.*{cause}"):
        jbs.load(path)


def test_a_truncated_file(path):
    whole = (DATA / "format1_static_float32.safetensors").read_bytes()
    for size in (1, 8, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"x\.safetensors.*truncated"):
            jbs.load(path)


def test_what_cannot_be_saved_writes_nothing(path):
    with pytest.raises(TypeError, match="x must be a BlockSparse or a Layout"):
        jbs.save(path, np.eye(2))
    with pytest.raises(TypeError, match="path must be a str"):
        jbs.save(OLD, path)
    with pytest.raises(TypeError, match="traced: call save outside"):
        jax.jit(lambda layout: jbs.save(path, layout))(OLD.with_capacity(1))
    with pytest.raises(TypeError, match="booleans or numbers"):
        jbs.save(path, BlockSparse(jax.random.split(jax.random.key(0), (1, 16, 16)), OLD))
    with pytest.raises(ValueError, match="repeated"):
        jbs.save(path, jax.tree.map(jnp.zeros_like, OLD.with_capacity(2)))
    assert not os.listdir(path.parent)


def test_paths_that_are_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="regular file"):
        jbs.save(tmp_path / "pipe", OLD)
    for call in (jbs.load, lambda path: jbs.save(path, OLD)):
        with pytest.raises(FileNotFoundError, match="absent/x'"):
            call(tmp_path / "absent" / "x")
        with pytest.raises(IsADirectoryError):
            call(tmp_path)
    assert os.listdir(tmp_path) == ["pipe"]


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.EIO, "failed"), KeyboardInterrupt()], ids=repr)
def test_a_failed_save_keeps_the_old_file(path, monkeypatch, step, error):
    def fail(*args):
        raise error

    jbs.save(path, OLD)
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(os, step, fail)
        jbs.save(path, NEW)
    assert jbs.load(path) == OLD and os.listdir(path.parent) == [path.name]


def test_a_write_that_runs_out_of_room(path):
    resource = pytest.importorskip("resource")
    jbs.save(path, OLD)
    x, limits = BlockSparse(np.ones((2048, 4, 16, 16), np.float32), NEW), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(OSError, match=r"x\.safetensors"):
            jbs.save(path, x)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert jbs.load(path) == OLD and os.listdir(path.parent) == [path.name]


def test_permissions(path, monkeypatch):
    umask = os.umask(0o027)
    try:
        jbs.save(path, OLD)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o604)
    jbs.save(path, NEW)
    assert stat.S_IMODE(path.stat().st_mode) == 0o604
    monkeypatch.setattr(os, "access", lambda *args: False)  # No mode would stop root.
    with pytest.raises(PermissionError):
        jbs.save(path, OLD)


def test_a_links_target_is_replaced(path, tmp_path):
    (tmp_path / "links").mkdir()
    link = tmp_path / "links" / "latest"
    link.symlink_to(f"../{path.name}")
    for layout in (OLD, NEW):  # first while the link dangles
        jbs.save(link, layout)
        assert link.is_symlink() and jbs.load(path) == layout


def test_relative_and_long_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert round_trip("é " + "x" * 250, OLD) == OLD
