"""Unlike conversations in one batch, padded or continuous, give eager attention's results."""

import copy
import json
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from small_models import GROUPED, SMALL, assert_same, counted_twins, prompt, tiny_twins, twins

import attnd.hf
from attnd.hf import NotReused, RemoteCache, Unsupported, _identity
from bench import prefixes
from bench.launch import Server

pytestmark = [pytest.mark.native, pytest.mark.usefixtures("registered_afresh")]
ROWS = [prompt(length, seed)[0] for seed, length in enumerate([150, 70, 5, 131])]
HANDLE = Path(__file__).parents[1] / "fixtures/remote-cache-v2"
strictly = pytest.mark.filterwarnings("error::attnd.hf.NotReused")


def padded(rows, width=None):
    width = width or max(map(len, rows))
    ids = torch.stack([torch.nn.functional.pad(row, (width - len(row), 0)) for row in rows])
    return ids, (torch.arange(width) >= torch.tensor([[width - len(r)] for r in rows])).long()


def positions(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


def generated(model, ids, mask, tokens=3, **options):
    torch.manual_seed(1)
    options |= {"max_new_tokens": tokens, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(input_ids=ids, attention_mask=mask, **options)
    return torch.stack(output.logits), output.sequences


def turn(pair, rows, width=None, settings=(), **options):
    """Checks the logits. Gives the cache, and the conversations with their replies."""
    ids, mask = padded(rows, width)
    settings = {"prefix": ids, "attention_mask": mask} | dict(settings)
    with prefixes.CountingCache(pair[1], **settings) as cache:
        logits, sequences = generated(pair[1], ids, mask, cache=cache, **options)
    assert_same(logits, generated(pair[0], ids, mask, **options)[0])
    starts = [ids.shape[1] - len(row) for row in rows]
    return cache, [each[start:] for each, start in zip(sequences, starts, strict=False)]


def stored_lengths(cache):
    lengths = cache.remote.info().lengths
    return [lengths[each][0] for each in cache.sequence_ids]


# ---- Prefixes ----


# Absolute positions, a window, sinks, shared keys and latent attention.
@pytest.mark.parametrize("name", ["gpt2", "mistral", "gpt_oss", "gemma3n_text", "deepseek_v3"])
@strictly
def test_rows_are_found_alone_and_under_other_padding(name):
    pair = tiny_twins(name)
    assert turn(pair, ROWS)[0].matched == 0
    assert [turn(pair, [row])[0].matched for row in ROWS[:2]] == [128, 64]
    # Padding and pages end at columns 10 + 128, 90 + 64, 155 and 29 + 128.
    cache, _ = turn(pair, ROWS[::-1], 160)
    assert (cache.matched, cache.computed) == (138, 22 + 2)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 2},
        {"prefill_chunk_size": 50},
        {"settings": {"prefill": "local"}},
        {"settings": {"prefill": "local", "local_tokens": 8}, "num_beams": 2},
        {"settings": {"local_tokens": 200}},
    ],
    ids=str,
)
@strictly
def test_each_way_to_run_a_batch_publishes_and_reuses(options):
    pair = list(twins("llama", GROUPED))
    # At first, only the padding that all rows have is skipped.
    caches = [turn(pair, ROWS, 210, **options)[0] for _ in range(2)]
    assert [cache.matched for cache in caches] == [60, 188]
    assert caches[1].computed < 30


@strictly
def test_replies_are_reused_even_if_one_ended_early():
    pair = list(twins("llama", GROUPED))
    rows = [prompt(60, 1)[0], prompt(50, 2)[0]]
    _, endless = turn(pair, rows, tokens=30)
    end = next(int(token) for token in endless[0][66:] if token not in endless[1][50:])
    _, replies = turn(pair, rows, settings={"salt": "ends"}, tokens=80, eos_token_id=end)
    ended = replies[0][: 61 + replies[0][60:].tolist().index(end)]
    assert 64 < len(ended) < 90 < len(replies[1])
    later = [torch.cat([each, prompt(70, 3)[0]]) for each in (ended, replies[1])]
    found = [turn(pair, [row], settings={"salt": "ends"})[0].matched for row in later]
    assert found == [64, (len(replies[1]) - 1) // 64 * 64]


def test_a_batch_keeps_to_its_salt():
    pair = list(twins("llama", GROUPED))
    assert [turn(pair, ROWS, settings={"salt": s})[0].matched for s in "aba"] == [0, 0, 128]


def test_a_call_on_the_rest_must_give_positions_to_reuse():
    local, remote = pair = list(twins("gpt2", SMALL))
    turn(pair, ROWS)
    ids, mask = padded(ROWS)
    real = mask[:, 128:] == 1
    for given in {}, {"position_ids": positions(mask)}:
        rest = {name: value[:, 128:] for name, value in given.items()}
        warning = nullcontext() if given else pytest.warns(NotReused, match="position_ids")
        with prefixes.CountingCache(remote, prefix=ids, attention_mask=mask) as cache, warning:
            logits = remote(ids[:, 128:], attention_mask=mask, cache=cache, **rest).logits
        assert cache.computed == (22 if given else 150)
        assert_same(logits[real], local(ids, attention_mask=mask, **given).logits[:, 128:][real])
    assert turn(pair, ROWS)[0].matched == 128


@pytest.mark.filterwarnings("ignore::attnd.hf.NotReused")
def test_other_rows_or_padding_than_were_promised():
    local, remote = pair = list(twins("llama", GROUPED))
    turn(pair, ROWS)
    ids, mask = padded(ROWS)
    for rows in ROWS[::-1], ROWS[:3], [ROWS[0], ROWS[1][1:], *ROWS[2:]]:
        turn(pair, rows, settings={"prefix": ids, "attention_mask": mask})
    turn(pair, ROWS, settings={"attention_mask": None})
    with RemoteCache(remote, prefix=ids, attention_mask=mask) as cache:
        logits = remote(ids[:, 128:], torch.ones_like(mask), cache=cache).logits
    assert_same(logits, local(ids).logits[:, 128:])
    assert turn(pair, ROWS)[0].matched == 128


def test_what_is_no_left_padded_batch():
    _, remote = twins("llama", GROUPED)
    ids, mask = padded(ROWS)
    with pytest.raises(ValueError, match=r"attention_mask is \[3, 150\]"):
        RemoteCache(remote, prefix=ids, attention_mask=mask[:3])
    with pytest.raises(Unsupported, match="left-padded batch"):
        RemoteCache(remote, prefix=[row.tolist() for row in ROWS])
    with pytest.warns(NotReused, match="more than left padding"):
        assert RemoteCache(remote, prefix=ids, attention_mask=mask.flip(1)).matched == 0


def test_keys_that_depend_on_their_column_are_not_published():
    sizes = GROUPED | {"floor_scale": 16, "no_rope_layers": [0, 1], "intermediate_size_mlp": 64}
    pair = list(twins("llama4_text", sizes | {"num_local_experts": 2}))
    with pytest.warns(NotReused, match="column"):
        turn(pair, ROWS)
    with pytest.warns(NotReused, match="column"):
        turn(pair, ROWS, settings={"attention_mask": None})
    assert turn(pair, ROWS[3:])[0].matched == 0


def test_a_later_turn_reads_the_weights_twice_before_its_first_token(monkeypatch):
    pair = list(twins("llama", GROUPED))
    reads, digest = [], _identity._digest
    monkeypatch.setattr(_identity, "_digest", lambda *given: reads.append(1) or digest(*given))
    for ids in prompt(70), prompt(150):
        with RemoteCache(pair[1], prefix=ids) as cache:
            pair[1](ids[:, cache.matched :], cache=cache)
            assert len(reads) == 2
        reads.clear()
    assert turn(pair, [prompt(150)[0]])[0].matched == 128


@strictly
def test_bookkeeping_ignores_the_default_device():
    local, remote = twins("llama", GROUPED)
    ids, mask = padded(ROWS)
    given = {"attention_mask": mask, "position_ids": positions(mask), "logits_to_keep": 1}
    for matched in 0, 128:
        with torch.device("meta"), RemoteCache(remote, prefix=ids, attention_mask=mask) as cache:
            logits = remote(ids, cache=cache, **given).logits
            cache.batch_repeat_interleave(2)
        assert cache.matched == matched
        assert_same(logits, local(ids, **given).logits)


def test_a_change_during_a_call_after_a_hit_is_not_published():
    _, remote = pair = list(twins("llama", GROUPED))
    turn(pair, [ROWS[0][:70]])
    weight = remote.model.layers[1].input_layernorm.weight
    with RemoteCache(remote, prefix=ROWS[0]) as cache:
        attnd.hf.register(cache._client, on_metrics=lambda _: weight.mul_(2))
        with pytest.warns(NotReused, match="changed"):
            remote(ROWS[0][None, 64:], cache=cache)
        attnd.hf.register(cache._client)
        weight.div_(4)
    assert turn(pair, ROWS[:1])[0].matched == 64


# ---- Padding ----


def steps(model, cache, *ends, start=0):
    """The logits of real tokens from column `start` on, in one call for each end."""
    ids, mask = padded(ROWS, 152)
    logits = []
    for end in ends:
        given = {"attention_mask": mask[:, :end], "position_ids": positions(mask)[:, start:end]}
        output = model(ids[:, start:end], cache=cache, **given).logits
        logits.append(output.where(mask[:, start:end, None] == 1, 0))
        start = end
    return torch.cat(logits, 1)


@pytest.mark.parametrize("settings", [{}, {"prefill": "local"}, {"local_tokens": 9}], ids=str)
def test_padding_is_neither_sent_nor_stored(monkeypatch, settings):
    local, remote = twins("llama", GROUPED)
    sent, attention = [], attnd.Cache.attention

    def count(cache, **arguments):
        sent.append(arguments["k"].shape[:-2].numel() if "k" in arguments else 0)
        assert arguments.get("mask") is None or "local_tokens" in settings
        return attention(cache, **arguments)

    monkeypatch.setattr(attnd.Cache, "attention", count)
    with RemoteCache(remote, **settings) as cache:
        assert_same(steps(remote, cache, 30, 146, 147, 151, 152), steps(local, None, 152))
        assert stored_lengths(cache) == list(map(len, ROWS))
    assert sum(sent) == 2 * sum(map(len, ROWS))


@pytest.mark.parametrize("name", ["gemma2", "gemma3n_text", "deepseek_v3"])
def test_a_padded_cache_is_cropped_copied_and_moved(name):
    local, remote = tiny_twins(name)
    expected = steps(local, None, 152)
    with RemoteCache(remote) as cache:
        steps(remote, cache, 1, 150)  # the first column is padding in every row
        cache.crop(-130)
        assert stored_lengths(cache) == [18, 0, 0, 0]
        with copy.deepcopy(cache) as other:
            assert_same(steps(remote, other, 152, start=20), expected[:, 20:])
        steps(remote, cache, 100, start=20)
        handle = json.loads(json.dumps(cache.detach()))
    with RemoteCache.attach(remote, handle) as cache:
        assert_same(steps(local, cache.to_local(), 152, start=100), expected[:, 100:])
        assert_same(steps(remote, cache, 152, start=100), expected[:, 100:])
    steps(local, filled := transformers.DynamicCache(config=local.config), 100)
    with RemoteCache.from_local(
        remote, filled, attention_mask=padded(ROWS, 152)[1][:, :100]
    ) as cache:
        assert stored_lengths(cache) == [98, 18, 0, 79]
        assert_same(steps(remote, cache, 152, start=100), expected[:, 100:])


def test_a_call_that_would_see_the_padding_is_refused():
    local, remote = twins("llama", GROUPED)
    with RemoteCache(remote) as cache:
        steps(remote, cache, 150)
        for mask in None, torch.ones(4, 151), torch.zeros(4, 1, 1, 151):
            with pytest.raises(Unsupported, match="attends to left padding"):
                remote(torch.ones(4, 1, dtype=torch.long), mask, cache=cache)
        assert_same(steps(remote, cache, 152, start=150), steps(local, None, 152)[:, 150:])


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_a_batch_on_a_cluster(kv_heads):
    pair = list(twins("llama", GROUPED | {"num_key_value_heads": kv_heads}))
    with Server() as one, Server() as two, attnd.Cluster([one.url, two.url]) as cluster:
        attnd.hf.register(cluster)
        assert [turn(pair, ROWS, prefill_chunk_size=100)[0].matched for _ in "ab"] == [0, 128]


def test_a_stored_handle_of_version_2_opens(client):
    local, remote = counted_twins()
    handle = json.loads((HANDLE / "handle.json").read_text())
    cache = client.create_cache("fixture", layers=2, kv_heads=2, head_dim=12, dtype="f32")
    for row, sequence in enumerate(handle["sequences"]["ids"]):
        cache.import_sequence(sequence, (HANDLE / f"row-{row}.safetensors").read_bytes())
    ids, mask = padded([torch.arange(5, 20), torch.arange(30, 40)])
    with RemoteCache.attach(remote, handle) as cache:
        assert_same(remote(ids[:, 12:], mask, cache=cache).logits, local(ids, mask).logits[:, 12:])


# ---- Continuous batching ----


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "gemma2", "gpt_oss"])
def test_continuous_batching(anywhere, monkeypatch, name):
    local, remote = tiny_twins(name)
    attnd.hf.register(anywhere)
    tables, attention = [], anywhere.attention

    def note(*tensors, **arguments):
        tables.append("block_table" in arguments)
        return attention(*tensors, **arguments)

    monkeypatch.setattr(anywhere, "attention", note)
    rows = [*ROWS, ROWS[0][:95]]  # which shares pages, and crosses into a new one
    assert_same(prefixes.continuously(remote, rows), prefixes.one_by_one(local, rows))
    assert any(tables) == (isinstance(anywhere, attnd.Engine) and name in ("llama", "gpt2"))
    assert remote.config._attn_implementation == "attnd"


@pytest.mark.parametrize(
    ("name", "sizes", "cause"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, "rotary table"),
        ("llama", {"sliding_window": 4}, "another window"),
        ("llama", {"is_causal": False}, "a mask or a bias"),
        ("falcon", {"alibi": True}, "a mask or a bias"),
    ],
)
def test_continuous_batching_refuses_a_model_before_it_starts(name, sizes, cause):
    _, remote = twins(name, SMALL | sizes)
    with pytest.raises(Unsupported, match=cause):
        remote.generate_batch([[1, 2]])


def test_continuous_batching_leaves_other_attention_alone():
    local = next(twins("llama", GROUPED))
    assert_same(prefixes.continuously(local, ROWS[2:]), prefixes.one_by_one(local, ROWS[2:]))
