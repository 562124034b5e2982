"""s3://, through NIXL's OBJ backend where that loads, and else through obstore.

Credentials are found once, here, and given to both, so that the two always read as the same user.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from obstore.store import S3Store

from damacy.agent import BackendUnavailable
from damacy.agent.uris import scheme_of, split_url, with_scheme
from damacy.plugins.objects.backend import ObjectStore
from damacy.plugins.objects.connector import (
    Access,
    Connector,
    NixlAccess,
    address_under,
    system_ca_bundle,
    variable,
)
from damacy.plugins.objects.faults import RequestFault
from damacy.plugins.objects.options import BucketOptions
from damacy.plugins.objects.urllib3_store import Urllib3Store

_log = logging.getLogger("damacy")

_ENDPOINT_VARIABLES = (
    "AWS_ENDPOINT_OVERRIDE",
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT",
)
_AWS_SERVER = re.compile(
    r"https://[a-z0-9.-]+\.amazonaws\.com(\.cn)?"
)  # which redirects to its own
_HOST_LABEL = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_SHORTEST_BUCKET_NAME = 3  # on AWS
_MAX_REPLY_BYTES = 1 << 16
_PAYER = {"x-amz-request-payer": "requester"}
_OBJ_ENVIRONMENT = {
    # OBJ's own retries do not rewind the buffer, and so deliver shifted bytes as a success.
    "AWS_RETRY_MODE": "standard",
    "AWS_MAX_ATTEMPTS": "1",
    "AWS_EC2_METADATA_DISABLED": "true",  # it is given keys and a region, and would still ask
}


class S3(ObjectStore):
    name = "S3"

    def connector(self, url: str, options: BucketOptions) -> Connector:
        return _S3Connector(url, options)


class _AccessKeys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None


class _S3Connector(Connector):
    has_s3_listings = True
    fix_for_denial = (
        "check the AWS credentials, or set anonymous=True in storage_options for a public bucket,"
        " requester_pays=True for one that bills its readers, or addressing_style='virtual' for a"
        " server that demands it. Without the right to list the bucket (s3:ListBucket), an absent"
        " chunk is refused just as a forbidden one is: grant that right, or write every chunk"
    )

    def __init__(self, url: str, options: BucketOptions) -> None:
        super().__init__(url, options)
        self._bucket = split_url(url).authority
        self._session: Any = None
        self._keyless = False
        self._latest: Access | None = None
        self._found_region: str | None = None

    def access(self) -> Access:
        self._latest = self._find_access()
        return self._latest

    def reconsider(self, wrong_region: bool) -> None:
        if wrong_region:
            self._found_region = self._ask_for_region() or self._found_region
        else:  # a new session reads the files again, which another program may have renewed
            self._session, self._keyless = None, False

    def _find_access(self) -> Access:
        options, profile = self.options, self._profile()
        endpoint = (
            options.endpoint_url or variable(*_ENDPOINT_VARIABLES) or profile.get("endpoint_url")
        )
        if endpoint:
            endpoint = with_scheme(endpoint, "https").rstrip("/")
        region = (
            self._found_region
            or options.region
            or variable("AWS_REGION", "AWS_DEFAULT_REGION")
            or profile.get("region", "us-east-1")
        )
        ca_bundle = options.ca_bundle or variable("AWS_CA_BUNDLE") or profile.get("ca_bundle")
        keys = self._keys()
        pays = options.requester_pays
        if pays is None:
            pays = (variable("AWS_REQUEST_PAYER") or "").lower() in ("requester", "true")
        server = endpoint or f"https://s3.{region}.amazonaws.com{'.cn' * region.startswith('cn-')}"
        style = options.addressing_style or (profile.get("s3") or {}).get("addressing_style")
        wants_host = style == "virtual" or (style == "auto" and not endpoint)
        host_url = _virtual_host_url(server, self._bucket) if wants_host else None
        config = {
            "region": region,
            "skip_signature": not keys,
            "request_payer": pays,
            "virtual_hosted_style_request": bool(host_url),
            "endpoint": host_url or server,
            "aws_endpoint_url_s3": host_url or server,
        }
        url = host_url or f"{server}/{quote(self._bucket, safe='')}"
        address = partial(_address, url, _PAYER if pays else {}, keys, region)
        access = Access(S3Store, self._bucket, config, ca_bundle=ca_bundle, address=address)
        if not keys:
            return replace(access, nixl="NIXL's OBJ backend cannot read anonymously")
        credential = dict(zip(("access_key_id", "secret_access_key", "token"), keys, strict=True))
        may_leak_token = bool(keys.token) and not _AWS_SERVER.fullmatch(server)
        access = replace(access, credential=credential, may_leak_token=may_leak_token)
        if pays:
            return replace(access, nixl="NIXL's OBJ backend cannot say that the requester pays")
        if host_url and (len(self._bucket) < _SHORTEST_BUCKET_NAME):
            return replace(access, nixl="NIXL's OBJ backend puts so short a name in the path")

        parameters = {
            "bucket": self._bucket,
            "region": region,
            "access_key": keys.access_key,
            "secret_key": keys.secret_key,
            "session_token": keys.token,
            "endpoint_override": endpoint,
            "scheme": endpoint and scheme_of(endpoint),
            "use_virtual_addressing": "true" if host_url else "false",
            "ca_bundle": ca_bundle or system_ca_bundle(),
            "resp_checksum": "required",  # a whole object's checksum does not fit a range of it
        }
        environment = _OBJ_ENVIRONMENT | ({"AWS_ENDPOINT_OVERRIDE": endpoint} if endpoint else {})
        nixl = NixlAccess("OBJ", {k: v for k, v in parameters.items() if v}, environment)
        return replace(access, nixl=nixl)

    def _keys(self) -> _AccessKeys | None:
        options = self.options
        if options.anonymous or self._keyless:
            return None
        if options.access_key_id and options.secret_access_key:
            return _AccessKeys(
                options.access_key_id, options.secret_access_key, options.session_token
            )
        key, secret = variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY")
        if key and secret and not options.profile:
            return _AccessKeys(key, secret, variable("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"))
        with self._botocore() as session:
            if credentials := session.get_credentials():
                return _AccessKeys(*credentials.get_frozen_credentials()[:3])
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
        """S3 names it in a header, which obstore does not show; others only in the refusal."""
        assert self._latest and self._latest.address
        store = Urllib3Store(self._latest.address, self._latest.ca_bundle, self.options)
        try:
            if not (region := store.header("", "x-amz-bucket-region")):
                store.query({"list-type": "2", "max-keys": "1"}, _MAX_REPLY_BYTES)
        except RequestFault as fault:
            region = fault.region
        return region if re.fullmatch(r"[a-z0-9-]+", region) else None


def _virtual_host_url(server: str, bucket: str) -> str | None:
    """None where no host's name can hold the bucket's. AWS's own clients then use a path too."""
    parts = urlsplit(server)
    # No certificate covers a name with more dots.
    name = _HOST_LABEL if parts.scheme == "https" else rf"{_HOST_LABEL}(\.{_HOST_LABEL})*"
    has_ip_address = re.fullmatch(r"[\d.]+|.*:.*", parts.hostname or "")
    if has_ip_address or len(bucket) > 63 or not re.fullmatch(name, bucket):
        return None
    return parts._replace(netloc=f"{bucket}.{parts.netloc}").geturl()


def _address(
    bucket_url: str,
    headers: Mapping[str, str],
    keys: _AccessKeys | None,
    region: str,
    method: str,
    key: str,
    query: str,
) -> tuple[str, Mapping[str, str]]:
    url, _ = address_under(bucket_url, method, key, query)
    if not keys:
        return url, headers
    from botocore import auth, awsrequest, credentials  # slow to import, and seldom needed

    request = awsrequest.AWSRequest(method, url, dict(headers))
    auth.S3SigV4Auth(credentials.Credentials(*keys), "s3", region).add_auth(request)
    return url, dict(request.headers)
