"""Keyword arguments as a call's tensors and options."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

from attnd import _tensors
from attnd._link import Link, Operation, Part
from attnd.errors import InvalidRequest

_TENSORS = {"q", "k", "v", "mask", "block_mask", "q_lens", "kv_lens", "sinks", "alibi_slopes"}
_TENSORS |= {"seq_ids", "positions", "candidate", "scores", "probs"}
_TENSORS |= {"cu_seqlens_q", "cu_seqlens_k", "block_table"}
_TENSORS |= {"lse", "q_scale", "k_scale", "v_scale"}
_SIMPLE = (int, float, str)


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


def _is_tensor(value: object) -> bool:
    return isinstance(shape := getattr(value, "shape", None), tuple) and math.prod(shape) != 1


def split(arguments: dict[str, Any], cached: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sorts keyword arguments into tensors and options. attnd names any that it lacks."""
    if is_causal_bias(arguments.get("mask")):
        arguments = arguments | _as_options(arguments, cached)
    tensors: dict[str, Any] = {}
    options: dict[str, Any] = {}
    for name, value in arguments.items():
        if name in _TENSORS:
            if value is not None:
                tensors[name] = value
        elif isinstance(value, float) and not math.isfinite(value):
            options[name] = json.dumps(value)  # JSON has no such number
        elif value is None or isinstance(value, _SIMPLE):
            options[name] = value
        elif _is_tensor(value):
            tensors[name] = value
        else:
            options[name] = _tensors.plain(value)
    return tensors, options


def encode(arguments: dict[str, Any], cached: bool = False) -> list[Part]:
    return _tensors.encode(*split(arguments, cached))


def copy_out(output: Any, out: Any) -> Any:
    found, given = (f"{_tensors.dtype_name(t.dtype)} {[*t.shape]}" for t in (output, out))
    if found != given:
        message = f"out is {given}, but the output is {found}"
        raise InvalidRequest(message, 400, "invalid_request", "out")
    out[...] = output
    return out


def call_json(link: Link, operation: Operation, message: object = None) -> Any:
    body = [] if message is None else [_tensors.to_json(message).encode()]
    return json.loads(bytes(link.call(operation, body)) or "{}")
