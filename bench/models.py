"""Real models, real text, and the tensors that reach their attention layers."""

from __future__ import annotations

from pydoc_data.topics import topics
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Layer(NamedTuple):
    """One causal attention call. K and V have a head for each group of query heads."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    output: torch.Tensor


def load(name: str, dtype: torch.dtype = torch.float32) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, attn_implementation="sdpa"
    ).eval()


def real_tokens(name: str, count: int, skip: int = 0) -> torch.Tensor:
    """Tokens of the Python language reference, which every Python installation carries."""
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text[: 8 * (skip + count)], return_tensors="pt", verbose=False).input_ids
    return torch.as_tensor(ids[:, skip : skip + count])


def capture(name: str, tokens: int) -> list[Layer]:
    """Runs the model on real text, and returns what PyTorch's SDPA got and gave in each layer."""
    sdpa = torch.nn.functional.scaled_dot_product_attention
    layers = []

    def record(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
        output = sdpa(q, k, v, **options)
        layers.append(Layer(*(tensor.contiguous() for tensor in (q, k, v, output))))
        return output

    with torch.no_grad(), mock.patch("torch.nn.functional.scaled_dot_product_attention", record):
        load(name).base_model(real_tokens(name, tokens), use_cache=False)
    return layers
