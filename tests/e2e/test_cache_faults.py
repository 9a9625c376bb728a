"""Caches under abandoned calls, odd names, long listings and full memory."""

import json
import subprocess
from contextlib import contextmanager

import pytest
import stored
import torch
from loopback import until
from replicas import serving
from s3_mock import S3
from wire import Cache, endless, pack, post_head, raw, send

from bench.launch import ROOT, Server

ONE = {"layers": 1, "kv_heads": 1, "head_dim": 1}


def tokens(count, width=1):
    return {name: torch.ones(count, width) for name in "kv"}


@contextmanager
def long_read(server, cache):
    """Sequence 0 is long, and is being read for minutes. Sequence 1 is short."""
    tensors = endless()
    cache.attend({"k": tensors["k"], "v": tensors["v"]}, position=0)
    cache.attend(tokens(3) | {"seq_ids": torch.tensor([1])}, position=0)
    body = pack({"q": tensors["q"]})
    with raw(server, post_head(len(body), f"{cache.path}/attention") + body):
        until(lambda: server.gauge("in_flight_bytes") > 4 << 20)  # it has its plan and its reply
        yield
    until(lambda: server.gauge("queue_depth") == 0)


def changes_to_sequence_0(cache):
    fork = json.dumps({"to": 0, "replace": True}).encode()
    file = cache.send("GET", "/sequences/1").body
    return [
        ("DELETE", "/sequences/0", b""),
        ("PUT", "/sequences/0", file),
        ("POST", "/sequences/1/fork", fork),
    ]


def test_a_change_that_is_abandoned_or_late_does_nothing_and_blocks_no_reader():
    with Server("--threads=1") as server:
        cache = Cache(server, "held", **ONE)
        with long_read(server, cache):
            for method, path, body in changes_to_sequence_0(cache):
                cache.send(method, f"{path}?timeout_ms=50", body).error(504)
                head = post_head(len(body), cache.path + path).replace(b"POST", method.encode(), 1)
                with raw(server, head + body):
                    until(lambda: server.gauge("queue_depth") == 2)
                    for sequence in 0, 1:
                        step = {"q": torch.ones(1, 1), "seq_ids": torch.tensor([sequence])}
                        assert cache.attend(step, timeout_ms=60000).status == 200
                until(lambda: server.gauge("queue_depth") == 1)
        assert cache.lengths() == {0: [1 << 20], 1: [3]}


def test_the_log_says_whether_a_leavers_write_was_made():
    with Server() as server:
        cache = Cache(server, "left", **ONE | {"value_dim": 1024})
        tensors = {"q": torch.ones(8000, 1), "k": torch.ones(1, 1), "v": torch.ones(1, 1024)}
        body = pack(tensors)  # whose reply fits no socket's buffer
        with raw(server, post_head(len(body), f"{cache.path}/attention?position=0") + body):
            until(lambda: cache.lengths() == {0: [1]})
        until(lambda: "unacknowledged" in server.log())
        line = next(json.loads(x) for x in server.log().splitlines() if "unacknowledged" in x)
        assert (line["status"], server.gauge("unacknowledged_changes_total")) == (200, 1)


@pytest.mark.parametrize(
    "path",
    [
        "chat%00x",
        "chat%2Fsequences%2F0",
        "chat%2fsequences/0",
        "chat%2F",
        "chat/",
        "chat//",
        "chat/sequences/",
        "chat/sequences/0%00",
        "chat/sequences/" + "0" * 300 + "9",
        "chat/sequences/18446744073709551616",
        "chat%2500",
    ],
)
def test_no_odd_name_deletes_another_object(server, path):
    cache = Cache(server, "chat", **ONE)
    cache.attend(tokens(1), position=0)
    assert send(server, "DELETE", f"/v1/caches/{path}").status in (400, 404, 405)
    assert cache.lengths() == {0: [1]}
    assert send(server, "DELETE", "/v1/caches/%63hat").status == 200


def test_listings_are_paged_on_request_and_bounded():
    with Server("--max-in-flight=4M") as server:
        caches = [Cache(server, name, **ONE | {"layers": 200}) for name in "cab"]
        ones = torch.ones(500, 1, 1, 1)
        for first in range(0, 4000, 500):
            batch = {"k": ones, "v": ones, "seq_ids": 3 * torch.arange(first, first + 500)}
            assert caches[1].attend(batch, position=0).status == 200
        assert "limit and after" in send(server, "GET", "/v1/caches").error(413)["message"]
        page = send(server, "GET", "/v1/caches?limit=2").json
        assert ([each["name"] for each in page["caches"]], page["next"]) == (["a", "b"], "b")
        assert "next" not in send(server, "GET", "/v1/caches?limit=2&after=b").json
        page, ids = page["caches"][0], []
        while ids.extend(each["id"] for each in page["sequences"]) or "next" in page:
            page = caches[1].send("GET", f"?limit=1000&after={page['next']}").json
        assert ids == list(range(0, 12000, 3))
        for query in "limit=0", "after=x", "page=2":
            caches[1].send("GET", f"?{query}").error(400)


def fill(cache, chunk, width):
    length = 0
    while cache.attend(tokens(chunk, width), position=length).status == 200:
        length += chunk
    return length


def test_a_full_cache_takes_what_does_not_make_it_fuller():
    with Server("--cache-memory=2M") as server:
        cache = Cache(server, "full", **ONE | {"head_dim": 64})
        length = fill(cache, 64, 64)
        while (
            cache.send(
                "POST", "/sequences/0/fork", {"to": len(cache.lengths()), "length": 0}
            ).status
            == 200
        ):
            pass
        file = cache.send("GET", "/sequences/0").body
        assert cache.attend(tokens(1000, 64), position=length - 1000).status == 200
        assert cache.send("PUT", "/sequences/0", file).status == 200
        cache.attend(tokens(1064, 64), position=length - 1000).error(507)
        assert server.gauge("cache_held_bytes") <= (2 << 20) + (64 << 10)
        shorter = {"to": 0, "length": length - 10, "replace": True}
        assert cache.send("POST", "/sequences/0/fork", shorter).status == 200
        assert cache.attend(tokens(1, 64), position=100).status == 200
        assert server.gauge("cache_bytes") < 1 << 18


@pytest.mark.parametrize("width", [5, 64])
def test_freed_pages_serve_another_geometry(width):
    with Server("--cache-memory=32M") as server:
        first = Cache(server, "first", **ONE | {"head_dim": width})
        ones, count = torch.ones(1, 1, 6400 * 5 // width, width), 0
        while (
            first.attend(
                {"k": ones, "v": ones, "seq_ids": torch.tensor([count])}, position=0
            ).status
            == 200
        ):
            count += 1
        for sequence in range(count):
            if sequence % 8:
                first.send("DELETE", f"/sequences/{sequence}")
        assert server.gauge("cache_held_bytes") > 4 * server.gauge("cache_bytes")
        fill(Cache(server, "second", **ONE | {"head_dim": 96}), 640, 96)
        assert server.gauge("cache_bytes") > 0.85 * (32 << 20)
        assert first.attend({"q": ones[:, :, :1]}).output.eq(1).all()


@pytest.mark.native
def test_sigterm_is_heard_while_expiry_waits_for_the_disk(tmp_path):
    library, stall = tmp_path / "stalled.so", tmp_path / "stall"
    source = ROOT / "tests/faults/stalled_disk.c"
    subprocess.check_call(["cc", "-shared", "-fPIC", "-o", library, source])
    environment = {"LD_PRELOAD": str(library), "DISK_STALL": str(stall)}
    with Server(f"--data-dir={tmp_path}/kv", "--drain-delay-s=600", env=environment) as server:
        Cache(server, "brief", ttl_s=1)
        stall.touch()
        try:
            until(lambda: "stalled" in server.log())
            server.process.terminate()
            until(lambda: send(server, "GET", "/readyz").status == 503)
        finally:
            stall.unlink()


def test_a_cache_that_another_server_deleted_gives_its_memory_back(tmp_path):
    with S3() as s3, serving(tmp_path / "a", s3.url) as a, serving(tmp_path / "b", s3.url) as b:
        stored.write(stored.create(a), 0, [1])
        a.cache("kept").save(0)
        assert stored.holds(b.cache("kept"), 0, [1])
        a.cache("kept").delete()
        until(lambda: send(b.server, "GET", "/v1/caches/kept").status == 404)
        until(lambda: b.server.gauge("cache_bytes") == 0)
