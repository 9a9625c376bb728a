"""Three servers behind HAProxy, as they come and go."""

import http.client
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy
from cluster import Cluster
from loopback import until

import attnd

Q, K, V = np.random.default_rng(0).standard_normal((3, 1, 2, 64, 32), np.float32)
NAMES = [f"chat-{i}" for i in range(60)]


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.open()
        cluster.start(2, 3, 4)
        yield cluster


@pytest.fixture
def client(cluster):
    with attnd.Client(cluster.url, retries=0) as client:
        yield client


def held(replica):
    return {cache.name for cache in attnd.Client(replica.url).caches()}


def build(client, name):
    """Makes a cache with contents of its own, and returns what attending over it gives."""
    cache = client.create_cache(name, layers=1, kv_heads=2, head_dim=32, dtype="f32")
    return cache.attention(Q, K, V + sum(name.encode()), position=0).output


def intact(client, outputs):
    return all(
        np.array_equal(client.cache(name).attention(Q).output, output)
        for name, output in outputs.items()
    )


def test_a_rolling_restart_loses_no_request(cluster, client):
    expected = client.attention(Q, K, V).output
    done = threading.Event()

    def load():
        # One connection throughout: the client would hide a broken one by opening another.
        with closing(http.client.HTTPConnection(cluster.url.removeprefix("http://"))) as connection:
            while not done.is_set():
                connection.request("POST", "/v1/attention", body)
                reply = connection.getresponse()
                assert (reply.status, reply.will_close) == (200, False)
                assert np.array_equal(safetensors.numpy.load(reply.read())["output"], expected)

    body = safetensors.numpy.save({"q": Q, "k": K, "v": V})
    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load) for _ in range(4)]
        try:
            for n in (2, 3, 4):
                assert cluster.stop(n, signal.SIGTERM) == 0
                cluster.start(n)
            until(lambda: cluster.replicas[4].gauge("tokens_total") or loads[0].done())
        finally:
            done.set()
        for each in loads:
            each.result()


def test_stateless_calls_avoid_a_busy_replica(cluster, client):
    endless = np.zeros((3, 1 << 20, 1), np.float16)
    body = safetensors.numpy.save(dict(zip("qkv", endless, strict=True)))
    with closing(http.client.HTTPConnection(cluster.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/attention", body)
        until(lambda: any(each.gauge("queue_depth") for each in cluster.replicas.values()))
        (busy,) = (each for each in cluster.replicas.values() if each.gauge("queue_depth"))
        for _ in range(30):
            client.attention(Q, K, V)
        assert busy.gauge("tokens_total") == 0
    until(lambda: busy.gauge("queue_depth") == 0)  # leaving cancels it, through the balancer too


def test_caches_stay_reachable_when_a_replica_joins_and_over_a_reload(cluster, client):
    outputs = {name: build(client, name) for name in NAMES}
    assert all(map(held, cluster.replicas.values()))
    cluster.start(5)
    assert intact(client, outputs)
    outputs |= {f"new-{name}": build(client, f"new-{name}") for name in NAMES}
    assert held(cluster.replicas[5])
    client.close()
    cluster.reload()
    assert intact(client, outputs)


def test_a_draining_replicas_caches_can_be_moved(cluster, client):
    cluster.start(5, drain_s=60)
    outputs = {name: build(client, name) for name in NAMES}
    cluster.drain(5)
    files = {name: client.cache(name).export_sequence(0) for name in held(cluster.replicas[5])}
    assert files
    outputs |= {f"new-{name}": build(client, f"new-{name}") for name in NAMES}
    assert held(cluster.replicas[5]) == set(files)
    cluster.stop(5, signal.SIGTERM)
    for name, file in files.items():
        cache = client.create_cache(name, layers=1, kv_heads=2, head_dim=32, dtype="f32")
        cache.import_sequence(0, file)
    assert intact(client, outputs)


def test_a_killed_replica_loses_only_its_own_caches(cluster, client):
    outputs = {name: build(client, name) for name in NAMES}
    lost = held(cluster.replicas[3])
    assert lost
    cluster.stop(3, signal.SIGKILL)
    assert intact(client, {name: outputs[name] for name in outputs.keys() - lost})
    for name in lost:
        with pytest.raises(attnd.NotFound, match=name):
            client.cache(name).attention(Q)
        assert np.array_equal(build(client, name), outputs[name])
    cluster.start(3)
    assert intact(client, outputs)


def test_the_404_comes_before_the_health_check_notices(cluster, client):
    outputs = {name: build(client, name) for name in NAMES}
    name = min(held(cluster.replicas[3]))
    cluster.replicas[3].process.kill()
    cluster.replicas[3].process.wait()
    with pytest.raises(attnd.NotFound):
        client.cache(name).attention(Q)
    build(client, name)
    assert intact(client, {name: outputs[name]})


def test_with_no_replica_the_error_is_in_attnds_form(cluster, client):
    for n in (2, 3, 4):
        cluster.stop(n, signal.SIGKILL)
    with pytest.raises(attnd.Unavailable, match="no replica is ready"):
        client.attention(Q, K, V)
