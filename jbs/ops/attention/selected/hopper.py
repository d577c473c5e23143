"""The triton backend: Hopper's kernel for the forward pass on a shared latent, and else the portable ones."""

import jax

from jbs.core import device, inspection
from jbs.ops.attention.selected import by_token, portable
from jbs.ops.attention.selected import config as configs
from jbs.ops.attention.selected.portable import backward as backward
from jbs.ops.attention.selected.portable import top_keys as top_keys
from jbs.ops.attention.selected.problem import SelectedProblem


def forward(problem: SelectedProblem) -> tuple[jax.Array, jax.Array, jax.Array]:
    if problem.v is not None:
        return portable.forward(problem)
    config = configs.for_hopper(problem, device.target())
    if isinstance(config, str):
        inspection.refuse("selected attention's forward pass", config)
        return portable.forward(problem)
    return by_token.forward(problem, config)
