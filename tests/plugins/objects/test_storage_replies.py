"""Replies that web servers, CDNs and clouds document: encodings, redirects, waits and denials."""

import base64
import gzip
import itertools
import math
import sys
import threading
import time
import zlib
from email.utils import formatdate
from urllib.parse import parse_qsl, urlsplit

import cramjam
import numpy as np
import pytest
from format_helpers import LITTLE, assert_same_bits
from loopback_http import RangeServer, Reply, refusal
from pipeline_helpers import CPU, check_crops, store, volume, write

import damacy
from damacy.agent import Agent, AgentClosed, Settings, TransferError
from damacy.agent.errors import AccessDenied, BlobChanged, StoreDown
from damacy.plugins import select_backend
from damacy.plugins.objects import urllib3_store

KEYS = {"access_key_id": "dummy", "secret_access_key": "dummy"}
CHUNKED = {"transfer-encoding": "chunked"}
WHOLE = [[(0, 32), (0, 48)]]


@pytest.fixture
def server(tmp_path):
    with RangeServer(tmp_path) as server:
        server.values = write(tmp_path / "bucket/array", volume(), (16, 16), (LITTLE,))
        store(tmp_path, {"bucket/blob": bytes(range(100))})
        yield server


@pytest.fixture(params=["http", "s3", "gs", "az"])
def bucket(request, server, monkeypatch):
    """The URL of the server's bucket, and the options for it."""
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    azure = {"account_url": server.url, "account_name": "a", "sas_token": "a=b", "nixl": False}
    return {
        "http": (f"{server.url}/bucket", {}),
        "s3": ("s3://bucket", {"endpoint_url": server.url, "nixl": False, **KEYS}),
        "gs": ("gs://bucket", {"anonymous": True}),
        "az": ("az://bucket", azure),
    }[request.param]


def agent_with(options, **more):
    return Agent(select_backend, Settings(storage_options=options | more))


def whole_file(server, request):
    return server.usual_reply(request._replace(path=request.path.partition("?")[0], headers={}))


@pytest.fixture(autouse=True)
def ignore_tokens(server):
    """The server takes any query for a listing, which it refuses."""
    usual = server.usual_reply
    server.usual_reply = lambda r: usual(r._replace(path=r.path.removesuffix("?a=b")))


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("deflate", lambda text: zlib.compress(text, wbits=-15)),
        ("br", lambda text: bytes(cramjam.brotli.compress(text))),
        ("zstd", lambda text: bytes(cramjam.zstd.compress(text))),
        ("GZIP, gzip", lambda text: gzip.compress(gzip.compress(text))),
        ("gzip", bytes),
        ("utf-8", bytes),
    ],
)
def test_metadata_stored_with_an_encoding_is_read(server, tmp_path, encoding, compress):
    document = tmp_path / "bucket/array/zarr.json"
    document.write_bytes(compress(document.read_bytes()))
    server.alter = lambda request, reply: (
        reply.headers.update({"content-encoding": encoding}) if "json" in request.path else None
    )
    options = {"endpoint_url": server.url, "anonymous": True}
    for root in f"{server.url}/bucket", "s3://bucket":
        check_crops(CPU, f"{root}/array", server.values, WHOLE, storage_options=options)


@pytest.mark.parametrize("framing", [{}, CHUNKED, {"connection": "close"}], ids=str)
def test_metadata_compressed_on_the_way_is_read(server, bucket, framing):
    def alter(request, reply):
        if "json" not in request.path or reply.status == 404:
            return None
        _, headers, body = whole_file(server, request)
        return Reply(200, headers | framing | {"content-encoding": "gzip"}, gzip.compress(body))

    server.alter, (root, options) = alter, bucket
    check_crops(CPU, f"{root}/array", server.values, WHOLE, storage_options=options)


@pytest.mark.parametrize("content", [b"\x1f\x8b damaged", gzip.compress(bytes(1001), mtime=0)])
def test_document_that_cannot_be_decoded_is_refused(server, content):
    server.alter = lambda request, reply: Reply(200, {"content-encoding": "gzip"}, content)
    with agent_with({}) as agent, pytest.raises(TransferError, match="damaged or holds over 1000"):
        agent.backend(server.url).fetch(f"{server.url}/zarr.json", slice(1000))


def test_brotli_without_its_package_says_what_to_install(server, monkeypatch):
    content = bytes(cramjam.brotli.compress(b"{}"))
    server.alter = lambda request, reply: Reply(200, {"content-encoding": "br"}, content)
    monkeypatch.setitem(sys.modules, "cramjam", None)
    with agent_with({}) as agent, pytest.raises(TransferError, match="pip install cramjam"):
        agent.backend(server.url).fetch(f"{server.url}/zarr.json", slice(1000))


def test_gzip_chunks_that_are_labelled_as_such_are_decoded_once(server, tmp_path):
    codecs = LITTLE, {"name": "gzip", "configuration": {"level": 1}}
    values = write(tmp_path / "gzip", volume(), (16, 16), codecs)
    server.alter = lambda request, reply: (
        reply.headers.update({"content-encoding": "gzip"}) if "/c/" in request.path else None
    )
    check_crops(CPU, f"{server.url}/gzip", values, WHOLE)
    chunk, uri = (tmp_path / "gzip/c/0/0").read_bytes(), f"{server.url}/gzip/c/0/0"
    with agent_with({}) as agent:
        assert agent.backend(uri).fetch(uri, slice(len(chunk)))[1] == chunk


def test_raw_chunks_that_were_compressed_on_upload_give_no_voxels(server, tmp_path):
    for path in tmp_path.glob("bucket/array/c/*/*"):
        path.write_bytes(gzip.compress(path.read_bytes(), 0))
    server.alter = lambda request, reply: (
        reply.headers.update({"content-encoding": "gzip"}) if "/c/" in request.path else None
    )
    with pytest.raises(damacy.DecodeError):
        check_crops(CPU, f"{server.url}/bucket/array", server.values, [[(0, 2), (0, 2)]])


@pytest.mark.parametrize("has_ranges", [True, False])
def test_replies_without_a_length_are_read(server, bucket, has_ranges):
    def alter(request, reply):
        reply = reply if has_ranges or reply.status > 206 else whole_file(server, request)
        return reply._replace(headers=reply.headers | CHUNKED)

    server.alter, (root, options) = alter, bucket
    check_crops(CPU, f"{root}/array", server.values, WHOLE, storage_options=options)


@pytest.mark.parametrize("name", ["etag", "last-modified"])
def test_replaced_object_is_noticed_through_urllib3(server, name):
    version = {"etag": '"1"', "last-modified": formatdate(1e9, usegmt=True)}[name]

    def alter(request, reply):
        headers = {k: v for k, v in reply.headers.items() if k == "content-range"}
        return reply._replace(headers=headers | {name: version})

    server.alter = alter
    with agent_with({server.url: {"headers": {"X-Key": "dummy"}}}) as agent:
        blob, region = agent.stat(f"{server.url}/bucket/blob"), agent.register(bytearray(9))
        same = agent.gather([blob], [(0, 1, 9, 0)], region)
        assert (same.failures(), same.doubted) == ({}, set())
        version = {"etag": '"2"', "last-modified": formatdate(1.1e9, usegmt=True)}[name]
        other = agent.gather([blob], [(0, 1, 9, 0)], region)
        noticed = [type(each) for each in other.failures().values()], other.doubted
    assert noticed == (([BlobChanged], set()) if name == "etag" else ([], {0}))


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("refs%2Fpr%2f1", "refs%2fpr%2f1"),
        ("a%2Bb+c", "a%2bb+c"),
        ("a b%20c", "a%20b%20c"),
        ("50%", "50%25"),
        ("%252F", "%252f"),
        ("caf%E9", "caf%e9"),
        ("café", "caf%c3%a9"),
    ],
)
def test_escapes_reach_the_server_as_typed(server, typed, sent):
    def alter(request, reply):
        _, folder, rest = request.path.lower().split("/", 2)
        return (
            server.usual_reply(request._replace(path=f"/bucket/{rest}")) if folder == sent else None
        )

    server.alter = alter
    check_crops(CPU, f"{server.url}/{typed}/array", server.values, WHOLE)


@pytest.mark.parametrize("name", ["x-api-key", "authorization"])
@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"], ids=["other host", "other port"])
def test_headers_follow_a_redirect_only_on_their_server(server, tmp_path, name, host):
    """Each server also redirects once to itself."""

    def redirect(request, reply):
        if request.path.startswith("/first"):
            return Reply(307, {"location": request.path.replace("/first", "/second")})
        target = request.path.replace("/second", f"http://{host}:{server.server_port}/third")
        return Reply(302, {"location": target})

    server.alter = lambda request, reply: (
        Reply(301, {"location": request.path[6:]}) if request.path.startswith("/third") else None
    )
    with RangeServer(tmp_path, redirect) as front:
        options = {front.url: {"headers": {name: "dummy"}}}
        uri = f"{front.url}/first/bucket/array"
        check_crops(CPU, uri, server.values, WHOLE, storage_options=options)
    assert {each.headers.get(name) for each in front.requests} == {"dummy"}
    assert {each.headers.get(name) for each in server.requests} == {None}


@pytest.mark.usefixtures("obj_plugin")
@pytest.mark.parametrize("nixl", [None, False])
@pytest.mark.parametrize("shards", [None, (32, 48)])
@pytest.mark.parametrize("redirected", ["/", "/c/"], ids=["all", "chunks"])
def test_session_token_does_not_follow_a_redirect(server, tmp_path, redirected, shards, nixl):
    def redirect(request, reply):
        elsewhere = Reply(307, {"location": server.url + request.path})
        return elsewhere if redirected in request.path else None

    values = write(tmp_path / "bucket/other", volume(), (8, 8), shards=shards)
    with RangeServer(tmp_path, redirect) as front:
        options = KEYS | {"endpoint_url": front.url, "session_token": "dummy", "nixl": nixl}
        check_crops(CPU, "s3://bucket/other", values, WHOLE, storage_options=options)
    assert {each.headers.get("x-amz-security-token") for each in front.requests} == {"dummy"}
    assert {each.headers.get("x-amz-security-token") for each in server.requests} == {None}


def test_both_clients_go_through_the_proxy(server, tmp_path, monkeypatch):
    def forward(request, reply):
        return server.usual_reply(request._replace(path=urlsplit(request.path).path))

    with RangeServer(tmp_path, forward) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:a%40b@"))
        check_crops(CPU, f"{server.url}/bucket/array", server.values, WHOLE)
        assert not server.requests
        logins = {each.headers["proxy-authorization"] for each in proxy.requests}
        assert logins == {f"Basic {base64.b64encode(b'me:a@b').decode()}"}
        proxy.requests.clear()
        monkeypatch.setenv("no_proxy", "127.0.0.0/8")
        check_crops(CPU, f"{server.url}/bucket/array", server.values, WHOLE)
        assert not proxy.requests


def test_endless_redirect_is_refused(server):
    server.alter = lambda request, reply: Reply(302, {"location": request.path})
    with agent_with({}, deadline_s=5) as agent:
        for ask in agent.stat, lambda uri: agent.backend(uri).fetch(uri, slice(9)):
            with pytest.raises(TransferError, match=r"redirects more than 10 times$"):
                ask(f"{server.url}/bucket/blob")


def throttle(server, status, retry_after):
    """Refuses requests for a second, and gives the list of those."""
    refused, until = [], []

    def alter(request, reply):
        until.append(time.monotonic() + 1)
        if time.monotonic() > until[0]:
            return None
        refused.append(request)
        return refusal(status, "SlowDown", retry_after)

    server.alter = alter
    return refused


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, {"retry-after": "1"}),
        (503, {"retry-after": formatdate(1, usegmt=True), "date": formatdate(0, usegmt=True)}),
        (502, {"retry-after": "1"}),
    ],
    ids=["seconds", "date", "gateway"],
)
def test_retry_after_holds_all_requests_back(server, bucket, status, headers):
    root, options = bucket
    with agent_with(options, max_requests=4) as agent:
        blob, region = agent.stat(f"{root}/blob"), agent.register(buffer := bytearray(100))
        refused = throttle(server, status, headers)
        agent.gather([blob], [(0, at, 5, at) for at in range(0, 100, 5)], region).wait()
    assert buffer == bytes(range(100))
    assert len(refused) <= 4 + 1  # those in flight, and one that learns the wait


def test_retry_after_holds_a_listing_back(server):
    with agent_with({"endpoint_url": server.url, "anonymous": True}) as agent:
        refused = throttle(server, 503, {"retry-after": "1"})
        uris = [f"s3://bucket/{name}" for name in ("blob", *"abcdefgh")]
        blob, *absent = agent.backend(uris[0]).stat(uris)
    assert blob.size == 100 and absent == [None] * 8
    assert len(refused) == 2  # obstore's, and the one that learns the wait


def test_wait_past_the_deadline_is_an_outage_at_once(server):
    server.alter = lambda request, reply: refusal(429, "SlowDown", {"retry-after": "3600"})
    with agent_with({}) as agent:
        with pytest.raises(StoreDown, match=r"asks to wait 3600 s.* raise deadline_s"):
            agent.stat(f"{server.url}/bucket/blob")
        server.alter = lambda request, reply: None
        assert agent.stat(f"{server.url}/bucket/blob").size == 100


def test_close_ends_a_wait(server):
    server.alter = lambda request, reply: refusal(429, "SlowDown", {"retry-after": "100"})
    agent = agent_with({})
    threading.Timer(0.3, agent.close).start()
    with pytest.raises(AgentClosed):
        agent.stat(f"{server.url}/bucket/blob")


@pytest.mark.parametrize(
    ("status", "code", "kind", "is_outage"),
    [
        (403, "AccessDenied", AccessDenied, False),
        (403, "InvalidAccessKeyId", AccessDenied, True),
        (400, "ExpiredToken", AccessDenied, True),
        (412, "PreconditionFailed", BlobChanged, False),
        (500, "InternalError", StoreDown, True),
        (418, "Other", TransferError, False),
    ],
)
def test_refusals_are_typed(server, bucket, status, code, kind, is_outage):
    root, options = bucket
    with agent_with(options, retries=0) as agent:
        blob, region = agent.stat(f"{root}/blob"), agent.register(bytearray(9))
        server.alter = lambda request, reply: refusal(status, code)
        (of_read,) = agent.gather([blob], [(0, 1, 9, 0)], region).failures().values()
        with pytest.raises(TransferError) as of_fetch:
            agent.backend(root).fetch(blob.uri, slice(9))
    for error in of_read, of_fetch.value:
        assert (type(error), error.is_outage) == (kind, is_outage)


def test_absent_chunk_of_a_bucket_that_may_not_be_listed_is_not_fill(server, tmp_path):
    server.alter = lambda request, reply: (
        refusal(403, "AccessDenied") if reply.status > 206 else None
    )
    options = {"endpoint_url": server.url, "anonymous": True}
    array = damacy.open("s3://bucket/array", storage_options=options)
    assert_same_bits(np.asarray(array.read()), server.values)
    (tmp_path / "bucket/array/c/1/1").unlink()
    with pytest.raises(damacy.StorageError, match=r"c/1/1: .*s3:ListBucket"):
        damacy.open("s3://bucket/array", storage_options=options).read()


def listing_of(folders, is_truncated):
    text = "".join(f"<CommonPrefixes><Prefix>{each}</Prefix></CommonPrefixes>" for each in folders)
    text += f"<IsTruncated>{str(is_truncated).lower()}</IsTruncated>"
    return Reply(200, {}, f"<ListBucketResult>{text}</ListBucketResult>".encode())


@pytest.mark.parametrize("bucket", ["s3", "gs"], indirect=True)
def test_listing_of_folders_that_is_cut_short_goes_on_or_is_an_error(server, bucket):
    names, (root, options) = ["a", "a0", "b c", "d", "é"], bucket

    def two_at_a_time(request, reply):
        after = dict(parse_qsl(urlsplit(request.path).query)).get("start-after", "")
        left = [f"g/{name}/" for name in names if f"g/{name}/zarr.json" > after]
        return listing_of(left[:2], len(left) > 2)

    with agent_with(options) as agent:
        server.alter = two_at_a_time
        assert agent.backend(root).children(f"{root}/g", 9) == names
        server.alter = lambda request, reply: listing_of(["g/a/"], True)
        with pytest.raises(TransferError, match="cuts its listing short"):
            agent.backend(root).children(f"{root}/g", 9)
        server.alter = lambda request, reply: Reply(200, {}, b"<html>Sign in</html>")
        with pytest.raises(TransferError, match="no listing"):
            agent.backend(root).children(f"{root}/g", 9)


@pytest.mark.parametrize("bucket", ["s3", "gs", "az"], indirect=True)
def test_endless_empty_pages_end_at_the_deadline(server, bucket, monkeypatch):
    # Each page has a deadline of its own, which a busy machine could miss first.
    pieces = urllib3_store._pieces
    monkeypatch.setattr(urllib3_store, "_pieces", lambda reply, _: pieces(reply, math.inf))
    (root, options), pages = bucket, itertools.count()

    def empty_page(request, reply):
        if "prefix=" not in request.path:
            return None
        if root.startswith("az"):
            text = f"<Blobs/><NextMarker>{next(pages)}</NextMarker>"
            return Reply(200, {}, f"<EnumerationResults>{text}</EnumerationResults>".encode())
        text = f"<NextContinuationToken>{next(pages)}</NextContinuationToken>"
        return Reply(200, {}, f"<ListBucketResult>{text}</ListBucketResult>".encode())

    server.alter = empty_page
    with agent_with(options, deadline_s=1) as agent:
        with pytest.raises(TransferError, match="listing does not end within deadline_s"):
            agent.backend(root).children(f"{root}/g", 9)
        before = next(pages)
        uris = [f"{root}/array/c/{y}/{x}" for y in range(3) for x in range(3)]
        sizes = [each and each.size for each in agent.backend(root).stat(uris)]
    assert sizes == [512] * 6 + [None] * 3
    assert next(pages) > before + 1
