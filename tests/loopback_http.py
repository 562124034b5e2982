"""Two small HTTP servers: a proxy that injects faults, and one that serves a folder's ranges."""

import http.client
import socket
import struct
import threading
from collections import Counter
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

ERRORS = {
    "500": (500, "InternalError"),
    "503": (503, "SlowDown"),
    "429": (429, "TooManyRequests"),
    "403": (403, "AccessDenied"),
    "405": (405, "MethodNotAllowed"),
    "expired": (400, "ExpiredToken"),
    "moved": (301, "PermanentRedirect"),
}
PASSING_FAULTS = "500", "503", "429", "reset", "stall", "late", "cut", "short", "no range"


class Request(NamedTuple):
    method: str
    path: str
    headers: dict

    @property
    def by_nixl(self):
        return not self.headers.get("user-agent", "").startswith(("object_store", "damacy"))


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes = b""


def refusal(status, code, headers=()):
    return Reply(status, dict(headers), f"<Error><Code>{code}</Code></Error>".encode())


def damage_one_long_reply(nbytes):
    """An `alter` that zeroes the first body of over `nbytes`."""
    harmed = []

    def alter(request, reply):
        if request.method == "GET" and len(reply.body) > nbytes and not harmed:
            harmed.append(request)
            return reply._replace(body=bytes(len(reply.body)))
        return None

    return alter


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, handler, tls=None):
        super().__init__(("127.0.0.1", 0), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []
        self.resume = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *arguments):
        """Clients hang up on purpose here."""

    def __exit__(self, *exception):
        self.resume.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append(request := Request(self.command, self.path, headers))
        self.answer(request)

    do_HEAD = do_GET

    def reply(self, status, headers, body, length=None):
        self.send_response_only(status)
        if headers.get("transfer-encoding") == "chunked":
            body = b"%x\r\n%b\r\n" % (len(body), body) * bool(body) + b"0\r\n\r\n"
        elif headers.get("connection") != "close":
            headers = headers | {"content-length": length or len(body)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class FaultProxy(_Server):
    """`choose(request)` names the fault for a request, or None. `resume` ends all stalls."""

    def __init__(self, upstream_port, whole_object, tls=None):
        self.whole_object = whole_object  # a signed request cannot be sent on without its range
        self.upstream_port = upstream_port
        self.choose = lambda request: None
        self.stall_s = 60
        self.reply_headers = {}  # in place of the server's
        self.injected = Counter()
        self.stalling = threading.Event()
        super().__init__(_Proxying, tls)


class _Proxying(_Handler):
    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)

    def finish(self):
        self.upstream.close()
        super().finish()

    def answer(self, request):
        if fault := self.server.choose(request):
            self.server.injected[fault] += 1
        if fault in ERRORS:
            status, code = ERRORS[fault]
            # As S3 does, it repeats what it was sent.
            body = f"<Error><Code>{code}</Code><Message>{request[1:]}</Message></Error>"
            body = body.replace("&", "&amp;").encode()
            return self.reply(status, {"x-amz-bucket-region": "eu-west-2"}, body)
        if fault == "stall":
            self.stall()
        if fault in ("stall", "reset"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return self.hang_up()

        dropped = ("authorization", "x-amz-") if fault == "unsigned" else ()
        sent = {
            name: each for name, each in request.headers.items() if not name.startswith(dropped)
        }
        self.upstream.request(request.method, request.path, headers=sent)
        response = self.upstream.getresponse()
        status, body = response.status, response.read()
        headers = {name.lower(): value for name, value in response.getheaders()}
        headers |= self.server.reply_headers
        headers.pop("transfer-encoding", None)
        length = headers.get("content-length")
        half = len(body) // 2
        if fault == "no range" and status == 206:
            del headers["content-range"]
            self.reply(200, headers, self.server.whole_object(unquote(request.path)))
        elif fault == "short" and status == 206:  # a reply that agrees with itself
            self.reply(status, headers, body[:-1])
        elif fault in ("cut", "late") and half:
            self.reply(status, headers, body[:half], len(body))
            if fault == "late":  # wrong bytes, once the client has given up
                self.stall()
                self.wfile.write(b"\xee" * (len(body) - half - 1))
            self.hang_up()
        else:
            self.reply(status, headers, body, length)
        return None

    def stall(self):
        self.server.stalling.set()
        self.server.resume.wait(self.server.stall_s)

    def hang_up(self):
        self.close_connection = True
        self.connection.close()


class RangeServer(_Server):
    """As much of S3 as reading takes, for hosts on which no real server can be installed.

    `alter(request, reply)` may give another Reply in place of the usual one.
    """

    def __init__(self, folder, alter=lambda request, reply: None):
        self.folder = folder
        self.alter = alter
        self.content_of = Path.read_bytes
        super().__init__(_Serving)

    def usual_reply(self, request):
        if "?" in request.path:
            return refusal(501, "NotImplemented")
        path = self.folder / unquote(request.path).lstrip("/")
        if not path.is_file():
            return refusal(404, "NoSuchKey")
        content = self.content_of(path)
        headers = {"etag": f'"{hash(content)}"', "last-modified": formatdate(0, usegmt=True)}
        if "range" not in request.headers:
            return Reply(200, headers, content)
        first, last = request.headers["range"].removeprefix("bytes=").split("-")
        span = slice(int(first), int(last) + 1) if first else slice(-int(last), None)
        start, stop, _ = span.indices(len(content))
        headers["content-range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        return Reply(206, headers, content[start:stop])


class _Serving(_Handler):
    def answer(self, request):
        reply = self.server.usual_reply(request)
        self.reply(*(self.server.alter(request, reply) or reply))
