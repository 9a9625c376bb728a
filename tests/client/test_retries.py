"""The client sends a call again only where that is harmless. A proxy breaks its connections."""

import asyncio
import re
import socket
import socketserver
import struct
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

import attnd
from attnd import _transport

GEOMETRY = {"layers": 1, "kv_heads": 1, "head_dim": 2, "dtype": "f32"}
ROWS, TOKENS = np.ones((64, 2), np.float32), [*range(64)]


def read_message(stream):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if not (line := stream.readline()):
            raise ConnectionResetError
        head += line
    return head + stream.read(int(re.search(rb"Content-Length: (\d+)", head)[1]))


class Relay(socketserver.StreamRequestHandler):
    def handle(self):
        proxy = self.server
        proxy.connections.append(self.connection)
        with suppress(ConnectionError):
            while self.relay(proxy, read_message(self.rfile)):
                pass
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()

    def relay(self, proxy, request):
        if self.connection in proxy.forgotten:
            return False
        with socket.create_connection(("127.0.0.1", proxy.upstream)) as upstream:
            upstream.sendall(request)
            with upstream.makefile("rb") as stream:
                reply = read_message(stream)
        proxy.delivered += 1
        spoil, proxy.spoil = proxy.spoil, None
        self.connection.sendall(spoil(reply) if spoil else reply)
        return not spoil


class Proxy(socketserver.ThreadingTCPServer):
    """`spoil` changes the next reply, after which its connection is reset. A `forgotten`
    connection is reset at its next request, as a NAT does it."""

    daemon_threads = True

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Relay)
        self.url, self.upstream = f"127.0.0.1:{self.server_address[1]}", upstream
        self.connections, self.forgotten, self.delivered, self.spoil = [], [], 0, None

    def forget(self):
        self.forgotten = [*self.connections]

    def close_idle(self):
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as running:
        threading.Thread(target=running.serve_forever, args=[0.005], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def direct(client):
    with client.create_cache("retries", **GEOMETRY) as cache:
        cache.write(ROWS, ROWS, position=0)
        cache.publish(0, TOKENS)
        yield cache


@pytest.fixture(params=["blocking", "async"])
def call(request, proxy, direct):
    """Makes a named call through the proxy, on a client that has a connection open."""
    client = (attnd.Client if request.param == "blocking" else attnd.AsyncClient)(proxy.url)
    file = direct.export_sequence(0)

    def finish(result):
        return asyncio.run(result) if asyncio.iscoroutine(result) else result

    finish(client.info())
    proxy.delivered = 0
    yield lambda name: finish((ONCE | IDEMPOTENT)[name][0](client, client.cache("retries"), file))
    finish(client.close())


def lengths(cache):
    """Of its sequences, in order; or None if it is gone."""
    with suppress(attnd.NotFound):
        return sorted(each for (each,) in cache.info().lengths.values())


# Each call, and the lengths that it leaves.
ONCE = {
    "new_sequence": (lambda _, cache, __: cache.new_sequence(), [0, 64]),
    "fork": (lambda _, cache, __: cache.fork(0, 1, 9), [9, 64]),
    "match": (lambda _, cache, __: cache.match(1, TOKENS), [64, 64]),
    "delete_sequence": (lambda _, cache, __: cache.delete_sequence(0), []),
    "delete": (lambda _, cache, __: cache.delete(), None),
}
IDEMPOTENT = {
    "attention": (lambda client, *_: client.attention(ROWS, ROWS, ROWS), [64]),
    "diagnose": (lambda client, *_: client.diagnose(ROWS, ROWS, ROWS, ROWS), [64]),
    "caches": (lambda client, *_: client.caches(), [64]),
    "create_cache": (lambda client, *_: client.create_cache("retries", **GEOMETRY), [64]),
    "write": (lambda _, cache, __: cache.write(ROWS, ROWS, position=64), [128]),
    "publish": (lambda _, cache, __: cache.publish(0, TOKENS), [64]),
    "fork, replacing": (lambda _, cache, __: cache.fork(0, 1, 9, replace=True), [9, 64]),
    "match, replacing": (lambda _, cache, __: cache.match(1, TOKENS, replace=True), [64, 64]),
    "export_sequence": (lambda _, cache, __: cache.export_sequence(0), [64]),
    "import_sequence": (lambda _, cache, file: cache.import_sequence(1, file), [64, 64]),
}
CUTS = pytest.mark.parametrize("cut", [0, 20, -2], ids=["before", "in the head", "in the body"])


@CUTS
@pytest.mark.parametrize("name", ONCE)
def test_a_call_that_cannot_be_repeated_is_sent_once(proxy, direct, call, name, cut):
    proxy.spoil = lambda reply: reply[:cut]
    with pytest.raises(ConnectionResetError, match="may have taken effect"):
        call(name)
    assert (proxy.delivered, lengths(direct)) == (1, ONCE[name][1])


@CUTS
@pytest.mark.parametrize("name", IDEMPOTENT)
def test_an_idempotent_call_survives_a_lost_reply(proxy, direct, call, name, cut):
    proxy.spoil = lambda reply: reply[:cut]
    call(name)
    assert (proxy.delivered, lengths(direct)) == (2, IDEMPOTENT[name][1])


@pytest.mark.parametrize("stale", [Proxy.close_idle, Proxy.forget])
@pytest.mark.parametrize("name", ONCE | IDEMPOTENT)
def test_a_stale_connection_fails_no_call(proxy, direct, call, name, stale):
    stale(proxy)
    call(name)
    assert (proxy.delivered, lengths(direct)) == (1, (ONCE | IDEMPOTENT)[name][1])


def test_a_proxys_503_may_hide_a_call_that_worked(proxy, direct, call):
    proxy.spoil = lambda _: b"HTTP/1.1 503 Reset\r\nContent-Length: 0\r\n\r\n"
    with pytest.raises(attnd.Unavailable):
        call("new_sequence")
    assert lengths(direct) == [0, 64]


def test_a_refusal_that_asks_for_a_retry_gets_one(proxy, call):
    proxy.spoil = lambda _: b"HTTP/1.1 503 Busy\r\nRetry-After: 0\r\nContent-Length: 0\r\n\r\n"
    call("new_sequence")
    assert proxy.delivered == 2


def test_a_long_write_into_a_window_is_not_called_a_conflict(proxy):
    rows = np.ones((1000, 2), np.float32)
    with attnd.Client(proxy.url).create_cache("windowed", **GEOMETRY, window=16) as cache:
        cache.write(ROWS, ROWS, position=0)
        proxy.spoil = lambda reply: reply[:20]
        with pytest.raises(ConnectionResetError, match="may have taken effect"):
            cache.write(rows, rows, position=64)
        assert lengths(cache) == [1064]


def test_a_true_conflict_is_heard_after_an_idle_timeout(proxy, direct):
    cache = attnd.Client(proxy.url).cache("retries")
    for close in (lambda: None, proxy.close_idle):
        cache.info()
        opened = len(proxy.connections)
        close()
        time.sleep(_transport._TRUSTED_IDLE_S)
        with pytest.raises(attnd.Conflict):
            cache.write(ROWS, ROWS, position=65)
        assert len(proxy.connections) - opened == (close == proxy.close_idle)


def test_new_connections_do_not_pile_up(server, direct):
    with attnd.Client(server.url) as client:
        cache = client.cache("retries")
        for _ in range(20):
            cache.delete_sequence(cache.new_sequence())
        assert len(client._link._idle) == 1
