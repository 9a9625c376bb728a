"""Each allocation of a request fails in turn."""

import http.client
import json
import mmap
import re
from itertools import count, pairwise

import pytest
import torch
from wire import TINY, normal, pack

from bench.launch import BINARY, Server

pytestmark = pytest.mark.native

TENSORS = normal(2, 2, 1, 70, 70, 8)
SMALL = normal(1, 1, 1, 4, 4, 2)
CACHE = "/v1/caches/c"
REQUESTS = {
    "json": ("/v1/attention", json.dumps(TINY | {"options": {"scale": 0.12345678901234567}})),
    "sparse": (
        "/v1/attention?sparse=xattention&block_size=8&max_rel_l2=1e-5",
        pack(TENSORS | {"mask": torch.arange(70) > 3}),
    ),
    "split": ("/v1/attention", pack(normal(1, 1, 1, 1, 8192, 64))),
    "refused": ("/v1/attention?colour=red", pack(SMALL)),
    "diagnose": ("/v1/diagnose", pack(SMALL | {"candidate": SMALL["q"]})),
    "write": (
        f"{CACHE}/attention",
        pack(TENSORS | {"positions": torch.tensor([65, 0]), "seq_ids": torch.tensor([0, 1])}),
    ),
    "v2": (
        "/v2/models/attention/infer",
        json.dumps(
            {
                "id": "a",
                "inputs": [
                    {"name": name, "datatype": "FP32", "shape": [1, 1], "data": [1]}
                    for name in "qkv"
                ],
            }
        ),
    ),
    "fork": (f"{CACHE}/sequences/0/fork", '{"to": 1}'),
}


class Victim:
    def __init__(self, server, counts):
        self.connection, self.counts = server.connect(), counts

    def send(self, method, path, body=None):
        """The status and the body, or no status if the server dropped the connection."""
        try:
            self.connection.request(method, path, body)
            response = self.connection.getresponse()
            return response.status, response.read()
        except (OSError, http.client.HTTPException):
            self.connection.close()
            return None, b""

    def reset(self):
        self.send("DELETE", CACHE)
        self.send("PUT", CACHE, '{"layers": 1, "kv_heads": 1, "head_dim": 8, "dtype": "int8"}')
        self.send("POST", f"{CACHE}/attention?position=0", pack({n: TENSORS[n][:1] for n in "kv"}))
        return self.state()

    def state(self):
        listing = re.sub(rb'"idle_s":[\d.]+', b"", self.send("GET", CACHE)[1])
        return listing, self.send("GET", f"{CACHE}/sequences/0")

    def sweep(self, name):
        """Returns how many of the request's allocations made it fail."""
        self.reset()
        expected, failures = self.send("POST", *REQUESTS[name]), 0
        for nth in count(1):
            before = self.reset()
            self.counts[0] = nth
            status, body = self.send("POST", *REQUESTS[name])
            spared, self.counts[0] = self.counts[0] > 0, 0
            assert status in (expected[0], 503, None), (nth, body)
            if name == "json" and status == 200:
                assert json.loads(body)["output"] == json.loads(expected[1])["output"]
            if status == 503 or (status is None and name != "fork"):  # whose reply comes after it
                assert self.state() == before, nth
                failures += 1
            if spared:
                return failures


@pytest.mark.parametrize("name", REQUESTS)
def test_no_crash_no_leak_and_no_change(name, tmp_path):
    (tmp_path / "counts").write_bytes(bytes(16))
    environment = {
        "LD_PRELOAD": str(BINARY.with_name("failing-malloc.so")),
        "FAILING_MALLOC": str(tmp_path / "counts"),
    }
    with (
        open(tmp_path / "counts", "r+b") as file,
        Server("--threads=2", "--log=none", env=environment) as server,
    ):
        victim = Victim(server, memoryview(mmap.mmap(file.fileno(), 16)).cast("q"))
        live = []
        for _ in range(4):
            assert victim.sweep(name) > 0
            live.append(victim.counts[1])
    # A leak grows with each sweep; threads that are ending make the count waver.
    assert not all(before < after for before, after in pairwise(live)), live
