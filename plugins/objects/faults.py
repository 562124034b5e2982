"""Sorts failed requests by what should be done about them.

obstore gives the status only in its message. That message also quotes signed URLs and the server's
reply, which may repeat a token, so it is never passed on.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import Enum, auto

from obstore.exceptions import InvalidPathError

STALLED = "the server stalled"
UNTRUSTED = "the server's certificate is not trusted; set ca_bundle"
ENDLESS_REDIRECTS = "the server redirects more than 10 times"
ENDLESS_LISTING = "the server's listing does not end within deadline_s"
NO_SIZE = "the server gives no size"
BAD_KEY = "its key has a part that is '..', or a control character"

_STATUS = re.compile(r"Server returned non-2xx status code: (\d{3})( [A-Za-z -]+)?")
_CODE = re.compile(r"<Code>(\w{1,64})</Code>")
_REGION = re.compile(r"<Region>([a-z0-9-]+)</Region>|The ([a-z]+-[a-z0-9-]+) location constraint")
_CAUSE = re.compile(r'\b(?:message|error): "([^"\\]+)"|(TimedOut|IncompleteMessage|IncompleteBody)')
_CAUSES = {
    "TimedOut": STALLED,
    "IncompleteMessage": "the server closed the connection",
    "IncompleteBody": "the body was cut short",
}
# Azure answers ResourceNotFound to an anonymous reader of a private container.
_NO_BUCKET = {"NoSuchBucket", "ContainerNotFound", "FilesystemNotFound", "ResourceNotFound"}
_THROTTLING_CODES = {"SlowDown", "Throttling", "ThrottlingException"}
_TRANSIENT_CODES = _THROTTLING_CODES | {"RequestTimeout"}
_DENIAL_CODES = {
    "ExpiredToken",
    "InvalidToken",
    "TokenRefreshRequired",
    "UserProjectMissing",
    "PublicAccessNotPermitted",
}
# With the status 400. The second is for a bucket in a region that an account must opt in to.
_REGION_CODES = {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException"}
# Refusals of the credentials themselves, whatever the key.
_CREDENTIAL_CODES = _DENIAL_CODES | {
    "AuthenticationFailed",
    "InvalidAccessKeyId",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
}
_HEADER_LACKING = re.compile(r"Missing(Etag|LastModified)|InvalidLastModified")
_RANGE_IGNORED = re.compile(
    r"NotPartial|RangeNotSupported|NoContentRange|ParseContentRange|UnexpectedRange"
)


class FaultKind(Enum):
    ABSENT = auto()
    NO_BUCKET = auto()
    DENIED = auto()
    WRONG_REGION = auto()
    CHANGED = auto()
    BAD_RANGE = auto()
    RANGE_IGNORED = auto()
    UNREACHABLE = auto()
    TRANSIENT = auto()
    REFUSED = auto()
    NEEDS_URLLIB3 = auto()  # obstore cannot send the request, or take the reply


class RequestFault(Exception):
    """A request that failed. Its text is safe to show."""

    def __init__(self, kind: FaultKind, text: str, status: int = 0) -> None:
        super().__init__(text)
        self.kind = kind
        self.status = status
        self.code = ""  # of an XML reply
        self.region = ""  # that it names as the bucket's
        self.retry_after_s = 0.0  # that the server asks for

    @property
    def is_outage(self) -> bool:
        """Whether other requests to the server would fare no better."""
        return (
            self.kind in (FaultKind.TRANSIENT, FaultKind.UNREACHABLE)
            or self.code in _CREDENTIAL_CODES
        )

    @property
    def is_throttling(self) -> bool:
        """Whether the reply may have said when to come back."""
        return self.kind is FaultKind.TRANSIENT and bool(self.status)

    @property
    def asks_for_fewer(self) -> bool:
        """Whether the server has more requests than it wants."""
        return self.status in (429, 503) or self.code in _THROTTLING_CODES


def classify(error: BaseException, secrets: Sequence[str]) -> RequestFault:
    if isinstance(error, RequestFault):
        return error
    message = str(error)
    summary, _, details = message.partition("\n\nDebug source:")
    if found := _STATUS.search(summary):
        return refusal(int(found[1]), found[2] or "", summary, isinstance(error, FileNotFoundError))
    if "BareRedirect" in details:
        return RequestFault(FaultKind.WRONG_REGION, "the server says that the bucket is elsewhere")
    if "TooManyRedirects" in details:
        return RequestFault(FaultKind.REFUSED, ENDLESS_REDIRECTS)
    if "MissingContentLength" in details:
        return RequestFault(FaultKind.NEEDS_URLLIB3, NO_SIZE)
    if _HEADER_LACKING.search(details):
        return RequestFault(FaultKind.NEEDS_URLLIB3, scrubbed(summary, secrets))
    if "InvalidRangeRequest" in details:
        return RequestFault(FaultKind.BAD_RANGE, "the range lies past its end")
    if _RANGE_IGNORED.search(details):
        return RequestFault(FaultKind.RANGE_IGNORED, "the server ignores the Range header")
    if isinstance(error, InvalidPathError | ValueError) and "parse path" in summary.lower():
        return RequestFault(FaultKind.REFUSED, BAD_KEY)
    if "HttpError" not in details:
        return RequestFault(FaultKind.REFUSED, scrubbed(summary, secrets))
    if "InvalidCertificate" in details:
        return RequestFault(FaultKind.REFUSED, UNTRUSTED)
    causes = [text or _CAUSES[name] for text, name in _CAUSE.findall(details)]
    text = scrubbed(causes[-1] if causes else "the connection failed", secrets)
    return RequestFault(
        FaultKind.UNREACHABLE if "kind: Connect," in details else FaultKind.TRANSIENT, text
    )


def refusal(status: int, phrase: str, body: str, of_the_object: bool = True) -> RequestFault:
    """For a reply whose status is no success."""
    code = next(iter(_CODE.findall(body)), "")
    words = "the server answered", str(status), phrase.strip(), code and f"({code})"
    fault = RequestFault(
        _kind_of(status, code, of_the_object), " ".join(filter(None, words)), status
    )
    fault.code = code
    if region := _REGION.search(body):
        fault.region = region[1] or region[2]
    return fault


def scrubbed(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return re.sub(r"\?\S+", "?***", text.partition("\n")[0])[:300]


def _kind_of(status: int, code: str, of_the_object: bool) -> FaultKind:
    if status == 404 and of_the_object:  # and not of a token service
        return FaultKind.NO_BUCKET if code in _NO_BUCKET else FaultKind.ABSENT
    if status in (408, 429) or (status >= 500 and status != 501) or code in _TRANSIENT_CODES:
        return FaultKind.TRANSIENT
    if status in (401, 403) or code in _DENIAL_CODES:
        return FaultKind.DENIED
    if status == 301 or code in _REGION_CODES:
        return FaultKind.WRONG_REGION
    return {412: FaultKind.CHANGED, 416: FaultKind.BAD_RANGE}.get(status, FaultKind.REFUSED)
