"""The calls that vLLM makes of our backend and connector, made without vLLM."""

import numpy as np
import pytest
import torch

import attnd
import attnd.vllm
from attnd.vllm.pages import Layer, Step
from attnd.vllm.store import Store
from bench.launch import Server

HEADS, KV_HEADS, WIDTH, PAGE = 4, 2, 32, 32


def expected(q, k, v, window=None, softcap=None, sinks=None, alibi_slopes=None):
    """A whole request in f64, as [tokens, heads, width]."""
    q, k, v = (
        t.double().repeat_interleave(HEADS // t.shape[1], 1).swapaxes(0, 1) for t in (q, k, v)
    )
    scores, age = (
        q @ k.mT / WIDTH**0.5,
        torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1]),
    )
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = scores if alibi_slopes is None else scores - alibi_slopes[:, None, None] * age
    scores = scores.masked_fill((age < 0) | (age >= (window or 1 << 30)), -torch.inf)
    sink = torch.full([HEADS], -torch.inf) if sinks is None else sinks
    scores = torch.cat([scores, sink[:, None, None].expand(-1, q.shape[1], 1)], -1)
    return (scores.softmax(-1)[..., :-1] @ v).swapaxes(0, 1).float()


@pytest.mark.native
@pytest.mark.parametrize(
    "features",
    [
        {},
        {"window": 40, "softcap": 3.0},
        {"sinks": torch.arange(4.0), "alibi_slopes": torch.tensor([0.5, 0.2, 0.1, 0.01])},
    ],
)
def test_continuous_batching_with_chunked_prefill_and_a_cached_prefix(engine, features):
    rng, layer = np.random.default_rng(0), Layer(engine, **features)
    requests = [torch.randn(n, HEADS + 2 * KV_HEADS, WIDTH) for n in (300, 290, 7, 120)]
    requests[1][:256] = requests[0][:256]
    table = torch.from_numpy(rng.permutation(40) + 1).view(4, 10).int()
    table[1, :8] = table[0, :8]
    split = [HEADS, KV_HEADS, KV_HEADS]
    answers = [expected(*request.split(split, 1), **features) for request in requests]
    pages, done = torch.full((41, KV_HEADS, PAGE, 2 * WIDTH), torch.nan), [0, 256, 0, 0]
    while active := [
        i for i in range(4) if done[i] < len(requests[i]) and (i != 1 or done[0] > 256)
    ]:
        spans = [
            torch.arange(done[i], min(done[i] + rng.choice([1, 1, 70]), len(requests[i])))
            for i in active
        ]
        pairs = [*zip(active, spans, strict=True)]
        fused = torch.cat([requests[i][span] for i, span in pairs] + [requests[0][:3] * torch.nan])
        slots = [table[i, span // PAGE] * PAGE + span % PAGE for i, span in pairs]
        for i, span in pairs:
            done[i] += len(span)
        step = Step(
            len(fused) - 3,
            torch.tensor([0, *map(len, spans)]).cumsum(0).int(),
            torch.tensor([done[i] for i in active]).int(),
            table[active],
            torch.cat([*slots, torch.full([3], -1)]),
            PAGE,
        )
        (q, k, v), out = fused.split(split, 1), torch.zeros(len(fused), HEADS, WIDTH)
        layer.write(k, v, pages, step)
        layer.attend(q, pages, step, out)
        torch.testing.assert_close(out[:-3], torch.cat([answers[i][span] for i, span in pairs]))
    assert done == [*map(len, requests)]
    assert pages[0].isnan().all()


def test_a_slot_of_minus_one_stores_nothing(client):
    pages, k = torch.zeros(2, 1, 4, 6), torch.ones(3, 1, 3)
    step = Step(3, *[torch.zeros(0)] * 3, torch.tensor([5, -1, 0]), 4)
    Layer(client).write(k, 2 * k, pages, step)
    assert pages.view(2, 2, 4, 3).sum(-1).tolist() == [
        [[3, 0, 0, 0], [6, 0, 0, 0]],
        [[0, 3, 0, 0], [0, 6, 0, 0]],
    ]


def test_the_plugin_is_off_unless_asked_for(monkeypatch):
    monkeypatch.delenv("ATTND_VLLM", raising=False)
    assert attnd.vllm.register() is None  # it would fail to import vLLM
    monkeypatch.setenv("ATTND_VLLM", "perhaps")
    with pytest.raises(ValueError, match="0 or 1"):
        attnd.vllm.register()


def pools(dtype):
    """Any bits at all, with NaNs among them."""
    return [torch.randint(256, (40, 2, PAGE, 64), dtype=torch.uint8).view(dtype) for _ in range(3)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8])
def test_pages_pass_between_engines_bit_for_bit(client, dtype):
    tokens, theirs, ours = [*range(400)], pools(dtype), pools(dtype)
    untouched = [pool.clone() for pool in ours]
    first, second, other = (Store(client, [dtype, model], PAGE) for model in "aab")
    assert second.count(second.chunks(tokens, "x")) == 0
    first.save(first.chunks(tokens, "x", range(1, 14)), theirs)

    assert second.count(second.chunks(tokens, "x")) == 3
    assert second.count(second.chunks([*tokens[:200], 7, *tokens[201:]], "x")) == 1
    assert second.count(second.chunks([7, *tokens[1:]], "x", start=128)) == 0
    assert second.count(second.chunks(tokens, None)) == 0
    assert other.count(other.chunks(tokens, "x")) == 0

    assert second.load(second.chunks(tokens, "x", range(20, 33), start=160), ours) == 2
    for pool, source, before in zip(ours, theirs, untouched, strict=True):
        before[25:32] = source[6:13]
        assert torch.equal(pool.view(torch.uint8), before.view(torch.uint8))
    assert client.cache(first._cache.name).info().lengths == {}
    client.cache(first._cache.name).delete()


def test_a_server_that_is_down_only_misses(caplog):
    layers = pools(torch.bfloat16)
    with Server() as server:
        store = Store(attnd.Client(server.url), "model", PAGE)
        chunks = store.chunks(range(300), None, range(1, 11))
        store.save(chunks, layers)
        assert store.count(chunks) == 2
    assert (store.load(chunks, layers), store.count(chunks)) == (0, 0)
    store.save(chunks, layers)
    assert [record.message[:12] for record in caplog.records] == ["attnd failed"]
