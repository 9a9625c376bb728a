"""Servers that share a bucket."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from cluster import Cluster
from loopback import free_port
from stored import create, holds, text, write

import attnd
from bench.launch import Server

TOKENS = text(0, 400)


@pytest.fixture
def replica(url, tmp_path):
    @contextmanager
    def start(name, store_url=url):
        flags = f"--data-dir={tmp_path / name}", f"--store-url={store_url}"
        with Server(*flags) as server, attnd.Client(server.url, retries=0) as client:
            yield server, client

    return start


def test_saves_and_prefixes_reach_another_server_and_deletions_empty_the_bucket(
    replica, store, url
):
    with replica("a") as (first, a), replica("b") as (_, b):
        cache = create(a, ttl_s=1e5)
        write(cache, 5, TOKENS[:300])
        cache.save(5)
        cache.publish(5, TOKENS[:300], "salt")
        uploads = first.gauge("store_uploads_total")
        write(cache, 5, TOKENS[300:310], 300)
        cache.save(5)
        assert first.gauge("store_uploads_total") == uploads + 1
        assert sum("/parts/" in key for key in store.keys(url)) == 2
        with pytest.raises(attnd.Conflict, match="another geometry"):
            create(b, dtype="f16")
        other = b.cache("kept")
        assert (other.info().ttl_s, other.info().lengths) == (1e5, {5: [310, 310]})
        assert other.match(6, TOKENS, "salt") == 256
        assert holds(other, 6, TOKENS[:256])
        assert holds(other, 5, TOKENS[:310])
        other.delete_sequence(5)
        assert not any("/parts/" in key or "/heads/" in key for key in store.keys(url))
        other.delete()
        assert store.keys(url) == []


def test_of_two_servers_that_save_one_sequence_one_is_told(replica):
    with replica("a") as (_, a), replica("b") as (_, b):
        caches = [create(a), create(b)]

        def save(index):
            try:
                caches[index].save(sequence)
            except attnd.Conflict:
                return False
            return True

        for sequence in range(12):
            if sequence % 2:
                write(caches[0], sequence, TOKENS[:10])
                caches[0].save(sequence)
            for index, cache in enumerate(caches):
                write(cache, sequence, text(index, 70))
            with ThreadPoolExecutor(2) as pool:
                saved = list(pool.map(save, range(2)))
            assert sorted(saved) == [False, True]
            loser = caches[saved.index(False)]
            assert holds(loser, sequence, text(saved.index(False), 70))
            loser.delete_sequence(sequence)
            assert holds(loser, sequence, text(saved.index(True), 70))


def test_a_server_that_comes_back_serves_the_later_save(replica):
    with replica("a") as (_, a):
        write(create(a), 0, TOKENS[:100])
        a.cache("kept").save(0)
        write(a.cache("kept"), 0, text(1, 5), 100)
    with replica("b") as (_, b):
        write(b.cache("kept"), 0, TOKENS[100:200], 100)
        b.cache("kept").save(0)
        with replica("a") as (_, a):
            assert holds(a.cache("kept"), 0, TOKENS[:200])
            write(a.cache("kept"), 0, TOKENS[200:], 200)
            a.cache("kept").save(0)
        time.sleep(2.1)
        assert holds(b.cache("kept"), 0, TOKENS)


def test_the_bucket_repairs_a_folder_and_its_own_damage_is_named(replica, store, url, tmp_path):
    with replica("a") as (_, a):
        for sequence in 0, 1:
            write(create(a), sequence, TOKENS)
            a.cache("kept").save(sequence)
    for path in (tmp_path / "a/pages").iterdir():
        path.write_bytes(b"garbage")
    store.curl(
        "-XDELETE", f"{store.bucket}/{next(key for key in store.keys(url) if '/parts/1/' in key)}"
    )
    for name in "ab":
        with replica(name) as (_, client):
            assert holds(client.cache("kept"), 0, TOKENS)
            with pytest.raises(attnd.Damaged, match="sequence 1 of cache 'kept'"):
                client.cache("kept").export_sequence(1)


def test_a_store_that_hangs_delays_little_and_loses_nothing(replica, store):
    with replica("a") as (_, a):
        cache = create(a)
        write(cache, 0, TOKENS)
        store.process.send_signal(signal.SIGSTOP)
        try:
            write(cache, 1, TOKENS)
            cache.publish(1, TOKENS)
            assert cache.match(2, TOKENS) == 384
            with pytest.raises(attnd.AttndError, match="deadline"):
                a._link.request("POST", f"{cache.path}/sequences/0/save?timeout_ms=300")
        finally:
            store.process.send_signal(signal.SIGCONT)
        cache.save(0)
    with replica("b") as (_, b):
        assert holds(b.cache("kept"), 0, TOKENS)


def test_a_store_that_is_down_or_refuses_is_named(replica, url, monkeypatch):
    causes = {f"http://127.0.0.1:{free_port()}/caches": "does not answer", url: "HTTP 403"}
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for store_url, cause in causes.items():
        with replica("a", store_url) as (_, a):
            cache = create(a)
            write(cache, 0, TOKENS)
            for call in (
                partial(cache.save, 0),
                partial(cache.export_sequence, 7),
                a.cache("x").info,
            ):
                with pytest.raises(attnd.Unavailable, match=cause):
                    call()
            assert holds(cache, 0, TOKENS)


def test_a_killed_replicas_caches_are_served_by_another(url, tmp_path):
    with Cluster(
        tmp_path, lambda n: (f"--data-dir={tmp_path / str(n)}", f"--store-url={url}")
    ) as cluster:
        cluster.open()
        cluster.start(2, 3, drain_s=0)
        with attnd.Client(cluster.url) as client:
            for seed in range(20):
                cache = create(client, f"chat-{seed}")
                write(cache, 0, text(seed, 100))
                cache.save(0)
            assert attnd.Client(cluster.replicas[2].url).caches()
            cluster.stop(2, signal.SIGKILL)
            for seed in range(20):
                cache = client.cache(f"chat-{seed}")
                write(cache, 0, text(seed, 110)[100:], 100)
                cache.save(0)
                assert holds(cache, 0, text(seed, 110))


def test_a_repair_never_undoes_what_was_written_after_the_save(replica, tmp_path):
    with replica("a") as (_, a):
        write(create(a), 0, TOKENS[:100])
        a.cache("kept").save(0)
        write(a.cache("kept"), 0, TOKENS[100:], 100)
    for path in (tmp_path / "a/pages").iterdir():
        path.write_bytes(b"garbage")
    with replica("a") as (_, a), pytest.raises(attnd.Damaged):
        a.cache("kept").export_sequence(0)


def test_a_server_with_another_geometry_harms_no_save(replica):
    with replica("a") as (_, a), replica("b") as (_, b):
        ours, theirs = create(a), create(b, model="other")
        write(ours, 0, TOKENS)
        ours.save(0)
        for call in partial(write, theirs, 0, TOKENS), partial(theirs.delete_sequence, 0):
            with pytest.raises(attnd.Conflict, match="another geometry"):
                call()
        theirs.delete()
        assert holds(b.cache("kept"), 0, TOKENS)


def test_a_sequence_that_was_only_listed_goes_when_another_server_deletes_it(replica):
    with replica("a") as (_, a), replica("b") as (_, b):
        write(create(a), 0, TOKENS)
        a.cache("kept").save(0)
        assert list(b.cache("kept").info().lengths) == [0]
        a.cache("kept").delete_sequence(0)
        write(b.cache("kept"), 0, [7])
        assert holds(b.cache("kept"), 0, [7])


def test_a_save_whose_answer_was_lost_is_no_conflict(url, replica):
    """A proxy passes the first manifest on, and then reports a failure."""
    lost = []

    class Proxy(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            with closing(HTTPConnection(urlsplit(url).netloc)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                data = reply.read()
            if self.command == "PUT" and "/heads/" in self.path and not lost:
                lost.append(self.path)
                self.close_connection = True
                self.wfile.write(b"HTTP/1.1 504 Lost\r\nContent-Length: 0\r\n\r\n")
                return
            self.send_response(reply.status)
            self.send_header("Content-Length", len(data))
            self.send_header("ETag", reply.headers["ETag"] or "")
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_PUT = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        with replica("a", f"http://127.0.0.1:{proxy.server_port}{urlsplit(url).path}") as (_, a):
            cache = create(a)
            write(cache, 0, TOKENS[:100])
            with pytest.raises(attnd.Unavailable, match="504"):
                cache.save(0)
            write(cache, 0, TOKENS[100:], 100)
            cache.save(0)
        proxy.shutdown()
    with replica("b") as (_, b):
        assert holds(b.cache("kept"), 0, TOKENS)
