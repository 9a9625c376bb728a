"""attnd as an attention implementation for Hugging Face transformers.

attnd.hf.register("http://127.0.0.1:8080")
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="attnd")
with attnd.hf.RemoteCache(model) as cache:
    model.generate(**inputs, cache=cache)
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

import attnd
from attnd.hf import _continuous
from attnd.hf._attention import Attention
from attnd.hf._cache import RemoteCache
from attnd.hf._errors import NotOffloaded, NotReused, Unsupported
from attnd.hf._masks import make_mask

__all__ = ["NotOffloaded", "NotReused", "RemoteCache", "Unsupported", "register"]


def register(
    url: str | attnd.Client = "http://127.0.0.1:8080",
    *,
    name: str = "attnd",
    on_metrics: Callable[[attnd.Metrics], object] | None = None,
    **options: Any,
) -> attnd.Client:
    """Makes `attn_implementation=name` send attention to the server, with these options.

    Pass a Client instead of a URL to set a key or timeouts, or an Engine to need no server.
    Registering again takes effect at once.
    """
    client = attnd.Client(url) if isinstance(url, str) else url
    AttentionInterface.register(name, Attention(client, options, on_metrics))
    AttentionMaskInterface.register(name, make_mask)
    _install_eager_fallback()
    _continuous.install()
    return client


def _has_own_attention(model: PreTrainedModel) -> bool:
    """Whether its file defines attention layers, but never asks for an implementation, or picks
    them from a table of its own."""
    file = type(model).__module__
    names = vars(sys.modules[file]) if file in sys.modules else {}
    if any(name.endswith("ATTENTION_CLASSES") for name in names):
        return True
    return "ALL_ATTENTION_FUNCTIONS" not in names and any(
        "Attention" in name and issubclass(kind, torch.nn.Module) and kind.__module__ == file
        for name, kind in names.items()
        if isinstance(kind, type)
    )


@functools.cache
def _install_eager_fallback() -> None:
    """transformers lets any model take a registered name, and has no hook for turning one down."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_or_fall_back(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        if isinstance(AttentionInterface().get(chosen), Attention) and _has_own_attention(model):
            warnings.warn(
                f"{type(model).__name__} has attention code of its own and never calls attnd, "
                "so it runs its eager attention here",
                NotOffloaded,
                stacklevel=2,
            )
            return "eager"
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choose_or_fall_back  # type: ignore[method-assign,assignment]
