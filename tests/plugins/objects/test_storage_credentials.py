"""Credentials as each ecosystem gives them, and their renewal."""

import datetime
import json
import logging
import ssl
import subprocess
import sys
import traceback
from urllib.parse import urlencode

import numpy as np
import pytest
from stores import ACCOUNT, ACCOUNT_KEY, connection_string, program, sign

from damacy.agent import BackendUnavailable, Blob, TransferError
from damacy.agent.backend import NO_VERSION
from damacy.plugins.objects import bucket_client as session

CONTENT = np.random.default_rng(0).integers(0, 256, 4000, np.uint8)


def movers(place, agent, uri):
    """Reads the blob in eight parts, and names who moved them."""
    region, content = place.destination(agent, len(CONTENT))
    transfer = agent.read(uri, [(at, 500, at) for at in range(0, 4000, 500)], region)
    transfer.wait()
    assert (content() == CONTENT).all()
    return set(transfer.bytes_by_backend)


def read_with(place, uri, **options):
    place.options = {}
    with place.agent(**options) as agent:
        return movers(place, agent, uri)


def keys_file(path, key, secret, profile="default"):
    path.write_text(f"[{profile}]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n")
    return str(path)


@pytest.fixture
def s3(open_store):
    place = open_store("s3-nixl")
    place.blob = place.put("blob", CONTENT)
    place.public = open_store("s3-obstore", "public")
    return place


@pytest.mark.parametrize("name", ["URL", "URL_S3", "OVERRIDE"])
def test_aws_variables_give_credentials(s3, s3_server, monkeypatch, name):
    monkeypatch.setenv(f"AWS_ENDPOINT_{name}", f"{s3.proxy.url}/")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.secret_key)
    monkeypatch.setitem(sys.modules, "botocore.session", None)  # which these do not need
    assert "OBJ" in read_with(s3, s3.blob)
    # The variables that turn OBJ's retries off are gone again.
    assert b"AWS_MAX_ATTEMPTS" not in subprocess.check_output(["env"])


def test_options_win_over_variables(s3, open_store, monkeypatch):
    other = open_store("s3-nixl").proxy
    for name in "URL", "URL_S3", "OVERRIDE":
        monkeypatch.setenv(f"AWS_ENDPOINT_{name}", other.url)
    for name in "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN":
        monkeypatch.setenv(f"AWS_{name}", "wrong")
    assert "OBJ" in read_with(s3, s3.blob, **s3.options)
    assert not other.requests
    assert "wrong" not in str(s3.proxy.requests)


def test_aws_profile_gives_credentials_and_region(s3, s3_server, monkeypatch, tmp_path):
    keys = keys_file(tmp_path / "keys", s3_server.access_key, s3_server.secret_key, "lab")
    config = f"[profile lab]\nregion = eu-north-1\nendpoint_url = {s3.proxy.url}\n"
    (tmp_path / "config").write_text(config)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", keys)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert "OBJ" in read_with(s3, s3.blob, profile="lab")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert "OBJ" in read_with(s3, s3.blob)
    assert all("/eu-north-1/" in each.headers["authorization"] for each in s3.proxy.requests)
    with pytest.raises(BackendUnavailable, match=r"profile \(typo\) could not be found"):
        read_with(s3, s3.blob, profile="typo", endpoint_url=s3.proxy.url)


def test_token_is_renewed_before_it_expires(s3, s3_server, monkeypatch, tmp_path):
    def issue(token):
        soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)
        keys = {"AccessKeyId": s3_server.access_key, "SecretAccessKey": s3_server.secret_key}
        reply = keys | {"Version": 1, "SessionToken": token, "Expiration": soon.isoformat()}
        (tmp_path / "reply").write_text(json.dumps(reply))

    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/reply\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setattr(session, "_RENEWAL_PERIOD_S", 0)
    s3.options = {"endpoint_url": s3.proxy.url, "max_requests": 1}
    # SeaweedFS knows only its own tokens, so the proxy shows which one was sent.
    s3.proxy.choose = lambda request: "unsigned"
    with s3.agent() as agent:
        uri = s3.public.put("blob", CONTENT)
        for token in "first", "second":
            issue(token)
            s3.proxy.requests.clear()
            assert "OBJ" in movers(s3, agent, uri)
            assert {each.headers["x-amz-security-token"] for each in s3.proxy.requests} == {token}


def test_keys_are_read_again_when_refused(s3, s3_server, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", keys_file(tmp_path / "keys", "old", "old"))
    s3.options, uri = {"endpoint_url": s3.proxy.url}, s3.public.put("blob", CONTENT)

    def old_keys_get(answer):
        s3.proxy.choose = lambda r: answer if "=old/" in r.headers["authorization"] else None

    with s3.agent() as agent:
        old_keys_get("unsigned")
        assert "OBJ" in movers(s3, agent, uri)
        old_keys_get("expired")
        keys_file(tmp_path / "keys", s3_server.access_key, s3_server.secret_key)
        movers(s3, agent, uri)
        assert s3.proxy.injected["expired"]
        assert "OBJ" in movers(s3, agent, uri)


def test_bucket_in_another_region_is_followed(s3):
    s3.proxy.choose = lambda r: (
        None if "/eu-west-2/" in r.headers.get("authorization", "") else "moved"
    )
    assert "OBJ" in read_with(s3, s3.blob, **s3.options)
    assert s3.proxy.injected["moved"] == 2  # the first request, and the question


def test_anonymous_s3_is_read_by_obstore(s3):
    uri, endpoint = s3.public.put("blob", CONTENT), {"endpoint_url": s3.proxy.url}
    assert read_with(s3, uri, anonymous=True, **endpoint) == {"obstore"}
    assert read_with(s3, uri, **endpoint) == {"obstore"}  # there are no credentials
    assert not any("authorization" in each.headers for each in s3.proxy.requests)
    with pytest.raises(TransferError, match="403 Forbidden; check the AWS credentials"):
        read_with(s3, s3.blob, **endpoint)
    with pytest.raises(BackendUnavailable, match="no AWS credentials"):
        read_with(s3, uri, anonymous=False, **endpoint)
    with pytest.raises(BackendUnavailable, match=r"nixl=True .* cannot read anonymously"):
        read_with(s3, uri, anonymous=True, nixl=True, **endpoint)


def shared_access_signature():
    fields = {"sp": "rl", "se": "2999-01-01T00:00:00Z", "sv": "2021-08-06", "sr": "c"}
    lines = [fields["sp"], "", fields["se"], f"/blob/{ACCOUNT}/data", "", "", "", fields["sv"], "c"]
    return urlencode(fields | {"sig": sign("\n".join(lines + [""] * 7))})


@pytest.mark.parametrize(
    "root",
    [
        "az://data",
        "abfs://data",
        f"abfss://data@{ACCOUNT}.dfs.core.windows.net",
        f"https://{ACCOUNT}.blob.core.windows.net/data",
    ],
)
def test_each_kind_of_azure_uri_is_read(open_store, monkeypatch, root):
    """The connection string names the account's endpoint, which is on loopback."""
    place = open_store("azure")
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(place.proxy.url))
    assert "AZURE_BLOB" in read_with(place, place.put("blob", CONTENT).replace("az://data", root))


@pytest.mark.parametrize("secret", ["ACCOUNT_KEY", "SAS_TOKEN"])
def test_azure_account_url_takes_a_secret_from_options_or_variables(
    open_store, monkeypatch, secret
):
    place = open_store("azure")
    uri, url = place.put("blob", CONTENT), f"{place.proxy.url}/{ACCOUNT}"
    value = ACCOUNT_KEY if secret == "ACCOUNT_KEY" else f"?{shared_access_signature()}"
    assert "AZURE_BLOB" in read_with(place, uri, account_url=url, **{secret.lower(): value})
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_URL", url)
    monkeypatch.setenv(f"AZURE_STORAGE_{secret}", value)
    assert "AZURE_BLOB" in read_with(place, uri)


def test_azure_without_credentials_is_read_anonymously_or_refused(open_store):
    place = open_store("azure", "public")
    uri, url = place.put("blob", CONTENT), f"{place.proxy.url}/{ACCOUNT}"
    assert read_with(place, uri, account_url=url, anonymous=True) == {"obstore"}
    with pytest.raises(BackendUnavailable, match="names no storage account"):
        read_with(place, uri, anonymous=True)


def test_headers_go_to_their_server_alone(open_store):
    trusted, other = open_store("http"), open_store("http")
    options = {trusted.proxy.url: {"headers": {"X-Token": "secret"}}}
    for place in trusted, other:
        read_with(place, place.put("blob", CONTENT), **options)
    assert {each.headers["x-token"] for each in trusted.proxy.requests} == {"secret"}
    assert not any("x-token" in each.headers for each in other.proxy.requests)


@pytest.mark.parametrize("kind", ["s3-nixl", "azure", "http", "http with headers"])
def test_private_certificate_authority_is_trusted_only_with_ca_bundle(open_store, tmp_path, kind):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=loopback"
    request += " -keyout key -out certificate -addext subjectAltName=IP:127.0.0.1"
    request += " -addext basicConstraints=CA:FALSE"
    subprocess.run([program("openssl", ""), *request.split()], cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    place = open_store(kind.split()[0], tls=tls)
    uri, options = place.put("blob", CONTENT), place.options
    if kind == "http with headers":  # which urllib3 reads
        options = {place.proxy.url: {"headers": {"X-Key": "dummy"}}}
    assert place.mover in read_with(place, uri, ca_bundle=tmp_path / "certificate", **options)
    with pytest.raises(TransferError, match="certificate is not trusted; set ca_bundle"):
        read_with(place, uri, **options)


@pytest.mark.parametrize("fault", ["403", "500", "reset"])
@pytest.mark.parametrize("kind", ["s3-nixl", "azure", "http"])
def test_secrets_reach_no_error_or_log(open_store, caplog, capfd, kind, fault):
    place, secret = open_store(kind), "VeryPrivate"
    uri, url = place.put("blob", CONTENT), place.proxy.url
    place.options = {
        "s3-nixl": place.options | {"session_token": secret},
        "azure": {"account_url": f"{url}/{ACCOUNT}", "sas_token": f"sig={secret}"},
        "http": {url: {"headers": {"X-Token": secret}}},
    }[kind]
    caplog.set_level(logging.DEBUG, "damacy")
    place.proxy.choose = lambda request: fault
    with place.agent(retries=1, stall_timeout_s=0.1) as agent:
        region, _ = place.destination(agent, 9)
        with pytest.raises(TransferError) as refusal:
            agent.backend(uri).fetch(uri, slice(9))
        failures = agent.gather([Blob(uri, 99, NO_VERSION)], [(0, 0, 9, 0)], region).failures()
    assert secret in str(place.proxy.requests)
    shown = [*traceback.format_exception(refusal.value), str(failures[0]), caplog.text]
    assert secret not in "".join([*shown, *capfd.readouterr()])
