"""The two shapes of call that every route has."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

from attnd import _tensors
from attnd._transport import Part, Transport
from attnd.results import Metrics, Result

_TENSORS = {"q", "k", "v", "mask", "block_mask", "q_lens", "kv_lens", "sinks", "alibi_slopes"}
_TENSORS |= {"seq_ids", "positions", "candidate", "scores", "probs"}


def is_causal_bias(mask: object) -> bool:
    """torch.nn.attention.bias.CausalBias is a tensor whose contents mean nothing."""
    return hasattr(mask, "variant")


def _as_options(arguments: dict[str, Any], cached: bool) -> dict[str, Any]:
    """A CausalBias as options, which fit themselves to the tensors. So its sizes must be theirs."""
    bias, axis = arguments["mask"], -3 if arguments.get("layout") == "blhd" else -2
    lower_right = bias.variant.name == "LOWER_RIGHT"
    for name, size in ("q", bias.seq_len_q), ("k", None if cached else bias.seq_len_kv):
        shape = (1, *np.shape(arguments.get(name, ())))
        if lower_right and size and len(shape) > 2 and shape[axis] != size:
            raise ValueError(f"the CausalBias has {size} rows for {name}, which has {shape[axis]}")
    return {"mask": None, "causal": True, "align": "bottom_right" if lower_right else "top_left"}


def _is_tensor(name: str, value: object) -> bool:
    return name in _TENSORS or (
        isinstance(shape := getattr(value, "shape", None), tuple) and math.prod(shape) != 1
    )


def encode(arguments: dict[str, Any], cached: bool = False) -> list[Part]:
    """Sorts keyword arguments into tensors and options. The server names any that it lacks."""
    if is_causal_bias(arguments.get("mask")):
        arguments = arguments | _as_options(arguments, cached)
    tensors = {name: value for name, value in arguments.items() if _is_tensor(name, value)}
    return _tensors.encode(
        tensors, {name: value for name, value in arguments.items() if name not in tensors}
    )


def attend(transport: Transport, path: str, arguments: dict[str, Any]) -> Result[Any]:
    body = transport.request("POST", path, encode(arguments, path.startswith("/v1/caches/")))
    tensors, metrics = _tensors.decode(body, arguments.get("q"))
    return Result(
        tensors.get("output"), Metrics.parse(metrics), tensors.get("lse"), tensors.get("block_mask")
    )


def call_json(transport: Transport, method: str, path: str, message: object = None) -> Any:
    body = [] if message is None else [_tensors.to_json(message).encode()]
    return json.loads(transport.request(method, path, body).tobytes())
