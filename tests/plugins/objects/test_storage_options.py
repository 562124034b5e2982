"""`storage_options` and URIs: what is refused, and that secrets never show."""

import dataclasses
import pickle

import pytest

import damacy
from damacy.agent import BackendUnavailable, Settings
from damacy.agent.uris import normalize
from damacy.plugins import select_backend
from damacy.plugins.objects.options import StorageOptions, transfer_timeout

SECRET = "hunter2/abc"
KEYS = {"access_key_id": "id", "secret_access_key": SECRET}


def config_with(options):
    return damacy.Config(samples_per_batch=1, sample_shape=(1,), storage_options=options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (SECRET, "must be a mapping"),
        ({"secret": SECRET}, "did you mean secret_access_key"),
        ({"endpoint": "http://host"}, "did you mean endpoint_url"),
        ({1: 2}, "there are anonymous"),
        ({"anonymous": "false"}, "True or False"),
        ({"deadline_s": float("nan")}, "deadline_s must be a number of seconds"),
        ({"retries": -1}, "retries must be an integer"),
        ({"max_requests": 0}, "from 1 to 1024"),
        ({"endpoint_url": f"https://me:{SECRET[:7]}@host"}, "no password"),
        ({"endpoint_url": "host:9000"}, "http:// or https://"),
        ({"secret_access_key": SECRET}, "together"),
        ({"session_token": SECRET}, "needs access_key_id"),
        ({"sas_token": SECRET.encode()}, "a line of text"),
        ({"service_account": SECRET}, "a file that exists"),
        ({"anonymous": True} | KEYS, "contradicts"),
        ({"headers": {"Authorization": SECRET}}, "go under the server"),
        ({"https://host": {"headers": {"A": f"{SECRET}\r\nB: c"}}}, "lines of ASCII"),
        ({f"https://host/?sig={SECRET}": {}}, "a bucket or server and no more"),
        ({"s3://bucket": {"max_requests": 1}}, "for all stores"),
    ],
)
def test_bad_options_are_refused_and_show_no_secret(options, message):
    with pytest.raises(ValueError, match=f"storage_options.*{message}") as refusal:
        config_with(options)
    assert SECRET[:7] not in str(refusal.value)


def test_config_keeps_a_copy_and_shows_no_secret():
    given = KEYS | {"region": "here", "https://host": {"headers": {"Authorization": SECRET}}}
    config = config_with(given)
    assert config.storage_options == given
    assert config == dataclasses.replace(config) == pickle.loads(pickle.dumps(config))
    assert hash(config) == hash(config_with(given))
    given["region"] = "there"
    assert "'region': 'here'" in repr(config.storage_options)
    shown = [config, dataclasses.asdict(config), config.storage_options.of("https://host")]
    assert SECRET not in repr(shown)


def test_options_of_a_bucket_lie_over_the_general_ones():
    general = KEYS | {"session_token": " token\n", "region": "a"}
    own = {"s3://open/": {"anonymous": True}, "s3://other": KEYS | {"deadline_s": 1000}}
    options = StorageOptions(general | own)
    assert options.of("s3://open-not").session_token == "token"
    assert (options.of("s3://open").access_key_id, options.of("s3://open").region) == (None, "a")
    assert options.of("s3://other").session_token is None
    assert transfer_timeout(options) > 1000 > transfer_timeout({}) > options.of("").deadline_s


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("S3://bucket//a/./b.zarr//", "s3://bucket/a/b.zarr"),
        ("s3://bucket/a@b:c/why?#", "s3://bucket/a@b:c/why?#"),
        ("abfss://box@account.dfs.core.windows.net/", "abfss://box@account.dfs.core.windows.net"),
        ("http://host:80/a@b/c%20d/", "http://host:80/a@b/c%20d"),
    ],
)
def test_urls_as_typed_are_normalized(typed, clean):
    assert normalize(typed) == clean


@pytest.mark.parametrize(
    "uri",
    [
        f"s3://id:{SECRET}@bucket/a",
        f"https://me:{SECRET[:7]}@host/a",
        f"https://me:{SECRET}@host/a",
        f"https://account.blob.core.windows.net/box/a?sv=1&sig={SECRET}",
        f"az://box/a?sig={SECRET}",
        f"https:/host/a?sig={SECRET}",
        f" https://me:{SECRET}@host/a",
        f"simplecache::s3://id:{SECRET}@bucket/a",
    ],
)
def test_url_with_a_secret_is_refused_unquoted(uri):
    with pytest.raises(BackendUnavailable, match="storage_options") as refusal:
        normalize(uri)
    assert SECRET[:7] not in str(refusal.value)


def test_unknown_scheme_is_refused_with_the_known_ones():
    with pytest.raises(BackendUnavailable, match=r"ftp:// URIs are not supported.* s3://"):
        select_backend("ftp", Settings())
