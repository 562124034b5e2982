"""Azure's client in NIXL does not notice a reply that ignores Range."""

import numpy as np
import pytest
from loopback_http import _Proxying
from stores import ACCOUNT_KEY

from damacy.plugins.objects.azure import AzureConnector
from damacy.plugins.objects.connector import NixlAccess
from damacy.plugins.objects.options import BucketOptions

CONTENT = np.random.default_rng(0).bytes(6000)


@pytest.mark.parametrize(("nixl", "sent"), [(True, 32), (True, 200), (False, 1)])
def test_resumed_reply_that_ignores_range_and_is_cut_again_gives_the_right_bytes(
    open_store, monkeypatch, nixl, sent
):
    def reply_in_part(self, status, headers, body, length=None):
        if status != 200:
            return reply(self, status, headers, body, length)
        reply(self, status, headers, body[:sent], len(body))
        return self.hang_up()

    place, reply, buffer = open_store("azure"), _Proxying.reply, bytearray(2000)
    faults = iter(["cut", "no range"])
    with place.agent(nixl=nixl) as agent:
        blob, region = agent.stat(place.put("blob", CONTENT)), agent.register(buffer)
        agent.gather([blob], [(0, 1000, 2000, 0)], region).wait()  # which reads its head too
        monkeypatch.setattr(_Proxying, "reply", reply_in_part)
        place.proxy.choose = lambda request: next(faults, None)
        agent.gather([blob], [(0, 3000, 2000, 0)], region).wait()
    assert place.proxy.injected["no range"]
    assert buffer == CONTENT[3000:5000]


@pytest.mark.parametrize(
    ("endpoint", "is_direct"),
    [
        ("https://name.blob.core.windows.net", True),
        ("https://name.z12.blob.storage.azure.net", True),
        ("http://127.0.0.1:10000/name", True),
        ("http://name.blob.core.windows.net", False),
        ("https://name.blob.core.windows.net.cache.example", False),
        ("https://cache.example/name.blob.core.windows.net", False),
    ],
)
def test_nixl_reads_through_a_possible_cache_only_on_request(endpoint, is_direct):
    """No request is made."""
    for nixl in None, True:
        options = BucketOptions(account_url=endpoint, account_key=ACCOUNT_KEY, nixl=nixl)
        access = AzureConnector("az://data", options).access()
        assert isinstance(access.nixl, NixlAccess) == bool(is_direct or nixl)
