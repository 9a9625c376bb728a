"""A Cluster gives what one server gives."""

import asyncio
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import attnd
from attnd.cluster import _entries
from bench.launch import ROOT

# Servers and key heads: by head, by pages, by both, and an uneven split.
SPLITS = [(2, 4), (2, 1), (4, 2), (3, 2)]
splits = pytest.mark.parametrize(("count", "heads"), SPLITS)


class Pair:
    """The same cache on one server and on a cluster, which both get every call."""

    def __init__(self, server, count, heads, **fields):
        self.random = np.random.default_rng(0)
        self.cluster = attnd.Cluster([server.url] * count)
        self.fields = {"layers": 2, "kv_heads": heads, "head_dim": 16, "dtype": "f32"} | fields
        self.one = attnd.Client(server.url).create_cache("pair", **self.fields)
        self.split = self.cluster.create_cache("pair", **self.fields)
        self.heads = heads

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def rows(self, batch, count, heads=None, width=16):
        heads = heads or self.heads
        k, v = self.normal(2, batch, heads, count, width)
        v = None if self.fields.get("value_from_key") else v
        return {"q": self.normal(batch, 2 * heads, count, width), "k": k, "v": v}

    def attend(self, tolerance=1e-5, **arguments):
        expected, found = (
            cache.attention(**{"return_lse": True} | arguments) for cache in (self.one, self.split)
        )
        assert (found.output.shape, found.output.dtype) == (
            expected.output.shape,
            expected.output.dtype,
        )
        for name in "output", "lse":
            a, b = (np.float32(getattr(each, name)) for each in (found, expected))
            np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance)
        return found

    def both(self, method, *args, **kwargs):
        expected, found = (getattr(c, method)(*args, **kwargs) for c in (self.one, self.split))
        assert found == expected
        return found

    def refused(self, method, *args, **kwargs):
        with pytest.raises(attnd.AttndError) as expected:
            getattr(self.one, method)(*args, **kwargs)
        with pytest.raises(expected.type):
            getattr(self.split, method)(*args, **kwargs)

    def check_listing(self):
        expected, found = self.one.info(), self.split.info()
        assert [found] == [each for each in self.cluster.caches() if each.name == "pair"]
        assert found.sequence_bytes.keys() == expected.sequence_bytes.keys()
        for size in "bytes", "total_bytes", "sequence_bytes":  # the parts' logs add to these
            setattr(found, size, getattr(expected, size))
        assert found == expected

    def fill(self, sequence, length):
        for layer in 0, 1:
            self.attend(**self.rows(1, length), layer=layer, seq_ids=[sequence], position=0)

    def check(self, sequence):
        for layer in 0, 1:
            self.attend(q=self.rows(1, 2)["q"], layer=layer, seq_ids=[sequence])


@pytest.fixture
def pair(server):
    with ExitStack() as stack:

        def make(*args, **fields):
            made = Pair(server, *args, **fields)
            stack.enter_context(made.one)
            stack.enter_context(made.split)
            return made

        yield make


def random_options(pair, batch, queries, keys):
    random, heads = pair.random, 2 * pair.heads
    choices = {
        "causal": True,
        "align": ["top_left", "none"][random.integers(2)],
        "window_left": int(random.integers(200)),
        "window_right": int(random.integers(9)),
        "softcap": 3.0,
        "sinks": pair.normal(heads),
        "alibi_slopes": random.random(heads, np.float32) / 16,
        "block_mask": random.random((heads, -(-queries // 48), -(-keys // 48))) < 0.7,
        "mask": [
            random.random((batch, 1, 1, keys)) < 0.7,
            random.integers(2, size=(queries, keys)),
            pair.normal(batch, heads, queries, keys),
        ][random.integers(3)],
    }
    return {name: each for name, each in choices.items() if random.random() < 0.35} | {
        "block_size": 48
    }


@splits
def test_random_calls(pair, monkeypatch, count, heads):
    monkeypatch.setattr("attnd.cluster._stripes._MASK_BYTES", 1 << 17)  # so that calls have chunks
    pair = pair(count, heads)
    random, lengths = pair.random, np.zeros(3, int)
    for _ in range(16):
        size = int(random.choice([1, 5, 70, 150]))
        positions = np.maximum(lengths - random.choice([0, 0, 3, 300], 3), 0)
        rows = random.integers(size + 1, size=3)
        rows[random.integers(3)] = size
        lengths, call, form = positions + rows, pair.rows(3, size), random.integers(3)
        if form:
            call = {name: each.swapaxes(1, 2) for name, each in call.items()} | {"layout": "blhd"}
        if form == 2:
            real = np.arange(size) < rows[:, None]
            call = {name: call[name][real] for name in "qkv"}
            call["cu_seqlens_q"] = np.cumsum([0, *rows])
        else:
            call |= {"q_lens": rows, "kv_lens": rows}
        call |= {"seq_ids": [7, 3, 5], "layer": 1} | random_options(pair, 3, size, lengths.max())
        pair.attend(**call, positions=positions)
        pair.attend(**call | {"k": None, "v": None, "kv_lens": None})
    pair.check_listing()


@splits
def test_a_window_frees_pages(pair, count, heads):
    pair = pair(count, heads, window=[100, None])
    window, position = {"causal": True, "window_left": 100}, np.array([0, 0])
    for size in 900, 1, 700, 30, 1:
        rows = [size, max(size - 45, 1)]
        pair.attend(**pair.rows(2, size), positions=position, q_lens=rows, kv_lens=rows, **window)
        position += rows
    pair.refused("attention", pair.rows(2, 1)["q"])
    pair.refused("attention", **pair.rows(2, 1), position=64, **window)
    pair.attend(**pair.rows(2, 2), positions=position - 128, **window)
    pair.check_listing()
    pair.split.import_sequence(1, pair.split.export_sequence(1))
    pair.attend(q=pair.rows(2, 1)["q"], **window)


@pytest.mark.parametrize("dtype", ["bf16", "f16", "int8", "int4"])
@pytest.mark.parametrize(("heads", "latent"), [(2, False), (1, False), (1, True)])
def test_dtypes_and_the_sketch(pair, dtype, heads, latent):
    pair = pair(2, heads, dtype=dtype, head_dim=64, value_from_key=latent, sketch=True)
    # Split by pages, quantised keys have other centres, and other tokens keep their bf16 copies.
    tolerance = {"int8": 0.02, "int4": 0.2}.get(dtype, 1e-5) if heads == 1 else 1e-5
    exact = {"precision": "f32", "causal": True}
    pair.attend(tolerance, **pair.rows(1, 600, width=64), position=0, **exact)
    for position in 600, 601, 333:
        found = pair.attend(tolerance, **pair.rows(1, 1, width=64), position=position, **exact)
    assert bool(found.metrics.quantisation) == dtype.startswith("int")
    assert found.metrics.sparsity.keys_total == heads * 334
    pair.split.import_sequence(0, pair.split.export_sequence(0))
    call = pair.rows(1, 1, width=64) | {"position": 334, "sparse": "sketch"}
    pair.attend(tolerance, **call, **exact, sparse_min_weight=0)


@pytest.mark.parametrize("dtype", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("latent", [False, True])
def test_the_write_log_survives_rounding(client, dtype, latent):
    random, width = np.random.default_rng(0), 8 if dtype == "bf16" else 64
    writes = np.repeat(random.integers(1 << 32, size=100), random.choice([1, 2, 7, 200], 100))
    entries = (writes << 32 | np.arange(len(writes))).astype(np.uint64)
    v = _entries.to_values(entries, width)
    k = np.pad(v * latent, [(0, 0), (0, 1)])
    fields = {"head_dim": width + 1, "value_dim": width, "value_from_key": latent}
    with client.create_cache("log", layers=1, kv_heads=1, dtype=dtype, **fields) as cache:
        cache.write(k, None if latent else v, position=0)
        found = cache.attention(np.zeros(k.shape, np.float32), causal=True, window_left=0).output
    np.testing.assert_array_equal(_entries.from_values(found), entries)


@pytest.mark.parametrize("heads", [1, 2])
def test_the_sketch_reads_less(pair, heads):
    pair = pair(2, heads, dtype="bf16", head_dim=64, sketch=True)
    call = pair.rows(1, 8192, width=64)
    q = call.pop("q")[:, ::2, :1]
    call["k"][:, :, 100::1000] = 2 * q
    for cache in pair.one, pair.split:
        cache.write(**call, position=0)
    sparsity = pair.attend(0.01, q=q, sparse="sketch").metrics.sparsity
    assert sparsity.method == "sketch"
    assert sparsity.keys_computed < sparsity.keys_total / 2


def test_layers_of_several_shapes(pair):
    pair = pair(4, [4, 2], head_dim=[16, 8], model="a, b")
    for layer, (heads, width) in enumerate([(4, 16), (2, 8)]):
        pair.attend(**pair.rows(1, 200, heads, width), layer=layer, position=0, causal=True)
    pair.check_listing()


@splits
def test_forms_of_tensors(pair, count, heads):
    pair = pair(count, heads)
    call = pair.rows(1, 130)
    pair.attend(**{name: each[0] for name, each in call.items()}, position=0)
    pair.attend(q=call["q"].tolist(), out_dtype="FP32")
    pair.attend(2**-7, q=call["q"].astype(ml_dtypes.bfloat16), precision="f32")
    out = np.empty_like(call["q"])
    assert pair.split.attention(call["q"], out=out).output is out
    assert pair.split.attention(call["q"]).lse is None
    accuracy = pair.attend(q=call["q"], verify="full").metrics.accuracy
    assert accuracy.rows_checked == accuracy.rows_total > 0

    options = random_options(pair, 1, 130, 130) | {"sinks": pair.normal(2 * heads), "causal": True}
    expected, found = (
        client.attention(**call, **options, return_lse=True, return_block_mask=True)
        for client in (attnd.Client(pair.cluster.urls[0]), pair.cluster)
    )
    for name in "output", "lse", "block_mask":
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-5)


@pytest.mark.parametrize(("count", "heads"), SPLITS[:2])
def test_bad_requests_change_nothing(pair, count, heads):
    pair = pair(count, heads, dtype="f16")
    pair.fill(0, 100)
    call = pair.rows(1, 60) | {"position": 10}
    overflowing = call["v"].copy()
    overflowing[0, -1, -1] = 1e9  # which only one server sees
    for change in (
        {"position": 101},
        {"position": None},
        {"position": -1},
        {"layer": 2},
        {"seq_ids": [4]},
        {"seq_ids": [0, 1]},
        {"seq_ids": [4], "position": 0, "colour": 1},
        {"colour": 1},
        {"kv_lens": [61]},
        {"mask": np.ones(71, bool)},
        {"mask": np.full(70, 2)},
        {"mask": np.ones((3 * heads, 1, 1), bool)},
        {"sinks": np.ones(2 * heads + 1)},
        {"align": "middle"},
        {"window_left": -2},
        {"v": call["v"][:, :, :59]},
        {"k": pair.normal(1, heads + 1, 60, 16)},
        {"q": call["q"][..., :8]},
        {"v": overflowing, "position": 100},
    ):
        pair.refused("attention", **call | change)
        pair.check(0)
    pair.check_listing()
    with pytest.raises(attnd.Conflict):
        pair.cluster.create_cache("pair", **pair.fields | {"kv_heads": 2 * heads})


@splits
def test_forks_and_prefixes(pair, count, heads):
    pair = pair(count, heads)
    tokens = [*range(400)]
    pair.fill(0, 400)
    pair.both("fork", 0, 1)
    pair.both("fork", 0, 2, length=130)
    pair.refused("fork", 0, 2)
    pair.refused("fork", 0, 3, length=401)
    pair.refused("publish", 2, tokens)
    pair.both("publish", 2, tokens[:130], "salt")
    pair.both("publish", 0, tokens, "salt")
    pair.refused("match", 1, tokens, "salt")
    assert pair.both("match", 3, tokens) == 0
    assert pair.both("match", 3, [*tokens, 1], "salt") == 384
    assert pair.both("match", 4, [*tokens[:70], -1, *tokens[71:]], "salt") == 64
    assert pair.both("match", 1, tokens[:200], "salt", replace=True) == 192
    pair.both("delete_sequence", 0)
    pair.refused("delete_sequence", 0)
    pair.attend(**pair.rows(3, 9), seq_ids=[1, 2, 3], positions=[192, 100, 384], causal=True)
    for sequence in 1, 2, 3, 4:
        pair.check(sequence)
    pair.check_listing()
    sequence = pair.split.new_sequence()
    assert pair.split.info().lengths[sequence] == [0, 0]


@pytest.mark.parametrize(("count", "heads"), SPLITS[::2])
@pytest.mark.parametrize(
    "fields", [{}, {"dtype": "bf16", "model": "m"}, {"dtype": "f16", "value_from_key": True}]
)
def test_a_float_sequence_moves_between_a_server_and_a_cluster(pair, count, heads, fields):
    pair = pair(count, heads, **fields)
    pair.fill(0, 200)
    whole, joined = pair.one.export_sequence(0), pair.split.export_sequence(0)
    np.testing.assert_equal(safetensors.numpy.load(joined), safetensors.numpy.load(whole))
    pair.one.import_sequence(1, joined)
    pair.split.import_sequence(1, whole)
    pair.check(1)
    for broken in whole[:-8], b"", whole.replace(b"attnd-kv", b"other-kv"):
        pair.refused("import_sequence", 1, broken)
    pair.check_listing()


def test_a_stored_file_of_parts_opens(pair, server):
    """It holds 70 tokens whose values are their positions, so it pins the layout and the log."""
    file = (ROOT / "tests/fixtures/sequence-parts-v1.safetensors").read_bytes()
    fields = {"layers": 1, "kv_heads": 1, "head_dim": 2, "dtype": "int8"}
    pair = pair(2, 1, **fields)
    pair.split.import_sequence(0, file)
    found = pair.split.attention(np.zeros((70, 2), np.float32), causal=True, window_left=0)
    np.testing.assert_allclose(found.output[:, 0], np.arange(70), rtol=0.01)
    pair.one.write(*np.ones((2, 1, 2)), position=0)
    with pytest.raises(attnd.Conflict, match="float dtype"):
        pair.split.import_sequence(0, pair.one.export_sequence(0))
    three = attnd.Cluster([server.url] * 3).create_cache("three", **fields)
    with three, pytest.raises(attnd.Conflict, match="2 servers"):
        three.import_sequence(0, file)


def test_a_cache_that_another_process_has_created_anew(pair, server):
    pair = pair(2, 2)
    pair.fill(0, 100)
    other = attnd.Cluster([server.url] * 2)
    other.cache("pair").delete()
    call = pair.rows(1, 100, heads=1)
    cache = other.create_cache("pair", **pair.fields | {"kv_heads": 1})
    expected = cache.attention(**call, position=0).output
    np.testing.assert_array_equal(pair.split.attention(call["q"]).output, expected)


def test_threads_take_turns_on_a_sequence(pair):
    pair = pair(2, 2)

    def write(value):
        rows = np.full((1, 2, 1, 16), value, np.float32)
        pair.split.write(rows, rows, position=0)
        return len(np.unique(pair.split.attention(rows).output))

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(write, range(40))) == {1}


def test_the_rest_of_a_client(pair, server):
    pair = pair(2, 1)
    pair.fill(0, 100)
    cluster, q = pair.cluster, pair.rows(1, 1)["q"]
    expected = pair.split.attention(q).output
    for twin in copy.deepcopy(pair.split), pickle.loads(pickle.dumps(cluster)).cache("pair"):
        np.testing.assert_array_equal(twin.attention(q).output, expected)
    found = asyncio.run(attnd.AsyncClient(cluster).cache("pair").attention(q))
    np.testing.assert_array_equal(found.output, expected)
    assert cluster.healthy()
    assert cluster.ready()
    assert len(cluster.info()["servers"]) == 2
    assert 'attnd_cache_bytes{server="1"} ' in cluster.metrics()
    assert (
        cluster.diagnose(q, q, q, q).verdict
        == attnd.Client(server.url).diagnose(q, q, q, q).verdict
    )
    for urls in [], server.url:
        with pytest.raises(ValueError, match="list of one or more"):
            attnd.Cluster(urls)
