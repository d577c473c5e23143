"""Opens checkpoints from release 0.1, which do not record the patterns of static layouts."""

from collections.abc import Callable
from typing import Any

import jax

from jbs.sparse.layout import Layout


def migrate_checkpoint[Tree](restore: Callable[[Any], Any], target: Tree) -> Tree:
    """Restores a checkpoint that jbs 0.1 wrote of a pytree with static layouts. Save the result to upgrade it.

    Such a checkpoint does not say which patterns it was for, so `target` must have the ones that it was saved with.

    Args:
        restore: A function that takes a target and returns what was saved, such as
            `lambda target: checkpointer.restore(path, target)`.
        target: The target that you would pass to that function for a checkpoint of the current release.

    Example:
        >>> target = {"w": jbs.from_dense(jnp.eye(32), 16)}
        >>> jbs.migrate_checkpoint(lambda old: jax.tree.map(jnp.zeros_like, old), target)
        {'w': BlockSparse(float32[32, 32], block=(16, 16), nnz=2)}
    """

    def is_static(node: Any) -> bool:
        return isinstance(node, Layout) and node.is_static

    without_patterns = jax.tree.map(lambda node: None if is_static(node) else node, target, is_leaf=is_static)
    return jax.tree.unflatten(jax.tree.structure(target), jax.tree.leaves(restore(without_patterns)))
