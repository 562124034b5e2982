"""gs://, through obstore, which finds Google's default credentials and renews their tokens."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from obstore.store import GCSStore

from damacy.plugins.objects.backend import ObjectStore
from damacy.plugins.objects.connector import Access, Connector, variable
from damacy.plugins.options import Options

_log = logging.getLogger("damacy")

_CREDENTIAL_VARIABLES = (
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GCE_METADATA_HOST",
)


class Gcs(ObjectStore):
    name = "GCS"

    def connector(self, url: str, options: Options) -> Connector:
        return _GcsConnector(url, options)


class _GcsConnector(Connector):
    fix_for_denial = (
        "check GOOGLE_APPLICATION_CREDENTIALS, or set anonymous=True in storage_options for a"
        " public bucket"
    )

    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        self._anonymous = bool(options.anonymous)
        if options.anonymous is None and not (options.service_account or _has_credentials()):
            _log.info("there are no Google credentials, so %s is read anonymously", url)
            self._anonymous = True

    def access(self) -> Access:
        config: dict[str, object] = {"skip_signature": self._anonymous}
        if self.options.service_account:
            config["service_account"] = self.options.service_account
        if emulator := variable("STORAGE_EMULATOR_HOST"):
            config["base_url"] = (emulator if "://" in emulator else f"http://{emulator}").rstrip(
                "/"
            )
        name = self.url.partition("://")[2]
        return Access(GCSStore, name, config, ca_bundle=self.options.ca_bundle)


def _has_credentials() -> bool:
    login = os.path.expanduser("~/.config/gcloud/application_default_credentials.json")
    if variable(*_CREDENTIAL_VARIABLES) or os.path.exists(login):
        return True
    try:  # on Google's own machines, the metadata server has them
        return Path("/sys/class/dmi/id/product_name").read_text().startswith("Google")
    except OSError:
        return False
