"""A transformers cache whose keys and values are on the server.

Its layers are transformers' own, so recurrent states, lengths and cropping behave as they always
do. In place of keys and values they hold placeholders, which have only a shape.
"""

from __future__ import annotations

import copy
import functools
import os
import warnings
import weakref
from contextlib import suppress
from typing import Any, TypeVar

import torch
from transformers import DynamicCache, cache_utils

import attnd
from attnd._tensors import dtype_name
from attnd.hf import _layers
from attnd.hf._architectures import check_batching, is_listed
from attnd.hf._attention import attention_of
from attnd.hf._errors import NotOffloaded, NotReusable, Unsupported
from attnd.hf._forward import Forward
from attnd.hf._history import History, defer_expansion, latent_attention
from attnd.hf._host import host_range
from attnd.hf._identity import Snapshot
from attnd.hf._local import Attended
from attnd.hf._models import ObservingCache, check_wrappers, observe, unwrap
from attnd.hf._padding import Padding
from attnd.hf._placeholder import Placeholder
from attnd.hf._placement import Placement
from attnd.hf._prefix import Prefix, warn_not_reused
from attnd.hf._sequences import PAGE_TOKENS, Sequences, Shape
from attnd.hf._tokens import padding_of, read_prompt
from attnd.hf._transcript import Transcript

_Self = TypeVar("_Self", bound="SteppingCache")


def _warn(cause: str) -> None:
    message = f"{cause}, so attnd cannot hold them, and they stay in this process"
    warnings.warn(message, NotOffloaded, stacklevel=2)


def _release(sequences: Sequences, process: int) -> None:
    with suppress(OSError, attnd.AttndError):  # they will expire
        if process == os.getpid():
            sequences.close()


class SteppingCache(ObservingCache):
    """All of a RemoteCache but its moves. That class describes the arguments."""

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
        attention_mask: Any = None,
        salt: str | None = None,
        prefill: str = "remote",
        local_tokens: int = 0,
    ) -> None:
        if not isinstance(salt, str | None):
            raise ValueError(f"salt is a {type(salt).__name__}, but must be a str")
        self._placement = Placement(prefill, local_tokens)
        wrapped, model = model, unwrap(model)
        self._model = model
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
        super().__init__(layers=[_layers.unwindowed(layer) for layer in layers])
        observe(type(model))
        observe(type(model.base_model))
        for module in latent_attention(model):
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
        self._padding = Padding()
        # Elsewhere, what attention gives a padded query may reach other tokens.
        self._drops_padding = is_listed(model) and all(map(_layers.keeps_only_keys, self.layers))
        self._unsent: dict[int, History] = {}
        self._checkpoint: list[dict[str, Any]] | None = None  # the layers before this step
        self._stepped: set[int] = set()  # the layers that have been updated since
        self._in_forward = False
        self._least_length = 0  # below it, a window would reach tokens that attnd never got

        fields = {"dtype": dtype, "ttl_s": ttl_s, "sketch": sketch or None}
        self._sequences = Sequences(self._client, name, len(layers), fields)
        self._prefix: Prefix | None = None  # until the prompt has run
        self._transcript: Transcript | None = None  # from then on
        if prefix is not None:
            try:
                self._open_prefix(wrapped, read_prompt(prefix, attention_mask), salt, name, fields)
            except NotReusable as reason:
                warn_not_reused(reason)
                self._sequences = Sequences(self._client, None, len(layers), fields)
        self.remote = self._sequences.first
        self.matched = self._prefix.matched if self._prefix else 0  # columns to skip

    def _open_prefix(
        self,
        wrapped: Any,
        prompt: tuple[torch.Tensor, torch.Tensor],
        salt: str | None,
        name: str | None,
        fields: dict[str, Any],
    ) -> None:
        check_wrappers(wrapped)
        model = unwrap(wrapped)
        if not all(map(_layers.keeps_only_keys, self.layers)):
            raise NotReusable("some of the model's layers keep their state in this process")
        if padding_of(prompt[1]).any():
            check_batching(model)
        prefix, dtype = Prefix(*prompt, Snapshot(model), salt), fields["dtype"] or model.dtype
        identity = prefix.snapshot.identity
        lasting = fields | {"dtype": dtype, "ttl_s": None, "sequence_ttl_s": fields["ttl_s"]}
        lasting["model"] = f"{type(model).__name__} {identity}"
        storage = dtype_name(dtype) + ("-sketch" if fields["sketch"] else "")
        name = name or f"hf-{identity[:32]}-{storage}"
        self._sequences = Sequences(self._client, name, len(self.layers), lasting)
        self._sequences.open_lasting(lambda: _Probe(model, dtype).shapes(model))
        prefix.match(self)
        self._prefix = prefix

    def _set_length(self, length: int) -> None:
        """The sequences must hold that many columns. The next write drops any more."""
        self._end_step()
        self._placement.forget()
        super().reset()
        for layer in self._sequences.shapes if length else ():
            self._hold_placeholders(layer, length)

    def _hold_placeholders(self, layer: int, length: int) -> None:
        shape, rows = self._sequences.shapes[layer], len(self._sequences.ids)
        sizes = ((rows, shape.kv_heads, length, width) for width in shape[1:3])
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

    def _first_shown(self, layer: int, length: int) -> int:
        window = self._windows.get(layer)
        return max(length - window + 1, 0) if window else 0

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:  # it must neither end a detached conversation, nor be hidden by a second one
            self._sequences.origin, self._transcript = [], None
        self.close()

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        """Forks the sequences. The copy frees its own when it is closed or collected."""
        self._end_step()
        other = copy.copy(self)
        other.layers, other._local = copy.deepcopy(self.layers, memo), set(self._local)
        other._sequences, other._unsent, other._stepped = self._sequences.copy(), {}, set()
        other._prefix, other._transcript = copy.copy(self._prefix), copy.copy(self._transcript)
        other._placement = self._placement.copy()
        weakref.finalize(other, _release, other._sequences, os.getpid())
        return other

    def close(self) -> None:
        """Frees the server's memory, and leaves the cache empty. With `prefix`, it first publishes
        what it has run since the prompt."""
        self._placement.finish(quietly=True)
        try:
            self._publish_transcript()
        finally:
            self._empty()
            self._sequences.close()

    reset = close

    def _empty(self) -> None:
        self._unsent, self._checkpoint, self._prefix, self._least_length = {}, None, None, 0
        self._padding = Padding()
        self._placement.forget()
        super().reset()

    def _publish_transcript(self) -> None:
        transcript, self._transcript = self._transcript, None
        try:
            if transcript:
                transcript.truncate(int(self.get_seq_length()))
                transcript.publish_the_rest(self._sequences)
        except NotReusable as reason:
            warn_not_reused(reason)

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
            if call is not None:
                args, kwargs = (), call.arguments
            return self._end_forward(call, forward(model, *args, **kwargs))
        except BaseException:
            self.abandon_step()
            if self._prefix:
                self._set_length(length)
            raise
        finally:
            self._in_forward = False

    @torch.compiler.disable
    def _begin_forward(
        self, model: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[int, Forward | None]:
        self._end_step()
        length, call = int(self.get_seq_length()), Forward(model, args, kwargs)
        held = len(self._sequences.ids)
        if self._sequences.lasting and 0 < held < call.rows and call.rows % held == 0:
            self._select(host_range(held).repeat_interleave(call.rows // held))  # as for beams
        if self._prefix:
            self._prefix.begin(self, call)
        elif self._transcript:
            self._transcript.begin(call, length)
        if self._drops_padding:
            start = int(self.get_seq_length())
            self._padding = self._padding.for_call(start, call.mask(start))
        self._in_forward = True
        return length, call if self._prefix or self._transcript else None

    @torch.compiler.disable
    def _end_forward(self, call: Forward | None, output: Any) -> Any:
        self._end_step()
        if call is None:
            return output
        if self._transcript:
            self._transcript.end(call)
        elif self._prefix and not isinstance(follower := self._prefix.end(self, call), Prefix):
            self._prefix, self._transcript = None, follower
        return call.output(output)

    def _before_unobserved_update(self, position: int) -> None:
        """Keys come from a call that was not observed, so nothing is known of them."""
        if self._prefix and self._prefix.unconfirmed and self.get_seq_length():
            raise Unsupported(
                "the cache starts with a matched prefix, but attnd cannot see this call's "
                "arguments: call the model itself, or leave out prefix"
            )
        self._prefix, self._padding = None, self._padding.for_call(position, None)
        if self._transcript:
            self._transcript.truncate(position)

    # ---- A step ----

    def _end_step(self) -> None:
        try:
            self._placement.finish()
        except BaseException:
            self.abandon_step()
            raise
        for history in list(self._unsent.values()):  # no attention has read these
            self._write(history)
        self._checkpoint, self._stepped = None, set()

    def _begin_step(self) -> None:
        self._end_step()
        self._checkpoint = [*map(_layers.checkpoint, self.layers)]

    def abandon_step(self) -> None:
        """Puts every layer back, so that the step can be repeated. Its writes are then replaced."""
        self._placement.finish(quietly=True)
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
        first = self._first_shown(layer_idx, int(super().get_seq_length(layer_idx)))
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
        position = int(super().get_seq_length(layer_idx))
        if not self._in_forward:
            self._before_unobserved_update(position)
        if self._checkpoint is None or layer_idx in self._stepped:
            self._begin_step()
        self._stepped.add(layer_idx)
        first = self._first_shown(layer_idx, position)
        if layer_idx in self._local:
            keys, values = super().update(key_states, value_states, layer_idx, *args, **kwargs)
            return keys[:, :, first:], values[:, :, first:]
        new, end = (key_states, value_states), position + key_states.shape[2]
        history = History(self, layer_idx, first, range(position, end), new, bool(self._padding))
        self._unsent[layer_idx] = history
        self._hold(layer_idx, Placeholder.like(new[0], end), Placeholder.like(new[1], end))
        return history.deferred(0), history.deferred(1)

    def attend(self, history: History, q: torch.Tensor, arguments: dict[str, Any]) -> Attended:
        if self._bounded and history.layer in self._windows:
            arguments = {"window_left": self._windows[history.layer] - 1} | arguments
        remote = functools.partial(self._send, history.layer, history.span, bool(history.latent))
        empty = history.position <= min(self._padding.columns, default=0)
        attended = self._placement.attend(history, q, arguments, remote, empty)
        history.sent = True
        self._unsent.pop(history.layer, None)
        return attended

    def _write(self, history: History) -> None:
        new = history.stored()
        self._send(history.layer, history.span, bool(history.latent), new, {"q": None})
        self._placement.remember(history.layer, history.position, *new)
        history.sent = True
        self._unsent.pop(history.layer, None)

    def _send(
        self,
        layer: int,
        span: range,
        latent: bool,
        new: tuple[torch.Tensor, torch.Tensor] | None,
        arguments: dict[str, Any],
    ) -> attnd.Result[Any]:
        """Writes these columns' keys and values, if given, and attends if there is a q."""
        shape = None
        if new is not None:
            (k, v), window = new, self._windows.get(layer) if self._bounded else None
            # Quantised keys are more exact if rotated, which their values would not survive.
            from_key = latent and not self._quantised
            shape = Shape(k.shape[2], k.shape[3], v.shape[3], window, from_key)
            arguments = arguments | {"k": k, "v": v}

        def send(position: int | list[int], arguments: dict[str, Any]) -> attnd.Result[Any]:
            if shape is None:
                return self._sequences.attend(layer, arguments)
            return self._sequences.write(layer, position, shape, arguments)

        if self._padding:
            return self._padding.call(send, span.stop, arguments)
        return send(span.start, arguments)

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
        if self._least_length and self.get_seq_length() + tokens_to_remove < self._least_length:
            raise Unsupported(
                f"the cache cannot be cropped below {self._least_length} tokens, since its sliding "
                "layers had dropped earlier ones before from_local"
            )
        super().crop(tokens_to_remove)
        for layer in range(len(self.layers)) if tokens_to_remove <= -PAGE_TOKENS else ():
            if layer not in self._local and isinstance(
                self.layers[layer], cache_utils.DynamicLayer
            ):
                length = self.get_seq_length(layer)
                self._sequences.truncate(layer, self._padding.positions(length) or length)

    def _select(self, rows: torch.Tensor) -> None:
        self._end_step()
        self._sequences.select(rows)
        self._placement.select(rows)
        self._padding = self._padding.select(rows)
        if follower := self._prefix or self._transcript:
            follower.select(rows)

    def reorder_cache(self, beam_idx: Any) -> None:
        self._select(beam_idx)
        super().reorder_cache(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._select(indices)
        super().batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(host_range(len(self._sequences.ids)).repeat_interleave(repeats))
        super().batch_repeat_interleave(repeats)


class _Probe(SteppingCache):
    """Runs two tokens, to learn what each layer stores, and whether what a token sees depends on
    the call that it is in."""

    def attend(self, history: History, q: torch.Tensor, arguments: dict[str, Any]) -> Attended:
        mask, window = arguments.get("mask"), self._windows.get(history.layer)
        if not arguments.get("causal"):
            hidden = -torch.inf if mask is not None and mask.is_floating_point() else 0
            if mask is None or (mask[..., 0, -1] != hidden).any():
                raise NotReusable("the model's attention is not causal")
        elif window and not 0 <= arguments.get("window_left", -1) < window:
            raise NotReusable("the model's window applies only to tokens of earlier calls")
        return super().attend(history, q, arguments)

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
