"""RemoteCache(prefix=...) gives eager attention's results, whatever has been published before."""

import contextlib
import copy
import functools
import os
import subprocess
import sys
import warnings

import peft
import pytest
import torch
import transformers
from small_models import GROUPED, SMALL, assert_same, prompt, tiny_twins, twins
from transformers.models.llama import modeling_llama

import attnd.hf
from attnd.hf import NotReused, RemoteCache, Unsupported, _identity
from bench import prefixes, tiny

pytestmark = [
    pytest.mark.native,
    pytest.mark.usefixtures("registered_afresh"),
    pytest.mark.filterwarnings("ignore::attnd.hf.NotReused"),
]
IDS, MATCHED = prompt(150), 128
LATENT = SMALL | {"num_key_value_heads": 4, "intermediate_size": 64, "first_k_dense_replace": 2}
LATENT |= {"kv_lora_rank": 16, "q_lora_rank": 16}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}


@pytest.fixture
def llamas():
    """With IDS published."""
    local, remote = twins("llama", GROUPED)
    assert [call(local, remote) for _ in range(2)] == [0, MATCHED]
    return local, remote


def call(local, remote, ids=IDS, settings=(), **given):
    """Gives the model the unmatched tokens, checks its logits, and returns `matched`."""
    with RemoteCache(remote, prefix=ids, **dict(settings)) as cache:
        logits = remote(ids[:, cache.matched :], cache=cache, **given).logits
    assert_same(logits, local(ids, **given).logits[:, cache.matched :])
    return cache.matched


def logits_of_generate(model, ids, **options):
    torch.manual_seed(1)
    options |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(input_ids=ids, **options).logits)


def generate(local, remote, ids=IDS, prefix=None, **options):
    """Checks the logits, and says whether any of the prompt was skipped."""
    with prefixes.CountingCache(remote, prefix=ids if prefix is None else prefix) as cache:
        logits = logits_of_generate(remote, ids, cache=cache, **options)
    assert_same(logits, logits_of_generate(local, ids, **options))
    return cache.computed < ids.shape[1]


# ---- Hits ----


@pytest.mark.parametrize("name", ["gpt2", "qwen2", "gemma4_text", "deepseek_v3"])
@pytest.mark.filterwarnings("error::attnd.hf.NotReused")
def test_a_prefix_is_run_once_for_each_model(client, name):
    local, remote = twins(name, LATENT) if name == "deepseek_v3" else tiny_twins(name)
    longer = torch.cat([IDS[:, :100], prompt(110, 1)], 1)
    assert [call(local, remote, ids) for ids in (IDS, IDS, longer, longer)] == [0, 128, 64, 192]
    with RemoteCache(remote, prefix=IDS) as cache:
        assert cache.remote.info().value_from_key == (name == "deepseek_v3")
    assert cache.remote.info().lengths == {}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 4},
        {"assistant_model": tiny.assistant(97)},
        {"prefill_chunk_size": 64},
        {"prefill_chunk_size": 50},
        {"attention_mask": torch.ones_like(IDS)},
    ],
    ids=lambda options: " ".join(options),
)
@pytest.mark.filterwarnings("error::attnd.hf.NotReused")
def test_each_mode_of_generate_publishes_and_reuses(options):
    local, remote = twins("llama", GROUPED)
    assert [generate(local, remote, **options) for _ in range(2)] == [False, True]
    assert call(local, remote) == MATCHED


@pytest.mark.native
def test_another_process_finds_it_in_a_saved_model(server, llamas, tmp_path):
    llamas[1](IDS, output_hidden_states=True)  # which installs transformers' own hooks
    llamas[1].save_pretrained(tmp_path)
    program = f"""
import attnd.hf, transformers
attnd.hf.register({server.url!r}, name="x")
model = transformers.LlamaForCausalLM.from_pretrained({str(tmp_path)!r}, attn_implementation="x")
with attnd.hf.RemoteCache(model, prefix={IDS.tolist()}) as cache:
    print(cache.matched)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert int(subprocess.check_output([sys.executable, "-c", program], env=environment)) == MATCHED


@pytest.mark.native
def test_a_compiled_model_shares_its_prefixes(llamas):
    local, remote = llamas
    assert call(local, torch.compile(remote, backend="eager")) == MATCHED


def test_layers_that_share_keys():
    kind = transformers.CONFIG_MAPPING["gemma4_text"]
    layer_types = ["sliding_attention", "full_attention"] * 2
    config = next(tiny.configurations(kind, layer_types=layer_types, num_kv_shared_layers=2))
    pair = [tiny.build(transformers.AutoModelForCausalLM, config, n) for n in ("eager", "attnd")]
    assert [call(*pair), call(*pair), generate(*pair)] == [0, MATCHED, True]


def test_a_model_without_a_head():
    local, remote = twins("llama", GROUPED, transformers.AutoModel)
    for matched in 0, MATCHED:
        with RemoteCache(remote, prefix=IDS) as cache:
            assert_same(remote(IDS[:, matched:], cache=cache)[0], local(IDS)[0][:, matched:])


def test_a_named_cache_serves_several_models_and_no_older_salt(client):
    """ee094ba published with the registered options as its salt, and could publish wrong keys."""
    local, remote = twins("llama", GROUPED)
    old = client.create_cache("named", layers=2, kv_heads=2, head_dim=12, dtype="f32", model="old")
    for layer in range(2):
        old.write(*torch.ones(2, 1, 2, 150, 12), layer=layer, position=0)
    old.publish(0, IDS[0], "[]")
    for _ in range(2):
        assert [call(local, remote, settings={"name": "named"}) for _ in range(2)] == [0, MATCHED]
        for model in local, remote:
            model.model.embed_tokens.weight.mul_(2)


# ---- The model ----


def rotary(**parameters):
    return GROUPED | {"rope_parameters": {"rope_theta": 1e4} | parameters}


FACTORS = {"short_factor": [1.0] * 6, "long_factor": [8.0] * 6}
SHORT = {"original_max_position_embeddings": 256}
BY_LENGTH = {
    "longrope": ("phi3", rotary(rope_type="longrope", **FACTORS, **SHORT) | SHORT),
    "dynamic": (
        "llama",
        rotary(rope_type="dynamic", factor=4.0) | {"max_position_embeddings": 256},
    ),
    "by layer type": (
        "gemma3_text",
        GROUPED
        | {"max_position_embeddings": 256, "layer_types": ["full_attention", "sliding_attention"]}
        | {
            "rope_parameters": {
                "full_attention": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            }
        },
    ),
    "a scale": (
        "phimoe",
        rotary(rope_type="linear", factor=2.0, short_mscale=1.0, long_mscale=2.0, **SHORT)
        | {"num_local_experts": 2},
    ),
}


@pytest.mark.parametrize("kind", BY_LENGTH)
def test_a_rotary_table_that_depends_on_length(kind):
    local, remote = twins(*BY_LENGTH[kind])
    ids = prompt(300)
    with pytest.warns(NotReused, match="rotary table"):
        assert [call(local, remote, ids[:, :n]) for n in (200, 300, 200)] == [0, 0, 0]


def test_a_fixed_rotary_table_is_reused():
    local, remote = twins("llama", rotary(rope_type="yarn", factor=8.0, **SHORT))
    assert [call(local, remote, prompt(300)[:, :n]) for n in (200, 300)] == [0, 192]


class Doubled(torch.nn.Module):
    def forward(self, x):
        return 2 * x


class Halved(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return result / 2 if func is torch.nn.functional.linear else result


def mlp(model):
    return model.model.layers[0].mlp


def swap_layers(model):
    layers = model.model.layers
    layers[0].mlp, layers[1].mlp = layers[1].mlp, layers[0].mlp


def quantise(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.ao.quantization.quantize_dynamic(mlp(model), {torch.nn.Linear}, inplace=True)


def replace_forward(model):
    forward = mlp(model).forward
    mlp(model).forward = functools.wraps(forward)(lambda x: -forward(x))


# The first are part of the identity, so the changed model has prefixes of its own.
KNOWN_CHANGES = {
    "a weight, through data": lambda m: mlp(m).up_proj.weight.data[3].add_(1),
    "a buffer that is not saved": lambda m: m.model.rotary_emb.inv_freq.mul_(2),
    "a number": lambda m: setattr(m.model.layers[0].self_attn, "scaling", 0.01),
    "a layer of PyTorch's": lambda m: setattr(mlp(m), "act_fn", torch.nn.Tanh().eval()),
    "the order of layers": swap_layers,
}
UNKNOWN_CHANGES = {
    "a hook": lambda m: mlp(m).register_forward_hook(lambda _, __, output: -output),
    "a pre-hook": lambda m: mlp(m).register_forward_pre_hook(lambda _, x: (-x[0],)),
    "a layer of the user's": lambda m: setattr(mlp(m), "act_fn", Doubled().eval()),
    "a method": replace_forward,
    "a tensor subclass": lambda m: setattr(mlp(m).up_proj, "weight", Halved(mlp(m).up_proj.weight)),
    "a parametrisation": lambda m: torch.nn.utils.parametrize.register_parametrization(
        mlp(m).up_proj, "weight", Doubled().eval()
    ),
    "an object": lambda m: setattr(mlp(m), "state", object()),
    "training mode": lambda m: m.train(),
    "no causality": lambda m: setattr(m.config, "is_causal", False),
}
CHANGES = KNOWN_CHANGES | UNKNOWN_CHANGES


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_matches_only_itself(llamas, change):
    for model in llamas:
        CHANGES[change](model)
    assert [call(*llamas) for _ in range(2)] == [0, MATCHED * (change in KNOWN_CHANGES)]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_cache_was_made(llamas, change):
    local, remote = llamas
    other = prompt(150, 1)
    with (
        RemoteCache(remote, prefix=IDS) as called,
        RemoteCache(remote, prefix=IDS) as generated,
        RemoteCache(remote, prefix=other) as cold,
    ):
        for model in llamas:
            CHANGES[change](model)
        with pytest.warns(NotReused):
            logits = remote(IDS[:, MATCHED:], cache=called).logits
        assert_same(logits, local(IDS).logits[:, MATCHED:])
        assert_same(
            logits_of_generate(remote, IDS, cache=generated), logits_of_generate(local, IDS)
        )
        remote(other, cache=cold)
    assert call(*twins("llama", GROUPED), other) == 0


def test_a_change_during_the_call_is_not_published(client):
    _, remote = twins("llama", GROUPED)
    attnd.hf.register(client, on_metrics=lambda _: mlp(remote).up_proj.weight.add_(1))
    with RemoteCache(remote, prefix=IDS) as cache, pytest.warns(NotReused, match="changed"):
        remote(IDS, cache=cache)
    attnd.hf.register(client)
    assert call(*twins("llama", GROUPED)) == 0


def test_a_hook_that_changes_the_tokens(llamas):
    for model in llamas:
        model.register_forward_pre_hook(lambda _, args: (args[0].flip(1),))
    assert call(*llamas) == 0


@pytest.mark.parametrize("threads", [1, 3])
def test_each_part_of_a_large_weight_counts(llamas, monkeypatch, threads):
    _, remote = llamas
    remote.register_buffer("large", large := torch.arange(1_500_001.0))
    identities = [_identity.identify(remote)]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert _identity.identify(remote) == identities[0]
    for pair in [0, 2], [0, 1018], [7, 1_400_000], [1_499_999, 1_500_000]:
        large[pair] = large[pair[::-1]]
        identities.append(_identity.identify(remote))
    assert len(set(identities)) == 5


def test_quantised_fine_tunes():
    for gain in 1, 3:
        local, remote = twins("llama", GROUPED)
        for model in local, remote:
            mlp(model).up_proj.weight.mul_(gain)
            quantise(model)
        with RemoteCache(remote, prefix=IDS) as cache:
            logits, expected = remote(IDS, cache=cache).logits, local(IDS).logits
        assert cache.matched == 0
        assert (logits - expected).norm() < 0.02 * expected.norm()  # int8 may round either way


class Negating(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return -result if func is torch.nn.functional.silu else result


@contextlib.contextmanager
def patched(owner, name, change):
    original = getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, functools.wraps(original)(lambda *a: change(original(*a))))
        yield


SURROUNDINGS = {
    "a method of a class": lambda: patched(modeling_llama.LlamaMLP, "forward", torch.neg),
    "a function of its file": lambda: patched(modeling_llama, "rotate_half", torch.neg),
    "a function mode": Negating,
    "a global hook": lambda: torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: -output if type(module) is modeling_llama.LlamaMLP else None
    ),
}


@pytest.mark.parametrize("surrounding", SURROUNDINGS)
def test_code_around_the_model(llamas, surrounding):
    other = prompt(150, 1)
    with SURROUNDINGS[surrounding]():
        assert [call(*llamas, ids) for ids in (IDS, other)] == [0, 0]
    assert [call(*llamas, ids) for ids in (IDS, other)] == [MATCHED, 0]


def test_autocast_has_prefixes_of_its_own():
    local, remote = twins("llama", GROUPED)
    autocast, matched = torch.autocast("cpu", torch.bfloat16), []
    with RemoteCache(remote, prefix=IDS) as cache, autocast:
        remote(IDS, cache=cache)
    for _ in range(2):
        with autocast, RemoteCache(remote, prefix=IDS) as cache:
            remote(IDS[:, cache.matched :], cache=cache)
            matched.append(cache.matched)
    assert [*matched, call(local, remote)] == [0, MATCHED, 0]


@pytest.mark.parametrize(
    ("options", "reused"),
    [
        ({"softcap": 0.5}, True),
        ({"window_left": 3}, True),
        ({"causal": False}, False),
        ({"sparse": "xattention", "sparse_threshold": 0.3}, False),
    ],
    ids=str,
)
def test_registered_options_count_when_the_model_is_called(client, options, reused):
    local, remote = twins("llama", GROUPED)
    with RemoteCache(remote, prefix=IDS) as cache:
        attnd.hf.register(client, **options)
        remote(IDS, cache=cache)
    assert [call(remote, remote) for _ in range(2)] == [0, MATCHED * reused]
    attnd.hf.register(client)
    assert call(local, remote) == 0


def test_a_window_that_only_the_cache_applies():
    with pytest.warns(NotReused, match="window"):
        assert [call(*twins("llama", GROUPED | {"sliding_window": 5})) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("name", ["qwen3_5_text", "roberta", "diffllama"])
def test_other_architectures_are_computed(name):
    config = next(tiny.configurations(transformers.CONFIG_MAPPING[name], is_decoder=True))
    pair = [tiny.build(transformers.AutoModelForCausalLM, config, n) for n in ("eager", "attnd")]
    with pytest.warns(UserWarning, match="attnd"):
        assert [call(*pair) for _ in range(2)] == [0, 0]


# ---- Adapters ----


def with_adapters(*configs):
    for model in twins("llama", GROUPED):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, copy.deepcopy(configs[0]), "one")
        for config in configs[1:]:
            model.add_adapter("two", copy.deepcopy(config))
        yield model


LORA = peft.LoraConfig(
    task_type="CAUSAL_LM", r=4, target_modules=["k_proj", "up_proj"], init_lora_weights=False
)


def test_each_state_of_a_lora_has_its_own_prefixes():
    pair = list(with_adapters(LORA, LORA))
    assert [generate(*pair), generate(*pair), call(*pair)] == [False, True, MATCHED]
    for model in pair:
        model.set_adapter("two")
    assert [call(*pair), call(*pair)] == [0, MATCHED]
    with pair[0].disable_adapter(), pair[1].disable_adapter():
        assert [call(*pair), call(*pair)] == [0, MATCHED]
    for model in pair:
        model.get_base_model().model.layers[0].mlp.up_proj.set_scale("two", 3)
    assert call(*pair) == 0
    for model in pair:
        model.set_adapter("one")
        model.merge_adapter()
    assert call(*pair) == 0


def test_a_lora_that_transformers_has_added(llamas):
    for model in llamas:
        torch.manual_seed(1)
        model.add_adapter(copy.deepcopy(LORA))
    assert [call(*llamas) for _ in range(2)] == [0, MATCHED]


def test_an_adapter_that_an_argument_picks():
    pair = [model.eval() for model in with_adapters(LORA, LORA)]
    for matched in 0, MATCHED:
        for names in ["two"], ["one"], ["__base__"]:
            assert call(*pair, adapter_names=names) == matched
            assert not generate(*pair, adapter_names=names)
        assert call(*pair) == matched


def test_prompt_tuning_is_computed_and_prefix_tuning_refused(llamas):
    settings = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}
    pair = [model.eval() for model in with_adapters(peft.PromptTuningConfig(**settings))]
    assert call(*pair) == 0
    _, remote = with_adapters(peft.PrefixTuningConfig(**settings))
    for prefix in None, IDS:
        with pytest.raises(Unsupported, match="PrefixTuningConfig"):
            RemoteCache(remote, prefix=prefix)


def test_an_unknown_wrapper_is_computed(llamas):
    class Reversing(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.inner = model

        def forward(self, ids, **given):
            return self.inner(ids.flip(1), **given)

    assert call(*map(Reversing, llamas)) == 0
    with pytest.raises(Unsupported, match="needs a transformers model"):
        RemoteCache(Doubled())


# ---- The call ----


def changed_at(where):
    other = IDS.clone()
    other[:, where] = 90
    return other


@pytest.mark.parametrize("where", [0, 70, 127, 140])
def test_generate_on_other_tokens_than_were_promised(llamas, where):
    assert generate(*llamas, changed_at(where), prefix=IDS) == (where > 0)
    assert call(*llamas) == MATCHED


@pytest.mark.parametrize("length", [30, 128, 129])
def test_generate_on_fewer_tokens_than_were_promised(llamas, length):
    assert generate(*llamas, IDS[:, :length], prefix=IDS)


def test_generate_on_the_rest_with_the_whole_mask(llamas):
    local, remote = llamas
    with RemoteCache(remote, prefix=IDS) as cache:
        mask = torch.ones_like(IDS)
        logits = logits_of_generate(remote, IDS[:, MATCHED:], attention_mask=mask, cache=cache)
    assert_same(logits, logits_of_generate(local, IDS))


def test_tokens_are_published_as_they_ran_and_not_as_promised():
    pair = list(twins("llama", GROUPED))
    generate(*pair, changed_at(100), prefix=IDS)
    assert [call(*pair, changed_at(100)), call(*pair)] == [128, 64]


@pytest.mark.parametrize("ids", [IDS, torch.full_like(IDS, 5)], ids=["random", "constant"])
@pytest.mark.parametrize("kept", [0, 1])
def test_a_call_that_gives_the_matched_tokens_again(ids, kept):
    local, remote = twins("llama", GROUPED)
    assert [call(local, remote, ids) for _ in range(2)] == [0, MATCHED]
    with prefixes.CountingCache(remote, prefix=ids) as cache:
        logits = remote(ids, cache=cache, logits_to_keep=kept).logits
        assert (cache.get_seq_length(), cache.computed) == (150, 150 - MATCHED * kept)
    assert_same(logits, local(ids, logits_to_keep=kept).logits)


@pytest.mark.parametrize("first", [0, MATCHED])
def test_a_call_on_other_tokens_must_say_where_they_stand(llamas, first):
    local, remote = llamas
    ids = changed_at(first + 5)
    for given in {"attention_mask": ids > 0}, {"position_ids": torch.arange(first, 150)[None]}:
        with RemoteCache(remote, prefix=IDS) as cache:
            with pytest.raises(Unsupported, match="follow or replace"):
                remote(ids[:, first:], cache=cache)
            logits = remote(ids[:, first:], cache=cache, **given).logits
        assert_same(logits, local(ids).logits[:, first:])


PADDED = (torch.arange(150) > 2).long()[None]
ARGUMENTS = {
    "padding": {"attention_mask": PADDED},
    "positions": {"position_ids": torch.arange(150)[None] // 2},
    "a flag": {"is_causal": False},
    "a whole mask": {"attention_mask": torch.zeros(1, 1, 150, 150)},
}


@pytest.mark.parametrize("argument", ARGUMENTS)
def test_an_argument_that_changes_keys_is_neither_published_nor_reused(argument):
    local, remote = twins("llama", GROUPED)
    given = ARGUMENTS[argument]
    (name,) = given
    for matched in 0, MATCHED:
        with RemoteCache(remote, prefix=IDS) as cache, pytest.warns(NotReused, match=name):
            assert_same(remote(IDS, cache=cache, **given).logits, local(IDS, **given).logits)
        assert cache.matched == call(local, remote) == matched


def test_the_matched_tokens_are_computed_for_a_caller_who_left_them_out(llamas):
    local, remote = llamas
    given = {"attention_mask": PADDED, "output_hidden_states": True}
    expected = local(IDS, labels=IDS.where(torch.arange(150) > MATCHED, -100), **given)
    rest = IDS[:, MATCHED:]
    with RemoteCache(remote, prefix=IDS) as cache:
        output = remote(rest, labels=rest, cache=cache, **given)
        assert (output.cache, cache.get_seq_length()) == (cache, 150)
    assert_same(output.loss, expected.loss)
    assert_same(output.hidden_states[1], expected.hidden_states[1][:, MATCHED:])
    for kept, rows in (3, slice(-3, None)), (torch.tensor([0, -1]), [MATCHED, -1]):
        with RemoteCache(remote, prefix=IDS) as cache:
            logits = remote(rest, PADDED, cache=cache, logits_to_keep=kept).logits
        assert_same(logits, expected.logits[:, rows])


def test_what_was_left_out_and_cannot_be_known_is_refused(llamas):
    local, remote = llamas
    rest, mask = IDS[:, MATCHED:], torch.ones_like(IDS)
    with RemoteCache(remote, prefix=IDS) as cache:
        with pytest.raises(Unsupported, match="'inputs_embeds' leaves them out"):
            remote(inputs_embeds=remote.model.embed_tokens(rest), attention_mask=mask, cache=cache)
        with pytest.raises(Unsupported, match="'position_ids' leaves them out"):
            remote(rest, mask, torch.arange(22)[None], cache=cache)
        with pytest.raises(Unsupported, match="cannot see this call"):
            cache.update(*torch.ones(2, 1, 2, 22, 12), 0)
        assert_same(remote.model(rest, cache=cache)[0], local.model(IDS)[0][:, MATCHED:])


def test_keys_from_a_call_that_was_not_seen_are_not_published():
    local, remote = twins("llama", GROUPED)
    with RemoteCache(remote, prefix=IDS) as cache:
        remote(IDS[:, :100], cache=cache)
        cache.crop(-50)
        for layer in range(2):
            cache.update(*torch.ones(2, 1, 2, 50, 12), layer)
        remote(IDS[:, 100:], cache=cache)
    assert call(local, remote) == 0


def test_a_copy_of_a_hit_is_checked_too(llamas):
    local, remote = llamas
    with RemoteCache(remote, prefix=IDS) as cache, copy.deepcopy(cache) as other:
        logits = logits_of_generate(remote, changed_at(9), cache=other)
        assert_same(logits, logits_of_generate(local, changed_at(9)))
        assert_same(remote(IDS[:, MATCHED:], cache=cache).logits, local(IDS).logits[:, MATCHED:])


def test_a_failed_call_that_overwrote_the_match_can_be_followed_by_another(client, llamas):
    local, remote = llamas

    def fail(_):
        raise attnd.Unavailable("busy")

    with RemoteCache(remote, prefix=IDS) as cache:
        attnd.hf.register(client, on_metrics=fail)
        with pytest.raises(attnd.Unavailable):
            remote(IDS[:, MATCHED:], PADDED, cache=cache)
        attnd.hf.register(client)
        assert_same(remote(IDS[:, MATCHED:], cache=cache).logits, local(IDS).logits[:, MATCHED:])


# ---- Images ----


def test_two_images_under_the_same_tokens():
    vision = {"hidden_size": 16, "intermediate_size": 16, "image_size": 8, "patch_size": 4}
    vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "model_type": "clip_vision_model"}
    sizes = {"text_config": GROUPED | {"model_type": "llama"}, "vision_config": vision}
    sizes |= {"image_token_index": 95}
    pair = list(twins("llava", sizes, transformers.AutoModelForImageTextToText))
    ids = IDS.clone()
    ids[:, 70:74] = 95
    images = 9 * torch.randn(2, 1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    for matched in 0, MATCHED:
        for image in images:
            generate(*pair, ids, pixel_values=image, prefill_chunk_size=64)
            assert not generate(*pair, ids, pixel_values=image)
            assert call(*pair, ids, pixel_values=image) == matched
        assert call(*pair, ids) == matched


def test_an_earlier_image_does_not_move_the_positions():
    """Qwen2-VL adds `rope_deltas` to the positions of a call that continues a cache."""
    kind, auto = transformers.CONFIG_MAPPING["qwen2_vl"], transformers.AutoModelForImageTextToText
    config = next(tiny.configurations(kind, mrope_section=[2, 3, 3]))
    local, remote = (tiny.build(auto, config, each) for each in ("eager", "attnd"))
    for reused in False, True:
        remote.model.rope_deltas = torch.tensor([[-9]])
        assert call(local, remote) == MATCHED * reused
    assert generate(local, remote, mm_token_type_ids=torch.zeros_like(IDS))


@pytest.mark.parametrize(
    ("family", "name"), [("Causal language models", "gpt_oss"), ("Image-text models", "gemma3")]
)
@pytest.mark.native
def test_a_sample_of_the_sweep(client, family, name):
    verdict = prefixes.examine(client, prefixes.FAMILIES[family], name)
    assert (verdict.outcome, verdict.note) == (prefixes.REUSED, "")
    assert verdict.modes > len(prefixes.HITS) + len(prefixes.OTHERS)
