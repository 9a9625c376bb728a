"""The function that a model calls for attention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.utils.generic import TransformersKwargs

import attnd
from attnd._sdpa import refuse_training
from attnd.hf import _continuous_step
from attnd.hf._deferred import value_of
from attnd.hf._errors import Unsupported
from attnd.hf._history import History, history_of
from attnd.hf._local import Attended
from attnd.hf._masks import visibility_of

_USE_EAGER = 'load the model with attn_implementation="eager"'
# Arguments that change nothing here. Some repeat the mask for kernels that take none. The others
# are the whole model's, which it hands down to every layer.
_REPEAT_THE_MASK = {"sliding_window", "indices"}
_NO_EFFECT = {
    *TransformersKwargs.__annotations__,
    *("cache", "cache_position", "cu_seqlens", "deterministic", "hidden_states", "labels"),
    *("logits_to_keep", "position_embeddings", "return_dict", "token_type_ids", "use_cache"),
} - {"output_attentions"}


def _refuse_unknown(module: torch.nn.Module, extra: dict[str, Any], masked: bool) -> None:
    for name, value in extra.items():
        if value is None or value is False or name in _NO_EFFECT:
            continue
        if name == "output_attentions":
            raise Unsupported(f"attnd does not return attention weights: for those, {_USE_EAGER}")
        if name not in _REPEAT_THE_MASK or not masked:
            raise Unsupported(
                f"{type(module).__name__} passes {name!r} to attention, which attnd does not know "
                f"and will not drop: leave it out, or {_USE_EAGER}"
            )


def _with_bias(mask: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias


@dataclass
class _Call:
    arguments: dict[str, Any]  # for attnd
    keys: int  # that are in use
    row_sinks: torch.Tensor | None  # [batch, heads, queries, 1]
    fully_masked: torch.Tensor | None  # [batch, queries]


@dataclass
class Attention:
    client: attnd.Client
    options: dict[str, Any]
    on_metrics: Callable[[attnd.Metrics], object] | None

    @torch.compiler.disable
    def __call__(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        is_causal: bool | None = None,
        **extra: Any,
    ) -> tuple[torch.Tensor, None]:
        history = history_of(key, value)
        try:
            refuse_training(dropout, query, key, value)
            if _continuous_step.is_step(extra):
                return self._attend_packed(
                    module, query, key, value, attention_mask, scaling, extra
                ), None
            call = _translate(module, query, key, attention_mask, is_causal, extra)
            call.arguments = {"scale": scaling, "verify": "none"} | call.arguments | self.options
            return self._attend(query, key, value, history, call), None
        except BaseException as error:
            if history:
                history.owner.abandon_step()
            if isinstance(error, attnd.InvalidRequest):
                refusal = f"attnd refused {type(module).__name__}'s call: {error}"
                error.args = (f"{refusal}; change that, or {_USE_EAGER}",)
            raise

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        history: History | None,
        call: _Call,
    ) -> torch.Tensor:
        # A projection leaves its tensors in this order, and the model wants the output in it.
        q, arguments = query.transpose(1, 2), call.arguments | {"layout": "blhd"}
        result: Attended
        if history:
            result = history.attend(q, arguments)
        else:
            k, v = (value_of(tensor)[:, :, : call.keys] for tensor in (key, value))
            result = self._attend_uncached(q, k, v, arguments)
        if self.on_metrics and result.metrics:
            self.on_metrics(result.metrics)
        output: torch.Tensor = result.output
        if call.row_sinks is not None and result.lse is not None:
            kept = torch.sigmoid(result.lse.unsqueeze(-1) - call.row_sinks).transpose(1, 2)
            output = (output * kept).to(query.dtype)
        if call.fully_masked is None:
            return output
        # Eager attention gives a padded query the mean value, and some recurrent layers pass it on.
        if history:
            mean = history.mean_value(q)
        else:
            mean = value.mean(2).repeat_interleave(query.shape[1] // value.shape[1], 1)[:, None]
        return torch.where(call.fully_masked[:, :, None, None], mean.to(output.dtype), output)

    def _attend_packed(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float | None,
        extra: dict[str, Any],
    ) -> torch.Tensor:
        """A step of continuous batching."""
        softcap, sinks = extra.pop("softcap", None), _sinks(module, extra)
        unknown = {name: extra[name] for name in extra.keys() - _continuous_step.ARGUMENTS}
        unknown |= {"a mask": mask, "sinks by row": sinks is not None and sinks.ndim == 4}
        _refuse_unknown(module, unknown, masked=False)
        arguments = {"scale": scale, "verify": "none", "softcap": softcap}
        arguments |= {"sinks": None if sinks is None else sinks.flatten()}
        arguments |= _continuous_step.step_arguments(module, key, value, extra) | self.options
        result = self.client.attention(query[0].transpose(0, 1), **arguments)
        if self.on_metrics:
            self.on_metrics(result.metrics)
        return result.output[None]

    def _attend_uncached(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, arguments: dict[str, Any]
    ) -> attnd.Result[torch.Tensor]:
        """Sends the keys in the order in which they lie, since they are the most to copy."""
        if not k.is_contiguous():
            return self.client.attention(q, k.transpose(1, 2), v.transpose(1, 2), **arguments)
        result = self.client.attention(q.transpose(1, 2), k, v, **arguments | {"layout": "bhld"})
        result.output = result.output.transpose(1, 2).contiguous()
        return result


def client_of(config: Any) -> attnd.Client | None:
    """Where a model with this configuration sends its attention, if that is attnd."""
    attention = AttentionInterface().get(config.get_text_config(decoder=True)._attn_implementation)
    return attention.client if isinstance(attention, Attention) else None


def attention_of(model: Any) -> Attention:
    """What the model's decoder calls now."""
    name = model.config.get_text_config(decoder=True)._attn_implementation
    attention = AttentionInterface().get(name)
    if not isinstance(attention, Attention):
        raise Unsupported(
            f"the model's attention is {name!r}, but a RemoteCache needs attnd.hf.register(url), "
            'attn_implementation="attnd" and a model that calls attnd'
        )
    return attention


def _sinks(module: torch.nn.Module, extra: dict[str, Any]) -> torch.Tensor | None:
    offered = extra.pop("s_aux", None), extra.pop("sinks", None), getattr(module, "sinks", None)
    return next((each for each in offered if isinstance(each, torch.Tensor)), None)


def _translate(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool | None,
    extra: dict[str, Any],
) -> _Call:
    bias, softcap = extra.pop("position_bias", None), extra.pop("softcap", None)
    sinks = _sinks(module, extra)
    _refuse_unknown(module, extra, masked=mask is not None)

    queries, keys = query.shape[2], key.shape[2]
    if mask is not None and mask.shape[-1] not in (1, keys):
        raise Unsupported(
            f"attnd got a mask for {mask.shape[-1]} keys, but the layer has {keys}: give a mask "
            f"for the cached tokens and the new ones, or {_USE_EAGER}"
        )
    visibility = visibility_of(mask, keys)
    arguments = {"align": "bottom_right", "softcap": softcap, **visibility.options}
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    if mask is None and is_causal and queries > 1:
        if queries != keys:
            raise Unsupported(
                f"{type(module).__name__} is causal and gave attnd no mask, so its {queries} "
                f"queries could stand anywhere among its {keys} keys: {_USE_EAGER}"
            )
        arguments["causal"] = True
    by_row = sinks is not None and sinks.ndim == 4
    arguments |= {
        "mask": _with_bias(visibility.mask, bias if bias is None else bias[..., : visibility.keys]),
        "sinks": None if sinks is None or by_row else sinks.flatten(),
        "return_lse": by_row,
    }
    # A sink takes all of a fully masked row's weight.
    fully_masked = visibility.fully_masked if sinks is None else None
    return _Call(arguments, visibility.keys, sinks if by_row else None, fully_masked)
