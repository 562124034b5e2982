"""Opens a repository with Icechunk's library, which gets our addresses and credentials."""

from __future__ import annotations

import datetime
import os
import re
import sys
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from damacy.agent import Agent, Settings
from damacy.agent.uris import scheme_of, split_url
from damacy.errors import InvalidArgument, NotFound, StorageError
from damacy.plugins import select_backend
from damacy.plugins.objects.backend import ObjectStore
from damacy.plugins.objects.connector import Access
from damacy.store.kinds.plain import PlainStore
from damacy.store.kinds.targets import allowed_targets, lies_under
from damacy.store.kinds.zarr_python.store import summary

_SNAPSHOT_ID = re.compile("[0-9A-Z]{20}")
_KEYS_LAST = datetime.timedelta(minutes=10)  # botocore renews them 15 minutes before their end

_importing = threading.Lock()


def open_session(files: PlainStore, repository: str, revision: str) -> Any:
    """A read-only session on a branch, a tag or a snapshot."""
    icechunk = _library(repository)
    storage = _storage(icechunk, files.agent, repository)
    try:
        config = icechunk.Repository.fetch_config(storage) or icechunk.RepositoryConfig.default()
        authorized = _authorize(icechunk, files, config)
        opened = icechunk.Repository.open(storage, config, authorized)
        snapshots = _snapshots_named(icechunk, opened, revision)
        if len(snapshots) == 1:
            return opened.readonly_session(snapshot_id=snapshots[0])
    except (icechunk.IcechunkError, ValueError, KeyError, OSError) as error:
        problem = f"Icechunk {icechunk.__version__} cannot open {repository}: {summary(error)}"
        if icechunk.__version__.startswith("1."):
            problem += "; one that Icechunk 2 wrote needs that, and Python 3.12"
        raise StorageError(problem) from None
    if snapshots:
        raise InvalidArgument(
            f"{revision!r} is both a branch and a tag of {repository}; open {repository}/@"
            f"{snapshots[0]} for the branch, or {repository}/@{snapshots[1]} for the tag"
        )
    if _SNAPSHOT_ID.fullmatch(revision):
        raise NotFound(
            f"the Icechunk repository {repository} has no snapshot {revision}; it may have expired"
        )
    raise NotFound(
        f"the Icechunk repository {repository} has no branch or tag {revision!r}; a slash in a"
        " name is written %2F"
    )


def _snapshots_named(icechunk: Any, opened: Any, revision: str) -> list[str]:
    """Two if a branch and a tag of that name differ."""
    if _SNAPSHOT_ID.fullmatch(revision):
        look_ups: list[Any] = [lambda name: opened.lookup_snapshot(name).id]
    else:
        look_ups = [opened.lookup_branch, opened.lookup_tag]
    found = []
    for look_up in look_ups:
        try:
            found.append(look_up(re.sub("%2[Ff]", "/", revision)))
        except icechunk.IcechunkError as error:
            if not re.search("not found|invalid ref name", str(error)):
                raise
    return list(dict.fromkeys(found))


def _library(repository: str) -> Any:
    with _importing:
        is_ours_alone = "icechunk" not in sys.modules and "ICECHUNK_LOG" not in os.environ
        try:
            import icechunk
        except ImportError:
            raise InvalidArgument(
                f"{repository} is an Icechunk repository, which needs its library:"
                " pip install 'damacy[icechunk]'"
            ) from None
        if is_ours_alone:  # else it warns each reader of a folder against concurrent commits
            icechunk.set_logs_filter("error")
        return icechunk


def _storage(icechunk: Any, agent: Agent, uri: str) -> Any:
    backend, scheme = agent.backend(uri), scheme_of(uri)
    if not scheme:
        return icechunk.local_filesystem_storage(uri)
    if not isinstance(backend, ObjectStore):
        raise InvalidArgument(f"Icechunk cannot read {uri}; name it by a path or in a bucket")
    access, prefix = backend.access(uri), backend.split(uri)[1]
    config, keys = access.config, access.credential or {}
    anonymous = bool(config.get("skip_signature"))
    if scheme in ("s3", "s3a"):
        signer = None if anonymous else _S3Keys(uri, agent.settings.storage_options)
        return icechunk.s3_storage(
            bucket=access.name,
            prefix=prefix,
            anonymous=anonymous or None,
            get_credentials=signer,
            **_s3_address(access),
        )
    if scheme in ("gs", "gcs"):
        return icechunk.gcs_storage(
            bucket=access.name,
            prefix=prefix,
            anonymous=anonymous or None,
            service_account_file=config.get("service_account"),
            config={"google_base_url": config["base_url"], "allow_http": "true"}
            if "base_url" in config
            else None,
        )
    if "account_name" in config:
        settings = {"azure_storage_endpoint": config["endpoint"], "allow_http": "true"}
        return icechunk.azure_storage(
            account=config["account_name"],
            container=access.name,
            prefix=prefix,
            access_key=keys.get("access_key"),
            sas_token=keys.get("sas_token"),
            config=settings | ({"azure_skip_signature": "true"} if anonymous else {}),
        )
    if not hasattr(icechunk, "http_storage"):
        raise InvalidArgument(f"to read {uri} from a web server, install Icechunk 2 on Python 3.12")
    headers = {"headers": dict(access.headers)} if access.headers else {}
    return icechunk.http_storage(uri, {"allow_http": "true"}, **headers)


def _s3_address(access: Access) -> dict[str, Any]:
    config = access.config
    is_virtual, endpoint = config["virtual_hosted_style_request"], config["endpoint"]
    return {
        "region": config["region"],
        "endpoint_url": endpoint.replace(f"://{access.name}.", "://") if is_virtual else endpoint,
        "allow_http": endpoint.startswith("http:"),
        "force_path_style": not is_virtual,
        **({"requester_pays": True} if config["request_payer"] else {}),
    }


class _S3Keys:
    """Gives Icechunk the keys of the moment. It pickles this."""

    def __init__(self, uri: str, options: Mapping[str, object]) -> None:
        self._uri, self._options = uri, options

    def __call__(self) -> Any:
        with Agent(select_backend, Settings(storage_options=self._options)) as agent:
            keys = _access(agent, self._uri).credential or {}
        return sys.modules["icechunk"].S3StaticCredentials(
            access_key_id=keys["access_key_id"],
            secret_access_key=keys["secret_access_key"],
            session_token=keys["token"],
            expires_after=datetime.datetime.now(datetime.UTC) + _KEYS_LAST,
        )


def _access(agent: Agent, uri: str) -> Access:
    backend = agent.backend(uri)
    assert isinstance(backend, ObjectStore)
    return backend.access(uri)


def _authorize(icechunk: Any, files: PlainStore, config: Any) -> dict[str, Any]:
    """The credentials of the containers that the user allows, as far as they are allowed.

    Their addresses are replaced with ours: the repository's might lead the credentials elsewhere.
    """
    allowed, authorized = allowed_targets(files), {}
    containers = dict(config.virtual_chunk_containers or {})
    for prefix, container in containers.items():
        place = target_uri(container.url_prefix).rstrip("/")
        inside = [each for each in allowed if lies_under(each, [place])]
        for uri in [place] if lies_under(place, allowed) else inside:
            if prefix != container.url_prefix:  # so that ours would not replace it
                raise ValueError(f"its container {prefix!r} is for {container.url_prefix!r}")
            if not (ours := _container(icechunk, files.agent, uri)):
                continue
            url = prefix if uri == place else f"{_url_of(uri)}/"
            name = getattr(containers.get(url), "name", None)  # which vcc:// locations use
            named = {"name": name} if name else {}
            config.set_virtual_chunk_container(
                icechunk.VirtualChunkContainer(url, ours[0], **named)
            )
            authorized[url] = ours[1]
    return dict(icechunk.containers_credentials(authorized))


def _container(icechunk: Any, agent: Agent, uri: str) -> tuple[Any, Any] | None:
    """Its store, and its credentials."""
    scheme = scheme_of(uri)
    if not scheme:
        consent = getattr(icechunk.credentials, "LocalFileSystemAccess", None)
        return icechunk.local_filesystem_store(uri), consent
    if scheme in ("http", "https"):
        consent = getattr(icechunk.credentials, "HttpAccess", None)
        return icechunk.http_store({"allow_http": "true"}), consent
    if scheme not in ("s3", "gs", "gcs"):
        return None
    access = _access(agent, uri)
    anonymous = bool(access.config["skip_signature"])
    if scheme != "s3":
        account = access.config.get("service_account")
        keys = icechunk.gcs_credentials(anonymous=anonymous or None, service_account_file=account)
        return icechunk.gcs_store(), keys
    signer = None if anonymous else _S3Keys(uri, agent.settings.storage_options)
    keys = icechunk.s3_credentials(anonymous=anonymous or None, get_credentials=signer)
    return icechunk.s3_store(s3_compatible=True, **_s3_address(access)), keys


def target_uri(url: str) -> str:
    """Icechunk escapes every location as a web address."""
    scheme, _, path = split_url(url)
    if scheme == "file":
        return unquote(f"/{path}")
    return url if scheme in ("http", "https") else unquote(url)


def _url_of(uri: str) -> str:
    if not (scheme := scheme_of(uri)):
        return f"file://{quote(uri)}"
    return uri if scheme in ("http", "https") else quote(uri, safe="/:")
