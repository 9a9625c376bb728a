"""Replicas that share a bucket of a real server."""

import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from cluster import Cluster
from replicas import save_status, serving
from stored import create, holds, text, write

import attnd
from bench.s3_servers import KEYS

TOKENS = text(0, 400)


@pytest.fixture
def replica(url, tmp_path):
    return lambda name: serving(tmp_path / name, url)


def test_saves_and_prefixes_reach_another_server_and_deletions_empty_the_bucket(
    replica, store, url
):
    with replica("a") as a, replica("b") as b:
        cache = create(a, ttl_s=1e5)
        write(cache, 5, TOKENS[:300])
        cache.save(5)
        cache.publish(5, TOKENS[:300], "salt")
        write(cache, 5, TOKENS[300:310], 300)
        cache.save(5)
        assert sum("/rows/" in key for key in store.keys(url)) == 2
        with pytest.raises(attnd.Conflict, match="another geometry"):
            create(b, dtype="f16")
        other = b.cache("kept")
        assert (other.info().ttl_s, other.info().lengths) == (1e5, {5: [310, 310]})
        assert other.match(6, TOKENS, "salt") == 256
        assert holds(other, 6, TOKENS[:256])
        assert holds(other, 5, TOKENS[:310])
        other.delete_sequence(5)
        assert not any("/rows/" in key for key in store.keys(url))
        other.delete()
        assert not any("/data/" in key for key in store.keys(url))


def test_a_listing_of_several_pages_is_signed_and_read_whole(replica, store, url, tmp_path):
    with replica("a") as a:
        write(create(a), 0, TOKENS)
        a.cache("kept").save(0)
        incarnation = store.keys(url)[-1].partition("/rows/")[0]
        store.curl("-T", __file__, f"{store.bucket}/{incarnation}/blocks/[1-1001]")
        assert len(store.keys(url)) == 1000
        a.cache("kept").delete()
        assert not any("/data/" in key for key in store.keys(url))


def test_of_two_servers_that_save_one_sequence_one_is_told(replica):
    with replica("a") as a, replica("b") as b:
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


def test_the_bucket_repairs_a_folder_and_its_own_damage_is_named(replica, store, url, tmp_path):
    with replica("a") as a:
        for sequence in 0, 1:
            write(create(a), sequence, TOKENS)
            a.cache("kept").save(sequence)
    for path in (tmp_path / "a/pages").iterdir():
        path.write_bytes(b"garbage")
    store.curl(
        "-XDELETE", f"{store.bucket}/{next(key for key in store.keys(url) if '/rows/1/' in key)}"
    )
    for name in "ab":
        with replica(name) as client:
            assert holds(client.cache("kept"), 0, TOKENS)
            with pytest.raises(attnd.Damaged, match="sequence 1 of cache 'kept'"):
                client.cache("kept").export_sequence(1)


def test_a_store_that_hangs_delays_little_and_loses_nothing(replica, store):
    with replica("a") as a:
        cache = create(a)
        write(cache, 0, TOKENS)
        store.process.send_signal(signal.SIGSTOP)
        try:
            write(cache, 1, TOKENS)
            cache.publish(1, TOKENS)
            assert cache.match(2, TOKENS) == 384
            assert save_status(a, 0, "timeout_ms=300") == 504
        finally:
            store.process.send_signal(signal.SIGCONT)
        cache.save(0)
    with replica("b") as b:
        assert holds(b.cache("kept"), 0, TOKENS)


def test_wrong_keys_are_named_at_start_up(url, tmp_path):
    wrong = KEYS | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    with (
        pytest.raises(RuntimeError, match=r"valid keys.*HTTP 403 SignatureDoesNotMatch"),
        serving(tmp_path, url, env=wrong),
    ):
        pass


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
    with replica("a") as a:
        write(create(a), 0, TOKENS[:100])
        a.cache("kept").save(0)
        write(a.cache("kept"), 0, TOKENS[100:], 100)
    for path in (tmp_path / "a/pages").iterdir():
        path.write_bytes(b"garbage")
    with replica("a") as a, pytest.raises(attnd.Damaged):
        a.cache("kept").export_sequence(0)


def test_a_server_with_another_geometry_harms_no_save(replica):
    with replica("a") as a, replica("b") as b:
        ours, theirs = create(a), create(b, model="other")
        write(ours, 0, TOKENS)
        ours.save(0)
        for call in partial(write, theirs, 0, TOKENS), partial(theirs.delete_sequence, 0):
            with pytest.raises(attnd.Conflict, match="another geometry"):
                call()
        theirs.delete()
        assert holds(b.cache("kept"), 0, TOKENS)


def test_a_sequence_that_was_only_listed_goes_when_another_server_deletes_it(replica):
    with replica("a") as a, replica("b") as b:
        write(create(a), 0, TOKENS)
        a.cache("kept").save(0)
        assert list(b.cache("kept").info().lengths) == [0]
        a.cache("kept").delete_sequence(0)
        write(b.cache("kept"), 0, [7])
        assert holds(b.cache("kept"), 0, [7])
