"""attnd.Engine among a process's threads, forks and exit, and on a data directory.

`make sanitize` also runs this file against the sanitized module, so it does without PyTorch.
"""

import copy
import ctypes
import fcntl
import gc
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import stored

import attnd
from bench.launch import Server

pytestmark = pytest.mark.native

ONE = np.ones((1, 4), np.float32)
PRELUDE = """
import atexit, os, signal, sys, threading, time
import attnd, numpy as np, stored

def endless(target, **options):
    keys = np.broadcast_to(np.ones(16, np.float32), (1, 2, 1 << 17, 16))
    queries = np.broadcast_to(np.ones(16, np.float32), (1, 8, 1 << 17, 16))
    return target.attention(queries, keys, keys, **options)

def in_daemon(function):
    threading.Thread(target=function, daemon=True).start()

def until_a_write_is_under_way(engine):
    while int(engine.metrics().split("attnd_cache_bytes ")[1].split()[0]) < 1 << 22:
        time.sleep(0.01)
"""


def run_python(script, *arguments, status=0):
    """In a process of its own, so that a hang or a crash fails only this test."""
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + script, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == status, done.stderr
    assert status or not done.stderr
    return done.stdout


def lengths_in(directory):
    with attnd.Engine(1, data_dir=directory) as engine:
        return engine.cache("kept").info().lengths


def test_caches_outlive_the_engine_and_exceed_its_memory(tmp_path):
    texts = [stored.text(seed, 640) for seed in range(8)]
    memory = 25 * stored.BLOCK_BYTES
    with attnd.Engine(2, memory, data_dir=tmp_path) as engine:
        cache = stored.create(engine)
        for sequence, text in enumerate(texts):
            stored.write(cache, sequence, text)
        cache.publish(0, texts[0])
        with pytest.raises(attnd.Conflict, match="another attnd"):
            attnd.Engine(1, data_dir=tmp_path)
    with pytest.raises(attnd.Conflict, match="closed"):
        cache.info()
    engine.close()
    assert (engine.attention(ONE, ONE, ONE).output == 1).all()

    with Server(f"--data-dir={tmp_path}") as server, attnd.Client(server.url) as client:
        assert all(stored.holds(client.cache("kept"), *each) for each in enumerate(texts))
        texts.append(stored.text(8, 70))
        stored.write(client.cache("kept"), 8, texts[8])
        client.cache("kept").save(8, replace=True)
    with attnd.Engine(2, memory, data_dir=tmp_path) as engine:
        cache = engine.cache("kept")
        assert all(stored.holds(cache, *each) for each in enumerate(texts))
        assert cache.match(20, [*texts[0], 1]) == 640
        cache.save(20)
        cache.save(20, replace=True)


def test_the_data_limit_holds(tmp_path):
    def fill(cache):
        for sequence in range(40):
            stored.write(cache, sequence, stored.text(sequence, 128))
            cache.save(sequence)

    with attnd.Engine(1, data_dir=tmp_path, data_limit=1 << 20) as engine:
        with stored.create(engine) as cache, pytest.raises(attnd.CacheFull):
            fill(cache)
        assert engine.caches() == []


def test_bad_settings_are_named(tmp_path):
    (tmp_path / "file").touch()
    for settings, words in (
        ({"data_dir": ""}, "data_dir is empty"),
        ({"data_dir": tmp_path / "file"}, "Not a directory"),
        ({"data_limit": 1 << 30}, "needs data_dir"),
        ({"data_dir": tmp_path, "data_limit": 5}, "at least"),
        ({"data_dir": tmp_path, "data_limit": "8G"}, "number of bytes"),
    ):
        with pytest.raises(attnd.InvalidRequest, match=words):
            attnd.Engine(1, **settings)


def test_a_dropped_engine_saves_to_where_it_began(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache = stored.create(attnd.Engine(1, data_dir="kv"))
    monkeypatch.chdir("/")
    stored.write(cache, 0, [*range(70)])
    del cache
    gc.collect()
    assert lengths_in(tmp_path / "kv") == {0: [70, 70]}


def test_a_deep_copy_shares_the_directory_and_a_pickled_one_has_none(tmp_path):
    with attnd.Engine(1, data_dir=tmp_path) as engine:
        stored.write(stored.create(copy.deepcopy(engine)), 0, [1, 2])
        with pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(engine)))) as other:
            assert (other.attention(ONE, ONE, ONE).output == 1).all()
            with pytest.raises(attnd.Conflict, match="pickle"):
                stored.create(other)
        assert stored.holds(engine.cache("kept"), 0, [1, 2])


@pytest.mark.parametrize("ending", ["pass", "engine.close()", "del engine, cache"])
def test_a_forked_child_leaves_the_directory_alone(tmp_path, ending):
    """The parent has unsaved tokens, and dies first. A child that wrote would save them."""
    script = f"""
engine = attnd.Engine(2, data_dir=sys.argv[1])
cache = stored.create(engine)
stored.write(cache, 0, [1, 2, 3])
cache.save(0)
stored.write(cache, 1, [4, 5])
parent = os.getpid()
if os.fork():
    os._exit(0)
while os.getppid() == parent:
    time.sleep(0.01)
for call in cache.delete, engine.caches, lambda: cache.save(1), lambda: stored.write(cache, 2, [1]):
    try:
        call()
    except attnd.Conflict:
        print("refused")
del call
one = np.ones((1, 4), np.float32)
print(engine.attention(one, one, one).output.sum())
{ending}
"""
    assert run_python(script, tmp_path).split() == ["refused"] * 4 + ["4.0"]
    directory = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(directory, fcntl.LOCK_EX)  # which waits for the child's very end
    os.close(directory)
    assert lengths_in(tmp_path) == {0: [3, 3]}


def test_caches_expire_with_no_call_and_after_a_fork():
    script = """
engine = attnd.Engine(1)
def expires(**ttl):
    stored.write(stored.create(engine, "brief", **ttl), 0, [1])
    while int(engine.metrics().split("attnd_cache_bytes ")[1].split()[0]) >= stored.PAGE_BYTES:
        time.sleep(0.01)

stored.create(engine, "lasting", ttl_s=1e300, sequence_ttl_s=1e6)
expires(ttl_s=0.2)
child = os.fork()
expires(sequence_ttl_s=0.2)
print(child and os.waitpid(child, 0)[1])
"""
    assert run_python(script).split() == ["0", "0"]


@pytest.mark.parametrize("kept", [False, True])
def test_threads_write_one_sequence_while_its_cache_comes_and_goes(tmp_path, kept):
    script = """
engine = attnd.Engine(2, data_dir=sys.argv[1] or None)
cache = stored.create(engine)

def write(value):
    k = np.full((1, 2, 300, 16), value, np.float32)
    for step in range(40):
        try:
            output = cache.attention(k, k, k, position=0).output
            assert np.allclose(output, value), "another thread's rows were read"
            if step % 8 == value:
                cache.delete()
        except attnd.NotFound:
            stored.create(engine)
    print("done", end=" ", flush=True)

signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
threads = [threading.Thread(target=write, args=[value]) for value in range(1, 9)]
for thread in threads:
    thread.start()
write(0)
for thread in threads:
    thread.join()
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    assert run_python(script, tmp_path if kept else "").count("done") == 9


def test_calls_that_wait_for_a_sequence_are_stopped_by_a_signal_and_by_close(tmp_path):
    script = """
engine = attnd.Engine(2, data_dir=sys.argv[1])
cache = stored.create(engine)
stored.write(cache, 0, [1, 2, 3])
errors = []

def hold():
    try:
        endless(cache, position=0)
    except attnd.AttndError as error:
        errors.append(error.code)

threads = [threading.Thread(target=hold) for _ in range(3)]
for thread in threads:
    thread.start()
until_a_write_is_under_way(engine)
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    stored.write(cache, 0, [9], position=3)
except KeyboardInterrupt:
    print("interrupted")
engine.close()
for thread in threads:
    thread.join()
print(*errors)
"""
    assert run_python(script, tmp_path).split() == ["interrupted"] + ["cancelled"] * 3
    assert lengths_in(tmp_path) == {0: [3, 3]}


@pytest.mark.parametrize(
    ("ending", "status"), [("", 0), ("sys.exit(3)", 3), ("raise KeyboardInterrupt", -2)]
)
def test_python_exits_in_mid_call_and_keeps_the_caches(tmp_path, ending, status):
    script = f"""
atexit.register(lambda: stored.write(cache, 1, [7]))  # which runs after the module's own handler
engine = attnd.Engine(2, data_dir=sys.argv[1])
cache = stored.create(engine)
stored.write(cache, 0, [1, 2, 3])

def hold():
    with cache:  # which would delete it
        endless(cache, position=0)

def repeat():
    while True:
        cache.info()
        engine.attention(*np.ones((3, 2, 4), np.float32))

for function in hold, hold, repeat, repeat, lambda: endless(engine):
    in_daemon(function)
until_a_write_is_under_way(engine)
{ending}
"""
    run_python(script, tmp_path, status=status)
    assert lengths_in(tmp_path) == {0: [3, 3], 1: [1, 1]}


def test_every_operation_runs_beside_the_others(engine):
    cache, text = stored.create(engine), stored.text(0, 130)
    stored.write(cache, 0, text)
    cache.publish(0, text)
    start = threading.Barrier(4)

    def use(_):
        start.wait()
        for _ in range(5):
            own = cache.new_sequence()
            assert cache.match(own, text) == 128
            cache.fork(0, own, replace=True)
            cache.import_sequence(own, cache.export_sequence(own))
            assert stored.holds(cache, own, text)
            assert engine.caches()[0].lengths[own] == [130, 130]
            cache.delete_sequence(own)
            with pytest.raises(attnd.InvalidRequest, match="not negative"):
                cache.delete_sequence(-1)
            with pytest.raises(attnd.InvalidRequest, match="safetensors"):
                cache.import_sequence(own, b"nonsense")
        return engine.diagnose(ONE, ONE, ONE, ONE).passed

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(use, range(4)))


def test_a_name_is_not_cut_at_a_zero_byte(engine):
    stored.create(engine)
    with pytest.raises(ValueError, match="null"):
        stored.write(engine.cache("kept\0other"), 0, [1])


def test_a_decimal_comma_in_the_hosts_locale_spoils_no_reply(tmp_path):
    source = 'LC_NUMERIC\ndecimal_point ","\nthousands_sep ""\ngrouping -1\nEND LC_NUMERIC\n'
    characters = "".join(f"<U{code:04X}> \\x{code:02x}\n" for code in range(128))
    (tmp_path / "ascii").write_text(f"<code_set_name> ASCII\nCHARMAP\n{characters}END CHARMAP\n")
    command = ["localedef", "-c", "-f", tmp_path / "ascii", tmp_path / "comma"]
    subprocess.run(command, input=source.encode(), capture_output=True)  # it warns
    script = """
import locale
os.environ["LOCPATH"] = sys.argv[1]
locale.setlocale(locale.LC_NUMERIC, "comma")
engine, one = attnd.Engine(1), np.ones((1, 4), np.float32)
print(stored.create(engine, ttl_s=99.5).info().ttl_s, engine.diagnose(one, one, one, one).passed)
print(engine.attention(one, one, one, scale=0.5).metrics.accuracy.rel_l2, locale.str(0.5))
"""
    assert run_python(script, tmp_path).split() == ["99.5", "True", "0.0", "0,5"]


def test_jansson_keeps_the_hosts_allocator(engine):
    engine.attention(ONE, ONE, ONE, causal=True)
    found = ctypes.c_void_p(), ctypes.c_void_p()
    ctypes.CDLL("libjansson.so.4").json_get_alloc_funcs(*map(ctypes.byref, found))
    host = ctypes.CDLL(None)
    expected = [ctypes.cast(each, ctypes.c_void_p).value for each in (host.malloc, host.free)]
    assert [each.value for each in found] == expected
