"""The two shapes of call that every route has."""

from __future__ import annotations

import json
from typing import Any

from attnd import _tensors
from attnd._transport import Part, Transport
from attnd.results import Metrics, Result

_TENSORS = {"q", "k", "v", "mask", "block_mask", "q_lens", "kv_lens", "sinks", "alibi_slopes"}
_TENSORS |= {"seq_ids", "positions", "candidate", "scores", "probs"}


def is_causal_bias(mask: object) -> bool:
    """torch.nn.attention.bias.CausalBias is a tensor whose contents mean nothing."""
    return hasattr(mask, "variant")


def encode(arguments: dict[str, Any]) -> list[Part]:
    """Sorts keyword arguments into tensors and options. The server names any that it lacks."""
    if is_causal_bias(arguments.get("mask")):
        align = "bottom_right" if arguments["mask"].variant.name == "LOWER_RIGHT" else "top_left"
        arguments = arguments | {"mask": None, "causal": True, "align": align}
    tensors = {name: value for name, value in arguments.items() if name in _TENSORS}
    return _tensors.encode(
        tensors, {name: value for name, value in arguments.items() if name not in _TENSORS}
    )


def attend(transport: Transport, path: str, arguments: dict[str, Any]) -> Result[Any]:
    body = transport.request("POST", path, encode(arguments))
    tensors, metrics = _tensors.decode(body, arguments.get("q"))
    return Result(
        tensors.get("output"), Metrics.parse(metrics), tensors.get("lse"), tensors.get("block_mask")
    )


def call_json(transport: Transport, method: str, path: str, message: object = None) -> Any:
    body = [] if message is None else [_tensors.to_json(message).encode()]
    return json.loads(transport.request(method, path, body).tobytes())
