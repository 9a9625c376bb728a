"""Sequences whose contents follow from a list of tokens, so that any state can be checked."""

import numpy as np
import safetensors.numpy

LAYERS, HEADS, WIDTH = 2, 2, 16
PAGE_BYTES = 64 * HEADS * 2 * WIDTH * 4
BLOCK_BYTES = LAYERS * PAGE_BYTES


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
