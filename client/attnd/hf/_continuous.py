"""Lets transformers' continuous batching, which is behind `generate_batch`, call attnd."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from transformers.generation.continuous_batching import continuous_api, initialization
from transformers.generation.continuous_batching.cache import group_layers_by_attn_type

import attnd
from attnd.hf._architectures import check_architecture, check_batching
from attnd.hf._attention import client_of
from attnd.hf._continuous_step import attention_type
from attnd.hf._errors import NotReusable, Unsupported
from attnd.hf._history import History
from attnd.hf._layers import keeps_only_keys
from attnd.hf._local import LocalResult
from attnd.hf._stepping import SteppingCache


class _Probe(SteppingCache):
    """Checks that each layer's mask says no more than the manager knows. It sends nothing."""

    def attend(self, history: History, q: torch.Tensor, arguments: dict[str, Any]) -> LocalResult:
        if not arguments.get("causal") or arguments.get("mask") is not None:
            raise NotReusable("its attention needs a mask or a bias of its own")
        _, window_left = attention_type(self._model.config.get_text_config(), history.layer)
        if arguments.get("window_left") != window_left:
            raise NotReusable("its mask has another window than its configuration")
        self._unsent.pop(history.layer, None)
        lse = q.new_zeros(q.shape[:3]).mT
        return LocalResult(q.new_zeros(*q.shape[:3], history.stored()[1].shape[3]), lse)


def _check(model: Any) -> None:
    """The manager only logs what a step raises, so a model is refused before it starts."""
    try:
        check_architecture(model)
        check_batching(model)
        with _Probe(model) as probe, torch.no_grad():
            if not all(map(keeps_only_keys, probe.layers)):
                raise NotReusable("some of its layers keep more than keys and values")
            model.forward(torch.zeros(1, 2, dtype=torch.long, device=model.device), cache=probe)
    except NotReusable as reason:
        raise Unsupported(
            f"attnd cannot serve this model in continuous batching, because {reason}: use generate"
        ) from None


@functools.cache
def install() -> None:
    """transformers 5.27 takes only its own attention here, and has no hook for another."""
    manager: Any = continuous_api.ContinuousBatchingManager
    switch = manager.switch_to_cb_friendly_attn
    resolve = initialization.resolve_continuous_batching_config

    @functools.wraps(switch)
    def keep_attnd(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if client_of(model.config):
            _check(model)
        else:
            switch(self, model, *args, **kwargs)

    @functools.wraps(resolve)
    def resolve_for_attnd(config: Any, cb_config: Any, workload_hints: Any, device: Any) -> Any:
        client = client_of(config)
        if not client:
            return resolve(config, cb_config, workload_hints, device)
        # A CUDA graph cannot record a call that leaves the device.
        given = dataclasses.replace(cb_config, max_blocks_per_request=0, use_cuda_graph=False)
        resolved = resolve(config, given, workload_hints, device)
        in_place = isinstance(client, attnd.Engine) and torch.device(device).type == "cpu"
        if in_place and list(group_layers_by_attn_type(config)) == ["full_attention"]:
            resolved.max_blocks_per_request = cb_config.max_blocks_per_request
            initialization.resolve_using_hints(resolved, workload_hints)
            initialization.resolve_without_hints(resolved)
        return resolved

    manager.switch_to_cb_friendly_attn = keep_attnd
    vars(continuous_api)["resolve_continuous_batching_config"] = resolve_for_attnd
