"""Finds the transformers model in a wrapper, and shows a cache the calls that it is given to."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import OptimizedModule
from transformers import Cache, PreTrainedModel

from attnd.hf._errors import NotReusable, Unsupported


def unwrap(model: Any) -> Any:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    inner = next((each for each in modules if isinstance(each, PreTrainedModel)), None)
    if inner is None:
        raise Unsupported(f"a RemoteCache needs a transformers model, not a {type(model).__name__}")
    for config in _peft_configs(model):
        if config.peft_type in ("PREFIX_TUNING", "CARTRIDGE"):
            raise Unsupported(
                f"PEFT's {type(config).__name__} replaces the model's cache with one of its own: "
                "run it without a RemoteCache"
            )
    return inner


def _peft_configs(model: Any) -> list[Any]:
    return list(getattr(model, "peft_config", {}).values())


def check_wrappers(model: Any) -> None:
    """A caller leaves out the matched tokens, so nothing may change tokens on their way in."""
    peft = sys.modules.get("peft")
    if isinstance(model, OptimizedModule):
        check_wrappers(model._orig_mod)
    elif peft and type(model) in (peft.PeftModel, peft.PeftModelForCausalLM, peft.PeftMixedModel):
        if any(config.peft_type != "LORA" for config in _peft_configs(model)):
            raise NotReusable("the model has a PEFT adapter that is no LoRA")
    elif not isinstance(model, PreTrainedModel):
        raise NotReusable(f"the model is wrapped in a {type(model).__name__}")
    if model._forward_pre_hooks:
        raise NotReusable("the model has a forward pre-hook")


class ObservingCache(Cache):
    """A cache that is told of the calls of any class that `observe` has been given."""

    def _begin_generate(self, inputs: torch.Tensor, mask: torch.Tensor | None) -> None:
        raise NotImplementedError

    def _forward(self, forward: Any, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def _cache_among(*values: Any) -> ObservingCache | None:
    for value in values:
        if isinstance(value, ObservingCache):
            return value
    return None


def observe(kind: Any) -> None:
    """Wraps two methods of a model's class. Hooks would miss PEFT, which calls `forward` itself."""
    for name, wrap in ("forward", _observed_forward), ("_prepare_model_inputs", _observed_prepare):
        method = getattr(kind, name, None)
        if method is not None and getattr(method, "__globals__", None) is not globals():
            setattr(kind, name, functools.wraps(method)(wrap(method)))


def _observed_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    def observed(model: Any, *args: Any, **kwargs: Any) -> Any:
        cache = _cache_among(*args, *kwargs.values())
        if cache is None:
            return forward(model, *args, **kwargs)
        return cache._forward(forward, model, args, kwargs)

    return observed


def _observed_prepare(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """`generate` calls this method before it first looks at the cache."""

    def observed(model: Any, *args: Any, **kwargs: Any) -> Any:
        inputs, name, arguments = prepare(model, *args, **kwargs)
        if (cache := _cache_among(*arguments.values())) is not None:
            cache._begin_generate(inputs, arguments.get("attention_mask"))
        return inputs, name, arguments

    return observed
