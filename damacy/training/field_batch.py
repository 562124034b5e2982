"""`FieldBatch`, which a Loader yields, and its registration as a JAX pytree."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from damacy.errors import DamacyError

_UNKNOWN: Any = None  # in a batch that was rebuilt from its tensors alone


class Skipped(NamedTuple):
    """A sample that could not be read. The batch's `row` holds another."""

    row: int
    source: int
    origin: tuple[int, ...]
    error: DamacyError


# Not a dict, since DistributedDataParallel rebuilds those on a GPU, without their attributes.
# A dataclass, since Lightning and FSDP keep the attributes of those when they cast tensors.
@dataclass(eq=False, repr=False)
class FieldBatch(UserDict[str, Any]):
    """Maps each field's name to its tensor, samples first.

    Attributes:
        index: Each sample's index in the epoch. Like the next five, a NumPy array.
        source: Its source's number in `sources`.
        origin: Its origin, on each axis.
        flips: Whether each axis was mirrored.
        turns: Its quarter turns.
        valid: False for a row that only fills the batch up, with `pad_last`.
        skipped: The `row`, `source`, `origin` and `error` of each sample that was replaced.
    """

    data: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    index: NDArray[np.int64] = _UNKNOWN
    source: NDArray[np.int64] = _UNKNOWN
    origin: NDArray[np.int64] = _UNKNOWN
    flips: NDArray[np.bool_] = _UNKNOWN
    turns: NDArray[np.int64] = _UNKNOWN
    valid: NDArray[np.bool_] = _UNKNOWN
    skipped: tuple[Skipped, ...] = _UNKNOWN
    _transform: Callable[[], NDArray[np.float64]] = _UNKNOWN  # few loops ask, so it waits for that

    @property
    def transform(self) -> NDArray[np.float64]:
        """Each sample's matrix, of shape (samples, axes + 1, axes + 1).

        It takes an index of the window to one of the finest level of the array that origins count
        on, as `scipy.ndimage.affine_transform` does. Flips and turns are part of it.
        """
        return _UNKNOWN if self._transform is None else self._transform()

    def __post_init__(self) -> None:
        self.data = dict(self.data)

    def __or__(self, other: Mapping[str, Any]) -> Self:  # type: ignore[override]
        joined = copy.copy(self)
        joined.update(other)
        return joined

    def to(self, *arguments: Any, **options: Any) -> Self:
        """Call `Tensor.to` with these arguments on each tensor, also in entries that you added.

        Returns:
            A new batch, with the same attributes.

        Raises:
            TypeError: The fields are not torch tensors.
        """

        def moved(entry: Any) -> Any:
            if hasattr(entry, "to"):
                return entry.to(*arguments, **options)
            if type(entry) is dict:
                return {key: moved(each) for key, each in entry.items()}
            return type(entry)(map(moved, entry)) if type(entry) in (list, tuple) else entry

        if self and all(hasattr(x, "__dlpack__") and not hasattr(x, "to") for x in self.values()):
            raise TypeError('only torch tensors can be moved; give the Loader output="torch"')
        return self | {name: moved(entry) for name, entry in self.items()}


@dataclass(frozen=True)
class _TreeNode:
    """Makes batches with the same fields equal to JAX, or `jit` would compile for each."""

    names: tuple[str, ...]
    attributes: dict[str, Any] = field(compare=False, repr=False)


def register_with_jax() -> None:
    """Make a batch a pytree whose leaves are its fields, if the program uses JAX."""
    if sys.modules.get("jax"):
        _register_pytree()


@functools.cache
def _register_pytree() -> None:
    import jax

    def flatten(batch: FieldBatch) -> tuple[list[tuple[Any, Any]], _TreeNode]:
        names = tuple(sorted(batch))  # as for a dict
        attributes = {name: each for name, each in vars(batch).items() if name != "data"}
        leaves = [(jax.tree_util.DictKey(name), batch[name]) for name in names]
        return leaves, _TreeNode(names, attributes)

    def unflatten(node: _TreeNode, leaves: Iterable[Any]) -> FieldBatch:
        batch = FieldBatch(dict(zip(node.names, leaves, strict=True)))
        # A trace is used again for later batches, which would get the origins of this one.
        arrays = jax.tree_util.tree_leaves(batch.data)
        if not any(isinstance(each, jax.core.Tracer) for each in arrays):
            vars(batch).update(node.attributes)
        return batch

    with contextlib.suppress(ValueError):  # another thread, or the program, was first
        jax.tree_util.register_pytree_with_keys(FieldBatch, flatten, unflatten)
