"""A transformers cache whose keys and values are on the server.

Its layers are transformers' own, so recurrent states, lengths and cropping behave as they always
do. In place of keys and values they hold one NaN for each token.
"""

from __future__ import annotations

import copy
import os
import warnings
import weakref
from contextlib import suppress
from typing import Any

import torch
from transformers import AttentionInterface, Cache, DynamicCache, cache_utils

import attnd
from attnd._tensors import dtype_name
from attnd.hf import _prefix
from attnd.hf._attention import Attention
from attnd.hf._errors import NotOffloaded, Unsupported
from attnd.hf._history import History, defer_expansion
from attnd.hf._sequences import Sequences, Shape

_PAGE_TOKENS = 64


def _unwindowed(layer: Any) -> Any:
    """The server applies the window, so such a layer can be cropped as far as that keeps it."""
    if type(layer) is cache_utils.DynamicSlidingWindowLayer:
        return cache_utils.DynamicLayer()
    if type(layer) is cache_utils.LinearAttentionAndSlidingWindowAttentionLayer:
        return cache_utils.LinearAttentionAndFullAttentionLayer(layer.number_of_states)
    return layer


def _saved(state: Any, clone: bool) -> Any:
    """A copy of the containers in `state`, and with `clone` of the tensors too."""
    if isinstance(state, dict):
        twin = copy.copy(state)
        twin.update({key: _saved(value, clone) for key, value in state.items()})
        return twin
    if isinstance(state, list):
        return list(state)
    return state.clone() if clone and isinstance(state, torch.Tensor) else state


def _warn(cause: str) -> None:
    message = f"{cause}, so attnd cannot hold them, and they stay in this process"
    warnings.warn(message, NotOffloaded, stacklevel=2)


def _release(sequences: Sequences, process: int) -> None:
    with suppress(OSError, attnd.AttndError):  # they will expire
        if process == os.getpid():
            sequences.close()


class RemoteCache(Cache):
    """Keeps K and V on the server, so that only new tokens are sent.

    `dtype` is f32, f16, bf16, int8 or int4, and by default the model's. `close()`, or leaving a
    `with` block, frees the server's memory. Failing that, it expires after `ttl_s` idle seconds.

    With `sketch`, a decode step reads only the keys that matter. With `bounded`, a sliding layer
    keeps only its window, and can then be cropped by 128 tokens at most. `prefix` is the prompt's
    token ids: the cache starts with as much of it as any process has run through this model.
    """

    def __init__(
        self,
        model: Any,
        dtype: object = None,
        name: str | None = None,
        ttl_s: float | None = 3600,
        *,
        sketch: bool = False,
        bounded: bool = False,
        prefix: Any = None,
    ) -> None:
        config = model.config.get_text_config(decoder=True)
        attention = AttentionInterface().get(config._attn_implementation)
        if not isinstance(attention, Attention):
            raise Unsupported(
                f"the model's attention is {config._attn_implementation!r}, but a RemoteCache "
                'needs attnd.hf.register(url), attn_implementation="attnd" and a model that calls '
                "attnd"
            )
        supported = getattr(model, "_supports_default_dynamic_cache", lambda: True)()
        if model.config.is_encoder_decoder or not supported:
            raise Unsupported(
                "attnd's RemoteCache serves decoder-only models that take transformers' standard "
                f"cache, which {type(model).__name__} is not: run it without a RemoteCache"
            )
        layers: list[Any] = DynamicCache(config=model.config).layers
        super().__init__(layers=[_unwindowed(layer) for layer in layers])
        for module in model.modules():
            if hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj"):
                defer_expansion(module.__class__)
        fields = {"dtype": dtype, "ttl_s": ttl_s, "sketch": sketch or None}
        if prefix is not None:
            if bounded:
                raise Unsupported(
                    "a prefix needs every layer's whole history, so it cannot be bounded"
                )
            fields |= {"dtype": dtype or model.dtype, "ttl_s": None, "sequence_ttl_s": ttl_s}
            fields["model"] = _prefix.fingerprint(model)
            name = name or _prefix.cache_name(fields)
        self._sequences = Sequences(attention.client, name, len(layers), fields)
        self._bounded = bounded
        self._quantised = dtype_name(dtype) in ("int8", "i8", "int4")
        self.remote = self._sequences.first
        self._windows = {
            i: old.sliding_window for i, old in enumerate(layers) if self.layers[i] is not old
        }
        self._here = {i for i, sliding in enumerate(super().is_sliding) if sliding}
        if self._here:
            _warn("this model compresses its cached keys")
        self._unsent: dict[int, History] = {}
        self._checkpoint: list[dict[str, Any]] | None = None  # the layers before this step
        self._stepped: set[int] = set()  # the layers that have been updated since
        self._publisher: _prefix.Publisher | None = None
        self.matched = 0  # tokens of the prefix that were found
        if prefix is not None:
            shapes = _prefix.open_cache(
                attention.client, self.remote.name, fields, lambda: _probe(model, dtype)
            )
            self._start_from(
                model, _prefix.tokens_of(prefix), shapes, repr(sorted(attention.options.items()))
            )

    def _start_from(self, model: Any, tokens: list[int], shapes: list[Shape], salt: str) -> None:
        """The last token is left to run, since the model needs its logits."""
        remote, sequences = self.remote, self._sequences
        sequences.join(shapes, remote.new_sequence())
        self.matched = remote.match(sequences.ids[0], tokens[:-1], salt, replace=True)
        held = torch.full(
            (1, 1, self.matched, 1), torch.nan, dtype=model.dtype, device=model.device
        )
        for layer in range(len(self.layers)) if self.matched else ():
            super().update(held, held, layer)
        self._publisher = _prefix.Publisher(
            model,
            self,
            tokens,
            self.matched,
            lambda: remote.publish(sequences.ids[0], tokens, salt),
        )

    def _stop_publishing(self) -> None:
        if self._publisher:
            self._publisher.stop()

    @property
    def sequence_ids(self) -> list[int]:
        """The server's sequence for each row of the batch."""
        return list(self._sequences.ids)

    @property
    def is_sliding(self) -> list[bool]:
        return [sliding or i in self._windows for i, sliding in enumerate(super().is_sliding)]

    def _first_shown(self, layer: int) -> int:
        window = self._windows.get(layer)
        return max(int(self.get_seq_length(layer)) - window + 1, 0) if window else 0

    def __enter__(self) -> RemoteCache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> RemoteCache:
        """Forks the sequences. The copy frees its own when it is closed or collected."""
        self._end_step()
        twin = copy.copy(self)
        twin.layers, twin._here = copy.deepcopy(self.layers, memo), set(self._here)
        twin._sequences, twin._unsent, twin._stepped = self._sequences.copy(), {}, set()
        twin._publisher = None
        weakref.finalize(twin, _release, twin._sequences, os.getpid())
        return twin

    def close(self) -> None:
        """Frees the server's memory, and leaves the cache empty."""
        self._unsent, self._checkpoint = {}, None
        self._stop_publishing()
        super().reset()
        self._sequences.close()

    reset = close

    # ---- A step ----

    def _end_step(self) -> None:
        for history in list(self._unsent.values()):  # no attention has read these
            self.send(history, None, {})
        self._checkpoint, self._stepped = None, set()

    def _begin_step(self) -> None:
        self._end_step()
        self._checkpoint = [
            _saved(vars(layer), isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin))
            for layer in self.layers
        ]

    def abandon_step(self) -> None:
        """Puts every layer back, so that the step can be repeated. Its writes are then replaced."""
        for layer, state in zip(self.layers, self._checkpoint or (), strict=False):
            layer.__dict__ = state
        self._unsent, self._checkpoint, self._stepped = {}, None, set()

    @torch.compiler.disable
    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return super().get_seq_length(layer_idx)

    @torch.compiler.disable
    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """A model asks this before its first layer runs, unless it was given a whole mask."""
        if self._checkpoint is None or self._stepped:
            self._begin_step()
        length, offset = super().get_mask_sizes(query_length, layer_idx)
        first = self._first_shown(layer_idx)
        return length - first, offset + first

    @torch.compiler.disable
    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._checkpoint is None or layer_idx in self._stepped:
            self._begin_step()
        self._stepped.add(layer_idx)
        first = self._first_shown(layer_idx)
        if layer_idx in self._here:
            keys, values = super().update(key_states, value_states, layer_idx, *args, **kwargs)
            return keys[:, :, first:], values[:, :, first:]
        position = int(self.get_seq_length(layer_idx))
        history = History(self, layer_idx, first, position, (key_states, value_states))
        self._unsent[layer_idx] = history
        tokens = key_states.new_full((len(key_states), 1, key_states.shape[2], 1), torch.nan)
        layer: Any = self.layers[layer_idx] if self.matched and position else None
        if layer is not None and len(layer.keys) == 1 < len(tokens):
            layer.batch_repeat_interleave(len(tokens))
        super().update(tokens, tokens, layer_idx, *args, **kwargs)
        keys, values = (
            history.stand_in(part, new.shape[1], new.shape[3])
            for part, new in enumerate(history.new)
        )
        return keys, values

    def send(self, history: History, q: torch.Tensor | None, arguments: dict[str, Any]) -> Any:
        window = self._windows.get(history.layer) if self._bounded else None
        arguments = (
            ({"window_left": window - 1} if window and q is not None else {}) | arguments | {"q": q}
        )
        if history.sent:
            return self._sequences.attend(history.layer, arguments)
        k, v = history.stored()
        # Quantised keys are more exact if they are rotated, which their values would not survive.
        shape = Shape(
            k.shape[2], k.shape[3], v.shape[3], window, bool(history.latent) and not self._quantised
        )
        result = self._sequences.write(
            history.layer, history.position, shape, arguments | {"k": k, "v": v}
        )
        history.sent = True
        self._unsent.pop(history.layer, None)
        return result

    def keep_here(self, history: History) -> None:
        """The model works on this layer's keys or values itself, so it needs all of them."""
        cause = "this model changes its cached keys or values before attention"
        if history.position > 0:
            self.abandon_step()
            raise Unsupported(f"{cause}, but they are on attnd: run it without a RemoteCache")
        _warn(cause)
        layer: Any = self.layers[history.layer]
        layer.keys, layer.values = history.new
        self._here.add(history.layer)
        self._unsent.pop(history.layer, None)

    # ---- Between steps ----

    def crop(self, tokens_to_remove: int) -> None:
        """The server drops a few tokens at the next write, and whole pages at once."""
        self._end_step()
        super().crop(tokens_to_remove)
        for layer in range(len(self.layers)) if tokens_to_remove <= -_PAGE_TOKENS else ():
            if layer not in self._here and isinstance(self.layers[layer], cache_utils.DynamicLayer):
                self._sequences.truncate(layer, self.get_seq_length(layer))

    def reorder_cache(self, beam_idx: Any) -> None:
        self._end_step()
        self._stop_publishing()
        self._sequences.select(beam_idx)
        super().reorder_cache(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._end_step()
        self._stop_publishing()
        self._sequences.select(indices)
        super().batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._end_step()
        self._stop_publishing()
        self._sequences.select(torch.arange(len(self._sequences.ids)).repeat_interleave(repeats))
        super().batch_repeat_interleave(repeats)


def _probe(model: Any, dtype: object) -> list[Shape]:
    """Runs one token, to learn what each layer stores."""
    with RemoteCache(model, dtype) as cache, torch.no_grad():
        model(torch.zeros(1, 1, dtype=torch.long, device=model.device), cache=cache)
        cache._end_step()
        shapes = cache._sequences.shapes
        plain = all(type(layer) is cache_utils.DynamicLayer for layer in cache.layers)
        if (
            not plain
            or len(shapes) != len(cache.layers)
            or len({shape.value_from_key for shape in shapes.values()}) > 1
        ):
            raise Unsupported(
                f"{type(model).__name__} keeps state outside attnd, so its prefixes cannot be "
                "reused: leave out prefix"
            )
        return [shapes[layer] for layer in range(len(shapes))]
