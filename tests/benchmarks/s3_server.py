"""SeaweedFS as an S3 server on loopback."""

from __future__ import annotations

import json
import random
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from obstore.store import S3Store

from damacy.cli.server_process import running

HOST = "127.0.0.1"
PUBLIC_BUCKET = "public"  # which anyone may read
_GRPC_PORT_OFFSET = 10000


@dataclass(frozen=True)
class S3Server:
    port: int
    access_key: str = "loopback-key"
    secret_key: str = "loopback-secret"
    region: str = "us-east-1"

    @property
    def endpoint(self) -> str:
        return f"http://{HOST}:{self.port}"

    def store(self, bucket: str, **client_options: Any) -> S3Store:
        keys: Any = {"access_key_id": self.access_key, "secret_access_key": self.secret_key}
        options: Any = {"allow_http": True, **client_options}
        return S3Store(
            bucket,
            endpoint=self.endpoint,
            aws_endpoint_url_s3=self.endpoint,
            region=self.region,
            credential_provider=lambda: keys | {"expires_at": None},
            client_options=options,
        )


@contextmanager
def seaweedfs(weed: str | Path, folder: Path) -> Iterator[S3Server]:
    """A bucket comes to be with its first object."""
    master, volume, filer, s3 = _free_ports(4)
    server = S3Server(s3)
    keys = {"accessKey": server.access_key, "secretKey": server.secret_key}
    identities = [
        {"name": "owner", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]},
        {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}", f"List:{PUBLIC_BUCKET}"]},
    ]
    (folder / "identities.json").write_text(json.dumps({"identities": identities}))
    command = f"""server -dir=. -ip={HOST} -ip.bind={HOST} -master.telemetry=false
        -master.port={master} -volume.port={volume} -filer.port={filer} -s3 -s3.port={s3}
        -s3.port.iceberg=0 -s3.config=identities.json -master.volumeSizeLimitMB=1024
        -volume.max=128 -filer.localSocket=filer.sock -s3.localSocket=s3.sock"""

    def write() -> None:
        socket.create_connection((HOST, s3)).close()
        server.store(PUBLIC_BUCKET).put("ready", b"ready")

    with running([str(Path(weed).absolute()), *command.split()], folder, write):
        yield server


def _free_ports(count: int) -> list[int]:
    """Below the range that the system hands out, and each with its gRPC port free too."""
    ports: list[int] = []
    with ExitStack() as held:
        while len(ports) < count:
            port = random.SystemRandom().randrange(11000, 21000)
            with suppress(OSError):
                for each in port, port + _GRPC_PORT_OFFSET:
                    held.enter_context(socket.create_server((HOST, each)))
                ports.append(port)
    return ports
