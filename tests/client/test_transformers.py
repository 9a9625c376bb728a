"""transformers models with attnd as their attention, against their own eager attention."""

import copy
import gc
import pickle

import pytest
import torch
import transformers
from small_models import GROUPED, SMALL, assert_same, prompt, tiny_twins, twins
from wire import send

import attnd.capture
import attnd.hf
from bench import models, sweep

ARCHITECTURES = {
    "gpt2": SMALL,
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma2": GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 0.5},
    "gpt_oss": GROUPED | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
}
SEARCHES = {
    "greedy": {},
    "sampling": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 3},
}


@pytest.fixture(autouse=True)
def registered(client):
    attnd.hf.register(client)
    with torch.no_grad():
        yield


def batch(padding):
    ids = torch.randint(1, 97, (2, 20), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1, padding] = 0
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "padding", [slice(0), slice(7), slice(13, None)], ids=["none", "left", "right"]
)
def test_logits_match(architecture, padding):
    inputs = batch(padding)
    local, remote = (
        model(**inputs).logits[inputs["attention_mask"] == 1]
        for model in twins(architecture, ARCHITECTURES[architecture])
    )
    torch.testing.assert_close(remote, local, rtol=1e-4, atol=1e-4)


def test_an_encoder_is_not_causal():
    inputs = batch(slice(13, None))
    local, remote = (
        m(**inputs).last_hidden_state for m in twins("bert", SMALL, transformers.AutoModel)
    )
    torch.testing.assert_close(remote, local, rtol=1e-4, atol=1e-4)


def generate(model, inputs, **options):
    torch.manual_seed(1)
    return model.generate(**inputs, max_new_tokens=12, **options).tolist()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.native
def test_generation_matches_with_either_cache(client, architecture, search):
    local, remote = twins(architecture, ARCHITECTURES[architecture])
    inputs, options = batch(slice(7)), SEARCHES[search]
    expected, lengths = generate(local, inputs, **options), {(31, 31), (31 - 7, 31 - 7)}
    assert generate(remote, inputs, **options) == expected
    with attnd.hf.RemoteCache(remote) as cache:
        assert generate(remote, inputs, cache=cache, **options) == expected
        assert {tuple(each) for each in cache.remote.info().lengths.values()} == lengths
    assert cache.remote.name not in [each.name for each in client.caches()]


def test_only_new_tokens_travel_and_a_prompt_can_be_reused(client):
    local, remote = twins("llama", GROUPED)
    inputs, calls = {"input_ids": batch(slice(0))["input_ids"][:1] % 5 + 1}, []
    attnd.hf.register(client, on_metrics=calls.append, verify="full")
    with attnd.hf.RemoteCache(remote) as cache:
        first = generate(remote, inputs, cache=cache)
        assert [each.accuracy.rows_total for each in calls] == [80] * 2 + [4] * 22
        cache.crop(-16)
        assert generate(remote, inputs, cache=cache) == first == generate(local, inputs)
        cache.reset()
        assert generate(remote, inputs, cache=cache, prompt_lookup_num_tokens=3) == first


def test_a_remote_cache_needs_attnd_attention():
    local, _ = twins("llama", GROUPED)
    with pytest.raises(ValueError, match="attn_implementation"):
        attnd.hf.RemoteCache(local)


def test_a_captured_layer_is_a_request(server, tmp_path):
    model, _ = twins("mistral", ARCHITECTURES["mistral"])
    with pytest.raises(RuntimeError, match="sdpa"), attnd.capture.record(eager=False):
        model(**batch(slice(7)))
    model.set_attn_implementation("sdpa")
    with attnd.capture.record(layers=[1]) as calls:
        model(**batch(slice(7)))
    assert list(calls) == [1]
    calls[1].save(tmp_path / "layer", output=False)
    reply = send(server, "POST", "/v1/attention", (tmp_path / "layer").read_bytes())
    torch.testing.assert_close(reply.output, calls[1].output, rtol=1e-4, atol=1e-4)


@pytest.mark.native
def test_a_real_model_generates_the_same_tokens():
    model, inputs = (
        models.load(models.GPT2),
        {"input_ids": models.real_tokens(models.GPT2, 200)},
    )
    expected = generate(model, inputs)
    model.set_attn_implementation("attnd")
    with attnd.hf.RemoteCache(model) as cache:
        assert generate(model, inputs, cache=cache) == expected
    for matched in 0, 192:
        with attnd.hf.RemoteCache(model, prefix=inputs["input_ids"]) as cache:
            assert (cache.matched, generate(model, inputs, cache=cache)) == (matched, expected)
    cache.remote.delete()


KINDS = {
    "own attention": ("bloom", sweep.LOCAL, sweep.REFUSED),
    "own attention, an encoder": ("mpnet", sweep.LOCAL, ""),
    "own table of attention classes": ("git", sweep.LOCAL, sweep.REFUSED),
    "shared keys": ("gemma3n_text", sweep.RIGHT, sweep.RIGHT),
    "two head sizes": ("gemma4_text", sweep.RIGHT, sweep.RIGHT),
    "linear layers": ("qwen3_5_text", sweep.RIGHT, sweep.RIGHT),
    "convolutions": ("lfm2_moe", sweep.RIGHT, sweep.RIGHT),
    "both in one layer": ("falcon_h1", sweep.RIGHT, sweep.RIGHT),
    "latent attention": ("deepseek_v3", sweep.RIGHT, sweep.RIGHT),
    "chosen keys": ("deepseek_v32", sweep.RIGHT, sweep.RIGHT),
    "chunks": ("llama4_text", sweep.RIGHT, sweep.RIGHT),
    "a window that only the cache knows": ("moshi", sweep.RIGHT, sweep.RIGHT),
    "padding that is passed on": ("recurrent_gemma", sweep.RIGHT, sweep.RIGHT),
    "keys that the model changes": ("diffllama", sweep.RIGHT, sweep.LOCAL),
    "a cache of its own": ("minimax", sweep.RIGHT, sweep.REFUSED),
    "an unknown argument": (
        "minimax_m3_vl_text",
        sweep.REFUSED,
        sweep.REFUSED,
    ),
    "a position bias": ("t5", sweep.RIGHT, ""),
    "a window on both sides": ("modernbert", sweep.RIGHT, ""),
    "vision": ("vit", sweep.RIGHT, ""),
    "speech": ("wav2vec2", sweep.RIGHT, ""),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.native
def test_each_kind_of_model_is_right_or_refused(client, kind):
    name, *expected = KINDS[kind]
    sparse = {
        "layer_types": ["indexed_attention"] * 4,
        "index_block_size": 4,
        "index_topk_blocks": 2,
    }
    changes = sparse if kind == "an unknown argument" else {}
    verdict = sweep.examine(client, sweep.architectures()[name], name, **changes)
    assert list(verdict[:2]) == expected, verdict.note


IDS = batch(slice(0))["input_ids"]


@pytest.mark.parametrize("name", ["mistral", "gemma4_text", "qwen3_5_text"])
def test_a_copy_forks_and_frees_its_own(client, name):
    local, remote = tiny_twins(name)
    with attnd.hf.RemoteCache(remote) as cache:
        remote(IDS[:, :12], cache=cache)
        twin = copy.deepcopy(cache)
        remote(IDS[:, :5], cache=twin)
        assert_same(
            remote(IDS[:, 12:], cache=cache, logits_to_keep=4).logits, local(IDS).logits[:, -4:]
        )
        longer = torch.cat([IDS[:, :12], IDS[:, :6]], 1)
        assert_same(remote(IDS[:, 5:6], cache=twin).logits, local(longer).logits[:, -1:])
        del twin
        gc.collect()
        assert sorted(cache.remote.info().lengths) == cache.sequence_ids
        with pytest.raises(TypeError, match="deepcopy"):
            pickle.dumps(cache)


@pytest.mark.parametrize("name", ["llama", "falcon_h1"])
@pytest.mark.parametrize("failing", [0, 2, 4, 7])
def test_a_failed_step_can_be_repeated(client, name, failing):
    local, remote = tiny_twins(name)
    calls = iter(range(100))

    def fail_once(_):
        if next(calls) == failing:
            raise attnd.Unavailable("busy")

    attnd.hf.register(client, on_metrics=fail_once)
    with attnd.hf.RemoteCache(remote) as cache:
        for ids in IDS[:, :19], IDS[:, 19:]:
            try:
                logits = remote(ids, cache=cache).logits
            except attnd.Unavailable:
                logits = remote(ids, cache=cache).logits
    assert next(calls) == 9 + failing % 4
    assert_same(logits, local(IDS).logits[:, -1:])


@pytest.mark.parametrize("name", ["llama", "falcon_h1"])
def test_a_step_that_is_interrupted_outside_attention_can_be_repeated(name):
    local, remote = tiny_twins(name)

    def interrupt(*_):
        raise KeyboardInterrupt

    with attnd.hf.RemoteCache(remote) as cache:
        remote(IDS[:, :19], cache=cache)
        for module in remote.model.layers[2], remote.lm_head:
            with module.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
                remote(IDS[:, 19:], cache=cache)
        assert_same(remote(IDS[:, 19:], cache=cache).logits, local(IDS).logits[:, -1:])


READS = {
    "a sum": lambda keys: keys.sum(),
    "an element": lambda keys: keys[0, 0, 0, 0].item(),
    "a copy": lambda keys: keys.clone(),
    "a list": lambda keys: keys.tolist(),
    "an array": lambda keys: keys.numpy(),
    "a pickle": lambda keys: pickle.loads(pickle.dumps(keys)).sum(),
    "a write": lambda keys: keys.zero_(),
    "another cache": lambda keys: transformers.DynamicCache([(keys, keys)]),
}


@pytest.mark.parametrize("name", ["llama", "falcon_h1"])
def test_keys_that_are_on_attnd_cannot_be_read(name):
    local, remote = tiny_twins(name)
    expected = local(IDS, use_cache=True).cache.layers[0]
    with attnd.hf.RemoteCache(remote) as cache:
        remote(IDS, cache=cache)
        layer = cache.layers[0]
        assert (layer.keys.shape, layer.values.shape) == (
            expected.keys.shape,
            expected.values.shape,
        )
        assert "attnd" in repr(layer.keys)
        for read in READS.values():
            for part in layer.keys, layer.values:
                with pytest.raises(attnd.hf.Unsupported, match="cannot be read"):
                    read(part)


def test_rows_can_be_repeated_and_chosen():
    local, remote = tiny_twins("llama")
    with attnd.hf.RemoteCache(remote) as cache:
        remote(IDS[:, :19], cache=cache)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0, 1]))
        rows = IDS[[1, 0, 0]]
        assert_same(remote(rows[:, 19:], cache=cache).logits, local(rows).logits[:, -1:])


def test_two_caches_of_one_name_keep_apart(client):
    local, remote = tiny_twins("llama")
    with attnd.hf.RemoteCache(remote, name="x") as first:
        remote(IDS[:, :19], cache=first)
        with attnd.hf.RemoteCache(remote, name="x") as second:
            remote(IDS[:, 5:9], cache=second)
        assert_same(remote(IDS[:, 19:], cache=first).logits, local(IDS).logits[:, -1:])
    assert "x" not in [each.name for each in client.caches()]


def test_a_long_crop_frees_pages():
    _, remote = tiny_twins("llama")
    with attnd.hf.RemoteCache(remote) as cache:
        remote(IDS.repeat(1, 10), cache=cache)
        cache.crop(-150)
        assert cache.remote.info().lengths == {0: [50] * 4, 1: [50] * 4}


def test_masks_travel_as_options_and_a_second_turn_is_aligned(client, monkeypatch):
    local, remote = twins("mistral", GROUPED | {"sliding_window": 500})
    ids, sent, metrics = IDS.repeat(1, 40), [], []
    mask = (torch.arange(800) >= torch.tensor([[0], [30]])).long()
    mask[0, 590:600] = 0  # left padding alone needs no mask
    encode = attnd._tensors.encode
    monkeypatch.setattr(
        attnd._tensors, "encode", lambda t, o: sent.append(t.get("mask")) or encode(t, o)
    )
    attnd.hf.register(
        client, sparse="xattention", sparse_threshold=0.999999, on_metrics=metrics.append
    )
    with attnd.hf.RemoteCache(remote) as cache:
        remote(ids[:, :600], attention_mask=mask[:, :600], cache=cache)
        logits = remote(ids[:, 600:], attention_mask=mask, cache=cache).logits
    assert {each.shape[2] for each in sent if each is not None} == {1}
    assert metrics[-1].sparsity.method == "xattention"
    assert_same(logits, local(ids, attention_mask=mask).logits[:, 600:])


def test_a_static_cache_and_inference_mode_work():
    local, remote = tiny_twins("gemma2")
    inputs = batch(slice(7))
    with torch.inference_mode(), attnd.hf.RemoteCache(remote) as cache:
        expected = generate(local, inputs)
        assert generate(remote, inputs, cache_implementation="static") == expected
        assert generate(remote, inputs, cache=cache) == expected
        assert cache.remote.info().lengths


@pytest.mark.native
def test_torch_compile_works_around_it():
    local, remote = twins("llama", GROUPED)
    compiled = torch.compile(remote, backend="aot_eager")
    assert_same(compiled(IDS).logits, local(IDS).logits)
    with attnd.hf.RemoteCache(remote) as cache:
        compiled(IDS[:, :19], cache=cache)
        assert_same(compiled(IDS[:, 19:], cache=cache).logits, local(IDS).logits[:, -1:])
        assert cache.remote.info().lengths[0] == [20, 20]


def test_no_argument_is_dropped():
    _, remote = twins("llama", GROUPED)
    with pytest.raises(
        attnd.hf.Unsupported, match=r"attnd does not return attention weights.*eager"
    ):
        remote(IDS, output_attentions=True)
    with pytest.raises(attnd.hf.Unsupported, match="'temperature_by_head'"):
        remote(IDS, temperature_by_head=torch.ones(4))


@pytest.mark.parametrize("shape", [(4,), (2, 4, 5, 1)])
def test_sinks_count_under_another_name(shape):
    q, k, v = torch.randn(3, 2, 4, 5, 8)
    sinks = torch.randn(shape)
    column = sinks if sinks.ndim == 4 else sinks.view(4, 1, 1).expand(2, 4, 5, 1)
    weights = torch.cat([q @ k.mT, column], -1).softmax(-1)[..., :-1]
    attention = transformers.AttentionInterface()["attnd"]
    output, _ = attention(torch.nn.Module(), q, k, v, None, scaling=1, sinks=sinks)
    assert_same(output, (weights @ v).transpose(1, 2))


@pytest.mark.parametrize("architecture", ["mistral", "gemma2"])
def test_bounded_windows_stay_small(architecture):
    local, remote = twins(architecture, ARCHITECTURES[architecture])
    ids, sizes = prompt(1000), {}
    for bounded in False, True:
        with attnd.hf.RemoteCache(remote, bounded=bounded) as cache:
            remote(ids[:, :990], cache=cache)
            cache.crop(-100)
            assert_same(remote(ids[:, 890:], cache=cache).logits, local(ids).logits[:, 890:])
            sizes[bounded] = cache.remote.info().bytes
    assert sizes[True] < sizes[False] / 3


@pytest.mark.parametrize("fields", [{"dtype": "int4"}, {"sketch": True}], ids=str)
@pytest.mark.native
def test_gpt2_keeps_its_logits_on_fewer_bytes(client, fields):
    model, ids, calls = models.load(models.GPT2), models.real_tokens(models.GPT2, 720), []
    expected = model(ids, logits_to_keep=8).logits
    attnd.hf.register(client, on_metrics=calls.append)
    model.set_attn_implementation("attnd")
    with attnd.hf.RemoteCache(model, **fields) as cache:
        model(ids[:, :-8], cache=cache, logits_to_keep=1)
        logits = torch.cat(
            [model(token, cache=cache).logits for token in ids[:, -8:].split(1, 1)], 1
        )
    assert models.pcc(logits.log_softmax(-1), expected.log_softmax(-1)) > 0.999
    assert calls[-1].quantisation or calls[-1].sparsity.method == "sketch"
