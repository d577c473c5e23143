"""How kernels are compiled, cached, and linked into a program."""

import dataclasses
import os
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jbs
from jbs.base import fingerprint
from jbs.core import device
from jbs.launch import builds
from tests.programs.test_fusion import mesh_of
from tests.support.compiling import compile_kernels, launches_in, ptxas_13
from tests.support.processes import python

pytestmark = pytest.mark.compile

BUILD = builds.Build("kernel", 4, 1, 90, 1024, [], [{"swizzle": 3, "block_size": [64, 64]}], "// PTX")
LAYOUT = jbs.Layout.full((16, 16), 16)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, on disk and in memory."""
    monkeypatch.setenv("JBS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(builds, "_jobs", {})
    monkeypatch.setattr(builds, "find_ptxas", lambda: None)
    return tmp_path


def compiles(identity=()):
    """Whether a new process would compile the kernel."""
    builds._jobs.clear()
    compile_to_ptx = mock.Mock(return_value=BUILD)
    assert builds.request(identity, compile_to_ptx).build.result() == BUILD
    return compile_to_ptx.called


def test_a_kernel_is_compiled_once_unless_its_entry_is_damaged(folder):
    assert compiles() and not compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert compiles() and not compiles()


def test_arguments_that_python_finds_equal_have_their_own_entries(folder):
    @dataclasses.dataclass(frozen=True, repr=False)
    class Quiet:
        value: object

    assert all(compiles(x) for x in (1, 1.0, True, "1", (1,), 0.0, -0.0, Quiet(1), Quiet(2)))
    with pytest.raises(TypeError, match="must be plain data, got function"):
        compiles(Quiet(compiles))


def test_other_code_has_other_entries_and_code_that_changed_since_the_import_has_none(folder, monkeypatch):
    assert compiles()
    monkeypatch.setattr(fingerprint, "AT_IMPORT", "an older commit")
    assert compiles() and compiles()


def test_a_failure_reaches_the_caller_and_is_not_kept(folder):
    job = builds.request((), mock.Mock(side_effect=ValueError("no")))
    for future in (job.descriptors, job.build):
        with pytest.raises(ValueError, match="no"):
            future.result()
    assert builds.request((), lambda _: BUILD).build.result() == BUILD


def test_machine_code_that_ptxas_failed_to_make_is_added_later(folder, monkeypatch):
    def cubin(assembled):
        builds._jobs.clear()
        monkeypatch.setattr(builds, "_assembled", lambda *_: assembled)
        return builds.request((), lambda _: BUILD).build.result().cubin

    monkeypatch.setattr(builds, "find_ptxas", lambda: sys.executable)
    assert [cubin(b""), cubin(b"code"), cubin(b"other code")] == [b"", b"code", b"code"]


def test_machine_code_leaves_out_the_source_and_its_line_numbers(folder, monkeypatch):
    kernel, *_ = compile_kernels(
        lambda x: jbs.softmax(jbs.to_sparse(x, LAYOUT)).blocks, [jnp.ones((16, 16))], device.HOPPER, "triton"
    )
    assert ".loc" in kernel.ptx
    monkeypatch.setattr(builds, "find_ptxas", ptxas_13)
    cubin = builds.request((), lambda _: dataclasses.replace(BUILD, ptx=kernel.ptx)).build.result().cubin
    assert kernel.name.encode() in cubin
    assert b"debug_line" not in cubin and b"debug_ptx" not in cubin


def test_a_thread_that_outlives_the_main_one_gets_its_kernels(folder, monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert compiles() and not compiles()


def lowered_to_dense():
    blocks = jax.ShapeDtypeStruct((1, 16, 16), jnp.float32, sharding=jax.NamedSharding(mesh_of(1), jax.P()))
    with jbs.use_backend("triton"), device.assume(device.HOPPER):
        return jax.jit(lambda x: jbs.to_dense(jbs.BlockSparse(x, LAYOUT))).lower(blocks)


def test_jax_takes_the_machine_code_in_place_of_ptx(folder, monkeypatch):
    """If this fails, JAX's launch has changed: see `jbs.launch.patches.linker`."""
    monkeypatch.setattr(builds, "find_ptxas", ptxas_13)
    program = lowered_to_dense()
    (launch,) = launches_in(program)
    assert launch.index(b"\x7fELF") < 1000  # That leaves no room for PTX before it.
    assert "triton_kernel_call_ffi" in program.compile().as_text()


@pytest.mark.parametrize("ptxas", [None, "/bin/false"], ids=["none", "too old"])
def test_without_a_ptxas_that_works_jax_gets_the_ptx(folder, monkeypatch, ptxas):
    monkeypatch.setattr(builds, "find_ptxas", lambda: ptxas)
    (launch,) = launches_in(lowered_to_dense())
    assert b".visible .entry to_dense_kernel" in launch and b"\x7fELF" not in launch


def test_a_lowering_that_bypasses_the_linker_gets_whole_kernels(monkeypatch):
    from jax._src.interpreters import mlir

    monkeypatch.setattr(mlir, "lower_jaxpr_to_module", mlir.lower_jaxpr_to_module.__wrapped__)
    (launch,) = launches_in(lowered_to_dense())
    assert b".visible .entry to_dense_kernel" in launch and b"jbs stub" not in launch


@pytest.mark.slow
def test_a_second_process_compiles_nothing_and_both_end_in_silence(tmp_path):
    code = f"""
        import sys; sys.path.append({os.path.join(sys.prefix, "xla-cuda")!r})
        import hashlib, jax, jbs, logging
        from tests.support.compiling import HOPPER, assume, launches_in, lower_for_cuda
        from jbs.launch.patches import compiler
        logging.disable()  # JAX reports that its CUDA plugin finds no GPU.
        if SECOND: compiler._compile = lambda *_: 1 / 0
        x, w = jax.ShapeDtypeStruct((9216, 1024), "bfloat16"), jax.ShapeDtypeStruct((10, 1024, 1024), "bfloat16")
        with assume(HOPPER):
            launches = launches_in(lower_for_cuda(lambda x, w: jbs.ragged_dot(x, w, [900] * 10), x, w))
        print(b"hopper_ragged_dot" in launches[-1], hashlib.sha256(b"".join(launches)).hexdigest())
    """
    first, second = (python(code.replace("SECOND", str(x)), JBS_CACHE_DIR=str(tmp_path)) for x in (False, True))
    assert first == second
    assert first.startswith("True ") and len(first.splitlines()) == 1
