"""No reply holds a byte that was left in memory by another request or cache.

Two servers get the same calls. Before each, all the memory that a server could reuse is filled with
a byte of its own, so whatever is not written afresh makes the replies differ.
"""

import json
import re
from contextlib import ExitStack, closing
from urllib.parse import urlencode

import pytest
import torch
from wire import Cache, normal, pack, send

from bench.launch import Server

LEAST_POOLED = 128 << 10  # smaller buffers come from malloc, which fills them itself here
TIMES = re.compile(rb'(time_ms|throughput|idle_s)\\?":(\{.*?\}|[\d.e+-]+)')
LENGTH = "Inference-Header-Content-Length"
V2_TYPES = {torch.float16: "FP16", torch.int64: "INT64", torch.bool: "BOOL"}
SIZES = pytest.mark.parametrize("rows", [5, 150], ids=["from malloc", "from the pool"])


class Poisoned:
    def __init__(self, server, byte):
        self.server, self.byte = server, byte

    def send(self, method, path, body=None, headers=None):
        with closing(self.server.connect()) as connection:
            for size in range(LEAST_POOLED, 7 * LEAST_POOLED, LEAST_POOLED):
                connection.request("GET", "/v1/info", bytes([self.byte]) * (size - 64))
                assert connection.getresponse().read()
        return send(self.server, method, path, body, headers)

    def leave_pages(self, **geometry):
        """For the next cache of this geometry to take."""
        cache = Cache(self.server, "other", **geometry)
        rows = normal(1, 2, 2, 1, 640, 128, seed=self.byte)
        rows = {name: rows[name] for name in ("k" if geometry.get("value_from_key") else "kv")}
        assert cache.attend(rows, position=0).status == 200
        assert cache.send("DELETE").status == 200


@pytest.fixture(scope="module")
def pair():
    def start(byte):
        tunables = f"glibc.malloc.perturb={byte}:glibc.malloc.tcache_count=0"
        return Poisoned(
            stack.enter_context(Server("--threads=2", env={"GLIBC_TUNABLES": tunables})), byte
        )

    with ExitStack() as stack:
        yield start(0x4B), start(0x54)


def without_times(reply):
    """The body, with its text checked, and cleared of what depends on the clock."""
    start, end = 0, int(reply.headers.get(LENGTH, len(reply.body)))
    if "safetensors" in reply.headers["Content-Type"]:
        start, end = 8, 8 + int.from_bytes(reply.body[:8], "little")
    text = reply.body[start:end]
    if "html" not in reply.headers["Content-Type"]:
        json.loads(text)
    return TIMES.sub(b"", text).rstrip(b" ") + reply.body[end:]


def check(pair, method, path, body=None, headers=None, status=200):
    first, second = (each.send(method, path, body, headers) for each in pair)
    assert first.status == second.status == status, first.body[:300]
    same = without_times(first) == without_times(second)  # which pytest would be slow to explain
    assert same, path


def batch(rows):
    """The body stays small, so that the reply is the one to get a poisoned buffer."""
    tensors = normal(3, 2, 1, rows, rows, 4, torch.float16)
    return tensors | {"v": normal(3, 2, 1, 1, rows, 40, torch.float16)["v"]}


def calls(rows):
    """Each leaves some rows or blocks with nothing to compute."""
    lengths, tensors = torch.tensor([rows - 3, 0, 1]), batch(rows)
    padded = tensors | {"q_lens": lengths}
    yield padded, {}
    yield padded, {"precision": "f64"}
    yield padded, {"precision": "int8", "max_rel_l2": 1e-6}
    yield padded, {"sparse": "xattention", "block_size": 16}
    yield padded | {"v": tensors["v"] * torch.nan}, {}
    yield {n: t.transpose(1, 2) if t.ndim > 1 else t for n, t in padded.items()}, {"layout": "blhd"}
    yield tensors | {"q_lens": 0 * lengths}, {}
    yield tensors | {"kv_lens": lengths}, {"causal": True, "align": "bottom_right"}
    yield tensors | {"mask": (torch.arange(rows) == 1)[:, None]}, {}
    yield tensors | {"block_mask": torch.tensor([False, True, False]).view(3, 1, 1, 1)}, {}
    packed = tensors["q"].transpose(1, 2).flatten(0, 1)
    offsets = torch.tensor([0, 0, 3 * rows - 1, 3 * rows])
    yield tensors | {"q": packed, "cu_seqlens_q": offsets, "kv_lens": lengths}, {}


EVERY_OUTPUT = {"return_lse": True, "return_block_mask": True, "out_dtype": "f32"}


@SIZES
def test_safetensors(pair, rows):
    for tensors, options in calls(rows):
        check(pair, "POST", f"/v1/attention?{urlencode(EVERY_OUTPUT | options)}", pack(tensors))


@SIZES
@pytest.mark.parametrize("encoding", ["data", "base64"])
def test_json(pair, rows, encoding):
    path = f"/v1/attention?{urlencode(EVERY_OUTPUT)}&encoding={encoding}"
    check(pair, "POST", path, pack(next(calls(rows))[0]), {"Accept": "application/json"})


@SIZES
@pytest.mark.parametrize(
    "binary",
    [{"output": True, "lse": False}, {"output": False, "block_mask": True}, {"lse": True}],
    ids=str,
)
def test_v2(pair, rows, binary):
    tensors = next(calls(rows))[0]
    inputs = [
        {"name": name, "datatype": V2_TYPES[t.dtype], "shape": t.shape}
        | {"parameters": {"binary_data_size": t.nbytes}}
        for name, t in tensors.items()
    ]
    outputs = [{"name": name, "parameters": {"binary_data": raw}} for name, raw in binary.items()]
    text = json.dumps({"inputs": inputs, "outputs": outputs, "parameters": EVERY_OUTPUT}).encode()
    body = text + b"".join(t.numpy().tobytes() for t in tensors.values())
    check(pair, "POST", "/v2/models/attention/infer", body, {LENGTH: len(text)})


@pytest.mark.parametrize("rows", [5, 600])
@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "f16"},
        {"dtype": "bf16", "window": 70, "sketch": True},
        {"dtype": "int8"},
        {"dtype": "int8", "center_keys": True},
        {"dtype": "int4", "sketch": True},
        {"dtype": "int4", "value_from_key": True, "value_dim": 99},
    ],
    ids=str,
)
def test_cached_calls_and_exports(pair, rows, fields):
    fields = fields | {"head_dim": 128}
    for each in pair:
        each.leave_pages(**fields)
        path = Cache(each.server, "own", **fields).path
    tensors = normal(2, 2, 2, 3, rows, 128, torch.float16)
    tensors |= {"kv_lens": torch.tensor([rows, 1]), "q_lens": torch.tensor([2, 0])}
    tensors |= {"seq_ids": torch.tensor([0, 1])} | ({"v": None} if "value_dim" in fields else {})
    options = EVERY_OUTPUT | {"position": 0} | ({"sparse": "sketch"} if "sketch" in fields else {})
    check(pair, "POST", f"{path}/attention?{urlencode(options)}", pack(tensors))
    check(pair, "POST", f"{path}/sequences/0/fork", {"to": 2, "length": rows - 2})
    for sequence in range(3):
        check(pair, "GET", f"{path}/sequences/{sequence}")
    check(pair, "GET", path)
    check(pair, "DELETE", path)


def test_diagnoses(pair):
    tensors = next(calls(5))[0] | {"candidate": torch.ones(3, 2, 5, 40)}
    check(pair, "POST", "/v1/diagnose?return_html=true", pack(tensors))
    check(pair, "POST", "/v1/diagnose", pack(tensors), {"Accept": "text/html"})


def test_failures_after_the_reply_has_its_buffer(pair):
    slow = {name: torch.zeros(1 << 17, 1, dtype=torch.float16) for name in "qkv"}
    check(pair, "POST", "/v1/attention?timeout_ms=20", pack(slow), status=504)
    for each in pair:
        path = Cache(each.server, "narrow", dtype="f16").path
    overflowing = {name: 1e9 * t for name, t in normal(1, 2, 2, 2000, 3, 12).items()}
    check(pair, "POST", f"{path}/attention?position=0", pack(overflowing), status=400)


@pytest.mark.parametrize("path", ["/v1/attention", "/v2/models/attention/infer"])
def test_errors_quote_nothing_past_a_body_that_is_cut_short(pair, path):
    filler = b" " * LEAST_POOLED
    for body in filler + b'{"q": "abc', filler + b'{"q": 1e', filler + b"N", pack(batch(600))[:-9]:
        check(pair, "POST", path, body, status=400)
