"""An S3 in this process that behaves as AWS documents it, and whose requests can be failed or held.

It reads the key id and the session token of a request, but checks no signature.
"""

import hashlib
import re
import threading
import time
from dataclasses import dataclass, field
from datetime import datetime, timezone
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

BUCKET = "caches"


def etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


def error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>…</Message></Error>".encode()


@dataclass
class Fault:
    """Meets the next `times` requests of a method whose keys hold `part`."""

    method: str
    part: str
    times: float
    status: int = 0  # 0 holds the request until `released` is set
    applied: bool = False  # whether it takes effect although it fails
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    done: threading.Event = field(default_factory=threading.Event)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def date_time_string(self, timestamp=None):
        return formatdate(self.server.now(), usegmt=True)

    def do_GET(self):
        s3, target = self.server, urlsplit(self.path)
        size = int(self.headers["Content-Length"] or 0)
        self.body, self.query = self.rfile.read(size), dict(parse_qsl(target.query))
        if len(self.body) < size:
            self.close_connection = True
            return
        self.key = unquote(target.path)[1:]
        if not self.headers["Host"].startswith(f"{BUCKET}."):
            bucket, _, self.key = self.key.partition("/")
            if bucket != BUCKET:
                return self.reply(*error(404, "NoSuchBucket"))
        fault = s3.take_fault(self.command, self.key)
        if fault:
            fault.reached.set()
            if not fault.status:
                fault.released.wait(60)
        if not fault or not fault.status or fault.applied:
            with s3.lock:
                answer = self.answer(s3)
        if fault and fault.status:
            answer = error(fault.status, "SlowDown" if fault.status == 503 else "InternalError")
        s3.log.append((self.command, self.key, answer[0], size))
        if fault:
            fault.done.set()
        self.reply(*answer)

    do_PUT = do_HEAD = do_DELETE = do_GET

    def reply(self, status, headers, body):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def answer(self, s3):
        key_id = re.search(r"Credential=([^/]*)", self.headers["Authorization"] or "")
        s3.credentials = key_id and key_id[1], self.headers["x-amz-security-token"]
        if s3.credentials[1] in s3.expired_tokens:
            return error(400, "ExpiredToken")
        actions = {"PUT": "PutObject", "DELETE": "DeleteObject"}
        if (actions.get(self.command, "GetObject") if self.key else "ListBucket") in s3.denied:
            return error(403, "AccessDenied")
        if not self.key:
            return self.listing(s3)
        old = s3.objects.get(self.key)
        match, absent = (
            self.headers[name] if s3.conditional else None for name in ("If-Match", "If-None-Match")
        )
        if old is None and (match or self.command in ("GET", "HEAD")):
            hidden = "ListBucket" in s3.denied
            return error(403, "AccessDenied") if hidden else error(404, "NoSuchKey")
        if (match and match != etag(old)) or (absent == "*" and old is not None):
            return error(412, "PreconditionFailed")
        if self.command == "PUT":
            s3.objects[self.key], s3.modified[self.key] = self.body, s3.now()
            return 200, {"ETag": etag(self.body)}, b""
        if self.command == "DELETE":
            s3.objects.pop(self.key, None)
            return 204, {}, b""
        modified = formatdate(s3.modified.get(self.key, 0), usegmt=True)
        headers = {"ETag": etag(old), "Last-Modified": modified}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            part = old[int(span[1]) : int(span[2]) + 1]
            return (206, headers, part) if part else error(416, "InvalidRange")
        return 200, headers, old

    def listing(self, s3):
        """Its tokens are opaque, and need escaping both in XML and in a query."""
        token = self.query.get("continuation-token")
        after = bytes.fromhex(token[4:]).decode() if token else self.query.get("start-after", "")
        prefix = self.query.get("prefix", "")
        keys = sorted(key for key in s3.objects if key.startswith(prefix) and key > after)
        page, text = keys[: s3.page_size], ""
        for key in page:
            when = datetime.fromtimestamp(s3.modified.get(key, 0), timezone.utc)
            text += (
                f"<Contents><Key>{escape(key)}</Key>"
                f"<LastModified>{when:%Y-%m-%dT%H:%M:%S}.000Z</LastModified>"
                f"<ETag>{escape(etag(s3.objects[key]), {chr(34): '&quot;'})}</ETag>"
                f"<Size>{len(s3.objects[key])}</Size></Contents>\n"
            )
        text += f"<IsTruncated>{str(page != keys).lower()}</IsTruncated>"
        if page != keys:
            text += (
                f"<NextContinuationToken>+/=&amp;{page[-1].encode().hex()}</NextContinuationToken>"
            )
        namespace = "http://s3.amazonaws.com/doc/2006-03-01/"
        return 200, {}, f'<ListBucketResult xmlns="{namespace}">{text}</ListBucketResult>'.encode()


class S3(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/{BUCKET}"
        self.objects, self.modified, self.faults, self.log = {}, {}, [], []
        self.denied, self.expired_tokens, self.credentials = set(), set(), None
        self.conditional, self.page_size, self.clock_offset = True, 1000, 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        for fault in self.faults:
            fault.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client has left."""

    def now(self):
        return time.time() + self.clock_offset

    def take_fault(self, method, key):
        with self.lock:
            for fault in self.faults:
                if fault.times and fault.method in (method, "*") and fault.part in key:
                    fault.times -= 1
                    return fault
        return None

    def fail(self, method, part="", status=500, times=float("inf"), applied=False):
        self.faults.append(Fault(method, part, times, status, applied))
        return self.faults[-1]

    def hold(self, method, part="", times=1):
        self.faults.append(Fault(method, part, times))
        return self.faults[-1]

    def stored(self):
        with self.lock:
            return b"".join(self.objects.values())
