"""Prefix reuse for a RemoteCache: one lasting cache for each model, and what is published in it."""

from __future__ import annotations

import hashlib
import json
import weakref
from collections.abc import Callable
from typing import Any

import torch

import attnd
from attnd._tensors import dtype_name
from attnd.hf._errors import Unsupported
from attnd.hf._sequences import Shape

_COLUMNS = 509  # a prime, so that no layer's rows line up with these
_NAMES_NOT_BEHAVIOUR = {"_name_or_path", "transformers_version"}


def _sums(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The sums of its bits along rows and along columns, which take a tenth of a hash's time."""
    raw = tensor.detach().contiguous().view(-1).view(torch.uint8)
    raw = raw.clone() if raw.storage_offset() % 8 else raw
    whole = len(raw) - len(raw) % (8 * _COLUMNS)
    words = raw[:whole].view(torch.int64).view(-1, _COLUMNS)
    return [words.sum(0), words.sum(1), raw[whole:]]


def fingerprint(model: Any) -> str:
    """Changes with the configuration, with any weight, and with the adapters that are active."""
    config = model.config.to_dict()
    facts = [{key: config[key] for key in config.keys() - _NAMES_NOT_BEHAVIOUR}]
    facts += [
        {
            name: getattr(module, name, None)
            for name in ("_active_adapter", "_disable_adapters", "scaling")
        }
        for module in model.modules()
        if hasattr(module, "_active_adapter")
    ]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode())
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, torch.Tensor):
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            for part in _sums(tensor):
                digest.update(part.cpu().numpy().tobytes())
    return f"{type(model).__name__} {digest.hexdigest()}"


def cache_name(fields: dict[str, Any]) -> str:
    fixed = [fields["model"], dtype_name(fields["dtype"]), fields["sketch"]]
    return f"hf-{hashlib.sha256(json.dumps(fixed).encode()).hexdigest()[:32]}"


def open_cache(
    client: attnd.Client, name: str, fields: dict[str, Any], probe: Callable[[], list[Shape]]
) -> list[Shape]:
    """Makes or joins the cache. Only the first process must run the model to learn its shapes."""
    try:
        info = client.cache(name).info()
        sizes = [
            each if isinstance(each, list) else [each] * info.layers
            for each in (info.kv_heads, info.head_dim, info.value_dim)
        ]
        shapes = [Shape(h, d, v, None, info.value_from_key) for h, d, v in zip(*sizes, strict=True)]
    except attnd.NotFound:
        shapes = probe()
    lists: dict[str, Any] = {
        key: [getattr(shape, key) for shape in shapes] for key in Shape._fields[:3]
    }
    client.create_cache(
        name, layers=len(shapes), value_from_key=shapes[0].value_from_key, **lists | fields
    )
    return shapes


def tokens_of(prompt: Any) -> list[int]:
    ids = torch.as_tensor(prompt)
    if ids.is_floating_point() or ids.ndim == 0 or ids.numel() != ids.shape[-1]:
        raise Unsupported(
            f"prefix must be the token ids of one prompt, but is {ids.dtype} {list(ids.shape)}"
        )
    return ids.flatten().tolist()


class Publisher:
    """Watches the model's calls, and publishes the prompt once a cache holds it.

    It publishes only what it has seen go in as plain tokens. So padding, images or another prompt
    cannot spoil what others will match.
    """

    def __init__(
        self, model: Any, cache: Any, tokens: list[int], matched: int, publish: Callable[[], None]
    ) -> None:
        self._cache, self._tokens, self._seen, self._publish = (
            weakref.ref(cache),
            tokens,
            matched,
            publish,
        )
        self._hook = model.register_forward_hook(self._after, with_kwargs=True)
        weakref.finalize(cache, self._hook.remove)

    def stop(self) -> None:
        self._hook.remove()

    def _is_plain(self, ids: torch.Tensor, given: dict[str, Any]) -> bool:
        end = self._seen + ids.shape[-1]
        expected = {
            "attention_mask": torch.ones(end),
            "position_ids": torch.arange(self._seen, end),
        }
        expected["cache_position"] = expected["position_ids"]
        return (
            ids[0].tolist()[: len(self._tokens) - self._seen] == self._tokens[self._seen : end]
            and all(
                name in expected
                and value.ndim <= 2
                and value.shape[-1] == len(expected[name])
                and bool((value.cpu() == expected[name]).all())
                for name, value in given.items()
                if isinstance(value, torch.Tensor)
                and name not in ("input_ids", "labels", "logits_to_keep")
            )
            and not isinstance(given.get("attention_mask"), dict)
        )

    def _after(self, model: Any, args: tuple[Any, ...], given: dict[str, Any], output: Any) -> None:
        cache = self._cache()
        if cache is None or not any(value is cache for value in given.values()):
            return
        ids = args[0] if len(args) == 1 else None if args else given.get("input_ids")
        if (
            ids is None
            or cache.get_seq_length() != self._seen + ids.shape[-1]
            or not self._is_plain(ids, given)
        ):
            self.stop()
            return
        self._seen += ids.shape[-1]
        if self._seen >= len(self._tokens):
            self.stop()
            self._publish()
