"""Launches in Triton's interpreter."""

import textwrap

import pytest

from tests.support.processes import python

pytestmark = pytest.mark.once


def test_the_interpreter_shows_missed_writes_and_stray_reads(tmp_path):
    (tmp_path / "faulty.py").write_text(
        textwrap.dedent("""
        import triton, triton.language as tl
        @triton.jit
        def kernel(x_ptr, out_ptr, CONFIG: tl.constexpr, OFFSET: tl.constexpr):
            tl.store(out_ptr, tl.load(x_ptr + OFFSET))
        """)
    )
    code = f"""
        import sys, jax; sys.path.append({str(tmp_path)!r})
        from faulty import kernel
        from jbs.launch.config import LaunchConfig
        from jbs.launch.kernel import launch
        x = jax.numpy.ones(2)
        for offset in (1, 2):
            print(launch(kernel, x, out=jax.ShapeDtypeStruct.like(x), programs=1, config=LaunchConfig(), OFFSET=offset))
    """
    output = python(code, JBS_BACKEND="interpret", TRITON_INTERPRET="1")
    assert output.startswith("[ 1. nan]")
    assert "outside its buffers" in output


@pytest.mark.slow
def test_a_first_launch_makes_no_function_compile_again():
    code = """
        import jax, jbs
        traces = []
        other = jax.jit(lambda x: traces.append("other") or x + 1)
        launching = jax.jit(lambda x: traces.append("launching") or jbs.entropy_from_logits(x))
        for _ in range(2):
            launching(other(jax.numpy.ones((2, 8)))).block_until_ready()
        print(*traces)
    """
    assert python(code, JBS_BACKEND="interpret").strip() == "other launching"
