"""attnd as an attention implementation for Hugging Face transformers.

attnd.hf.register("http://127.0.0.1:8080")
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="attnd")
with attnd.hf.RemoteCache(model) as cache:
    model.generate(**inputs, cache=cache)
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, Cache
from transformers.cache_utils import CacheLayerMixin
from transformers.masking_utils import sdpa_mask

import attnd
from attnd._sdpa import refuse_training

# A model first hands its new keys to the cache, and then calls attention. The cache leaves them
# here, so that one request can both write and attend.
_pending = threading.local()


@dataclass
class _Attention:
    client: attnd.Client
    options: dict[str, Any]
    on_metrics: Callable[[attnd.Metrics], object] | None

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
        write = _pending.__dict__.pop("write", None)
        refuse_training(dropout, query, key, value)
        if is_causal is None:
            is_causal = getattr(module, "is_causal", True)
        # As for sdpa, a missing mask stands for plain causality; any other mask says everything.
        causal = bool(is_causal) and attention_mask is None and query.shape[2] > 1
        arguments = {
            "mask": _with_bias(attention_mask, extra.get("position_bias")),
            "causal": causal,
            "align": "top_left",
            "scale": scaling,
            "softcap": extra.get("softcap"),
            "sinks": extra.get("s_aux"),
            "verify": "none",
            **self.options,
        }
        attend = write(key, value) if write else self.client.attention
        if key.is_contiguous():  # else its memory is in the order of the projection that made it
            result = attend(query, key, value, **arguments)
            output = result.output.transpose(1, 2).contiguous()
        else:
            q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
            result = attend(q, k, v, layout="blhd", **arguments)
            output = result.output
        if self.on_metrics:
            self.on_metrics(result.metrics)
        return output, None


def _with_bias(mask: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias


def register(
    url: str | attnd.Client = "http://127.0.0.1:8080",
    *,
    name: str = "attnd",
    on_metrics: Callable[[attnd.Metrics], object] | None = None,
    **options: Any,
) -> attnd.Client:
    """Makes `attn_implementation=name` send attention to the server, with these options.

    Pass a Client instead of a URL to set a key or timeouts. Registering again takes effect at once.
    """
    client = attnd.Client(url) if isinstance(url, str) else url
    AttentionInterface.register(name, _Attention(client, options, on_metrics))
    AttentionMaskInterface.register(name, sdpa_mask)
    return client


class _Layer(CacheLayerMixin):
    """All that is kept here of a layer: its length."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False
    length = 0

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.is_initialized = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.is_initialized = True
        self.length += key_states.shape[2]
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        """The server drops the removed tokens at the next write."""
        if tokens_to_remove > 0:
            raise ValueError("crop takes a negative count of tokens to remove")
        self.length = max(self.length + tokens_to_remove, 0)

    def reset(self) -> None:
        self.length = 0


class RemoteCache(Cache):
    """Keeps K and V on the server, so that only new tokens are sent.

    `dtype` is f32, f16, bf16 or int8, and by default the model's. `close()`, or leaving a
    `with` block, frees the server's memory. Failing that, it expires after `ttl_s` idle seconds.
    """

    def __init__(
        self, model: Any, dtype: object = None, name: str | None = None, ttl_s: float | None = 3600
    ) -> None:
        config = model.config.get_text_config(decoder=True)
        attention = AttentionInterface().get(config._attn_implementation)
        if not isinstance(attention, _Attention):
            raise ValueError(
                f"the model's attention is {config._attn_implementation!r}, but a RemoteCache "
                'needs attnd.hf.register(url) and attn_implementation="attnd"'
            )
        if model.config.is_encoder_decoder:
            raise ValueError("a RemoteCache serves decoder-only models")
        super().__init__(layers=[_Layer() for _ in range(config.num_hidden_layers)])
        self.remote = attention.client.cache(name or f"hf-{uuid.uuid4().hex}")
        self._client, self._dtype, self._ttl_s = attention.client, dtype, ttl_s
        self._ids: list[int] = []  # the server's sequence for each row of the batch

    def __enter__(self) -> RemoteCache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> RemoteCache:
        raise TypeError("a RemoteCache cannot be copied: crop() it back to a shared prompt instead")

    def close(self) -> None:
        """Frees the server's memory, and leaves the cache empty."""
        if self._ids:
            with suppress(attnd.NotFound):
                self.remote.delete()
        self._ids = []
        super().reset()

    reset = close

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if _pending.__dict__.pop("write", None):
            raise RuntimeError(
                "the model updated a RemoteCache, but did not call attnd's attention"
            )
        if not self._ids:
            batch, kv_heads, _, head_dim = key_states.shape
            self._client.create_cache(
                self.remote.name,
                layers=len(self.layers),
                kv_heads=kv_heads,
                head_dim=head_dim,
                value_dim=value_states.shape[3],
                dtype=self._dtype or key_states.dtype,
                ttl_s=self._ttl_s,
            )
            self._ids = list(range(batch))
        place = {
            "layer": layer_idx,
            "position": self.get_seq_length(layer_idx),
            "seq_ids": self._ids,
        }

        def write(key: torch.Tensor, value: torch.Tensor) -> Callable[..., attnd.Result[Any]]:
            if key is not key_states or value is not value_states:
                raise RuntimeError(
                    "this model changes its cached keys or values before attention, "
                    "so they cannot stay on the server"
                )
            return partial(self.remote.attention, **place)

        _pending.write = write
        return super().update(key_states, value_states, layer_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """Makes row i continue row indices[i]. Only rows that are taken twice are forked."""
        if not self._ids:
            return
        sources = torch.tensor(self._ids)[indices.cpu()].tolist()
        unused, fresh = [i for i in self._ids if i not in sources], max(self._ids)
        self._ids = []
        for source in sources:
            target = source
            if source in self._ids:
                target = unused.pop() if unused else (fresh := fresh + 1)
                self.remote.fork(source, target, replace=True)
            self._ids.append(target)
        for sequence in unused:
            self.remote.delete_sequence(sequence)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._ids)).repeat_interleave(repeats))
