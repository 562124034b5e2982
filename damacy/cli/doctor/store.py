"""Checks the credentials, and reads the URI as a pipeline would."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator

from damacy.agent import AgentError, Blob, Settings
from damacy.agent.uris import normalize, scheme_of
from damacy.cli.doctor.check import Case, Check, Severity, failure
from damacy.cli.terminal import shape_text
from damacy.cli.verify import chunks
from damacy.diagnostics.replay.secrets import without_secrets
from damacy.errors import DamacyError
from damacy.plugins import select_backend
from damacy.plugins.objects.options import StorageOptions
from damacy.store.connection import open_requests
from damacy.store.kinds.interface import Extent, changed
from damacy.store.lookup import read_array_node, read_root
from damacy.store.nodes import Node, node_uri
from damacy.store.requests import Requests
from damacy.store.walk import walk_listings

_VARIABLES = {  # that configure credentials, with a store to try them on; it is sent no request
    "s3://bucket": ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"),
    "az://container": (
        *("AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"),
        *("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_ACCOUNT_URL", "AZURE_STORAGE_ACCOUNT_NAME"),
    ),
    "gs://bucket": ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT"),
}
_MAX_FOLDERS = 256
_MAX_FILES = 16  # tried, for one that is not absent
_PROBE_BYTES = 4096


def credentials(case: Case) -> Iterator[Check]:
    from damacy.plugins.objects.backend import ObjectStore
    from damacy.plugins.objects.bucket_client import BucketClient

    settings = Settings(storage_options=case.storage_options)
    for uri in _stores(case):
        try:
            backend = select_backend(scheme_of(uri), settings)(settings)
        except AgentError:  # which the read of the URI reports
            continue
        if not isinstance(backend, ObjectStore):
            continue
        url, name = backend.split(uri)[0], f"{backend.name} credentials"
        try:
            connector = backend.connector(url, StorageOptions(case.storage_options).of(url))
            access = BucketClient(connector, threading.Event()).client().access
        except AgentError as error:
            yield failure(name, error, "see docs/storage.md")
            continue
        signs = access.secrets or not access.config.get("skip_signature", True)
        endpoint = without_secrets(access.config.get("endpoint", ""))
        detail = "found" if signs else "none, so reads are anonymous"
        yield Check(
            name, Severity.OK, f"{detail}; the endpoint is {endpoint}" if endpoint else detail
        )


def _stores(case: Case) -> list[str]:
    from damacy.plugins.objects.connector import variable

    if case.uri is None:
        named = [name for name in case.storage_options if "://" in name]
        return named + [url for url, names in _VARIABLES.items() if variable(*names)]
    try:
        return [normalize(case.uri)] if scheme_of(normalize(case.uri)) else []
    except AgentError:
        return []


def data(case: Case) -> Iterator[Check]:
    if case.uri is None:
        return
    try:
        with open_requests(case.storage_options) as requests:
            yield from _read(requests, _first_array(requests, node_uri(normalize(case.uri))))
    except (DamacyError, AgentError) as error:
        yield failure("data", error, "see docs/troubleshooting.md")


def _first_array(requests: Requests, root: str) -> Node:
    """That damacy can read: the coordinates of xarray, for one, are often strings or dates."""
    root, top = read_root(requests, root)
    if top and not top.is_group:
        return top
    refused = None
    for _, node in walk_listings(requests, root, _MAX_FOLDERS):
        if isinstance(node, Node) and not node.is_group:
            try:
                node.array()
                return node
            except DamacyError:
                refused = refused or node
    return refused or read_array_node(requests, root)  # either then says what is wrong


def _read(requests: Requests, node: Node) -> Iterator[Check]:
    array = chunks.array_of(node)
    metadata = array.metadata
    found = f"{shape_text(metadata.shape)} {metadata.dtype}, {metadata.encoding.description}"
    yield Check("metadata", Severity.OK, f"{node.uri}: {found}")
    files = range(min(math.prod(array.file_grid), _MAX_FILES))
    seen: list[Blob] = []
    for tally in chunks.check(requests, array, [(number, [0]) for number in files]):
        seen += [blob for blob in tally.files if blob.size]
        if tally.faults:
            yield failure("data", tally.faults[0], "`damacy verify` checks all of the array")
            return
        if tally.sound:
            break
    if not seen:
        detail = f"its first {len(files)} files are absent, and read as the fill value"
        yield Check("data", Severity.WARNING, detail, "`damacy verify` checks all of the array")
        return
    (extent,) = requests.locate([seen[0].uri])
    if not isinstance(extent, Extent):
        raise extent or changed(seen[0].uri)
    agent, length = requests.agent, min(extent.length, _PROBE_BYTES)
    region = agent.register(bytearray(length))
    transfer = agent.gather([extent.blob], [(0, extent.offset, length, 0)], region)
    transfer.wait()
    yield Check("data", Severity.OK, f"chunks are read by {', '.join(transfer.bytes_by_backend)}")
