"""Real models, real text, and the tensors that reach their attention layers."""

from __future__ import annotations

from functools import cache
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnd.capture import Call, record

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Subject(NamedTuple):
    name: str
    context: int  # the most tokens that it takes

    @property
    def label(self) -> str:
        return self.name.split("/")[1]


@cache
def subject() -> Subject:
    """The model that benchmarks measure: SmolLM2 if it can be downloaded, or else GPT-2."""
    try:
        AutoTokenizer.from_pretrained(SMOLLM2)
        load(SMOLLM2)
    except OSError:
        return Subject(GPT2, 1024)
    return Subject(SMOLLM2, 8192)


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


def capture(name: str, tokens: int) -> list[Call]:
    """Runs the model on real text, and returns what PyTorch's SDPA got and gave in each layer."""
    with torch.no_grad(), record() as calls:
        load(name).base_model(real_tokens(name, tokens), use_cache=False)
    return list(calls.values())


def pcc(a: torch.Tensor, b: torch.Tensor) -> float:
    """In pieces, because a model's logits do not fit in memory as f64."""
    sums = torch.zeros(3, 3, dtype=torch.float64)
    for x, y in zip(a.flatten().split(1 << 20), b.flatten().split(1 << 20), strict=True):
        rows = torch.stack([x.double(), y.double(), torch.ones(len(x), dtype=torch.float64)])
        sums += rows @ rows.T
    centred = sums[:2, :2] - sums[:2, 2:] * sums[2:, :2] / sums[2, 2]
    return float(centred[0, 1] / (centred[0, 0] * centred[1, 1]).sqrt())
