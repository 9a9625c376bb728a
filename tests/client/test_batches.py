"""Packed and paged batches, and strided memory, against each sequence by itself in f64."""

import numpy as np
import pytest
import torch

import attnd

Q_LENS, KV_LENS = [1, 70, 0, 3, 1], [300, 70, 5, 131, 0]


def offsets(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def sequences(dtype=np.float32, heads=4, kv_heads=2, width=32):
    rng = np.random.default_rng(0)
    return [
        [rng.standard_normal((n, h, width)).astype(dtype) for n in lengths]
        for lengths, h in ((Q_LENS, heads), (KV_LENS, kv_heads), (KV_LENS, kv_heads))
    ]


def apart(client, qs, ks, vs, **options):
    """The packed output and lse."""
    outputs, lses = [], []
    for q, k, v in zip(qs, ks, vs, strict=True):
        if len(q):
            padded = [np.concatenate([t, np.zeros((1, *t.shape[1:]), t.dtype)]) for t in (k, v)]
            exact = {"precision": "f64", "out_dtype": "f64", "return_lse": True, "layout": "blhd"}
            result = client.attention(q, *padded, kv_lens=[len(k)], **exact | options)
            outputs.append(result.output)
            lses.append(result.lse[0])
    return np.concatenate(outputs), np.concatenate(lses, 1)


def paged(ks, vs, page, layout="bhld"):
    """Shuffled pages, with NaN in every unused slot and -1 in every unused entry."""
    counts = [-(-len(k) // page) for k in ks]
    order = iter(np.random.default_rng(1).permutation(sum(counts) + 2))
    table = np.full((len(ks), max(counts) + 1), -1, np.int32)
    pools = np.full((2, sum(counts) + 2, page, *ks[0].shape[1:]), np.nan, ks[0].dtype)
    for b, count in enumerate(counts):
        for i in range(count):
            table[b, i] = next(order)
            for pool, rows in zip(pools, (ks[b], vs[b]), strict=True):
                part = rows[i * page : (i + 1) * page]
                pool[table[b, i], : len(part)] = part
    k, v = pools if layout == "blhd" else np.ascontiguousarray(pools.swapaxes(2, 3))
    return {"k": k, "v": v, "block_table": table, "kv_lens": [*map(len, ks)], "layout": layout}


OPTIONS = [
    {},
    {"causal": True, "align": "bottom_right", "window_left": 90, "softcap": 5},
    {"sinks": [0.0, 1, 2, 3], "alibi_slopes": [0.5, 0.1, 0.01, 0], "align": "bottom_right"},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_a_packed_batch_is_its_sequences(anywhere, options):
    qs, ks, vs = sequences()
    output, lse = apart(anywhere, qs, ks, vs, **options)
    result = anywhere.attention(
        *map(np.concatenate, (qs, ks, vs)),
        cu_seqlens_q=offsets(Q_LENS),
        cu_seqlens_k=offsets(KV_LENS),
        return_lse=True,
        verify="full",
        **options,
    )
    np.testing.assert_allclose(result.output, output, atol=3e-6)
    np.testing.assert_allclose(result.lse, lse, atol=1e-5)
    assert result.metrics.accuracy.rows_total == 4 * sum(Q_LENS)
    assert result.metrics.accuracy.rel_l2 < 1e-6


@pytest.mark.parametrize("options", [*OPTIONS, {"precision": "f64"}])
@pytest.mark.parametrize("layout", ["bhld", "blhd"])
@pytest.mark.parametrize("page", [1, 16, 48, 64, 100, 128])
def test_pages_of_any_size(anywhere, page, layout, options):
    qs, ks, vs = sequences(np.float16)
    options = {"precision": "f32"} | options
    result = anywhere.attention(
        np.concatenate(qs),
        cu_seqlens_q=offsets(Q_LENS),
        out_dtype="f32",
        **paged(ks, vs, page, layout) | options,
    )
    np.testing.assert_allclose(result.output, apart(anywhere, qs, ks, vs, **options)[0], atol=3e-6)
    assert result.metrics.rows_redone == 0


def test_xattention_chooses_alike_in_pages(anywhere):
    q, k, v = np.random.default_rng(0).standard_normal((3, 512, 2, 32), np.float32) * 3
    options = {"sparse": "xattention", "sparse_threshold": 0.5, "causal": True, "layout": "blhd"}
    plain = anywhere.attention(q, k, v, **options)
    assert plain.metrics.sparsity.blocks_computed < plain.metrics.sparsity.blocks_total
    assert (
        anywhere.attention(q, **paged([k], [v], 16, "blhd") | options).output == plain.output
    ).all()


@pytest.mark.parametrize("page", [16, 128])
def test_pages_that_sequences_share_are_read_together(anywhere, page):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((32, 4, 1, 32), np.float32)
    k, v = rng.standard_normal((2, 1024 // page + 32, 1, page, 32), np.float32)
    table = np.tile(np.arange(1024 // page + 1), (32, 1))
    table[:, -1] += np.arange(32)
    table[7, 0] = len(k) - 1  # which spoils the whole first tile for that sequence
    result = anywhere.attention(q, k, v, block_table=table, kv_lens=[1030] * 32)
    dense = [pool[table].reshape(32, 1, -1, 32)[:, :, :1030] for pool in (k, v)]
    np.testing.assert_allclose(result.output, anywhere.attention(q, *dense).output, atol=2e-6)
    assert result.metrics.kernel.startswith("wide")


@pytest.mark.parametrize("dtype", ["f32", "int8", "int4"])
def test_prefill_and_decode_rows_share_a_cached_call(anywhere, dtype):
    rng = np.random.default_rng(0)
    lengths, positions = [1, 70, 0, 3], [100, 0, 100, 98]
    old = rng.standard_normal((2, 4, 2, 100, 32), np.float32)
    new = [rng.standard_normal((3, n, 2, 32), np.float32) for n in lengths]
    geometry = {"layers": 1, "kv_heads": 2, "head_dim": 32, "dtype": dtype}
    with anywhere.create_cache("packed", **geometry) as cache:
        cache.write(*old, position=0)
        step = {"causal": True, "precision": "f32"}
        expected = []
        for b, (tensors, position) in enumerate(zip(new, positions, strict=True)):
            cache.fork(b, 10 + b)
            if lengths[b]:
                one = {"seq_ids": [10 + b], "position": position, "layout": "blhd"}
                expected.append(cache.attention(*tensors, **one, **step).output)
        packed = {"cu_seqlens_q": offsets(lengths), "positions": positions}
        output = cache.attention(*np.concatenate(new, 1), **packed, **step).output
        np.testing.assert_allclose(output, np.concatenate(expected), atol=2e-6)
        assert [cache.info().lengths[b] for b in range(4)] == [[101], [70], [100], [101]]


@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"cu_seqlens_q": [1, 2, 3]}, "cu_seqlens_q", "start at 0"),
        ({"cu_seqlens_q": [0, 4, 3]}, "cu_seqlens_q", "never fall"),
        ({"cu_seqlens_q": [0, 1, 2**62]}, "cu_seqlens_q", "q has 3 tokens"),
        ({"cu_seqlens_q": [0, 1, 2]}, "cu_seqlens_q", "ends at 2"),
        ({"cu_seqlens_q": [0]}, "cu_seqlens_q", r"\[B \+ 1\]"),
        ({"cu_seqlens_q": [0.0, 1.0, 3.0]}, "cu_seqlens_q", "integer"),
        ({"cu_seqlens_q": [0, 3]}, "block_table", "one row for each"),
        ({"q": np.ones((2, 1, 3, 8), np.float32)}, "q", "tokens, heads"),
        ({"q_lens": [1, 2]}, "q_lens", "padded batch"),
        ({"cu_seqlens_k": [0, 1, 2]}, "block_table", "only one"),
        ({"kv_lens": None}, "kv_lens", "needs kv_lens"),
        ({"kv_lens": [5, 9]}, "kv_lens", "0 to the padded length, 8"),
        ({"block_table": [[0, 3], [2, 0]]}, "block_table", r"\[0\]\[1\] is 3"),
        ({"block_table": [[0, 1], [-1, 0]]}, "block_table", r"\[1\]\[0\] is -1"),
        ({"k": np.ones((1, 4, 8), np.float32)}, "k", "pages, heads, page"),
        ({"v": np.ones((2, 1, 4, 8), np.float32)}, "v", "but k has 3"),
    ],
)
def test_a_bad_index_is_named(anywhere, change, field, words):
    pool = np.ones((3, 1, 4, 8), np.float32)
    good = {"q": np.ones((3, 1, 8), np.float32), "k": pool, "v": pool, "cu_seqlens_q": [0, 1, 3]}
    good |= {"block_table": [[0, 1], [2, 99]], "kv_lens": [5, 4]}
    assert (anywhere.attention(**good).output == 1).all()
    with pytest.raises(attnd.InvalidRequest, match=words) as refusal:
        anywhere.attention(**good | change)
    assert refusal.value.field == field


def scattered(array, rng):
    """The same values at random strides, which may be negative or leave gaps."""
    order = [*rng.permutation(3), 3] if rng.random() < 0.8 else rng.permutation(4)
    steps = rng.choice([1, 1, 2, -1], 4) if rng.random() < 0.3 else [*rng.choice([1, 2, -1], 3), 1]
    room = np.zeros([array.shape[axis] * abs(steps[axis]) for axis in order], array.dtype)
    view = room.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view


@pytest.mark.native
@pytest.mark.parametrize("seed", range(12))
def test_any_strides_give_the_same_bits_on_every_backend(engine, seed):
    rng = np.random.default_rng(seed)
    rows, dtype = [1, 5, 80][seed % 3], [np.float32, np.float16][seed % 2]
    q = rng.standard_normal((2, 4, rows, 48)).astype(dtype)
    k, v = rng.standard_normal((2, 2, 2, 150, 48)).astype(dtype)
    k = np.broadcast_to(k[:, :, :1], k.shape) if seed % 4 == 0 else k
    mask = (rng.random((2, 1, rows, 150)) < 0.8).astype([bool, np.int32, np.float32][seed // 4])
    for backend in engine.info()["backends"]:
        each = attnd.Engine(2, backend=backend)
        expected = each.attention(q, k.copy(), v, mask=mask).output
        given = [t if 0 in t.strides else scattered(t, rng) for t in (q, k, v, mask, q * 0)]
        assert each.attention(*given[:3], mask=given[3], out=given[4]).output is given[4]
        assert (given[4] == expected).all()


def test_out_receives_the_output_even_if_it_is_an_input(anywhere):
    q, k, v = torch.randn(3, 2, 4, 200, 32)
    expected = anywhere.attention(q, k, v).output
    assert anywhere.attention(q, k, v, out=k).output is k
    assert torch.equal(k, expected)
    for wrong in q[:1], q.double():
        with pytest.raises(attnd.InvalidRequest, match=r"out is .* but the output is"):
            anywhere.attention(q, k, v, out=wrong)
