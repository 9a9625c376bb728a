"""attnctl's commands for operators. Most run in this process, which is quicker."""

import asyncio
import hashlib
import io
import json
import os
import pty
import signal
import socket
import subprocess
import tarfile
import threading
import time
import tracemalloc
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest
from command import start

import attnd
from attnd import cli
from bench.launch import Server, free_port, until

PAGE_BYTES = 64 * 2 * 8 * 4


@pytest.fixture(scope="module")
def server():
    with Server("--log=none") as running:
        yield running


@pytest.fixture
def attnctl(server, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("ATTND_URL", server.url)
    monkeypatch.delenv("ATTND_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        try:
            ended = cli.run([*map(str, words)])
        except SystemExit as exit:
            ended = exit.code
        printed = capsys.readouterr()
        assert ended == code, printed
        return printed

    return run


def create(client, name, **fields):
    return client.create_cache(name, layers=1, kv_heads=1, head_dim=8, dtype="f32", **fields)


def fill(cache, ids, tokens):
    k, v = np.random.default_rng(0).standard_normal((2, len(ids), 1, tokens, 8), np.float32)
    cache.write(k, v, seq_ids=np.array(ids), position=0)


@pytest.fixture
def chat(client):
    with create(client, "chat") as cache:
        fill(cache, [0, 7], 100)
        yield cache


@contextmanager
def scripted(*pieces):
    """A server that answers one request with these bytes. It calls those that are functions."""

    def serve():
        connection, _ = listener.accept()
        with connection, suppress(ConnectionError):
            connection.recv(1 << 16)
            for piece in pieces:
                piece() if callable(piece) else connection.sendall(piece)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        thread.join()


CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
UNTIL_CLOSED = b"HTTP/1.0 200 OK\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def member(name, size):
    header = tarfile.TarInfo(name)
    header.size = size
    return header.tobuf() + b"x" * size + bytes(-size % 512)


ARCHIVE = member("pages/1", 3000) + member("index.sqlite", 700) + bytes(1024)


def test_listings_give_sizes_and_ages(attnctl, chat):
    time.sleep(0.02)
    fill(chat, [7], 129)
    (listed,) = json.loads(attnctl("ls", "--json").out)["caches"]
    first, second = listed["sequences"]
    assert (first["bytes"], second["bytes"]) == (2 * PAGE_BYTES, 3 * PAGE_BYTES)
    assert first["idle_s"] >= 0.02
    assert first["idle_s"] > max(second["idle_s"], listed["idle_s"])
    info = chat.info()
    assert info.sequence_bytes == {0: first["bytes"], 7: second["bytes"]}
    assert info.sequence_idle_s[0] > info.idle_s >= listed["idle_s"]
    assert info.total_bytes == listed["total_bytes"]
    heading, row = attnctl("ls").out.splitlines()
    assert heading.split()[:5] == ["Cache", "Dtype", "Sequences", "Tokens", "Size"]
    assert row.split()[:5] == [
        "chat",
        "f32",
        "2",
        "229",
        f"{listed['total_bytes'] / 1024:.1f}",
    ]
    assert listed["total_bytes"] == listed["bytes"] >= 5 * PAGE_BYTES
    assert attnctl("ls", "chat").out.splitlines()[2].split()[:4] == ["7", "129", "12.0", "KiB"]


def test_sizes_count_what_is_on_disk_and_not_what_a_window_freed(attnctl, tmp_path):
    flag = f"--data-dir={tmp_path / 'data'}"
    with Server(flag) as first, attnd.Client(first.url) as client:
        fill(create(client, "all"), [0], 6400)
        fill(create(client, "last", window=64), [0], 6400)
    with Server(flag) as second:
        whole, windowed = json.loads(attnctl("--url", second.url, "ls", "--json").out)["caches"]
    assert whole["bytes"] < whole["sequences"][0]["bytes"] == 100 * PAGE_BYTES
    assert whole["total_bytes"] >= 100 * PAGE_BYTES
    assert windowed["sequences"][0]["bytes"] == 3 * PAGE_BYTES


def test_listings_go_through_every_page(attnctl, client):
    caches = [create(client, f"{number:02}{'x' * 126}") for number in range(40)]
    fill(caches[35], range(1100), 1)
    listed = json.loads(attnctl("ls", "--json").out)["caches"]
    assert [each["name"] for each in listed] == [cache.name for cache in caches]
    assert [each["id"] for each in listed[35]["sequences"]] == [*range(1100)]
    assert caches[39].name in attnctl("ls").out
    some = json.loads(attnctl("ls", caches[35].name, "--after=9", "--limit=2", "--json").out)
    assert ([each["id"] for each in some["sequences"]], some["next"]) == ([10, 11], 11)
    assert f"--after={caches[0].name}" in attnctl("ls", "--limit=1").err
    for cache in caches:
        cache.delete()


def test_the_servers_text_stays_text(attnctl, client):
    with create(client, "c", model="\x1b[2J[red]é:smile:\x9b\u202e\n[/]"):
        assert r"\x1b[2J[red]é:smile:\x9b\u202e\n[/]" in attnctl("ls").out
        assert attnctl("ls", "--json").out.isascii()
    with scripted(b"HTTP/1.1 502 Bad\r\nContent-Length: 6\r\n\r\n\x1b]0;x\x07") as proxy:
        assert (
            attnctl("ls", "--url", proxy.url, code=1).err == "attnctl: HTTP 502: \\x1b]0;x\\x07\n"
        )


def test_rm_needs_consent_and_deletes_just_what_it_names(attnctl, chat):
    assert "--yes" in attnctl("rm", "chat", code=1).err
    attnctl("rm", "chat", 0, 3, "--yes", code=5)
    attnctl("rm", "chat", "", "--yes", code=2)
    attnctl("rm", "", "--yes", code=2)
    assert chat.info().lengths.keys() == {0, 7}
    attnctl("rm", "--yes", "chat", 7)
    assert chat.info().lengths.keys() == {0}
    attnctl("rm", "chat", "-y")
    attnctl("ls", "chat", code=5)


def test_rm_asks_on_a_terminal(attnctl, chat, monkeypatch):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        keys.write(b"\ny\n")
        question = attnctl("rm", "chat", code=1).err
        assert question.startswith("Delete cache chat (2 sequences, 200 tokens, 16.0 KiB)? [y/N]")
        assert chat.info().lengths
        attnctl("rm", "chat")
    attnctl("ls", "chat", code=5)


def test_export_and_import(attnctl, chat, tmp_path):
    file = tmp_path / "7.safetensors"
    attnctl("export", "chat", 7, file)
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (chat.export_sequence(7), 0o600)
    new = int(attnctl("import", "chat", file).out)
    attnctl("import", "chat", 3, file)
    assert "--yes" in attnctl("import", "chat", 0, file, code=1).err
    assert chat.export_sequence(0) != file.read_bytes()
    attnctl("import", "chat", 0, file, "--yes")
    assert {chat.export_sequence(each) for each in (0, 3, new)} == {file.read_bytes()}

    attnctl("export", "chat", 99, file, code=5)
    assert (os.listdir(), file.read_bytes()) == ([file.name], chat.export_sequence(7))
    file.write_bytes(file.read_bytes()[:-1])
    attnctl("import", "chat", file, code=1)
    assert chat.info().lengths.keys() == {0, 3, 7, new}
    for path in "missing/file", tmp_path:
        assert str(path) in attnctl("export", "chat", 7, path, code=1).err


def test_pipes_and_a_bar_on_a_terminal(server, chat, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with (
        start(server, tmp_path, "export", "chat", "7", "-", stderr=terminal) as export,
        start(server, tmp_path, "import", "chat", "8", "-", stdin=export.stdout) as load,
    ):
        assert (load.wait(), export.wait()) == (0, 0)
        assert b"\x1b" not in load.stderr.read()
    assert b"Exporting" in os.read(screen, 1 << 16)
    assert chat.export_sequence(8) == chat.export_sequence(7)
    os.close(screen)
    os.close(terminal)


def test_an_import_that_is_refused_early_says_why(attnctl, tmp_path):
    (tmp_path / "large").write_bytes(bytes(16 << 20))
    with Server("--max-body=1M") as small, attnd.Client(small.url) as client:
        create(client, "c")
        assert "max-body" in attnctl("import", "c", 0, "large", "--url", small.url, code=1).err


@pytest.mark.parametrize("reply", [CHUNKED + chunk(ARCHIVE) + chunk(b""), UNTIL_CLOSED + ARCHIVE])
def test_a_whole_backup_is_kept(attnctl, tmp_path, reply):
    with scripted(reply) as source:
        attnctl("backup", "b.tar", "--url", source.url)
    file = tmp_path / "b.tar"
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (ARCHIVE, 0o600)


@pytest.mark.parametrize("length", [0, 100, 512, 2000, 3584, 4096, 4796, 5120, 5632, 6143])
def test_a_backup_that_is_cut_off_is_not_kept(attnctl, tmp_path, length):
    (tmp_path / "b.tar").write_text("yesterday's")
    part = ARCHIVE[:length]
    for reply in UNTIL_CLOSED + part, CHUNKED + chunk(part), CHUNKED + chunk(part) + chunk(b""):
        with scripted(reply) as source:
            assert "cut off" in attnctl("backup", "b.tar", "--url", source.url, code=3).err
    assert (os.listdir(), (tmp_path / "b.tar").read_text()) == (["b.tar"], "yesterday's")


def test_a_real_backup_restores(attnctl, tmp_path):
    assert "--data-dir" in attnctl("backup", "b.tar", code=1).err
    with Server(f"--data-dir={tmp_path}/old") as old, attnd.Client(old.url) as client:
        fill(create(client, "c"), [5], 100)
        attnctl("backup", "b.tar", "--url", old.url)
        exported = client.cache("c").export_sequence(5)
        stream = io.BytesIO()
        assert client.backup(stream) == len(stream.getvalue()) > len(exported)
        size = asyncio.run(attnd.AsyncClient(client).backup(tmp_path / "c.tar"))
        assert size == os.path.getsize("c.tar") > len(exported)
    subprocess.run(["tar", "xf", "b.tar", "--one-top-level=new"], check=True)
    with Server(f"--data-dir={tmp_path}/new") as new, attnd.Client(new.url) as client:
        assert client.cache("c").export_sequence(5) == exported


def test_an_export_that_is_cut_off_is_not_kept(attnctl):
    with scripted(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf") as source:
        attnctl("export", "c", 0, "file", "--url", source.url, code=3)
    assert not os.listdir()


def test_a_signal_leaves_no_partial_file(tmp_path):
    over = threading.Event()
    with scripted(CHUNKED, chunk(member("pages/1", 1 << 20)), over.wait) as source:
        with start(source, tmp_path, "backup", "b.tar") as process:
            until(lambda: any(file.stat().st_size for file in tmp_path.iterdir()))
            process.send_signal(signal.SIGTERM)
            assert (process.wait(), process.stderr.read()) == (143, b"")
        over.set()
    assert not os.listdir(tmp_path)


def test_a_backup_needs_little_memory(attnctl):
    pieces = [chunk(member("pages/1", 1 << 20))] * 64
    with scripted(CHUNKED, *pieces, chunk(ARCHIVE), chunk(b"")) as source:
        tracemalloc.start()
        attnctl("backup", os.devnull, "--url", source.url)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 8 << 20


def test_a_key_comes_with_its_hash(attnctl):
    first, second = (json.loads(attnctl("key", "--json").out) for _ in range(2))
    assert first["key"] != second["key"]
    assert first["key_sha256"] == hashlib.sha256(first["key"].encode()).hexdigest()
    _, key, _, entry = attnctl("key", "search").out.splitlines()
    digest = hashlib.sha256(key.strip().encode()).hexdigest()
    assert json.loads(entry) == {"name": "search", "key_sha256": [digest]}


def test_each_kind_of_error_has_its_code(attnctl, monkeypatch):
    attnctl("ls", "--colour", code=2)
    attnctl("ls", "--url=ftp://x", code=2)
    assert "cannot reach" in attnctl("ls", f"--url=127.0.0.1:{free_port()}", code=3).err
    with scripted(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>") as other:
        assert "like attnd" in attnctl("status", "--url", other.url, code=3).err
    with Server("--api-key=secret") as locked:
        assert "set ATTND_API_KEY" in attnctl("ls", "--url", locked.url, code=4).err
        monkeypatch.setenv("ATTND_API_KEY", "secret")
        assert "no caches" in attnctl("ls", "--url", locked.url).err
