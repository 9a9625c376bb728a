"""Attention on the model's own device, in attnd's terms: its options, and tensors in `blhd`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import attnd
from attnd.hf._errors import Unsupported

_OBEYED = {"align", "causal", "layout", "mask", "return_lse", "scale", "sinks", "softcap"}
_OBEYED |= {"window_left", "window_right"}
# These say how exact attnd may be, or how it reports, and not what attention is.
_FOR_ATTND = {"block_size", "max_rel_l2", "min_pcc", "precision", "softmax", "timeout_ms", "verify"}
_FOR_ATTND |= {"sparse", "sparse_min_weight", "sparse_stride", "sparse_threshold"}
_MOST_SCORES = 1 << 24  # at a time, so that a long prompt needs no L by L matrix


@dataclass
class LocalResult:
    output: torch.Tensor
    lse: torch.Tensor | None = None
    metrics: None = None


Attended = LocalResult | attnd.Result[Any]


def attend_locally(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, arguments: dict[str, Any]
) -> LocalResult:
    """The last query stands at the last key. With `return_lse`, the output is in f32."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in given.keys() - _OBEYED - _FOR_ATTND:
        raise Unsupported(
            f"attention on the model's device cannot obey attnd's option {name!r}: leave it out, "
            "or leave out prefill and local_tokens"
        )
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    fused = not (given.get("softcap") or given.get("return_lse") or "sinks" in given)
    windowed = max(given.get("window_left", -1), given.get("window_right", -1)) >= 0
    sdpa = partial(scaled_dot_product_attention, scale=given.get("scale"), enable_gqa=True)
    if fused and not windowed and "mask" not in given and q.shape[2] == k.shape[2]:
        output = sdpa(q, k, v, is_causal=given.get("causal", False))
        return LocalResult(output.transpose(1, 2).contiguous())

    queries, keys = q.shape[2], k.shape[2]
    step = max(_MOST_SCORES // (q.shape[0] * q.shape[1] * keys), 1)
    outputs, lses = [], []
    for first in range(0, queries, step):
        rows = slice(first, min(first + step, queries))
        columns, bias = _bias(rows, keys - queries, keys, given, q.device)
        parts = q[:, :, rows], k[:, :, columns], v[:, :, columns]
        if fused:
            output = sdpa(*parts, attn_mask=bias.to(q.dtype))
        else:
            output, lse = _softmax(*parts, bias, given)
            lses.append(lse)
        outputs.append((output if given.get("return_lse") else output.to(q.dtype)).transpose(1, 2))
    return LocalResult(torch.cat(outputs, 1), torch.cat(lses, 2) if lses else None)


def _bias(
    rows: slice, shift: int, keys: int, given: dict[str, Any], device: torch.device
) -> tuple[slice, torch.Tensor]:
    """The keys that any of these rows may see, and what is added to their scores."""
    left, right = given.get("window_left", -1), given.get("window_right", -1)
    left = keys if left < 0 else left
    right = 0 if given.get("causal") else keys if right < 0 else right
    columns = slice(max(rows.start + shift - left, 0), min(rows.stop + shift + right, keys))
    positions = torch.arange(rows.start, rows.stop, device=device)[:, None] + shift
    ahead = torch.arange(columns.start, columns.stop, device=device) - positions
    hidden, bias = (ahead < -left) | (ahead > right), torch.zeros((), device=device)
    if (mask := given.get("mask")) is not None:
        mask = mask.to(device).expand(*mask.shape[:-2], keys - shift, keys)[..., rows, columns]
        hidden, bias = (
            (hidden, mask.float()) if mask.is_floating_point() else (hidden | ~mask, bias)
        )
    return columns, torch.where(hidden, -torch.inf, bias)


def _softmax(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor, given: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    batch, heads, rows, width = q.shape
    grouped = q.float().reshape(batch, k.shape[1], -1, width) * given.get("scale", width**-0.5)
    scores = (grouped @ k.float().mT).view(batch, heads, rows, -1)
    if cap := given.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    scores = (scores + bias).masked_fill_(bias.isneginf(), -torch.inf)
    lse = scores.logsumexp(-1)
    if (sinks := given.get("sinks")) is not None:
        lse = torch.logaddexp(lse, sinks.to(lse)[:, None])
    weights = scores.sub_(lse.nan_to_num(nan=torch.nan, neginf=0)[..., None]).exp_()
    output = weights.view(batch, k.shape[1], -1, k.shape[2]) @ v.float()
    return output.view(batch, heads, rows, -1), lse
