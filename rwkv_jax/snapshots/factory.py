"""Makes one model's snapshots, and checks that those which it is given are that model's."""

import copy
import dataclasses
import functools
import os
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rwkv_jax.errors import SnapshotError, UsageError
from rwkv_jax.model.capacity import fit_caches
from rwkv_jax.model.fingerprint import fingerprint, with_patches_counted
from rwkv_jax.model.model import Model
from rwkv_jax.model.placing import off_mesh
from rwkv_jax.model.stacked import StackedState
from rwkv_jax.model.state import State, check_is_state, check_state, init_state
from rwkv_jax.snapshots.opening import open_state
from rwkv_jax.snapshots.own_states import in_classes_of
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.text import Tokenizer

Saved = Snapshot | str | os.PathLike[str]

_FORCE = "Use that one, or in Python pass the snapshot through lm.restore(..., force=True)."


@dataclasses.dataclass(eq=False)
class SnapshotFactory:
    model: Model
    tokenizer: Tokenizer | None
    name: str | None = None
    _fitting: set[Hashable] = dataclasses.field(default_factory=set, init=False, repr=False)

    @functools.cached_property
    def fingerprint(self) -> str:
        """The identity of results, which jobs and caches go by."""
        return with_patches_counted(self.signature, self.model)

    @functools.cached_property
    def signature(self) -> str:
        """The fingerprint without patches, which snapshots bear: a patched twin shares its original's."""
        return fingerprint(self.model)

    def sign(self, state: Any, logits: Any, **fields: Any) -> Snapshot:
        state, logits = state if isinstance(state, StackedState) else off_mesh(state), off_mesh(logits)
        return Snapshot(
            fingerprint=self.signature,
            model_name=self.name,
            tokenizer=self.tokenizer,
            state=state,
            logits=logits,
            **fields,
        )

    def wrap(self, state: State, logits: ArrayLike | None = None, metadata: Any = None) -> Snapshot:
        """A snapshot of the caller's own state, which is copied in case they change or donate it."""
        self._check_shapes(state, logits)
        state = fit_caches(self.model.config, state)
        state, logits = (
            jax.tree.map(jnp.array, state),
            None if logits is None else jnp.array(logits, "float32"),
        )
        return self.sign(state=state, logits=logits, n_tokens=0, metadata=own_metadata(metadata))

    def restore(self, saved: Saved, force: bool = False) -> Snapshot:
        if not isinstance(saved, Snapshot | str | os.PathLike):
            hint = " Wrap a state with lm.snapshot(state)." if isinstance(saved, State) else ""
            raise UsageError(f"Expected a snapshot or its path, and found a {type(saved).__name__}.{hint}")
        found = saved if isinstance(saved, Snapshot) else open_state(saved, self.model)
        if isinstance(found, State):
            return self.wrap(found)
        difference, form = self._difference(found), _form((found._held, found.logits))
        if not difference and form in self._fitting:
            return found
        given = found
        if any(layer is None for layer in found.state.layers):
            raise SnapshotError("This snapshot keeps only some of its layers, so nothing can follow it.")
        if difference and not force:
            raise SnapshotError(f"{difference} {_FORCE}")
        if (own := in_classes_of(self.model, found.state)) is not found.state:
            found = dataclasses.replace(found, state=own)
        try:
            self._check_shapes(found.state, found.logits)
        except UsageError as error:
            raise SnapshotError(f"{difference or 'The snapshot does not fit.'} {error}") from None
        if (fitted := fit_caches(self.model.config, found.state)) is not found.state:
            found = dataclasses.replace(found, state=fitted)
        # A hybrid's always comes this way, which splits it for good: every use looks into its cache.
        if found is given and not self.model.config.hybrid:
            self._fitting.add(form)
        if not difference:
            return found
        return dataclasses.replace(
            found,
            fingerprint=self.signature,
            model_name=self.name,
            tokenizer=self.tokenizer,
            metadata=own_metadata(found.metadata),
        )

    def origins(self, after: Any, count: int) -> list[Snapshot | None]:
        """`after`, which is one for all or one a text, as a checked snapshot or None for each text."""
        if is_one_origin(after):
            return [self.origin(after)] * count
        check_origin_count(len(after := list(after)), count)
        checked = {key: self.origin(item) for key, item in {id(item): item for item in after}.items()}
        return [checked[id(item)] for item in after]

    def origin(self, after: Saved | None) -> Snapshot | None:
        return self._tuned if after is None else self.restore(after)

    @functools.cached_property
    def _tuned(self) -> Snapshot | None:
        """Texts follow a merged state as they would one in a file of its own."""
        return None if self.model.start is None else self.wrap(init_state(self.model, 1))

    def _difference(self, found: Snapshot) -> str | None:
        if found.fingerprint != self.signature:
            return (
                f"The snapshot was made by the model {_named(found.model_name, found.fingerprint)}, "
                f"and this is {_named(self.name, self.signature)}."
            )
        theirs, ours = found.tokenizer, self.tokenizer
        if theirs is not None and ours is not None and theirs.fingerprint != ours.fingerprint:
            return (
                f"The snapshot was made with the tokenizer {_named(theirs.name, theirs.fingerprint)}, "
                f"and this is {_named(ours.name, ours.fingerprint)}."
            )
        return None

    def _check_shapes(self, state: State, logits: Any) -> None:
        check_is_state(state)
        # The whole check looks at every weight, which would add up over many snapshots.
        if (form := _form(state)) not in self._fitting:
            check_state(self.model, state, 1)
            self._fitting.add(form)
        wanted = (self.model.config.vocab_size,)
        if logits is not None and (shape := getattr(logits, "shape", type(logits).__name__)) != wanted:
            raise UsageError(f"The logits must be one array of shape {wanted}; found {shape}.")


def is_one_origin(after: Any) -> bool:
    return isinstance(after, str | State | Mapping) or not isinstance(after, Iterable)


def check_origin_count(snapshots: int, texts: int) -> None:
    if snapshots != texts:
        raise UsageError(f"`after` has {snapshots} snapshots for {texts} texts; give one, or one a text.")


def own_metadata(metadata: Any) -> dict[str, Any]:
    """A copy, so that no two snapshots share one."""
    if not isinstance(metadata, Mapping | None):
        raise UsageError(f"`metadata` must be a dict, and is a {type(metadata).__name__}.")
    return copy.deepcopy(dict(metadata or {}))


def _named(name: str | None, digest: str) -> str:
    return f"{name!r} ({digest})" if name else digest


def _form(tree: Any) -> Hashable:
    """Structures that differ only in their classes are equal, but their hashes differ."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, hash(structure), *map(np.shape, leaves)
