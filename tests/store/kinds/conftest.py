import functools
import os

import pytest
from published import publish, weather


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch, tmp_path_factory):
    """No test may find the user's credentials, or ask a metadata service for some."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE":
        monkeypatch.setenv(name, str(tmp_path_factory.getbasetemp() / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """`published(form)` is the path of the data set in that form, which no test may change."""
    return functools.cache(lambda form: publish(form, tmp_path_factory.mktemp(form), weather()))
