"""Where a request goes, and who pays for it: regions, virtual hosts, accounts and projects."""

import json
from urllib.parse import urlsplit

import numpy as np
import pytest
from loopback_http import RangeServer, Reply, refusal
from pipeline_helpers import store
from stores import ACCOUNT, ACCOUNT_KEY

from damacy.agent import Agent, BackendUnavailable, Settings, TransferError
from damacy.plugins import select_backend
from damacy.plugins.objects.azure import AzureConnector
from damacy.plugins.objects.options import StorageOptions
from damacy.plugins.objects.s3 import _S3Connector

CONTENT = np.random.default_rng(0).bytes(4000)
KEYS = {"access_key_id": "dummy", "secret_access_key": "dummy"}


def read(uri, **options):
    """Reads the blob in eight parts, and names who moved them."""
    with Agent(select_backend, Settings(storage_options=options)) as agent:
        ranges = [(at, 500, at) for at in range(0, 4000, 500)]
        transfer = agent.read(uri, ranges, agent.register(buffer := bytearray(4000)))
        transfer.wait()
    assert buffer == CONTENT
    return set(transfer.bytes_by_backend)


@pytest.fixture
def server(tmp_path):
    store(tmp_path, {"bucket/blob": CONTENT})
    with RangeServer(tmp_path) as server:
        yield server


@pytest.mark.parametrize(
    "code", ["IllegalLocationConstraintException", "AuthorizationHeaderMalformed"]
)
def test_region_is_found_after_a_400(server, code):
    def alter(request, reply):
        if "/ap-east-1/" not in request.headers["authorization"]:
            return refusal(400, code, {"x-amz-bucket-region": "ap-east-1"})
        return None

    server.alter = alter
    read("s3://bucket/blob", endpoint_url=server.url, region="eu-west-1", **KEYS)


@pytest.mark.parametrize(
    "said",
    [
        "AuthorizationHeaderMalformed</Code><Region>ap-east-1</Region>",
        "IllegalLocationConstraintException</Code><Message>The ap-east-1 location constraint is"
        " incompatible for the region specific endpoint this request was sent to.</Message>",
    ],
)
def test_region_is_found_in_the_text_of_a_refusal(server, said):
    def alter(request, reply):
        if "/ap-east-1/" not in request.headers["authorization"]:
            return Reply(400, {}, f"<Error><Code>{said}</Error>".encode())
        return None

    server.alter = alter
    read("s3://bucket/blob", endpoint_url=server.url, region="eu-west-1", **KEYS)


def test_requester_pays_only_when_told_to(server):
    def alter(request, reply):
        is_signed = "x-amz-request-payer" in request.headers["authorization"]
        pays = is_signed and request.headers["x-amz-request-payer"] == "requester"
        return None if pays else refusal(403, "AccessDenied")

    server.alter, options = alter, {"endpoint_url": server.url, **KEYS}
    assert read("s3://bucket/blob", requester_pays=True, **options) == {"obstore"}
    with pytest.raises(TransferError, match=r"403 .* requester_pays=True"):
        read("s3://bucket/blob", **options)
    with pytest.raises(BackendUnavailable, match="cannot say that the requester pays"):
        read("s3://bucket/blob", requester_pays=True, nixl=True, **options)


@pytest.mark.usefixtures("obj_plugin")
def test_both_clients_address_a_virtual_host(server, monkeypatch):
    """curl knows that names under localhost are loopback. obstore gets there through a proxy."""
    monkeypatch.setenv("HTTP_PROXY", server.url)
    server.alter = lambda request, reply: server.usual_reply(
        request._replace(path=f"/bucket{urlsplit(request.path).path}")
    )
    host = f"localhost:{server.server_port}"
    options = {"endpoint_url": f"http://{host}", "addressing_style": "virtual", **KEYS}
    assert "OBJ" in read("s3://bucket/blob", **options)
    assert {each.headers["host"] for each in server.requests} == {f"bucket.{host}"}


@pytest.mark.parametrize(
    ("bucket", "options", "url"),
    [
        ("data", {}, "https://s3.us-east-1.amazonaws.com/data"),
        ("data", {"addressing_style": "auto"}, "https://data.s3.us-east-1.amazonaws.com"),
        ("data", {"region": "cn-north-1"}, "https://s3.cn-north-1.amazonaws.com.cn/data"),
        ("a.b.c", {"addressing_style": "virtual"}, "https://s3.us-east-1.amazonaws.com/a.b.c"),
        ("data", {"addressing_style": "auto", "endpoint_url": "http://h"}, "http://h/data"),
        ("a.b", {"addressing_style": "virtual", "endpoint_url": "http://h"}, "http://a.b.h"),
        ("x#y", {"addressing_style": "virtual", "endpoint_url": "http://h"}, "http://h/x%23y"),
        (
            "data",
            {"addressing_style": "virtual", "endpoint_url": "http://[::1]"},
            "http://[::1]/data",
        ),
    ],
)
def test_url_of_a_bucket_follows_its_options(bucket, options, url):
    """No request is made."""
    options = StorageOptions({"anonymous": True, **options}).of("")
    access = _S3Connector(f"s3://{bucket}", options).access()
    assert access.address("GET", "a b", "")[0] == f"{url}/a%20b"


def test_azure_account_name_picks_the_host_and_keeps_other_keys_away(monkeypatch):
    """No request is made."""
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"AccountName=x;AccountKey={ACCOUNT_KEY}")
    general = {"account_name": "Mine", "account_key": ACCOUNT_KEY}
    options = StorageOptions(general | {"az://theirs": {"account_name": "other"}})
    mine, theirs = (
        AzureConnector(url, options.of(url)).access() for url in ("az://mine", "az://theirs")
    )
    assert mine.config["endpoint"] == "https://mine.blob.core.windows.net"
    assert mine.credential == {"access_key": ACCOUNT_KEY}
    assert theirs.config["endpoint"] == "https://other.blob.core.windows.net"
    assert theirs.credential is None
    with pytest.raises(ValueError, match="account_name must be"):
        StorageOptions({"account_name": "host.example/"})


def test_azure_account_name_alone_is_public_unless_there_is_a_login(monkeypatch):
    """No request is made."""

    def is_anonymous(**more):
        options = StorageOptions({"account_name": "open", **more}).of("")
        return AzureConnector("az://data", options).access().config["skip_signature"]

    assert is_anonymous()
    assert not is_anonymous(anonymous=False)
    monkeypatch.setenv("AZURE_CLIENT_ID", "dummy")
    assert not is_anonymous()


def test_azure_account_name_signs_requests(open_store):
    place = open_store("azure")
    account = {"account_name": ACCOUNT, "account_url": f"{place.proxy.url}/{ACCOUNT}"}
    assert "AZURE_BLOB" in read(place.put("blob", CONTENT), account_key=ACCOUNT_KEY, **account)


@pytest.mark.parametrize("kind", ["external_account", "impersonated_service_account"])
def test_google_login_that_obstore_lacks_is_refused_by_name(server, tmp_path, monkeypatch, kind):
    (tmp_path / "login").write_text(json.dumps({"type": kind}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login"))
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    read("gs://bucket/blob", anonymous=True)
    assert not any("authorization" in each.headers for each in server.requests)
    with pytest.raises(BackendUnavailable, match=r"federated or impersonated.*anonymous=True"):
        read("gs://bucket/blob")


def test_google_bills_the_project(server, tmp_path, monkeypatch, unused_google_key):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "lab")
    server.alter = lambda request, reply: (
        None
        if request.headers.get("x-goog-user-project") == "lab"
        else refusal(400, "UserProjectMissing")
    )
    read("gs://bucket/blob", requester_pays=True, service_account=unused_google_key)
    with pytest.raises(TransferError, match="needs requester_pays=True"):
        read("gs://bucket/blob", service_account=unused_google_key)


@pytest.fixture
def unused_google_key(tmp_path):
    """With `disable_oauth`, obstore asks no server for a token."""
    fields = dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
    (tmp_path / "key").write_text(json.dumps(fields | {"disable_oauth": True}))
    return tmp_path / "key"
