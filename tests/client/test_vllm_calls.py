"""The calls that vLLM makes of our backend and connector, made without vLLM."""

import numpy as np
import pytest
import torch

import attnd
import attnd.vllm
from attnd.vllm.pages import LatentLayer, LatentStep, Layer, Step
from attnd.vllm.store import Store
from bench.launch import Server

HEADS, KV_HEADS, WIDTH, PAGE = 4, 2, 32, 32
SCALE, E4M3, E5M2 = WIDTH**-0.5, torch.float8_e4m3fn, torch.float8_e5m2


def expected(q, k, v, window=None, softcap=None, sinks=None, alibi_slopes=None):
    """A whole request in f64, as [tokens, heads, width]."""
    q, k, v = (
        t.double().repeat_interleave(HEADS // t.shape[1], 1).swapaxes(0, 1) for t in (q, k, v)
    )
    scores, age = (
        q @ k.mT * SCALE,
        torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1]),
    )
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = scores if alibi_slopes is None else scores - alibi_slopes[:, None, None] * age
    scores = scores.masked_fill((age < 0) | (age >= (window or 1 << 30)), -torch.inf)
    sink = torch.full([HEADS], -torch.inf) if sinks is None else sinks
    scores = torch.cat([scores, sink[:, None, None].expand(-1, q.shape[1], 1)], -1)
    return (scores.softmax(-1)[..., :-1] @ v).swapaxes(0, 1).float()


def stored(x, fp8, scale):
    """What pages keep of x."""
    most = torch.finfo(fp8 or x.dtype).max
    return (x / scale).clamp(-most, most).to(fp8 or x.dtype).double() * scale


@pytest.mark.native
@pytest.mark.parametrize(
    ("fp8", "scales"), [(None, (1, 1)), (E4M3, (0.005, 0.3)), (E5M2, (3.0, 0.7))]
)
@pytest.mark.parametrize(
    "features",
    [
        {},
        {"window": 40, "softcap": 3.0},
        {"sinks": torch.arange(4.0), "alibi_slopes": torch.tensor([0.5, 0.2, 0.1, 0.01])},
    ],
)
def test_continuous_batching_with_chunked_prefill_and_a_cached_prefix(
    engine, features, fp8, scales
):
    torch.manual_seed(0)
    rng, layer = np.random.default_rng(0), Layer(engine, SCALE, fp8=fp8, **features)
    requests = [torch.randn(n, HEADS + 2 * KV_HEADS, WIDTH) for n in (300, 290, 7, 120)]
    requests[1][:256] = requests[0][:256]
    table = torch.from_numpy(rng.permutation(40) + 1).view(4, 10).int()
    table[1, :8] = table[0, :8]
    split = [HEADS, KV_HEADS, KV_HEADS]
    answers = [
        expected(q, stored(k, fp8, scales[0]), stored(v, fp8, scales[1]), **features)
        for q, k, v in (request.split(split, 1) for request in requests)
    ]
    pages, done = torch.full((41, KV_HEADS, PAGE, 2 * WIDTH), torch.nan), [0, 256, 0, 0]
    pages = pages.to(fp8).view(torch.uint8) if fp8 else pages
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
        )
        (q, k, v), out = fused.split(split, 1), torch.zeros(len(fused), HEADS, WIDTH)
        layer.attend(q, k, v, pages, step, out, *scales)
        torch.testing.assert_close(out[:-3], torch.cat([answers[i][span] for i, span in pairs]))
    assert done == [*map(len, requests)]
    assert pages[0].view(fp8 or pages.dtype).isnan().all()


def one_request(tokens, done=0):
    """Its pages follow each other."""
    starts, slots = torch.tensor([0, tokens]), torch.arange(done, done + tokens)
    return Step(tokens, starts, torch.tensor([done + tokens]), torch.arange(9)[None], slots)


@pytest.mark.native
@pytest.mark.parametrize("fp8", [None, E4M3])
def test_latent_pages_hold_each_token_once(engine, fp8):
    torch.manual_seed(0)
    q, keys = torch.randn(140, HEADS, 48), torch.randn(140, 1, 48)
    pages = torch.zeros(9, 16, 48, dtype=torch.uint8 if fp8 else torch.float32)
    layer, out = LatentLayer(engine, WIDTH, SCALE, fp8=fp8), torch.empty(140, HEADS, WIDTH)
    for first, end in (0, 70), (70, 138), (138, 139), (139, 140):
        step = one_request(end - first, first)
        layer.write(keys[first:end], None, pages, step.slots, 0.25)
        layer.attend(q[first:end], None, None, pages, step, out[first:end], 0.25, 0.25)
    kept = stored(keys, fp8, 0.25)
    torch.testing.assert_close(out, expected(q, kept, kept[..., :WIDTH]))


@pytest.mark.parametrize(
    ("lengths", "decodes"), [([1, 5, 3], 0), ([9, 5, 3], 1), ([1, 6, 3], 2), ([9, 5, 4], 3)]
)
def test_only_the_last_new_requests_of_a_latent_step_are_expanded(lengths, decodes):
    starts, table = torch.tensor([0, 1, 6, 9]), torch.arange(3)[:, None]
    step = LatentStep(Step(9, starts, torch.tensor(lengths), table, torch.arange(9)))
    assert (step.num_decodes, step.num_prefills) == (decodes, 3 - decodes)
    assert (step.num_decode_tokens, step.num_actual_tokens) == (starts[decodes], 9)
    assert step.decode.seq_lens.tolist() == lengths[:decodes]
    assert torch.equal(step.prefill.query_start_loc, starts[decodes:] - starts[decodes])


@pytest.mark.native
@pytest.mark.parametrize("fp8", [E4M3, E5M2])
def test_pages_round_to_the_nearest_fp8_and_saturate(engine, fp8):
    k = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16).float().view(-1, 1, WIDTH)
    v, pages = k.nextafter(2 * k), torch.zeros(1, 1, len(k), 2 * WIDTH, dtype=torch.uint8)
    Layer(engine, 1, fp8=fp8).write(k, v, pages, torch.arange(len(k)))
    found, wanted = pages.view(fp8).double().flatten(), stored(torch.cat([k, v]), fp8, 1).flatten()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.native
def test_pages_may_be_narrower_than_the_model_and_sinks_be_loaded_late(engine):
    torch.manual_seed(0)
    sinks, (q, k, v) = torch.nn.Parameter(torch.zeros(HEADS)), torch.randn(3, 9, HEADS, WIDTH)
    layer, out = Layer(engine, SCALE, sinks=sinks), torch.empty_like(q)
    pages = torch.zeros(1, HEADS, PAGE, 2 * WIDTH, dtype=torch.bfloat16)
    for _ in range(2):
        layer.attend(q, k, v, pages, one_request(9), out)
        torch.testing.assert_close(out, expected(q, k.bfloat16(), v.bfloat16(), sinks=sinks))
        sinks.data = torch.arange(4.0)


@pytest.mark.native
def test_an_encoder_sees_its_own_request_in_both_directions(engine):
    torch.manual_seed(0)
    (q, k, v), out = torch.randn(3, 12, HEADS, WIDTH), torch.zeros(12, HEADS, WIDTH)
    step = Step(9, torch.tensor([0, 4, 9]), *[torch.zeros(0)] * 3, causal=False)
    Layer(engine, SCALE).encode(q, k, v, step, out)
    for span in slice(4), slice(4, 9):
        heads = (each[span].double().swapaxes(0, 1) for each in (q, k, v))
        wanted = torch.nn.functional.scaled_dot_product_attention(*heads)
        torch.testing.assert_close(out[span], wanted.swapaxes(0, 1).float())


@pytest.mark.native
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": one_request(2, 2 * PAGE - 1)}, r"slots\[1\] is 64, but the pages have only 64"),
        ({"v": torch.ones(2, 1, WIDTH)}, r"v has shape \[2, 1, 32\], which does not fit"),
        ({"k": torch.ones(1, 2, WIDTH)}, "does not fit 2 slots"),
        ({"k": torch.ones(2, WIDTH, 2).mT}, "k has stride 2"),
        ({"q": torch.ones(1, 2, WIDTH)}, "ends at 2, but q has 1 tokens"),
        ({"q": np.ones((2, 2, WIDTH))}, "q must be a plain tensor"),
        ({"out": torch.ones(1, 2, WIDTH)}, r"out has shape \[1, 2, 32\]"),
        ({"v_scale": 0}, "v_scale must be positive"),
        ({"pages": torch.zeros(2, 2, PAGE, 4 * WIDTH)[..., ::2]}, "contiguous rows"),
    ],
)
def test_an_invalid_call_stores_nothing(engine, change, message):
    call = {name: torch.ones(2, 2, WIDTH) for name in ("q", "k", "v", "out")}
    call |= {"pages": torch.zeros(2, 2, PAGE, 2 * WIDTH), "step": one_request(2)} | change
    with pytest.raises(attnd.InvalidRequest, match=message):
        Layer(engine, SCALE).attend(**call)
    assert not call["pages"].any()


@pytest.mark.native
def test_a_slot_of_minus_one_stores_nothing(engine):
    pages, k = torch.zeros(2, 1, 4, 6), torch.ones(3, 1, 3)
    Layer(engine, 1).write(k, 2 * k, pages, torch.tensor([5, -1, 0]))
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
