"""http:// and https://, through obstore. The URL of an Azure blob is read as Azure's."""

from __future__ import annotations

from urllib.parse import unquote

from obstore.store import HTTPStore

from damacy.plugins.azure import BLOB_HOST, AzureConnector
from damacy.plugins.objects.backend import ObjectStore
from damacy.plugins.objects.connector import Access, Connector
from damacy.plugins.options import Options


class Web(ObjectStore):
    name = "HTTP"
    max_requests = 32  # the server may be a small one, and shared

    def split(self, uri: str) -> tuple[str, str]:
        url, path = super().split(uri)
        if BLOB_HOST.fullmatch(url):
            container, _, path = path.partition("/")
            url = f"{url}/{container}"
        return url, unquote(path)

    def connector(self, url: str, options: Options) -> Connector:
        is_azure = BLOB_HOST.fullmatch(url.rpartition("/")[0])
        return (AzureConnector if is_azure else _WebConnector)(url, options)


class _WebConnector(Connector):
    has_if_match = False
    has_listings = False
    fix_for_denial = (
        'if it needs a token, give storage_options={"https://host": {"headers": {...}}}.'
        " An absent chunk must be answered with 404"
    )

    def access(self) -> Access:
        options = self.options
        return Access(HTTPStore, self.url, headers=options.headers, ca_bundle=options.ca_bundle)
