"""The handle of a detached RemoteCache. Users store these, so a change needs a new version."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attnd.hf._errors import Unsupported
from attnd.hf._identity import weights_checksum

_FORMAT, _VERSION = "attnd-remote-cache", 2
_FIELDS = {1: ["weights", "bounded", "lengths", "least_length", "sequences"]}  # by version
_FIELDS[2] = [*_FIELDS[1], "padding"]


def make_handle(model: Any, **fields: Any) -> dict[str, Any]:
    for module in model.modules():
        if (offsets := getattr(module, "rope_deltas", None)) is not None and offsets.any():
            raise Unsupported(
                "after an image, this model keeps an offset of its positions outside the cache, "
                "so the cache cannot go on elsewhere"
            )
    return {"format": _FORMAT, "version": _VERSION, "weights": weights_checksum(model), **fields}


def check_handle(model: Any, handle: Any) -> None:
    if not isinstance(handle, Mapping) or handle.get("format") != _FORMAT:
        hint = ": read it with json.loads" if isinstance(handle, str | bytes) else ""
        raise ValueError(f"this {type(handle).__name__} is no handle of RemoteCache.detach{hint}")
    if handle.get("version") not in list(_FIELDS):
        raise ValueError(
            f"the handle has version {handle.get('version')!r}, but attnd reads 1 to {_VERSION}"
        )
    if missing := [name for name in _FIELDS[handle["version"]] if name not in handle]:
        raise ValueError(f"the handle lacks {missing[0]!r}")
    if handle["weights"] != weights_checksum(model):
        raise Unsupported(
            "the handle's keys were computed with other weights, or in another dtype: load the "
            "same model, or run the conversation's tokens again"
        )
