"""gs://, through obstore, which finds Google's default credentials and renews their tokens."""

from __future__ import annotations

import json
import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

from obstore.store import GCSStore

from damacy.agent import BackendUnavailable
from damacy.agent.uris import split_url, with_scheme
from damacy.plugins.objects.backend import ObjectStore
from damacy.plugins.objects.connector import Access, Connector, address_under, variable
from damacy.plugins.objects.options import BucketOptions

_log = logging.getLogger("damacy")

_SERVICE_ACCOUNT_VARIABLES = (
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
)
_CREDENTIAL_VARIABLES = (
    *_SERVICE_ACCOUNT_VARIABLES,
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GCE_METADATA_HOST",
)
_GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"
_SUPPORTED_LOGINS = "service_account", "authorized_user"
_PROJECT_VARIABLES = "GOOGLE_CLOUD_QUOTA_PROJECT", "GOOGLE_CLOUD_PROJECT"


class Gcs(ObjectStore):
    name = "GCS"

    def connector(self, url: str, options: BucketOptions) -> Connector:
        return _GcsConnector(url, options)


class _GcsConnector(Connector):
    has_s3_listings = True
    fix_for_denial = (
        "check GOOGLE_APPLICATION_CREDENTIALS, or set anonymous=True in storage_options for a"
        " public bucket. One that bills its readers needs requester_pays=True and"
        " GOOGLE_CLOUD_PROJECT. Without the right to list the bucket (storage.objects.list), an"
        " absent chunk is refused too"
    )

    def __init__(self, url: str, options: BucketOptions) -> None:
        super().__init__(url, options)
        self._anonymous = bool(options.anonymous)
        if options.anonymous is None and not (options.service_account or _has_credentials()):
            _log.info("there are no Google credentials, so %s is read anonymously", url)
            self._anonymous = True

    def access(self) -> Access:
        config: dict[str, object] = {"skip_signature": self._anonymous}
        if self.options.service_account:
            config["service_account"] = self.options.service_account
        server = "https://storage.googleapis.com"
        if emulator := variable("STORAGE_EMULATOR_HOST"):
            server = with_scheme(emulator, "http").rstrip("/")
            config["base_url"] = server
        name = split_url(self.url).authority
        access = Access(GCSStore, name, config, ca_bundle=self.options.ca_bundle)
        if self._anonymous:
            address = partial(address_under, f"{server}/{quote(name, safe='')}")
            # Given no credential, obstore reads the default ones, and fails on kinds that it lacks.
            return replace(access, credential={"token": ""}, address=address)
        if not self.options.service_account and _default_login_is_unsupported():
            raise BackendUnavailable(
                f"cannot open {self.url}: the default Google credentials are federated or"
                " impersonated, and obstore cannot sign in with those; give service_account in"
                " storage_options, or anonymous=True for a public bucket"
            )
        if self.options.requester_pays and (project := variable(*_PROJECT_VARIABLES)):
            return replace(access, headers={"x-goog-user-project": project})
        return access


def _default_login_is_unsupported() -> bool:
    if variable(*_SERVICE_ACCOUNT_VARIABLES):
        return False
    path = variable("GOOGLE_APPLICATION_CREDENTIALS") or os.path.expanduser(_GCLOUD_LOGIN)
    try:
        return json.loads(Path(path).read_bytes())["type"] not in _SUPPORTED_LOGINS
    except (OSError, ValueError, LookupError, TypeError):  # obstore says what is wrong with it
        return False


def _has_credentials() -> bool:
    if variable(*_CREDENTIAL_VARIABLES) or os.path.exists(os.path.expanduser(_GCLOUD_LOGIN)):
        return True
    try:  # on Google's own machines, the metadata server has them
        return Path("/sys/class/dmi/id/product_name").read_text().startswith("Google")
    except OSError:
        return False
