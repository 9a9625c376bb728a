"""Which requests may be sent again when nobody knows whether the first one arrived."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from attnd._link import Part

_CACHE = r"/v1/caches/[^/]*"
_SEQUENCE = rf"{_CACHE}/sequences/[^/]*"

# A write names its position, so a second one puts the same rows in the same place.
_ALWAYS = re.compile(
    rf"POST {_CACHE}/attention|POST /v1/(attention|diagnose)|GET .*"
    rf"|PUT {_CACHE}|PUT {_SEQUENCE}|POST {_SEQUENCE}/(publish|save)"
)
_IF_REPLACING = re.compile(rf"POST {_SEQUENCE}/(fork|match)")


def is_idempotent(method: str, path: str, body: Sequence[Part]) -> bool:
    """Whether two of this request have the effect of one, and its reply.

    A deletion does not: the second gets 404, or deletes what has taken the name since. Nor does a
    route that is not listed here.
    """
    line = f"{method} {path.partition('?')[0]}"
    if _ALWAYS.fullmatch(line):
        return True
    return bool(_IF_REPLACING.fullmatch(line)) and json.loads(b"".join(body))["replace"] is True
