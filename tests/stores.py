"""The places that tests read from, each behind one interface."""

import base64
import ctypes
import email.utils
import hmac
import http.client
import os
import shutil
import socket
import uuid
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import numpy as np
from benchmarks.s3_server import running
from obstore.store import AzureStore
from pipeline_helpers import store, unavailable

from damacy.agent import Agent, MemoryKind, Region, Settings
from damacy.devices.cuda import context, driver
from damacy.plugins import select_backend

SERVERS = Path(os.environ.get("DAMACY_TEST_SERVERS", Path(__file__).parents[1] / ".servers"))
ACCOUNT, ACCOUNT_KEY = "loopback", base64.b64encode(b"a key for the tests alone").decode()
CUOBJ_LIBRARY = str(SERVERS / "conda/lib/libcuobjclient.so.1")
UNTOUCHED = 0x5A


def program(name, folder):
    found = shutil.which(name, path=SERVERS / folder) or shutil.which(name)
    return found or unavailable(f"{name} is not installed; run: make servers")


@contextmanager
def azurite(folder):
    """Yields its port."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    options = f"--blobHost 127.0.0.1 --blobPort {port} --inMemoryPersistence --disableTelemetry"
    command = [program("azurite-blob", "npm/node_modules/.bin"), *options.split()]
    command += ["--skipApiVersionCheck", "--silent"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}
    with running(command, folder, lambda: create_container(port, "data"), environment):
        create_container(port, "public", {"x-ms-blob-public-access": "container"})
        yield port


def sign(text):
    return base64.b64encode(
        hmac.digest(base64.b64decode(ACCOUNT_KEY), text.encode(), "sha256")
    ).decode()


def create_container(port, name, headers=()):
    """obstore has no call for it."""
    headers = {
        "x-ms-date": email.utils.formatdate(usegmt=True),
        "x-ms-version": "2021-08-06",
        **dict(headers),
    }
    lines = ["PUT", *[""] * 11, *(f"{key}:{value}" for key, value in sorted(headers.items()))]
    lines += [f"/{ACCOUNT}/{ACCOUNT}/{name}", "restype:container"]
    headers["authorization"] = f"SharedKey {ACCOUNT}:" + sign("\n".join(lines))
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("PUT", f"/{ACCOUNT}/{name}?restype=container", headers=headers)
    assert connection.getresponse().status == 201
    connection.close()


def azure_store(port, container):
    return AzureStore(
        container,
        account_name=ACCOUNT,
        account_key=ACCOUNT_KEY,
        endpoint=f"http://127.0.0.1:{port}/{ACCOUNT}",
        client_options={"allow_http": True},
    )


def connection_string(url, key=ACCOUNT_KEY):
    return f"AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={url}/{ACCOUNT};"


class Folder:
    """Files, under `root`."""

    has_listings = True

    def __init__(self, root, gds=False):
        self.root, self.gds = str(root), gds
        self.mover = "GDS" if gds else "POSIX"
        self.options = {}

    def uri(self, key):
        return f"{self.root}/{key}"

    def put(self, key, content):
        store(self.root, {key: content})
        return self.uri(key)

    def remove(self, key):
        os.remove(self.uri(key))

    def upload(self, folder, name):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{name}/{path.relative_to(folder)}", path.read_bytes())
        return self.uri(name)

    def agent(self, max_read_bytes=Settings.max_read_bytes, **options):
        settings = Settings(
            gds=self.gds, max_read_bytes=max_read_bytes, storage_options=self.options | options
        )
        return Agent(select_backend, settings)

    def destination(self, agent, nbytes):
        """A registered region full of UNTOUCHED, and a function that gives its bytes."""
        host = np.full(nbytes, UNTOUCHED, np.uint8)
        if not self.gds:
            return agent.register(host), lambda: host
        with (gpu := context.primary(0)):
            memory = driver.DeviceMemory(gpu, nbytes)
            driver.call("cuMemsetD8_v2", memory.address, UNTOUCHED, nbytes, waits=True)
            driver.call("cuCtxSynchronize", waits=True)

        def download():
            with gpu:
                target = ctypes.c_void_p(host.ctypes.data)
                driver.call("cuMemcpyDtoH_v2", target, memory.address, nbytes, waits=True)
            return host

        return agent.register(Region(memory.address, nbytes, MemoryKind.GPU, memory)), download


class Objects(Folder):
    """Objects under a prefix of their own, written to a server and read through `proxy`."""

    def __init__(self, url, writer, proxy, mover, options):
        self.prefix = uuid.uuid4().hex
        super().__init__(f"{url}/{self.prefix}")
        self.url, self.writer, self.proxy, self.mover, self.options = (
            url,
            writer,
            proxy,
            mover,
            options,
        )
        self.has_listings = not url.startswith("http:")

    def uri(self, key):
        return f"{self.root}/{quote(key) if self.root.startswith('http') else key}"

    def put(self, key, content):
        self.writer.put(f"{self.prefix}/{key}", bytes(content), use_multipart=False)
        return self.uri(key)

    def remove(self, key):
        self.writer.delete(f"{self.prefix}/{key}")
