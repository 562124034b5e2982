"""s3://, through NIXL's OBJ backend where that loads, and else through obstore.

Credentials are found once, here, and given to both, so that the two always read as the same user.
"""

from __future__ import annotations

import contextlib
import http.client
import logging
import os
import re
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

from obstore.store import S3Store

from damacy.agent import BackendUnavailable
from damacy.plugins.objects.backend import ObjectStore
from damacy.plugins.objects.connector import Access, Connector, NixlAccess, variable
from damacy.plugins.options import Options

_log = logging.getLogger("damacy")

_ENDPOINT_VARIABLES = (
    "AWS_ENDPOINT_OVERRIDE",
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT",
)
_CA_BUNDLES = "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"
_OBJ_ENVIRONMENT = {
    # OBJ's own retries do not rewind the buffer, and so deliver shifted bytes as a success.
    "AWS_RETRY_MODE": "standard",
    "AWS_MAX_ATTEMPTS": "1",
    "AWS_EC2_METADATA_DISABLED": "true",  # it is given keys and a region, and would still ask
}


class S3(ObjectStore):
    name = "S3"

    def connector(self, url: str, options: Options) -> Connector:
        return _S3Connector(url, options)


class _Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None


class _S3Connector(Connector):
    fix_for_denial = (
        "check the AWS credentials, or set anonymous=True in storage_options for a public bucket."
        " Without the right s3:ListBucket, an absent chunk is refused too"
    )

    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        self._bucket = url.partition("://")[2]
        self._session: Any = None
        self._keyless = False
        self._endpoint: str | None = None
        self._found_region: str | None = None

    def access(self) -> Access:
        options, profile = self.options, self._profile()
        endpoint = (
            options.endpoint_url or variable(*_ENDPOINT_VARIABLES) or profile.get("endpoint_url")
        )
        if endpoint:
            endpoint = (endpoint if "://" in endpoint else f"https://{endpoint}").rstrip("/")
        self._endpoint = endpoint
        region = (
            self._found_region
            or options.region
            or variable("AWS_REGION", "AWS_DEFAULT_REGION")
            or profile.get("region", "us-east-1")
        )
        ca_bundle = options.ca_bundle or variable("AWS_CA_BUNDLE") or profile.get("ca_bundle")
        keys = self._keys()
        config = {
            "region": region,
            "skip_signature": not keys,
            "virtual_hosted_style_request": False,
        }
        if endpoint:
            config |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
        if not keys:
            why_not = "NIXL's OBJ backend cannot read anonymously"
            return Access(S3Store, self._bucket, config, ca_bundle=ca_bundle, nixl=why_not)

        parameters = {
            "bucket": self._bucket,
            "region": region,
            "access_key": keys.access_key,
            "secret_key": keys.secret_key,
            "session_token": keys.token,
            "endpoint_override": endpoint,
            "scheme": endpoint and endpoint.partition("://")[0].lower(),
            "ca_bundle": ca_bundle or _system_ca_bundle(),
            "resp_checksum": "required",  # a whole object's checksum does not fit a range of it
        }
        environment = _OBJ_ENVIRONMENT | ({"AWS_ENDPOINT_OVERRIDE": endpoint} if endpoint else {})
        nixl = NixlAccess("OBJ", {k: v for k, v in parameters.items() if v}, environment)
        credential = dict(zip(("access_key_id", "secret_access_key", "token"), keys, strict=True))
        return Access(S3Store, self._bucket, config, credential, ca_bundle=ca_bundle, nixl=nixl)

    def reconsider(self, wrong_region: bool) -> None:
        if wrong_region:
            self._found_region = self._ask_for_region() or self._found_region
        else:  # a new session reads the files again, which another program may have renewed
            self._session, self._keyless = None, False

    def _keys(self) -> _Keys | None:
        options = self.options
        if options.anonymous or self._keyless:
            return None
        if options.access_key_id and options.secret_access_key:
            return _Keys(options.access_key_id, options.secret_access_key, options.session_token)
        key, secret = variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY")
        if key and secret and not options.profile:
            return _Keys(key, secret, variable("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"))
        with self._botocore() as session:
            if credentials := session.get_credentials():
                return _Keys(*credentials.get_frozen_credentials()[:3])
        if options.anonymous is False:
            raise BackendUnavailable(
                f"there are no AWS credentials for {self.url}; set AWS_PROFILE, or"
                " AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        _log.info("there are no AWS credentials, so %s is read anonymously", self.url)
        self._keyless = True
        return None

    def _profile(self) -> dict[str, Any]:
        file = os.path.expanduser(variable("AWS_CONFIG_FILE") or "~/.aws/config")
        if not (self.options.profile or os.path.exists(file)):
            return {}
        with self._botocore() as session:
            profile = session.get_scoped_config()
            services = session.full_config.get("services", {}).get(profile.get("services"), {})
            return {**profile, **services.get("s3", {})}

    @contextlib.contextmanager
    def _botocore(self) -> Iterator[Any]:
        """It knows profiles, SSO, roles and instance metadata, and renews their tokens."""
        try:
            if self._session is None:
                import botocore.session

                self._session = botocore.session.Session(profile=self.options.profile)
            yield self._session
        except Exception as error:
            # The other messages may quote what a file or a credential process holds.
            safe = re.search(
                "ProfileNotFound|ModuleNotFound|Partial|SSO|Token", type(error).__name__
            )
            problem = error if safe else type(error).__name__
            raise BackendUnavailable(
                f"cannot get AWS credentials for {self.url}: {problem};"
                " check them with `aws sts get-caller-identity`"
            ) from None

    def _ask_for_region(self) -> str | None:
        """S3 names it in a header of any reply, which obstore does not show."""
        url = f"{self._endpoint or 'https://s3.amazonaws.com'}/{quote(self._bucket, safe='')}"
        request = urllib.request.Request(url, method="HEAD")
        try:
            reply = urllib.request.urlopen(request, timeout=self.options.stall_timeout_s)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        except (OSError, http.client.HTTPException):
            return None
        with reply:
            region: str = reply.headers.get("x-amz-bucket-region", "")
        return region if re.fullmatch(r"[a-z0-9-]+", region) else None


def _system_ca_bundle() -> str | None:
    """NIXL's curl looks only where the system that built it keeps them."""
    candidates = ssl.get_default_verify_paths().cafile, *_CA_BUNDLES
    return next((path for path in candidates if path and os.path.isfile(path)), None)
