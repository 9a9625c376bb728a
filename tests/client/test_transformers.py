"""transformers models with attnd as their attention, against their own eager attention."""

import copy

import pytest
import torch
import transformers
from wire import send

import attnd.capture
import attnd.hf
from bench import models

SMALL = {
    "vocab_size": 97,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = SMALL | {"num_key_value_heads": 2, "intermediate_size": 64, "head_dim": 12}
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


def twins(architecture, sizes, auto=transformers.AutoModelForCausalLM):
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    for implementation in ("eager", "attnd"):
        torch.manual_seed(0)
        yield auto.from_config(copy.deepcopy(config), attn_implementation=implementation).eval()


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
def test_generation_matches_with_either_cache(client, architecture, search):
    local, remote = twins(architecture, ARCHITECTURES[architecture])
    inputs, options = batch(slice(7)), SEARCHES[search]
    expected = generate(local, inputs, **options)
    assert generate(remote, inputs, **options) == expected
    with attnd.hf.RemoteCache(remote) as cache:
        assert generate(remote, inputs, cache=cache, **options) == expected
        assert {tuple(each) for each in cache.remote.info().lengths.values()} == {(31, 31)}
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
    with pytest.raises(RuntimeError, match="sdpa"), attnd.capture.record():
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
