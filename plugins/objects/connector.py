"""What differs between object stores: addresses, credentials, and what each can do."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from damacy.plugins.options import Options


@dataclass(frozen=True, repr=False)
class NixlAccess:
    """How to start one of NIXL's object plugins."""

    plugin: str
    parameters: Mapping[str, str]
    environment: Mapping[str, str] = field(default_factory=dict)  # while the plugin starts
    may_miss_ignored_range: bool = False  # it takes the start of an object for the range


@dataclass(frozen=True, repr=False)
class Access:
    """One way into a bucket. Clients are made anew when it changes."""

    store: Any  # obstore's class
    name: str  # its first argument
    config: Mapping[str, Any] = field(default_factory=dict)
    credential: Mapping[str, str | None] | None = None  # as obstore's providers give it
    headers: Mapping[str, str] = field(default_factory=dict)
    ca_bundle: str | None = None
    nixl: NixlAccess | str = "NIXL has no plugin for it"  # or else the reason why not

    @property
    def secrets(self) -> list[str]:
        return [
            each for each in (*(self.credential or {}).values(), *self.headers.values()) if each
        ]


class Connector(ABC):
    """Finds the way into one bucket. Its methods may block, and never run at the same time."""

    has_suffix_ranges: ClassVar[bool] = True
    has_if_match: ClassVar[bool] = True
    has_listings: ClassVar[bool] = True
    fix_for_denial: ClassVar[str]

    def __init__(self, url: str, options: Options) -> None:
        self.url = url
        self.options = options

    @abstractmethod
    def access(self) -> Access:
        """With today's credentials. Raises BackendUnavailable if the settings are unusable."""

    def reconsider(self, wrong_region: bool) -> None:  # noqa: B027
        """The server refused `access()`: forget whatever was cached for it."""


def variable(*names: str) -> str | None:
    """The first of these environment variables that is set and not empty."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)
