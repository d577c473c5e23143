"""Lets a kernel be launched inside a `while_loop`, whose body JAX prunes of dead code.

Reason: JAX 0.12 passes a rule for that pruning one more argument, which jax-triton 0.4.1's rule does not take. This one
does the same as that rule, with either signature.

Delete when jax-triton's rule takes the argument.
"""

from typing import Any

from jax._src.interpreters import partial_eval
from jax_triton import triton_lib


def install() -> None:
    partial_eval.dce_rules[triton_lib.triton_kernel_call_p] = _keep_launch


def _keep_launch(*args: Any) -> tuple[list[bool], Any]:
    equation = args[-1]
    return [True] * len(equation.invars), equation
