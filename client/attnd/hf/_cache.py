"""A transformers cache whose keys and values are on the server.

Its layers are transformers' own, so recurrent states, lengths and cropping behave as they always
do. In place of keys and values they hold placeholders, which have only a shape.
"""

from __future__ import annotations

import copy
import os
import warnings
import weakref
from contextlib import suppress
from typing import Any, TypeVar

import torch
from transformers import DynamicCache, cache_utils

import attnd
from attnd._tensors import dtype_name
from attnd.hf._attention import attention_of
from attnd.hf._errors import NotOffloaded, NotReusable, Unsupported
from attnd.hf._forward import Forward
from attnd.hf._history import History, defer_expansion
from attnd.hf._identity import identify
from attnd.hf._models import ObservingCache, check_wrappers, observe, unwrap
from attnd.hf._placeholder import Placeholder
from attnd.hf._prefix import Prefix, tokens_of, warn_not_reused
from attnd.hf._sequences import PAGE_TOKENS, Sequences, Shape

_Self = TypeVar("_Self", bound="RemoteCache")


def _unwindowed(layer: Any) -> Any:
    """The server applies the window, so such a layer can be cropped as far as that keeps it."""
    if type(layer) is cache_utils.DynamicSlidingWindowLayer:
        return cache_utils.DynamicLayer()
    if type(layer) is cache_utils.LinearAttentionAndSlidingWindowAttentionLayer:
        return cache_utils.LinearAttentionAndFullAttentionLayer(layer.number_of_states)
    return layer


def _snapshot(state: Any, clone: bool) -> Any:
    """A copy of the containers in `state`, and with `clone` of the tensors too."""
    if isinstance(state, dict):
        other = copy.copy(state)
        other.update({key: _snapshot(value, clone) for key, value in state.items()})
        return other
    if isinstance(state, list):
        return list(state)
    has_numbers = isinstance(state, torch.Tensor) and not isinstance(state, Placeholder)
    return state.clone() if clone and has_numbers else state


def _warn(cause: str) -> None:
    message = f"{cause}, so attnd cannot hold them, and they stay in this process"
    warnings.warn(message, NotOffloaded, stacklevel=2)


def _release(sequences: Sequences, process: int) -> None:
    with suppress(OSError, attnd.AttndError):  # they will expire
        if process == os.getpid():
            sequences.close()


class RemoteCache(ObservingCache):
    """Keeps K and V on the server, so that only new tokens are sent.

    `dtype` is f32, f16, bf16, int8 or int4, and by default the model's. `close()`, or leaving a
    `with` block, frees the server's memory. Failing that, it expires after `ttl_s` idle seconds.

    With `sketch`, a decode step reads only the keys that matter. With `bounded`, a sliding layer
    keeps only its window, and can then be cropped by 128 tokens at most. `prefix` is the prompt's
    token ids: the cache starts with as much of it as any process has run through this model, and
    `matched` says how much that is.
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
        wrapped, model = model, unwrap(model)
        self._client = attention_of(model).client
        supported = getattr(model, "_supports_default_dynamic_cache", lambda: True)()
        if model.config.is_encoder_decoder or not supported:
            raise Unsupported(
                "attnd's RemoteCache serves decoder-only models that take transformers' standard "
                f"cache, which {type(model).__name__} is not: run it without a RemoteCache"
            )
        if prefix is not None and bounded:
            raise Unsupported("a prefix needs every layer's whole history, so it cannot be bounded")
        layers: list[Any] = DynamicCache(config=model.config).layers
        super().__init__(layers=[_unwindowed(layer) for layer in layers])
        observe(type(model))
        observe(type(model.base_model))
        for module in model.modules():
            if hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj"):
                defer_expansion(module.__class__)
        self._bounded = bounded
        self._quantised = dtype_name(dtype) in ("int8", "i8", "int4")
        self._dtype_and_device = model.dtype, model.device
        self._windows = {
            i: old.sliding_window for i, old in enumerate(layers) if self.layers[i] is not old
        }
        self._local = {i for i, sliding in enumerate(super().is_sliding) if sliding}
        if self._local:
            _warn("this model compresses its cached keys")
        self._unsent: dict[int, History] = {}
        self._checkpoint: list[dict[str, Any]] | None = None  # the layers before this step
        self._stepped: set[int] = set()  # the layers that have been updated since
        self._in_forward = False

        fields = {"dtype": dtype, "ttl_s": ttl_s, "sketch": sketch or None}
        self._sequences = Sequences(self._client, name, len(layers), fields)
        self._prefix: Prefix | None = None  # until the prompt has run
        if prefix is not None:
            try:
                self._open_prefix(wrapped, tokens_of(prefix), name, fields)
            except NotReusable as reason:
                warn_not_reused(reason)
                self._sequences = Sequences(self._client, None, len(layers), fields)
        self.remote = self._sequences.first
        self.matched = self._prefix.matched if self._prefix else 0  # tokens that were found

    def _open_prefix(
        self, wrapped: Any, prompt: list[int], name: str | None, fields: dict[str, Any]
    ) -> None:
        check_wrappers(wrapped)
        model = unwrap(wrapped)
        if not {*map(type, self.layers)} <= {cache_utils.DynamicLayer, cache_utils.DummyLayer}:
            raise NotReusable("some of the model's layers keep their state in this process")
        prefix, dtype = Prefix(prompt, identify(model)), fields["dtype"] or model.dtype
        lasting = fields | {"dtype": dtype, "ttl_s": None, "sequence_ttl_s": fields["ttl_s"]}
        lasting["model"] = f"{type(model).__name__} {prefix.identity}"
        storage = dtype_name(dtype) + ("-sketch" if fields["sketch"] else "")
        name = name or f"hf-{prefix.identity[:32]}-{storage}"
        self._sequences = Sequences(self._client, name, len(self.layers), lasting)
        self._sequences.open_lasting(lambda: _Probe(model, dtype).shapes(model))
        prefix.match(self)
        self._prefix = prefix

    def _set_length(self, length: int) -> None:
        """The sequences must hold that many tokens. The next write drops any more."""
        self._end_step()
        super().reset()
        for layer, shape in self._sequences.shapes.items() if length else ():
            sizes = ((1, shape.kv_heads, length, width) for width in shape[1:3])
            self._hold(layer, *(Placeholder(size, *self._dtype_and_device) for size in sizes))

    def _hold(self, index: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        layer: Any = self.layers[index]
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values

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

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> RemoteCache:
        """Forks the sequences. The copy frees its own when it is closed or collected."""
        self._end_step()
        other = copy.copy(self)
        other.layers, other._local = copy.deepcopy(self.layers, memo), set(self._local)
        other._sequences, other._unsent, other._stepped = self._sequences.copy(), {}, set()
        other._prefix = copy.copy(self._prefix)
        weakref.finalize(other, _release, other._sequences, os.getpid())
        return other

    def close(self) -> None:
        """Frees the server's memory, and leaves the cache empty."""
        self._unsent, self._checkpoint, self._prefix = {}, None, None
        super().reset()
        self._sequences.close()

    reset = close

    # ---- A call of the model ----

    def _begin_generate(self, inputs: torch.Tensor, mask: torch.Tensor | None) -> None:
        if self._prefix:
            self._prefix.begin_generate(self, inputs, mask)

    def _forward(self, forward: Any, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call that fails, wherever it does, leaves the cache as it was."""
        if self._in_forward:  # a part of the model, of a class that is observed too
            return forward(model, *args, **kwargs)
        length, call = self._begin_forward(model, args, kwargs)
        try:
            if call is None:
                return forward(model, *args, **kwargs)
            return self._end_prefix_call(call, forward(model, **call.arguments))
        except BaseException:
            self.abandon_step()
            if call is not None:
                self._set_length(length)
            raise
        finally:
            self._in_forward = False

    @torch.compiler.disable
    def _begin_forward(
        self, model: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[int, Forward | None]:
        self._end_step()
        length, call = 0, None
        if self._prefix:
            length, call = self.get_seq_length(), Forward(model, args, kwargs)
            self._prefix.begin(self, call)
        self._in_forward = True
        return length, call

    @torch.compiler.disable
    def _end_prefix_call(self, call: Forward, output: Any) -> Any:
        self._end_step()
        if self._prefix and not self._prefix.end(self, call):
            self._prefix = None
        return call.output(output)

    def _forget_prefix(self) -> None:
        """Keys have come from a call that was not observed, so nothing is known of them."""
        if self._prefix and self._prefix.unconfirmed and self.get_seq_length():
            raise Unsupported(
                "the cache starts with a matched prefix, but attnd cannot see this call's "
                "arguments: call the model itself, or leave out prefix"
            )
        self._prefix = None

    # ---- A step ----

    def _end_step(self) -> None:
        for history in list(self._unsent.values()):  # no attention has read these
            self.send(history, None, {})
        self._checkpoint, self._stepped = None, set()

    def _begin_step(self) -> None:
        self._end_step()
        self._checkpoint = [
            _snapshot(vars(layer), isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin))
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
        if self._prefix and not self._in_forward:
            self._forget_prefix()
        if self._checkpoint is None or layer_idx in self._stepped:
            self._begin_step()
        self._stepped.add(layer_idx)
        first = self._first_shown(layer_idx)
        if layer_idx in self._local:
            keys, values = super().update(key_states, value_states, layer_idx, *args, **kwargs)
            return keys[:, :, first:], values[:, :, first:]
        position = int(self.get_seq_length(layer_idx))
        history = History(self, layer_idx, first, position, (key_states, value_states))
        self._unsent[layer_idx] = history
        length = position + key_states.shape[2]
        self._hold(layer_idx, *(Placeholder.like(new, length) for new in history.new))
        keys, values = (
            history.deferred(part, new.shape[1], new.shape[3])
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

    def keep_local(self, history: History) -> None:
        """The model works on this layer's keys or values itself, so it needs all of them."""
        cause = "this model changes its cached keys or values before attention"
        if history.position > 0:
            self.abandon_step()
            raise Unsupported(f"{cause}, but they are on attnd: run it without a RemoteCache")
        _warn(cause)
        self._hold(history.layer, *history.new)
        self._local.add(history.layer)
        self._unsent.pop(history.layer, None)

    # ---- Between steps ----

    def crop(self, tokens_to_remove: int) -> None:
        """The server drops a few tokens at the next write, and whole pages at once."""
        self._end_step()
        super().crop(tokens_to_remove)
        for layer in range(len(self.layers)) if tokens_to_remove <= -PAGE_TOKENS else ():
            if layer not in self._local and isinstance(
                self.layers[layer], cache_utils.DynamicLayer
            ):
                self._sequences.truncate(layer, self.get_seq_length(layer))

    def reorder_cache(self, beam_idx: Any) -> None:
        self._end_step()
        self._sequences.select(beam_idx)
        super().reorder_cache(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._end_step()
        self._sequences.select(indices)
        super().batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._end_step()
        self._sequences.select(torch.arange(len(self._sequences.ids)).repeat_interleave(repeats))
        super().batch_repeat_interleave(repeats)


class _Probe(RemoteCache):
    """Runs two tokens, to learn what each layer stores, and whether what a token sees depends on
    the call that it is in."""

    def send(self, history: History, q: torch.Tensor | None, arguments: dict[str, Any]) -> Any:
        mask, window = arguments.get("mask"), self._windows.get(history.layer)
        if q is not None and not arguments.get("causal"):
            hidden = -torch.inf if mask is not None and mask.is_floating_point() else 0
            if mask is None or (mask[..., 0, -1] != hidden).any():
                raise NotReusable("the model's attention is not causal")
        elif q is not None and window and not 0 <= arguments.get("window_left", -1) < window:
            raise NotReusable("the model's window applies only to tokens of earlier calls")
        return super().send(history, q, arguments)

    def shapes(self, model: Any) -> list[Shape]:
        with self, torch.no_grad():
            model.forward(torch.zeros(1, 2, dtype=torch.long, device=model.device), cache=self)
            self._end_step()
            shapes = self._sequences.shapes
            if sorted(shapes) != list(range(self.is_dummy.count(False))):  # the last may share keys
                raise NotReusable("some of the model's layers keep their state in this process")
            if len({shape.value_from_key for shape in shapes.values()}) > 1:
                raise NotReusable("only some of the model's layers have latent attention")
            return [shapes[layer] for layer in range(len(shapes))]
