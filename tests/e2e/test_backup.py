"""GET /v1/backup"""

import io
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import numpy as np
import pytest
from loopback import until
from stored import (
    BLOCK_BYTES,
    check_filled,
    create,
    fill,
    folder_contents,
    holds,
    rows,
    serving,
    text,
    traces,
    write,
)

SECRET = list(range(100_000, 100_300))


def begin_backup(server):
    connection = server.connect()
    connection.request("GET", "/v1/backup")
    return connection, connection.getresponse()


def backup(server):
    connection, reply = begin_backup(server)
    with closing(connection):
        assert (reply.status, reply.headers["Content-Type"]) == (200, "application/x-tar")
        return reply.read()


def unpack(archive, folder):
    folder.mkdir()
    subprocess.run(["tar", "-xC", folder], input=archive, capture_output=True)
    return folder


def test_a_backup_has_what_is_unsaved_and_nothing_that_was_deleted(tmp_path):
    with serving(tmp_path / "data") as (server, client):
        fill(client)
        cache = create(client)
        write(cache, 0, SECRET)
        cache.save(0)
        cache.fork(0, 1, 70)
        cache.delete_sequence(0)
        archive = backup(server)
    assert traces(archive, SECRET) == 70
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        assert members.getnames()[-1] == "index.sqlite"
        assert all(member.mode & 0o77 == 0 for member in members)
    for _ in range(2):
        restored = tmp_path / "restored"
        with serving(restored if restored.exists() else unpack(archive, restored)) as (_, client):
            check_filled(client)
            assert holds(client.cache("kept"), 1, SECRET[:70])


def test_a_backup_under_writes_deletions_and_eviction_is_one_moment(tmp_path):
    """One caller adds a token to two caches in turn. Another writes, evicts and deletes."""
    done = threading.Event()
    flags = f"--cache-memory={30 * BLOCK_BYTES}"
    with serving(tmp_path / "data", flags) as (server, client), ThreadPoolExecutor() as pool:
        caches, other = [create(client, name, layers=1) for name in "ab"], create(client)

        def append():
            for position in count():
                k = np.stack([rows([position], 0)] * 2)
                for cache in caches:
                    cache.write(k, -k, layout="blhd", position=position)
                if done.wait(0.005):
                    return

        def churn():
            for sequence in count():
                write(other, sequence, text(sequence, 300))
                if sequence >= 9:
                    other.delete_sequence(sequence - 9)
                if done.is_set():
                    return

        callers = [pool.submit(append), pool.submit(churn)]
        try:
            until(lambda: server.gauge("spills_total") > 9)
            archives = [backup(server) for _ in range(3)]
        finally:
            done.set()
        for caller in callers:
            caller.result()
    for number, archive in enumerate(archives):
        with serving(unpack(archive, tmp_path / str(number))) as (_, client):
            a, b = (client.cache(name).info().lengths for name in "ab")
            assert a[0] == a[1]
            assert b[0] == b[1]
            assert a[0][0] - b[0][0] in (0, 1)
            lengths = client.cache("kept").info().lengths
            assert len(lengths) in range(5, 11)
            assert list(lengths) == list(range(min(lengths), max(lengths) + 1))
            for sequence in list(lengths)[:-1]:
                assert holds(client.cache("kept"), sequence, text(sequence, 300))


def test_what_is_deleted_during_a_backup_is_in_it_and_is_erased_afterwards(tmp_path):
    tokens = SECRET + text(0, 30_000)  # more than the socket's buffers take
    with serving(tmp_path / "data") as (server, client):
        cache = create(client)
        write(cache, 0, tokens)
        connection, reply = begin_backup(server)
        with closing(connection):
            cache.delete()
            second, refusal = begin_backup(server)
            with closing(second):
                assert refusal.status == 503
            archive = reply.read()
        until(lambda: traces(folder_contents(tmp_path / "data"), SECRET[:3]) == 0)
    with serving(unpack(archive, tmp_path / "restored")) as (_, client):
        assert holds(client.cache("kept"), 0, tokens)


def test_a_backup_may_begin_as_soon_as_the_last_has_arrived(tmp_path):
    with serving(tmp_path / "data") as (server, client):
        write(create(client), 0, text(0, 100))
        assert len({len(backup(server)) for _ in range(50)}) == 1


def test_a_backup_that_was_cut_off_is_refused(tmp_path):
    with serving(tmp_path / "data") as (server, client):
        write(create(client), 0, text(0, 100))
        archive = backup(server)
    for end in 512, 1024, 30_000, len(archive) - 20_000, len(archive) - 2048:
        folder = unpack(archive[:end], tmp_path / str(end))
        with pytest.raises(RuntimeError, match="a backup that was cut off"), serving(folder):
            pass


def test_a_backup_needs_a_data_folder(server):
    connection, reply = begin_backup(server)
    with closing(connection):
        assert reply.status == 409
        assert b"--data-dir" in reply.read()
