"""What the server refuses, as exceptions. A network failure is an OSError instead."""

from __future__ import annotations

import json


class AttndError(Exception):
    """The server's message, with its HTTP status, its error code and the field at fault."""

    def __init__(self, message: str, status: int = 0, code: str = "", field: str | None = None):
        super().__init__(message)
        self.message, self.status, self.code, self.field = message, status, code, field


class InvalidRequest(AttndError, ValueError):
    """400 or 413."""


class NotFound(AttndError):
    """404: no such cache or sequence. It may have expired, or its server restarted."""


class Conflict(AttndError):
    """409: the request does not fit what the cache holds."""


class Damaged(Conflict):
    """409: what is stored of the sequence fails its checks."""


class Unavailable(AttndError):
    """503, still, after every retry that is safe."""


class CacheFull(AttndError):
    """507."""


_BY_STATUS = {
    400: InvalidRequest,
    404: NotFound,
    409: Conflict,
    413: InvalidRequest,
    503: Unavailable,
    507: CacheFull,
}


def from_parts(message: str, status: int, code: str, field: str | None) -> AttndError:
    kind = Damaged if code == "damaged" else _BY_STATUS.get(status, AttndError)
    return kind(message, status, code, field or None)


def from_reply(status: int, body: bytes) -> AttndError:
    try:
        error = json.loads(body)["error"]
        return from_parts(error["message"], status, error["code"], error["field"])
    except (ValueError, KeyError, TypeError):  # a proxy's own page
        return from_parts(f"HTTP {status}: {body[:200].decode(errors='replace')}", status, "", None)
