"""XAttention against a plain NumPy version of it, and accuracy budgets."""

import numpy as np
import pytest
import torch
from wire import exact, normal, rel_l2

import attnd

SPARSE = {"sparse": "xattention", "return_block_mask": True}


def xattention(q, k, visible, shift, size, stride, threshold):
    """One head's blocks. `visible` is [queries, keys], and query i stands at i + shift."""
    (queries, width), keys = q.shape, len(k)
    rows, columns = -(-queries // size), -(-keys // size)
    visible = np.pad(visible, ((0, rows * size - queries), (0, columns * size - keys)))
    q = np.pad(q, ((0, rows * size - queries), (0, 0))).reshape(-1, stride, width)[:, ::-1]
    k = np.where(visible.any(0)[:, None], np.pad(k, ((0, columns * size - keys), (0, 0))), 0)
    scores = np.einsum("rid,cid->rc", q, k.reshape(-1, stride, width)) / width**0.5 / stride
    weights = np.exp(scores) * visible.reshape(len(q), stride, -1, stride).any((1, 3))
    weights /= np.maximum(weights.sum(1, keepdims=True), 1e-300)
    mass = weights.reshape(rows, size // stride, columns, -1).sum((1, 3))
    kept = np.zeros((rows, columns), bool)
    for row in range(rows):
        positions = np.arange(row * size, min((row + 1) * size, queries)) + shift
        kept[row, [0, *(positions.clip(0, keys - 1) // size)]] = True
        for column in np.argsort(-mass[row], kind="stable"):
            if mass[row, kept[row]].sum() < threshold * mass[row].sum():
                kept[row, column] = True
    return kept & visible.reshape(rows, size, columns, size).any((1, 3))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("size", "stride", "width"), [(64, 8, 32), (48, 6, 20), (32, 16, 80)])
@pytest.mark.parametrize("padded", [False, True])
def test_the_selection_is_xattentions(client, causal, size, stride, width, padded):
    q, k, v = (2 * t.numpy() for t in normal(2, 4, 2, 700, 900, width).values())
    q_lens, kv_lens = [700, 333], [900, 333]
    mask = np.arange(900) >= (70 if padded else 0)
    k[:, :, ~mask] = k[1, :, 333:] = q[1, :, 333:] = np.nan
    result = client.attention(
        q,
        k,
        v,
        mask=mask if padded else None,
        q_lens=q_lens,
        kv_lens=kv_lens,
        causal=causal,
        align="bottom_right",
        block_size=size,
        sparse_stride=stride,
        sparse_threshold=0.7,
        **SPARSE,
    )
    for batch, head in np.ndindex(2, 4):
        queries, keys = q_lens[batch], kv_lens[batch]
        visible = (np.tri(queries, keys, keys - queries, bool) | (not causal)) & mask[:keys]
        expected = xattention(
            q[batch, head, :queries].astype(float),
            k[batch, head // 2, :keys].astype(float),
            visible,
            keys - queries,
            size,
            stride,
            0.7,
        )
        got = result.block_mask[batch, head, : len(expected), : expected.shape[1]]
        hidden = 70 // size if padded else 0  # a block that the mask hides may be reported as kept
        np.testing.assert_array_equal(
            got[:, hidden:] & (expected.any(1, keepdims=True)), expected[:, hidden:]
        )
    assert result.metrics.sparsity.blocks_computed == result.block_mask.sum()
    assert 0 < result.metrics.time_ms.select < result.metrics.time_ms.compute
    assert result.metrics.accuracy.nonfinite == 0


def planted():
    """Head 0 looks only at key block 3; head 1 looks everywhere."""
    tensors = normal(1, 2, 2, 1024, 1024, 16)
    tensors["q"][0, 0, :, 0] = tensors["k"][0, 0, 192:256, 0] = 9
    return tensors


def test_nan_in_the_values_of_skipped_blocks_stays_out(client):
    tensors = {name: tensor[:, :1] for name, tensor in planted().items()}
    clean = client.attention(**tensors, **SPARSE)
    assert clean.block_mask[0, 0, 0].nonzero().flatten().tolist() == [0, 3]
    tensors["v"][:, :, 512:] = torch.nan
    assert torch.equal(
        client.attention(**tensors, **SPARSE).output[:, :, :512], clean.output[:, :, :512]
    )


@pytest.mark.parametrize(
    ("queries", "keys", "threshold"), [(1, 4096, 0.5), (200, 200, 0.5), (1024, 1024, 1)]
)
def test_it_runs_dense_where_the_estimate_cannot_pay(client, queries, keys, threshold):
    tensors = normal(1, 4, 2, queries, keys, 16)
    result = client.attention(**tensors, sparse_threshold=threshold, **SPARSE)
    assert (result.metrics.sparsity.method, result.metrics.time_ms.select) == ("none", 0)
    assert result.block_mask.all()
    assert torch.equal(result.output, client.attention(**tensors).output)


@pytest.mark.parametrize("dtype", ["f32", "int8"])
def test_chunked_prefill_over_a_cache_chooses_the_same_blocks(client, dtype):
    tensors = {name: tensor[:, :1] for name, tensor in planted().items()}
    whole = client.attention(**tensors, causal=True, **SPARSE)
    with client.create_cache("sparse", layers=1, kv_heads=1, head_dim=16, dtype=dtype) as cache:
        for start in (0, 512):
            chunk = (tensor[:, :, start : start + 512] for tensor in tensors.values())
            result = cache.attention(*chunk, position=start, causal=True, **SPARSE)
    assert torch.equal(result.block_mask, whole.block_mask[:, :, 8:])
    assert rel_l2(result.output, whole.output[:, :, 512:]) < (2e-6 if dtype == "f32" else 0.05)


@pytest.mark.parametrize("verify", ["none", "full"])
def test_only_the_head_that_missed_is_redone(client, verify):
    tensors = planted()
    result = client.attention(**tensors, min_pcc=0.99999, verify=verify, **SPARSE)
    assert (result.metrics.accuracy.budget_met, result.metrics.accuracy.retries) == (True, 1)
    assert result.block_mask[0].sum((1, 2)).tolist() == [46, 256]
    assert result.metrics.sparsity.method == "xattention"
    assert rel_l2(result.output, exact(tensors)) < 1e-4


@pytest.mark.parametrize(
    ("budget", "ran"),
    [
        (10, (0, "xattention", "fast")),
        (0.02, (1, "none", "fast")),
        (3e-6, (None, "none", "accurate")),
    ],
)
def test_approximations_go_one_by_one(client, budget, ran):
    options = {"softmax": "fast", "precision": "bf16", "sparse_threshold": 0.5, **SPARSE}
    metrics = client.attention(
        **normal(1, 2, 2, 512, 512, 16), max_rel_l2=budget, **options
    ).metrics
    assert ran[0] in (None, metrics.accuracy.retries)
    assert (metrics.sparsity.method, metrics.softmax) == ran[1:]
    assert metrics.accuracy.budget_met
    assert metrics.accuracy.rel_l2 <= budget


def test_a_budget_ends_at_f64_and_spares_useless_reruns(client):
    metrics = client.attention(**normal(1, 2, 2, 3, 512, 16), max_rel_l2=5e-8).metrics
    assert (metrics.precision, metrics.accuracy.retries, metrics.accuracy.budget_met) == (
        "f64",
        1,
        True,
    )
    accuracy = client.attention(
        **normal(1, 2, 2, 99, 512, 16, torch.bfloat16), max_rel_l2=1e-5
    ).metrics.accuracy
    assert (accuracy.retries, accuracy.budget_met) == (0, False)


def test_an_undefined_pcc_is_judged_by_the_error(client):
    tensors = normal(1, 1, 1, 9, 9, 4) | {"v": torch.ones(1, 1, 9, 4)}
    accuracy = client.attention(**tensors, min_pcc=0.9999).metrics.accuracy
    assert (accuracy.pcc, accuracy.budget_met, accuracy.retries) == (None, True, 0)


@pytest.mark.parametrize(
    "option", [{"sparse_stride": 7}, {"sparse_threshold": 90}, {"min_pcc": 99}, {"max_rel_l2": -1}]
)
def test_a_bad_option_is_named(client, option):
    with pytest.raises(attnd.InvalidRequest) as caught:
        client.attention(**normal(1, 1, 1, 2, 2, 2), **SPARSE, **option)
    assert {caught.value.field} == option.keys()
