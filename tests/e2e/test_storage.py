"""--data-dir: restarts, more data than memory, and a folder that has been harmed."""

import shutil
import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from loopback import until
from stored import (
    BLOCK_BYTES,
    HEADS,
    LAYERS,
    WIDTH,
    check_filled,
    create,
    deleted_from_fixtures,
    fill,
    folder_bytes,
    folder_contents,
    holds,
    serving,
    text,
    traces,
    write,
)

import attnd
from bench.launch import ROOT, Server


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


def kill(server):
    server.process.kill()
    server.process.wait()


def test_everything_is_back_after_a_restart_and_shares_its_pages(folder):
    with serving(folder) as (_, client):
        fill(client)
    assert all(
        stat.S_IMODE(path.stat().st_mode) & 0o77 == 0 for path in [folder, *folder.rglob("*")]
    )
    with serving(folder) as (_, client):
        check_filled(client)


@pytest.mark.parametrize("fixture", ["folder-v1", "released-ee094ba/folder", "storage-v2/folder"])
def test_a_folder_of_each_version_opens_whole(folder, fixture):
    shutil.copytree(ROOT / "tests/fixtures" / fixture, folder)
    for _ in range(2):  # as it is migrated, and afterwards
        with serving(folder) as (_, client):
            assert {"..", "empty", "narrow"} <= {each.name for each in client.caches()}
            check_filled(client)


def test_migration_erases_the_rows_that_version_1_had_kept(folder):
    shutil.copytree(ROOT / "tests/fixtures/released-ee094ba/folder", folder)
    published, deleted = text(6, 64), deleted_from_fixtures()
    assert traces(folder_contents(folder), deleted) > 120
    with serving(folder) as (_, client):
        cache = client.cache("versions")
        assert cache.match(9, published) == 64
        assert holds(cache, 9, published)
    assert traces(folder_contents(folder), deleted) == 0


SECRET, PUBLIC = list(range(100_000, 100_400)), list(range(200_000, 200_400))


@pytest.mark.parametrize("fields", [{}, {"sketch": True}, {"window": 500}])
def test_no_row_of_a_deleted_cache_reaches_another_caches_files(folder, fields):
    with serving(folder) as (_, client):
        write(create(client, "pins-the-slabs", **fields), 0, PUBLIC)
        write(create(client, "secret", **fields), 0, SECRET)
        client.cache("secret").delete()
        for sequence in range(4):
            write(create(client, **fields), sequence, PUBLIC[: 1 + 30 * sequence])
            client.cache("kept").save(sequence)
        assert traces(folder_contents(folder), PUBLIC[:91]) == 91
        assert traces(folder_contents(folder), SECRET) == 0


def keep_by_fork(cache, end):
    cache.fork(0, 1, end)
    cache.save(1)
    cache.delete_sequence(0)


def keep_by_unsaved_fork(cache, end):
    cache.fork(0, 1, end)
    cache.delete_sequence(0)


def keep_by_prefix(cache, end):
    cache.publish(0, SECRET[:end])
    cache.delete_sequence(0)
    cache.match(1, SECRET)


def keep_by_rollback(cache, end):
    for layer in range(LAYERS):
        k = np.zeros((HEADS, 1, WIDTH), np.float32)
        cache.write(k, k, kv_lens=[0], position=end, layer=layer)
    cache.save(0)
    cache.fork(0, 1)


@pytest.mark.parametrize(
    ("keep", "end"),
    [
        (keep_by_fork, 64),
        (keep_by_fork, 70),
        (keep_by_unsaved_fork, 10),
        (keep_by_prefix, 128),
        (keep_by_rollback, 100),
    ],
)
def test_deleted_rows_leave_the_folder_though_their_neighbours_stay(folder, keep, end):
    with serving(folder) as (_, client):
        cache = create(client)
        write(cache, 0, SECRET)
        cache.save(0)
        keep(cache, end)
        until(lambda: traces(folder_contents(folder), SECRET[end:]) == 0)
    with serving(folder) as (_, client):
        assert holds(client.cache("kept"), 1, SECRET[:end])


def test_deleted_rows_are_erased_after_a_crash_too(folder):
    with serving(folder) as (server, client):
        cache = create(client)
        write(cache, 0, PUBLIC[:64])
        cache.fork(0, 1)
        cache.fork(0, 2)
        for sequence, tokens in (1, SECRET), (2, PUBLIC[64:]):
            write(cache, sequence, tokens[:128], 64)
        cache.save(1)
        cache.save(2)
        cache.delete_sequence(1)
        kill(server)
    with serving(folder) as (_, client):
        until(lambda: traces(folder_contents(folder), SECRET) == 0)
        assert holds(client.cache("kept"), 2, PUBLIC[:192])


def test_saves_write_only_what_is_new_and_deletions_free_the_disk(folder):
    with serving(folder) as (server, client):
        cache, tokens = create(client), text(0, 6430)
        write(cache, 0, tokens[:6410])
        for sequence in range(5):
            if sequence:
                cache.fork(0, sequence)
            cache.save(sequence)
        for position in range(6410, 6430):
            write(cache, 0, tokens[position : position + 1], position)
            cache.save(0)
        assert server.gauge("data_written_bytes_total") <= (101 + 20 + 2) * BLOCK_BYTES
        assert folder_bytes(folder / "pages") == 102 * BLOCK_BYTES
        kill(server)
    with serving(folder) as (server, client):
        cache = client.cache("kept")
        assert holds(cache, 0, tokens)
        cache.delete_sequence(0)
        assert holds(cache, 4, tokens[:6410])
        cache.delete()
        assert folder_bytes(folder / "pages") == 0
        kill(server)
    with serving(folder) as (_, client):
        assert client.caches() == []


def test_changes_reach_the_disk_unasked(folder):
    with serving(folder) as (server, client):
        write(create(client), 0, text(0, 64))
        deadline = time.monotonic() + 60
        while (
            server.gauge("data_written_bytes_total") < BLOCK_BYTES and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        create(client)  # which waits for that write to end
        kill(server)
    with serving(folder) as (_, client):
        assert holds(client.cache("kept"), 0, text(0, 64))


def test_ten_times_the_memory_is_served_to_several_callers(folder):
    memory = 24 * BLOCK_BYTES
    with serving(folder, f"--cache-memory={memory}") as (server, client):
        cache = create(client)

        def converse(first):
            for position in 0, 200, 400:
                for sequence in range(first, 28, 4):
                    write(cache, sequence, text(sequence, 600)[position : position + 200], position)
                    cache.publish(sequence, text(sequence, position + 200))
                    assert server.gauge("cache_held_bytes") < 1.05 * memory
            return all(holds(cache, each, text(each, 600)) for each in range(first, 28, 4))

        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(converse, range(4)))
        matched = [cache.match(99, text(each, 600), replace=True) for each in range(28)]
        assert matched == [576] * 28
        assert holds(cache, 99, text(27, 576))
        assert min(server.gauge("spills_total"), server.gauge("loads_total")) > 28


def test_a_full_folder_evicts_prefixes_then_refuses_and_loses_nothing(folder):
    limit = 100 * BLOCK_BYTES
    flags = f"--cache-memory={20 * BLOCK_BYTES}", f"--data-limit={limit}"
    with serving(folder, *flags) as (_, client):
        cache = create(client)
        for seed in range(100, 130):
            write(cache, 0, text(seed, 320))
            cache.publish(0, text(seed, 320))
            assert folder_bytes(folder) <= limit
        assert [cache.match(0, text(seed, 320), replace=True) for seed in (120, 100)] == [320, 0]
        written = []
        try:
            for sequence in range(40):
                for layer in range(LAYERS):
                    write(cache, sequence, text(sequence, 320), layers=[layer])
                written.append(sequence)
        except attnd.CacheFull as error:
            refusal = str(error)
        assert "--data-limit" in refusal
        assert cache.info().lengths.get(sequence, [0, 0]) == [320 * layer, 0]
        assert len(written) >= 17
    assert folder_bytes(folder) <= limit
    with serving(folder, *flags) as (_, client):
        cache = client.cache("kept")
        assert all(holds(cache, each, text(each, 320)) for each in written)
        cache.delete_sequence(0)
        write(cache, 50, text(50, 320))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)


HARMS = {
    "flipped": lambda path: flip(path, 20000),
    "short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_harmed_file_damages_its_sequence_and_no_other(folder, harm):
    with serving(folder) as (_, client):
        cache = create(client)
        write(cache, 7, text(7, 128))
        cache.save(7)
        cache.publish(7, text(7, 128))
        (victim,) = (folder / "pages").iterdir()
        write(cache, 8, text(8, 128))
    HARMS[harm](victim)
    with serving(folder) as (server, client):
        cache = client.cache("kept")
        for use in (
            lambda: cache.export_sequence(7),
            lambda: write(cache, 7, [1], 128),
            lambda: cache.fork(7, 9),
        ):
            with pytest.raises(attnd.Damaged, match="sequence 7 of cache 'kept' is damaged"):
                use()
        length = cache.match(9, text(7, 128))
        assert length < 128
        assert holds(cache, 9, text(7, length))
        cache.import_sequence(7, cache.export_sequence(8))
        assert holds(cache, 7, text(8, 128))
        assert "damaged" in server.log()


@pytest.mark.native  # it starts sixty servers
def test_no_flipped_bit_of_the_index_goes_unnoticed(folder, tmp_path):
    with serving(folder) as (_, client):
        cache = create(client)
        for sequence in range(3):
            write(cache, sequence, text(sequence, 70))
    used = np.flatnonzero(np.fromfile(folder / "index.sqlite", np.uint8))
    outcomes = set()
    for offset in np.random.default_rng(0).choice(used, 60, replace=False):
        copy = shutil.copytree(folder, tmp_path / str(offset))
        flip(copy / "index.sqlite", offset)
        try:
            with serving(copy) as (_, client):
                for sequence in range(3):
                    try:
                        assert holds(client.cache("kept"), sequence, text(sequence, 70))
                        outcomes.add("whole")
                    except attnd.Damaged:
                        outcomes.add("damaged")
        except RuntimeError as error:
            refusal = str(error)
            assert "did not start: attnd: the data directory" in refusal
            assert folder_bytes(copy / "pages") == folder_bytes(folder / "pages")
    assert outcomes == {"whole", "damaged"}


def test_a_folder_that_is_taken_newer_or_without_its_index_is_refused(folder):
    def refusal(*flags):
        with pytest.raises(RuntimeError) as caught:
            Server(*flags)
        return str(caught.value)

    with serving(folder) as (_, client):
        write(create(client), 0, text(0, 64))
        assert "another attnd is using" in refusal(f"--data-dir={folder}")
    with closing(sqlite3.connect(folder / "index.sqlite")) as index:
        index.execute("PRAGMA user_version = 3")
    assert "version 3, from a newer attnd" in refusal(f"--data-dir={folder}")
    (folder / "index.sqlite").write_bytes(b"")
    assert "index is damaged" in refusal(f"--data-dir={folder}")
    (folder / "index.sqlite").unlink()
    assert "no index.sqlite" in refusal(f"--data-dir={folder}")
    assert folder_bytes(folder / "pages") == BLOCK_BYTES
    assert "needs --data-dir" in refusal("--data-limit=1G")
    assert "--store-url must be" in refusal(f"--data-dir={folder}2", "--store-url=s3://bucket")
