"""Causality, windows and padding as attnd's options, in place of an L by L mask."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from transformers import masking_utils

from attnd.hf._deferred import Deferred, description_of, value_of


@dataclass
class Visibility:
    options: dict[str, Any]
    mask: torch.Tensor | None  # for padding alone, it has one row
    keys: int  # a static cache has unwritten slots after these
    fully_masked: torch.Tensor | None = None  # [batch, queries]: those that padding leaves no key


def _same(a: Any, b: Any) -> bool:
    """Whether two of transformers' mask functions, which are closures, were made alike."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if hasattr(a, "__code__") and hasattr(b, "__code__"):
        cells = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b))
        return a.__code__ is b.__code__ and _same(*cells)
    return type(a) is type(b) is int and a == b


def _options_for(function: Any, window: int | None) -> dict[str, Any] | None:
    known: list[tuple[Any, dict[str, Any]]] = [
        (masking_utils.causal_mask_function, {"causal": True}),
        (masking_utils.bidirectional_mask_function, {}),
    ]
    if window and window > 0:
        behind = masking_utils.sliding_window_causal_mask_function(window)
        around = masking_utils.sliding_window_bidirectional_mask_function(window)
        known += [
            (behind, {"causal": True, "window_left": window - 1}),
            (around, {"window_left": window, "window_right": window}),
        ]
    return next((options for each, options in known if _same(function, each)), None)


def _fully_masked_queries(
    padding: torch.Tensor | None, queries: int, options: dict[str, Any]
) -> torch.Tensor | None:
    if padding is None:
        return None
    keys = padding.shape[-1]
    before = torch.nn.functional.pad(padding[:, 0, 0].cumsum(-1), (1, 0))
    positions = torch.arange(keys - queries, keys, device=padding.device)
    left = options.get("window_left", keys + queries)
    right = 0 if "causal" in options else options.get("window_right", keys + queries)
    first, end = ((positions + reach).clamp(0, keys) for reach in (-left, right + 1))
    fully_masked = before[:, first] == before[:, end]
    return fully_masked if fully_masked.any() else None


@torch.compiler.disable
def make_mask(batch_size: int, q_length: int, kv_length: int, **given: Any) -> torch.Tensor | None:
    """Eager attention's mask, deferred where options can say the same."""

    def eager() -> Any:
        arguments: dict[str, Any] = given | {"allow_is_bidirectional_skip": False}
        return masking_utils.eager_mask(batch_size, q_length, kv_length, **arguments)

    function = given.get("mask_function", masking_utils.causal_mask_function)
    options = _options_for(function, given.get("local_size"))
    first = int(given.get("kv_offset", 0))
    # Up to the last query's own key, so that the two can be aligned.
    keys = int(given.get("q_offset", 0)) + q_length - first if options else kv_length
    if options is None or not (keys == kv_length or ("causal" in options and 0 < keys < kv_length)):
        return value_of(eager())
    if isinstance(given.get("q_offset"), torch.Tensor):  # a static cache's, which changes in place
        given["q_offset"] = int(given["q_offset"])
    padding = masking_utils.prepare_padding_mask(given.get("attention_mask"), kv_length, first)
    if padding is not None:
        if padding.ndim != 2:
            return value_of(eager())
        padding = padding[:, None, None, first : first + keys].bool()
        padding = None if padding.all() else padding
    return Deferred(
        (batch_size, 1, q_length, kv_length),
        given.get("dtype", torch.float32),
        given.get("device", "cpu"),
        Visibility(options, padding, keys, _fully_masked_queries(padding, q_length, options)),
        eager,
    )


def _with_infinities(mask: torch.Tensor) -> torch.Tensor:
    """transformers hides with the dtype's lowest number. With -inf, attnd skips those keys.

    A row that hides everything stays as it is, since eager attention then weighs all keys alike.
    """
    if not mask.is_floating_point():
        return mask
    hidden = mask <= torch.finfo(mask.dtype).min / 2
    return mask.masked_fill(hidden & ~hidden.all(-1, keepdim=True), -torch.inf)


def visibility_of(mask: torch.Tensor | None, keys: int) -> Visibility:
    """Reads any mask that a model hands to attention over this many keys."""
    if mask is None:
        return Visibility({}, None, keys)
    if isinstance(described := description_of(mask), Visibility) and mask.shape[-1] == keys:
        return described
    return Visibility({}, _with_infinities(value_of(mask)), keys)
