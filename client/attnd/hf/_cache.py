"""RemoteCache, and its moves: from one process to another, and between the device and attnd."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any, TypeVar

import torch
from transformers import DynamicCache

import attnd
from attnd.hf import _layers
from attnd.hf._errors import Unsupported
from attnd.hf._handle import check_handle, make_handle
from attnd.hf._history import History, can_absorb, latent_attention
from attnd.hf._models import unwrap
from attnd.hf._padding import Padding, leading_zeros
from attnd.hf._placeholder import Placeholder
from attnd.hf._sequences import Sequences
from attnd.hf._stepping import SteppingCache

_Self = TypeVar("_Self", bound="RemoteCache")


class RemoteCache(SteppingCache):
    """Keeps K and V on the server, so that only new tokens are sent.

    `dtype` is f32, f16, bf16, int8 or int4, and by default the model's. `close()`, or leaving a
    `with` block, frees the server's memory. Failing that, it expires after `ttl_s` idle seconds.

    With `sketch`, a decode step reads only the keys that matter. With `bounded`, a sliding layer
    keeps only its window, and can then be cropped by 128 tokens at most.

    `prefix` is the token ids of a prompt, or of a left-padded batch with its `attention_mask`. The
    cache starts with as much of it as any process has run through this model, and `matched` is the
    number of columns that every row can skip. Only caches with the same `salt` share prefixes.

    With `prefill="local"`, the prompt attends on the model's device, and its keys and values are
    sent meanwhile. The last `local_tokens` tokens are attended on the device too.
    """

    # ---- From one process to another ----

    def detach(self) -> dict[str, Any]:
        """Like `close`, but the sequences stay, and are saved if the server has a data directory.

        Returns a handle for `attach`, which `json.dumps` accepts.
        """
        self._end_step()
        if self._local or not all(map(_layers.keeps_only_keys, self.layers)):
            raise Unsupported(
                "some of the model's layers keep their state in this process, so attnd does not "
                "hold all of this cache: use to_local, and store that"
            )
        lengths = [[layer, int(self.get_seq_length(layer))] for layer in self._sequences.shapes]
        handle = make_handle(
            self._model,
            bounded=self._bounded,
            lengths=lengths,
            least_length=self._least_length,
            padding=self._padding.columns,
        )
        self._publish_transcript()
        handle["sequences"] = self._sequences.detach()
        self._empty()
        return handle

    @classmethod
    def attach(
        cls: type[_Self], model: Any, handle: dict[str, Any], *, local_tokens: int = 0
    ) -> _Self:
        """Goes on from `detach`. The handle stays valid until this cache is detached or closed."""
        check_handle(unwrap(model), handle)
        dtype = handle["sequences"]["fields"]["dtype"]
        self = cls(model, dtype, bounded=handle["bounded"], local_tokens=local_tokens)
        self._sequences = Sequences.attach(self._client, len(self.layers), handle["sequences"])
        self.remote, self._least_length = self._sequences.first, handle["least_length"]
        self._padding = Padding(handle.get("padding", ()))
        for layer, length in handle["lengths"]:
            self._hold_placeholders(layer, length)
        return self

    # ---- From the device to attnd, and back ----

    @classmethod
    def from_local(
        cls: type[_Self],
        model: Any,
        cache: Any,
        *args: Any,
        attention_mask: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> _Self:
        """Copies a filled DynamicCache to attnd. Left padding, by the prompt's `attention_mask`,
        is left out, and other padding is stored as zeros."""
        if kwargs.get("prefix") is not None:
            raise Unsupported("attnd cannot know how a cache was filled, so it takes no prefix")
        self = cls(model, *args, **kwargs)
        _layers.check_same_kinds(cache, self.layers)
        latent = {module.layer_idx: module for module in latent_attention(unwrap(model))}
        if attention_mask is not None and attention_mask.ndim == 2 and self._drops_padding:
            self._padding = Padding(leading_zeros(attention_mask).tolist())
        try:
            for index, layer in enumerate(cache.layers):
                if index in self._local:
                    self.layers[index] = copy.deepcopy(layer)
                    continue
                _layers.copy_other_state(layer, self.layers[index])
                if _layers.has_keys(layer):
                    self._take_layer(index, layer, latent.get(index), attention_mask)
        except BaseException:
            with suppress(OSError, attnd.AttndError):  # they will expire
                self.close()
            raise
        return self

    def _take_layer(self, index: int, layer: Any, latent: Any, mask: torch.Tensor | None) -> None:
        keys, values = _layers.whole_history(layer)
        if dropped := keys.shape[2] - layer.keys.shape[2]:
            self._least_length = max(self._least_length, dropped + layer.sliding_window - 1)
        if mask is not None:
            if mask.ndim != 2 or len(mask) != len(keys):
                raise ValueError(f"attention_mask is {list(mask.shape)}, for {len(keys)} rows")
            padding = torch.nn.functional.pad(mask == 0, (0, keys.shape[2] - mask.shape[1]))
            padding = padding[:, None, :, None].to(keys.device)
            keys, values = keys.masked_fill(padding, 0), values.masked_fill(padding, 0)
        history = History(self, index, 0, range(keys.shape[2]), (keys, values))
        history.latent = latent if latent and can_absorb(latent, keys, values) else None
        self._write(history)
        self._hold(index, *(Placeholder.like(new, keys.shape[2]) for new in history.new))

    def to_local(self) -> DynamicCache:
        """A copy on the model's device."""
        self._end_step()
        if self._quantised:
            raise Unsupported("an int8 or int4 cache has rounded its keys, so it cannot go back")
        local = DynamicCache(config=self._model.config)
        stored = self._sequences.read(self._padding.columns)
        layers: list[Any] = local.layers
        for index, layer in enumerate(list[Any](self.layers)):
            if index in self._local and index not in self._windows:
                layers[index] = copy.deepcopy(layer)
                continue
            _layers.copy_other_state(layer, layers[index])
            if index in stored and _layers.has_keys(layer):
                shape, length = self._sequences.shapes[index], layer.keys.shape[2]
                kind = layer.keys.device, layer.keys.dtype
                k, v = (each[:, :length].transpose(1, 2).to(*kind) for each in stored[index])
                if shape.value_from_key:
                    k, v = k[..., : shape.value_dim], k[..., shape.value_dim :]
                layers[index].update(k, v)
            elif _layers.has_keys(layer):
                layers[index].update(layer.keys, layer.values)
        return local
