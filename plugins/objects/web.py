"""http:// and https://. The URL of an Azure blob is read as Azure's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from urllib.parse import quote, unquote

from obstore.store import HTTPStore

from damacy.plugins.objects.azure import BLOB_HOST, AzureConnector
from damacy.plugins.objects.backend import ObjectStore
from damacy.plugins.objects.connector import Access, Connector
from damacy.plugins.objects.faults import FaultKind, RequestFault
from damacy.plugins.objects.options import BucketOptions

# To a server, each of these may mean something else than its escape does.
_RESERVED = "/:@!$&'()*+,;=[]"
_ESCAPED_RESERVED = re.compile("|".join(f"%{ord(each):02X}" for each in _RESERVED), re.IGNORECASE)
_LONE_PERCENT = re.compile("%(?![0-9A-Fa-f]{2})")


class Web(ObjectStore):
    name = "HTTP"
    max_requests = 32  # the server may be a small one, and shared

    def split(self, uri: str) -> tuple[str, str]:
        """The key on a web server keeps its escapes."""
        url, path = super().split(uri)
        if BLOB_HOST.fullmatch(url):
            container, _, path = path.partition("/")
            return f"{url}/{container}", unquote(path)
        return url, path

    def connector(self, url: str, options: BucketOptions) -> Connector:
        is_azure = BLOB_HOST.fullmatch(url.rpartition("/")[0])
        return (AzureConnector if is_azure else _WebConnector)(url, options)


class _WebConnector(Connector):
    has_if_match = False
    has_exact_etags = False  # nginx makes them of the size and the time, in whole seconds
    has_listings = False
    documents_need_urllib3 = True
    fix_for_denial = (
        'if it needs a token, give storage_options={"https://host": {"headers": {...}}}.'
        " Headers do not follow a redirect to another server. An absent chunk must be answered with"
        " 404, and a bucket that may not be listed refuses it"
    )

    def access(self) -> Access:
        options = self.options
        return Access(
            # obstore sends them on at a redirect; even Authorization, from the second on.
            None if options.headers else HTTPStore,
            self.url,
            headers=options.headers,
            ca_bundle=options.ca_bundle,
            obstore_key=_unescaped,
            address=self._address,
        )

    def _address(self, method: str, key: str, query: str) -> tuple[str, Mapping[str, str]]:
        path = quote(_LONE_PERCENT.sub("%25", key), safe=f"{_RESERVED}%")
        return f"{self.url}/{path}", self.options.headers


def _unescaped(key: str) -> str:
    """obstore takes keys without escapes, and makes its own."""
    name = unquote(key)
    if "\N{REPLACEMENT CHARACTER}" in name or _ESCAPED_RESERVED.search(key):
        raise RequestFault(FaultKind.NEEDS_URLLIB3, "obstore would change the escapes in its path")
    return name
