"""Sequences whose contents follow from a list of tokens, so that any state can be checked."""

from contextlib import contextmanager, suppress

import numpy as np
import safetensors.numpy

import attnd
from bench.launch import Server

LAYERS, HEADS, WIDTH = 2, 2, 16
PAGE_BYTES = 64 * HEADS * 2 * WIDTH * 4
BLOCK_BYTES = LAYERS * PAGE_BYTES
TOKEN_BYTES = BLOCK_BYTES // 64


@contextmanager
def serving(folder, *flags):
    with Server(f"--data-dir={folder}", *flags) as server, attnd.Client(server.url) as client:
        yield server, client


def create(client, name="kept", **fields):
    return client.create_cache(
        name, **{"layers": LAYERS, "kv_heads": HEADS, "head_dim": WIDTH, "dtype": "f32"} | fields
    )


def rows(tokens, layer):
    """[tokens, heads, width]"""
    channels = np.arange(HEADS * WIDTH).reshape(HEADS, WIDTH) + layer / 3
    return np.sin(np.asarray(tokens, float)[:, None, None] * 1.7 + channels).astype(np.float32)


def write(cache, sequence, tokens, position=0, layers=range(LAYERS)):
    for layer in layers:
        k = rows(tokens, layer)
        cache.write(k, -k, layout="blhd", seq_ids=[sequence], position=position, layer=layer)


def holds(cache, sequence, tokens):
    return matches(cache.export_sequence(sequence), [tokens] * LAYERS)


def matches(file, layers):
    got = safetensors.numpy.load(file)
    k = np.concatenate([rows(tokens, layer) for layer, tokens in enumerate(layers)])
    return (
        got["lengths"].tolist() == list(map(len, layers))
        and np.array_equal(got["k"], k)
        and np.array_equal(got["v"], -k)
    )


def text(seed, count):
    return np.random.default_rng(seed).integers(0, 50000, count).tolist()


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def folder_contents(folder):
    contents = b""
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):
            contents += path.read_bytes()
    return contents


def traces(data, tokens):
    """How many of these tokens have a key in the bytes."""
    return sum(key[0].tobytes() in data for key in rows(tokens, 0))


def deleted_from_fixtures():
    """Tokens of a sequence that was deleted, after its first 64 had been published."""
    kept = text(0, 140) + text(1, 9) + text(3, 70) + text(4, 20) + text(5, 10) + text(6, 64)
    return sorted(set(text(6, 200)) - set(kept))


def fill(client):
    """What the fixtures of data directories hold."""
    cache = create(client, "..", ttl_s=1e6, sequence_ttl_s=5e5)
    write(cache, 0, text(0, 140))
    cache.fork(0, 1, 130)
    write(cache, 1, text(1, 9), position=130)
    cache.publish(0, text(0, 140), "salt")
    narrow = create(client, "narrow", dtype="int4", window=[600, None], sketch=True, model="m")
    write(narrow, 2**53 - 1, text(2, 900))
    create(client, "empty")


def check_filled(client, most_blocks=4.5):
    cache, narrow = client.cache(".."), client.cache("narrow")
    info = cache.info()
    assert (info.ttl_s, info.sequence_ttl_s, info.lengths) == (
        1e6,
        5e5,
        {0: [140] * 2, 1: [139] * 2},
    )
    assert info.bytes < PAGE_BYTES
    assert holds(cache, 0, text(0, 140))
    assert holds(cache, 1, text(0, 130) + text(1, 9))
    assert cache.match(2, text(0, 140), "salt", replace=True) == 128
    assert holds(cache, 2, text(0, 128))
    cache.delete_sequence(2)
    assert cache.info().bytes < most_blocks * BLOCK_BYTES
    write(narrow, 0, text(2, 900))
    q = 30 * np.eye(16, dtype=np.float32)[None, :2, None]
    old, new = (
        narrow.attention(q, seq_ids=[each], window_left=599, sparse="sketch").output
        for each in (2**53 - 1, 0)
    )
    np.testing.assert_allclose(old, new, atol=1e-3)
