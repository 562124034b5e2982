"""How an array came to be opened, as far as its URI does not tell."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, repr=False)
class Origin:
    given_options: Mapping[str, Any] | None = None
    store_options: Mapping[str, Any] = field(default_factory=dict)  # from zarr-python's store
    named_as: str = ""  # which may leave out a snapshot, or an archive's top folder
    store_root: str = ""  # none if its keys are files or objects
    kept: object = None  # its store's index, or zarr-python's store, which must stay alive

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kept": None}
