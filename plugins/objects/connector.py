"""What differs between object stores: addresses, credentials, and what each can do."""

from __future__ import annotations

import os
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar
from urllib.parse import quote, urlsplit

from damacy.plugins.objects.options import BucketOptions

# From a method, a key and a query: the URL to ask, and the headers that only its server may see.
Address = Callable[[str, str, str], tuple[str, Mapping[str, str]]]

_CA_BUNDLES = "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"


@dataclass(frozen=True, repr=False)
class NixlAccess:
    """How to start one of NIXL's object plugins."""

    plugin: str
    parameters: Mapping[str, str]
    environment: Mapping[str, str] = field(default_factory=dict)  # while the plugin starts
    hides_throttling: bool = False  # it waits and tries again, so a 503 shows only as lateness
    may_miss_ignored_range: bool = False  # it takes the start of an object for the range


@dataclass(frozen=True, repr=False)
class Access:
    """One way into a bucket. Clients are made anew when it changes."""

    store: Any  # obstore's class; None if only `address` may be used
    name: str  # its first argument
    config: Mapping[str, Any] = field(default_factory=dict)
    credential: Mapping[str, str | None] | None = None  # as obstore's providers give it
    headers: Mapping[str, str] = field(default_factory=dict)
    ca_bundle: str | None = None
    may_leak_token: bool = False  # obstore and NIXL would send it along, if the server redirected
    obstore_key: Callable[[str], str] = str  # raises a Fault for a key that it cannot send
    nixl: NixlAccess | str = "NIXL has no plugin for it"  # or else the reason why not
    address: Address | None = field(
        default=None, compare=False
    )  # for urllib3, where it can sign in

    @property
    def secrets(self) -> list[str]:
        return [
            each for each in (*(self.credential or {}).values(), *self.headers.values()) if each
        ]


class Connector(ABC):
    """Finds the way into one bucket. Its methods may block, and never run at the same time."""

    has_suffix_ranges: ClassVar[bool] = True
    has_if_match: ClassVar[bool] = True
    has_exact_etags: ClassVar[bool] = True  # each write gives another, however soon it comes
    has_listings: ClassVar[bool] = True
    has_s3_listings: ClassVar[bool] = False
    documents_need_urllib3: ClassVar[bool] = False  # as a rule, and not just now and then
    fix_for_denial: ClassVar[str]

    def __init__(self, url: str, options: BucketOptions) -> None:
        self.url = url
        self.options = options

    @abstractmethod
    def access(self) -> Access:
        """With today's credentials. Raises BackendUnavailable if the settings are unusable."""

    def reconsider(self, wrong_region: bool) -> None:  # noqa: B027
        """The server refused `access()`: forget whatever was cached for it."""


def address_under(
    url: str, method: str, key: str, query: str, token: str = ""
) -> tuple[str, dict[str, str]]:
    """With `url` bound, the Address of a bucket whose requests are not signed one by one."""
    parts = urlsplit(f"{url}/{quote(key)}" if key else url)
    query = "&".join(filter(None, (query, token)))
    return parts._replace(path=parts.path or "/", query=query).geturl(), {}


def variable(*names: str) -> str | None:
    """The first of these environment variables that is set and not empty."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def system_ca_bundle() -> str | None:
    """NIXL's curl, and some Pythons, look only where the system that built them keeps it."""
    candidates = ssl.get_default_verify_paths().cafile, *_CA_BUNDLES
    return next((path for path in candidates if path and os.path.isfile(path)), None)
