"""Referring to arrays without keeping them in memory."""

import weakref
from typing import Any

import jax


class Borrowed:
    """A tree that does not keep its arrays alive. Scores are small, and must not pin a model in memory."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._leaves = [weakref.ref(leaf) for leaf in leaves]

    def get(self) -> Any:
        """The tree, or None once any of it has gone."""
        leaves = [leaf() for leaf in self._leaves]
        if any(x is None or (isinstance(x, jax.Array) and x.is_deleted()) for x in leaves):
            return None
        return jax.tree.unflatten(self._structure, leaves)
