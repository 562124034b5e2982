"""az://, abfs[s]:// and blob URLs, through NIXL's AZURE_BLOB backend."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import quote, urlsplit

from obstore.store import AzureStore

from damacy.agent import BackendUnavailable
from damacy.agent.uris import split_url
from damacy.plugins.objects.backend import ObjectStore
from damacy.plugins.objects.connector import Access, Connector, NixlAccess, address_under, variable
from damacy.plugins.objects.options import BucketOptions

BLOB_HOST = re.compile(r"https://[a-z0-9]+\.(?:blob|dfs)\.core\.windows\.net", re.IGNORECASE)
# Azure itself, or an emulator on this machine: no cache can answer in their place.
_DIRECT_ENDPOINT = re.compile(
    r"(https://[a-z0-9.-]+\.(core\.(windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)"
    r"|storage\.azure\.net)|https?://(localhost|127(\.\d+){3}|\[::1\]))(:\d+)?(/.*)?",
    re.IGNORECASE,
)
_BASE64 = re.compile(r"[A-Za-z0-9+/]+={0,2}")
_MAY_BE_A_CACHE = (
    "NIXL's AZURE_BLOB backend does not notice an ignored Range, and its endpoint may be a cache;"
    " set nixl=True if it is none"
)
_CONNECTION_VARIABLE = "AZURE_STORAGE_CONNECTION_STRING"


class Azure(ObjectStore):
    name = "Azure"

    def connector(self, url: str, options: BucketOptions) -> Connector:
        return AzureConnector(url, options)


@dataclass(frozen=True, repr=False)
class _Account:
    name: str | None = None
    url: str | None = None
    key: str | None = None
    sas: str | None = None


class AzureConnector(Connector):
    has_suffix_ranges = False
    fix_for_denial = (
        f"check {_CONNECTION_VARIABLE} or the credentials in storage_options, where anonymous=True"
        " reads a public container and anonymous=False signs in with Microsoft Entra"
    )

    def access(self) -> Access:
        options = self.options
        container, host = _container_and_host(self.url)
        account = self._account(host)
        if not (account.name and account.url):
            raise BackendUnavailable(
                f"{self.url} names no storage account; give account_name in storage_options, set"
                f" {_CONNECTION_VARIABLE} or AZURE_STORAGE_ACCOUNT_URL, or write"
                " abfss://container@account.dfs.core.windows.net"
            )
        # Public data is named by a blob URL, or, as for adlfs, by its account alone.
        looks_public = self.url.startswith("https:") or (options.account_name and not _has_login())
        is_public = bool(looks_public) and not (account.key or account.sas)
        anonymous = is_public if options.anonymous is None else options.anonymous
        ca_bundle = options.ca_bundle or variable("AZURE_CA_BUNDLE")
        config = {
            "account_name": account.name,
            "endpoint": account.url,
            "skip_signature": anonymous,
        }
        access = Access(AzureStore, container, config, ca_bundle=ca_bundle)
        address = partial(address_under, f"{account.url}/{quote(container, safe='')}")
        if anonymous:
            why_not = "NIXL's AZURE_BLOB backend cannot read anonymously"
            return replace(access, nixl=why_not, address=address)

        parameters = {
            "container_name": container,
            **({"ca_bundle": ca_bundle} if ca_bundle else {}),
        }
        nixl: NixlAccess | str = _MAY_BE_A_CACHE
        if options.nixl or _DIRECT_ENDPOINT.fullmatch(account.url):
            nixl = NixlAccess(
                "AZURE_BLOB", parameters, hides_throttling=True, may_miss_ignored_range=True
            )
        if account.key and not _BASE64.fullmatch(account.key):
            raise BackendUnavailable(
                f"the account key for {self.url} is not base64; copy it whole, without quotes"
            )
        if account.key or account.sas:
            sas = (account.sas or "").removeprefix("?")
            secret = f"AccountKey={account.key}" if account.key else f"SharedAccessSignature={sas}"
            parameters["connection_string"] = (
                f"BlobEndpoint={account.url};AccountName={account.name};{secret}"
            )
            if account.key:
                return replace(access, credential={"access_key": account.key}, nixl=nixl)
            address = partial(address, token=sas)
            return replace(access, credential={"sas_token": sas}, nixl=nixl, address=address)

        # Microsoft Entra: each library signs in, and renews its tokens, by itself.
        if not variable("AZURE_CLIENT_ID") and _has_command_line_login():
            config["use_azure_cli"] = True
        if variable(_CONNECTION_VARIABLE):
            return replace(access, nixl=f"NIXL would read the account of {_CONNECTION_VARIABLE}")
        parameters["account_url"] = account.url
        return replace(access, nixl=nixl)

    def _account(self, host: str | None) -> _Account:
        """The options come first. Credentials that name another account than `host` are unused."""
        options, named = self.options, host and host.partition(".")[0]
        given = _account_of(
            options.connection_string,
            options.account_name,
            options.account_url,
            options.account_key,
            options.sas_token,
        )
        ambient = _account_of(
            variable(_CONNECTION_VARIABLE),
            variable("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"),
            variable("AZURE_STORAGE_ACCOUNT_URL"),
            variable("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"),
            variable("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY"),
        )
        name = named or options.account_name or given.name or ambient.name
        fitting = [each for each in (given, ambient) if each.name in (None, name)]
        url = next((each.url for each in fitting if each.url), None)
        secret = next((each for each in fitting if each.key or each.sas), _Account())
        host = host.replace(".dfs.", ".blob.") if host and "." in host else None
        url = url or f"https://{host or f'{name}.blob.core.windows.net'}"
        return _Account(name, url, secret.key, secret.sas)


def names_other_server(uri: str) -> bool:
    """Whether an abfs URI would send the environment's credentials to a host outside Azure."""
    host = _container_and_host(split_url(uri).root)[1] or ""
    is_account = re.fullmatch("[a-z0-9]*", host)
    return not (is_account or _DIRECT_ENDPOINT.fullmatch(f"https://{host}"))


def _container_and_host(url: str) -> tuple[str, str | None]:
    scheme, authority, path = split_url(url)
    if scheme == "https":
        host, container = authority, path
    else:
        container, _, host = authority.partition("@")
    return container, host.lower() or None


def _account_of(
    connection: str | None, name: str | None, url: str | None, key: str | None, sas: str | None
) -> _Account:
    if connection:
        pairs = (each.partition("=") for each in connection.strip("\"'").split(";"))
        fields = {field.strip().lower(): value.strip() for field, _, value in pairs}
        name, url = fields.get("accountname"), fields.get("blobendpoint")
        key, sas = fields.get("accountkey"), fields.get("sharedaccesssignature")
        if not (name or url):
            raise BackendUnavailable(
                "the Azure connection string has neither AccountName nor BlobEndpoint;"
                " copy it whole, and quote it in a shell"
            )
        protocol = fields.get("defaultendpointsprotocol", "https")
        url = url or f"{protocol}://{name}.blob.{fields.get('endpointsuffix', 'core.windows.net')}"
    if url:
        url, _, query = url.partition("?")
        url, sas = url.rstrip("/"), sas or query
        parts = urlsplit(url)  # an emulator has the account in the path
        name = name or parts.path.strip("/") or parts.netloc.partition(".")[0]
    return _Account(name, url, key, sas)


def _has_login() -> bool:
    """A virtual machine's managed identity leaves no such sign."""
    has_identity = variable("AZURE_CLIENT_ID", "IDENTITY_ENDPOINT", "MSI_ENDPOINT")
    return bool(has_identity) or _has_command_line_login()


def _has_command_line_login() -> bool:
    folder = os.path.expanduser(variable("AZURE_CONFIG_DIR") or "~/.azure")
    return bool(shutil.which("az")) and os.path.exists(f"{folder}/azureProfile.json")
