"""Sharing attention with attnd, and moving a cache, give eager attention's results."""

import contextlib
import copy
import json
import threading
from pathlib import Path

import peft
import pytest
import torch
import transformers
from small_models import GROUPED, assert_same, counted_twins, prompt, tiny_twins, twins

import attnd.hf
from attnd.hf import RemoteCache, Unsupported, _identity, _local

pytestmark = [pytest.mark.native, pytest.mark.usefixtures("registered_afresh")]
IDS = (torch.arange(80).view(2, 40) ** 2 + 7) % 83 + 4
MASK = (torch.arange(40) >= torch.tensor([[0], [7]])).long()
# Windows, softcap, sinks, shared keys, latent attention, recurrent layers and chunks.
NAMES = ["llama", "mistral", "gemma2", "gpt_oss", "gemma3n_text", "deepseek_v3", "falcon_h1"]
NAMES += ["llama4_text"]
HANDLE = Path(__file__).parents[1] / "fixtures/remote-cache-v1"


def run(model, cache, *ends, start=0):
    """The logits of the tokens from `start` on, in one call for each end."""
    logits = []
    for end in ends:
        given = {"attention_mask": MASK[:, :end], "cache": cache}
        logits.append(model(IDS[:, start:end], **given).logits)
        start = end
    return torch.cat(logits, 1)


def expected(model, *ends):
    return run(model, transformers.DynamicCache(config=model.config), *ends)


def sequences(client):
    return sum(len(each.lengths) for each in client.caches())


# ---- Attention on the device ----


@pytest.mark.parametrize("name", NAMES)
def test_any_share_of_the_work_gives_the_same_logits(name):
    local, remote = tiny_twins(name)
    ends = 20, 21, 22, 25, 38, 39, 40
    for settings in {"prefill": "local"}, {"local_tokens": 4}, {"local_tokens": 64}:
        with RemoteCache(remote, **settings) as cache:
            assert_same(run(remote, cache, *ends)[:, 7:], expected(local, *ends)[:, 7:])


@pytest.mark.parametrize("seed", range(40))
def test_attention_on_the_device_is_attnds(client, monkeypatch, seed):
    generator = torch.Generator().manual_seed(seed)

    def maybe(value):
        return value if torch.rand((), generator=generator) < 0.4 else None

    queries = maybe(5) or 23
    q = torch.randn(2, queries, 4, 8, generator=generator)
    k, v = torch.randn(2, 2, 23, 2, 8, generator=generator)
    noise = torch.randn(2, 1, queries, 23, generator=generator)
    masks = None, noise > 0, noise[:, :, :1] > 0, noise.masked_fill(noise < 0, -torch.inf)
    options = {"causal": maybe(True), "window_left": maybe(3), "window_right": maybe(2)}
    options |= {"softcap": maybe(1.5), "sinks": maybe(torch.arange(4.0)), "scale": maybe(0.7)}
    options |= {"return_lse": maybe(True), "mask": masks[seed % 4]}
    options |= {"align": "bottom_right", "layout": "blhd"}
    monkeypatch.setattr(_local, "_MOST_SCORES", 1500)
    got, right = _local.attend_locally(q, k, v, options), client.attention(q, k, v, **options)
    torch.testing.assert_close(got.output, right.output)
    if right.lse is not None:
        torch.testing.assert_close(got.lse, right.lse)


def test_a_local_prefill_only_writes_and_does_not_wait_for_that(client, monkeypatch):
    _, remote = twins("llama", GROUPED)
    calls, second_layer = [], threading.Event()
    attention = attnd.Cache.attention

    def slow(cache, **arguments):
        calls.append((arguments["q"], second_layer.wait(30)))
        return attention(cache, **arguments)

    monkeypatch.setattr(attnd.Cache, "attention", slow)
    remote.model.layers[1].register_forward_pre_hook(lambda *_: second_layer.set())
    with RemoteCache(remote, prefill="local") as cache:
        run(remote, cache, 20)
        assert calls == [(None, True)] * 2
        assert cache.remote.info().lengths == {0: [20, 20], 1: [13, 13]}


@pytest.mark.parametrize("settings", [{"prefill": "local"}, {"local_tokens": 30}])
@pytest.mark.parametrize("failing", range(4))
def test_a_call_that_fails_in_the_background_fails_its_step(monkeypatch, settings, failing):
    local, remote = twins("llama", GROUPED)
    calls, attention, failures = iter(range(100)), attnd.Cache.attention, 0

    def fail_once(cache, **arguments):
        if next(calls) == failing:
            raise attnd.Unavailable("busy")
        return attention(cache, **arguments)

    monkeypatch.setattr(attnd.Cache, "attention", fail_once)
    with RemoteCache(remote, **settings) as cache:
        for start, end in (0, 20), (20, 21):
            try:
                logits = run(remote, cache, end, start=start)
            except attnd.Unavailable:
                failures += 1
                assert cache.get_seq_length() == start
                logits = run(remote, cache, end, start=start)
    assert failures == 1
    assert_same(logits, expected(local, 21)[:, -1:])


@pytest.mark.parametrize("search", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
def test_local_tokens_follow_beams_and_rollbacks(search):
    local, remote = twins("llama", GROUPED)
    given = {"input_ids": prompt(9).repeat(1, 3), "max_new_tokens": 12, **search}
    with RemoteCache(remote, prefill="local", local_tokens=6) as cache:
        assert torch.equal(remote.generate(**given, cache=cache), local.generate(**given))
        for _, k, v in cache._placement._recent.values():
            assert k.shape[1] <= 6
            assert k.untyped_storage().nbytes() == k.nbytes == v.nbytes


def test_an_option_that_the_device_cannot_obey_is_refused(client):
    _, remote = twins("llama", GROUPED)
    attnd.hf.register(client, alibi_slopes=torch.ones(4))
    with RemoteCache(remote, prefill="local") as cache, pytest.raises(Unsupported, match="alibi"):
        run(remote, cache, 20)
    for wrong in {"prefill": True}, {"local_tokens": -1}, {"salt": 7}:
        with pytest.raises(ValueError, match=next(iter(wrong))):
            RemoteCache(remote, **wrong)


# ---- To attnd and back ----


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("bounded", [False, True])
def test_a_cache_moves_either_way(name, bounded):
    local, remote = tiny_twins(name)
    first = transformers.DynamicCache(config=local.config)
    logits = [run(local, first, 20)]
    with RemoteCache.from_local(
        remote, first, bounded=bounded, attention_mask=MASK[:, :20]
    ) as cache:
        logits.append(run(remote, cache, 21, 30, start=20))
        last = cache.to_local()
    assert list(map(type, last.layers)) == list(map(type, first.layers))
    logits.append(run(local, last, 31, 40, start=30))
    assert_same(torch.cat(logits, 1)[:, 7:], expected(local, 20, 21, 30, 31, 40)[:, 7:])
    assert_same(run(local, first, 21, start=20), logits[1][:, :1])


def test_a_long_bounded_cache_comes_back_after_a_crop():
    local, remote = twins("mistral", GROUPED | {"sliding_window": 16})
    ids = prompt(400)
    with RemoteCache(remote, bounded=True) as cache:
        remote(ids[:, :395], cache=cache)
        cache.crop(-5)
        logits = local(ids[:, 390:], cache=cache.to_local()).logits
    assert_same(logits, local(ids).logits[:, 390:])


def test_what_cannot_move_is_refused():
    local, remote = twins("mistral", GROUPED | {"sliding_window": 8})
    filled = transformers.DynamicCache(config=local.config)
    run(local, filled, 20)
    with pytest.raises(Unsupported, match="StaticCache"):
        RemoteCache.from_local(remote, transformers.StaticCache(local.config, 30))
    with pytest.raises(Unsupported, match="prefix"):
        RemoteCache.from_local(remote, filled, prefix=IDS[0])
    with RemoteCache.from_local(remote, filled, "int8") as cache:
        with pytest.raises(Unsupported, match="below 20"):
            cache.crop(-1)
        with pytest.raises(Unsupported, match="rounded"):
            cache.to_local()


# ---- From one process to another ----


@pytest.mark.parametrize("name", ["llama", "gemma4_text", "gemma3n_text", "deepseek_v3"])
def test_a_conversation_outlasts_its_server(tmp_path, name):
    local, remote = tiny_twins(name)
    handle, logits = None, []
    for start, end in (0, 20), (20, 21), (21, 40):
        with attnd.Engine(data_dir=tmp_path) as engine:
            attnd.hf.register(engine)
            cache = (
                RemoteCache.attach(remote, json.loads(handle)) if handle else RemoteCache(remote)
            )
            with cache:
                logits.append(run(remote, cache, end, start=start))
                handle = json.dumps(cache.detach())
            assert {len(each.lengths) for each in engine.caches()} == {2}
    assert_same(torch.cat(logits, 1)[:, 7:], expected(local, 20, 21, 40)[:, 7:])


def test_a_handle_is_true_until_it_is_used_up(client):
    local, remote = twins("llama", GROUPED)
    before = sequences(client)
    with RemoteCache(remote) as cache:
        run(remote, cache, 20)
        handle = cache.detach()
        remote(IDS[:, 30:], cache=cache)  # it is empty, and has sequences of its own
    with contextlib.suppress(KeyboardInterrupt), RemoteCache.attach(remote, handle) as cache:
        cache.crop(-10)
        remote(IDS[:, 25:], MASK[:, :25], cache=cache)
        raise KeyboardInterrupt
    with RemoteCache.attach(remote, handle) as cache:
        assert_same(run(remote, cache, 40, start=20), expected(local, 40)[:, 20:])
    assert sequences(client) == before
    with pytest.raises(attnd.NotFound, match="closed"):
        RemoteCache.attach(remote, handle)


def test_a_handle_refuses_what_it_cannot_serve():
    _, remote = twins("llama", GROUPED)
    with RemoteCache(remote) as cache:
        run(remote, cache, 20)
        handle = cache.detach()
    wrong = {"json.loads": json.dumps(handle), "version 3": handle | {"version": 3}}
    for cause, each in wrong.items():
        with pytest.raises(ValueError, match=cause):
            RemoteCache.attach(remote, each)
    remote.model.layers[1].mlp.up_proj.weight[3, 5] += 1e-3
    with pytest.raises(Unsupported, match="other weights"):
        RemoteCache.attach(remote, handle)
    _, recurrent = tiny_twins("falcon_h1")
    with RemoteCache(recurrent) as cache:
        run(recurrent, cache, 20)
        with pytest.raises(Unsupported, match="to_local"):
            cache.detach()
        assert cache.get_seq_length() == 20


def test_a_stored_handle_of_version_1_opens(client):
    local, remote = counted_twins()
    handle = json.loads((HANDLE / "handle.json").read_text())
    cache = client.create_cache("fixture", layers=2, kv_heads=2, head_dim=12, dtype="f32")
    for row, sequence in enumerate(handle["sequences"]["ids"]):
        cache.import_sequence(sequence, (HANDLE / f"row-{row}.safetensors").read_bytes())
    with RemoteCache.attach(remote, handle) as cache:
        assert_same(run(remote, cache, 40, start=20), expected(local, 40)[:, 20:])


# ---- Replies and salts ----


def turn(local, remote, ids, tokens=70, **settings):
    """Gives the tokens that were matched, and the conversation with its reply."""
    given = {"input_ids": ids, "max_new_tokens": tokens}
    with RemoteCache(remote, prefix=ids, **settings) as cache:
        output = remote.generate(**given, cache=cache)
    assert torch.equal(output, local.generate(**given))
    return cache.matched, output


@pytest.mark.parametrize("settings", [{}, {"prefill": "local", "local_tokens": 8}])
def test_the_next_turn_reuses_the_reply(settings):
    local, remote = twins("llama", GROUPED)
    matched, ids = turn(local, remote, prompt(70), **settings)
    assert (matched, turn(local, remote, torch.cat([ids, prompt(9)], 1), 3)[0]) == (0, 128)


def test_only_the_same_salt_matches():
    local, remote = twins("llama", GROUPED)
    _, ids = turn(local, remote, prompt(70), salt="a")
    found = {salt: turn(local, remote, ids, 1, salt=salt)[0] for salt in ("b", "", None, "a")}
    assert found == {"b": 0, "": 0, None: 0, "a": 128}


def test_tokens_that_were_cropped_are_not_published():
    local, remote = twins("llama", GROUPED)
    ids, other = prompt(200), prompt(60, 5)
    with RemoteCache(remote, prefix=ids[:, :70]) as cache:
        remote(ids[:, :70], cache=cache)
        remote(ids[:, 70:], cache=cache)
        twin = copy.deepcopy(cache)
        cache.crop(-100)
        remote(other, cache=cache)
    assert turn(local, remote, ids, 1)[0] == 64
    assert turn(local, remote, torch.cat([ids[:, :100], other], 1), 1)[0] == 128
    twin.close()


def scaled(model):
    weight = model.model.model.layers[0].mlp.up_proj.weight
    weight.mul_(2)
    yield {}
    weight.div_(2)


def without_adapter(model):
    with model.disable_adapter():
        yield {}


def hooked(model):
    with model.model.model.layers[0].mlp.register_forward_hook(lambda *given: 2 * given[2]):
        yield {}


def in_autocast(_):
    with torch.autocast("cpu"):
        yield {}


def masked(_):
    yield {"attention_mask": (torch.arange(100) != 3)[None].long()}


def shifted(_):
    yield {"position_ids": torch.arange(75, 105)[None]}


@pytest.mark.parametrize("change", [scaled, without_adapter, hooked, in_autocast, masked, shifted])
def test_a_reply_is_published_only_up_to_a_change_even_one_that_is_undone(change):
    lora = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    local, remote = twins("llama", GROUPED)
    local, remote = (peft.get_peft_model(each, lora).eval() for each in (local, remote))
    local.load_state_dict(remote.state_dict())
    ids, identity = prompt(200), _identity.identify(remote.model)
    with RemoteCache(remote, prefix=ids[:, :30]) as cache:
        remote(ids[:, :30], cache=cache)
        remote(ids[:, 30:70], cache=cache)
        for given in change(remote):
            remote(ids[:, 70:100], cache=cache, **given)
        remote(ids[:, 100:], cache=cache)
    assert _identity.identify(remote.model) == identity
    assert turn(local, remote, ids, 1)[0] == 64
