"""Small random models in pairs: one with eager attention, and one with attnd."""

import contextlib
import copy

import torch
import transformers

from bench import tiny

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


def twins(architecture, sizes, auto=transformers.AutoModelForCausalLM):
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    for implementation in ("eager", "attnd"):
        torch.manual_seed(0)
        yield auto.from_config(copy.deepcopy(config), attn_implementation=implementation).eval()


def tiny_twins(name):
    """In the first small configuration that runs."""
    auto = transformers.AutoModelForCausalLM
    for config in tiny.configurations(transformers.CONFIG_MAPPING[name]):
        with contextlib.suppress(ValueError, RuntimeError), torch.no_grad():
            eager = tiny.build(auto, config, "eager")
            eager(prompt(2))
            return [eager, tiny.build(auto, config, "attnd")]
    raise AssertionError(f"no small {name} runs")


def counted_twins():
    """With weights that no library's generator decides."""
    models = list(twins("llama", GROUPED | {"vocab_size": 400}))
    for model in models:
        for number, (_, weight) in enumerate(sorted(model.state_dict().items())):
            counted = torch.arange(weight.numel()) * (2 * number + 37) % 127 - 63
            weight.copy_(counted.view(weight.shape) / 256)
    return models


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


def prompt(tokens, seed=0):
    return torch.randint(1, 90, (1, tokens), generator=torch.Generator().manual_seed(seed))
