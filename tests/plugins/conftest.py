import contextlib
import ctypes
import os

import pytest
from loopback_http import FaultProxy
from pipeline_helpers import unavailable
from stores import CUOBJ_LIBRARY, Folder, Objects, azure_store, azurite, connection_string

from damacy.agent.nixl.library import NixlError
from damacy.plugins.objects.connector import NixlAccess
from damacy.plugins.objects.nixl_client import NixlObjectClient

REMOTE = "s3-nixl", "s3-obstore", "azure", "http", "gcs"


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch, tmp_path_factory):
    """No test may find the user's credentials, or ask a metadata service for some."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "GCE_")) or name.lower().endswith(
            "_proxy"
        ):
            monkeypatch.delenv(name)
    nowhere = str(tmp_path_factory.getbasetemp() / "absent")
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "AZURE_CONFIG_DIR":
        monkeypatch.setenv(name, nowhere)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="session")
def azure_port(tmp_path_factory):
    with azurite(tmp_path_factory.mktemp("azure")) as port:
        yield port


@pytest.fixture(scope="session")
def obj_plugin():
    with contextlib.suppress(OSError):
        ctypes.CDLL(CUOBJ_LIBRARY)
    parameters = dict.fromkeys(["bucket", "access_key", "secret_key", "region"], "unused")
    parameters["endpoint_override"] = "http://127.0.0.1:1"
    try:
        NixlObjectClient(
            NixlAccess("OBJ", parameters, {"AWS_EC2_METADATA_DISABLED": "true"}), 1
        ).close()
    except NixlError:
        unavailable("NIXL's OBJ plugin needs libcuobjclient; run: make servers")


@pytest.fixture
def open_store(request, tmp_path, monkeypatch):
    """`open_store(kind)` gives an empty place of that kind."""

    def proxy_for(port, writer, bucket, tls):
        def whole_object(path):
            return bytes(writer.get(path.partition(f"/{bucket}/")[2]).bytes())

        return stack.enter_context(FaultProxy(port, whole_object, tls))

    def open_store(kind, bucket=None, tls=None):
        if kind == "gds":
            request.getfixturevalue("udev_record")
        if kind in ("posix", "gds"):
            return Folder(tmp_path / kind, gds=kind == "gds")
        bucket = bucket or ("public" if kind in ("http", "gcs") else "data")
        if kind == "azure":
            port = request.getfixturevalue("azure_port")
            writer = azure_store(port, bucket)
            proxy = proxy_for(port, writer, bucket, tls)
            options = {"connection_string": connection_string(proxy.url), "nixl": True}
            return Objects(f"az://{bucket}", writer, proxy, "AZURE_BLOB", options)

        server = request.getfixturevalue("s3_server")
        writer = server.store(bucket)
        proxy = proxy_for(server.port, writer, bucket, tls)
        if kind == "http":  # on a web server, a file that was just written has a weak version
            proxy.reply_headers = {"last-modified": "Wed, 01 Jan 2020 00:00:00 GMT"}
            return Objects(f"{proxy.url}/{bucket}", writer, proxy, "obstore", {})
        if kind == "gcs":  # its XML API reads as S3's does
            monkeypatch.setenv("STORAGE_EMULATOR_HOST", proxy.url)
            return Objects(f"gs://{bucket}", writer, proxy, "obstore", {"anonymous": True})
        if nixl := kind == "s3-nixl":
            request.getfixturevalue("obj_plugin")
        options = {
            "endpoint_url": proxy.url,
            "access_key_id": server.access_key,
            "secret_access_key": server.secret_key,
            "nixl": nixl,
        }
        return Objects(f"s3://{bucket}", writer, proxy, "OBJ" if nixl else "obstore", options)

    with contextlib.ExitStack() as stack:
        yield open_store


@pytest.fixture(params=["posix", pytest.param("gds", marks=pytest.mark.gpu), *REMOTE])
def place(request, open_store):
    return open_store(request.param)


@pytest.fixture(params=REMOTE[:-1])
def remote(request, open_store):
    """One of each way in which requests are made and retried."""
    return open_store(request.param)
