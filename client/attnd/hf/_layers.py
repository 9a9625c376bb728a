"""transformers' cache layers: which a RemoteCache uses, and how to copy between them."""

from __future__ import annotations

import copy
from typing import Any

import torch
from transformers import cache_utils

from attnd.hf._errors import Unsupported
from attnd.hf._placeholder import Placeholder

_KEYS_AND_WINDOW = {"keys", "values", "is_initialized", "cumulative_length", "sliding_window"}
_KEYS_AND_WINDOW |= {"_sliding_window_tensor"}


def unwindowed(layer: Any) -> Any:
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


def checkpoint(layer: Any) -> dict[str, Any]:
    """Its attributes, as they can be put back after a step."""
    if keeps_only_keys(layer):
        return dict(vars(layer))
    in_place = isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin)
    return dict(_snapshot(vars(layer), clone=in_place))


def has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.numel() > 0


def keeps_only_keys(layer: Any) -> bool:
    return type(layer) in (cache_utils.DynamicLayer, cache_utils.DummyLayer)


def check_same_kinds(given: Any, layers: list[Any]) -> None:
    """`layers` are a RemoteCache's own."""
    kinds = [type(unwindowed(layer)) for layer in getattr(given, "layers", ())]
    own = [type(layer) for layer in layers]
    unused = own[len(kinds) :]  # a cache that was made without a config has no such layers
    if not kinds or kinds != own[: len(kinds)] or {*unused} - {cache_utils.DummyLayer}:
        raise Unsupported(
            f"from_local takes a filled DynamicCache of this model, which this "
            f"{type(given).__name__} of {len(kinds)} layers is not"
        )


def copy_other_state(source: Any, target: Any) -> None:
    """All but the keys, the values and the window, such as a recurrent state."""
    state = {name: value for name, value in vars(source).items() if name not in _KEYS_AND_WINDOW}
    vars(target).update(_snapshot(state, clone=True))


def whole_history(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """With zeros for the tokens that a sliding layer has dropped."""
    dropped = (0, 0, int(layer.get_seq_length()) - layer.keys.shape[2], 0)
    keys, values = (
        torch.nn.functional.pad(each, dropped) if dropped[2] else each
        for each in (layer.keys, layer.values)
    )
    return keys, values
