"""The shapes that PyTorch's scaled_dot_product_attention allows, in attnd's four axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from attnd._calls import is_causal_bias


def refuse_training(dropout: float, *tensors: torch.Tensor | None) -> None:
    if dropout:
        raise NotImplementedError(f"dropout is {dropout}, but attnd has none: call model.eval()")
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        raise NotImplementedError("attnd computes no gradients: run it under torch.no_grad()")


def _flatten(tensor: torch.Tensor, batch: torch.Size) -> torch.Tensor:
    """Broadcasts the axes before the last three to `batch`, and joins them into one."""
    return tensor.expand(*batch, *tensor.shape[-3:]).reshape(batch.numel(), *tensor.shape[-3:])


def autocast(*tensors: Any) -> list[Any]:
    """The tensors as autocast hands them to PyTorch's kernel."""
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return list(tensors)
    return [
        t.to(torch.get_autocast_dtype(device))
        if t is not None and not is_causal_bias(t) and t.is_floating_point() and t.itemsize < 8
        else t
        for t in tensors
    ]


def _repeat_heads(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    if tensor.shape[1] in (1, heads):
        return tensor.expand(-1, heads, -1, -1)
    return tensor.repeat_interleave(heads // tensor.shape[1], 1)


def _is_plain(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, grouped: bool
) -> bool:
    """Whether attnd takes the tensors as they are. A decode step has no time for more."""
    if q.is_nested or k.is_nested or v.is_nested or not q.dtype == k.dtype == v.dtype:
        return False
    queries, keys, values = q.shape, k.shape, v.shape
    return (
        len(queries) == len(keys) == len(values) == 4
        and queries[0] == keys[0] == values[0]
        and keys[1] == values[1]
        and (queries[1] == keys[1] or (grouped and queries[1] > 1))
        and 0 not in (*queries, *keys, *values)
        and (mask is None or (type(mask) is torch.Tensor and mask.dtype in (torch.bool, q.dtype)))
        and not (mask is not None and mask.requires_grad)
        and not (q.requires_grad or k.requires_grad or v.requires_grad)
        and q.is_cpu
        and not torch.is_autocast_enabled("cpu")
    )


def _unchanged(output: torch.Tensor) -> torch.Tensor:
    return output


def translate(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> tuple[dict[str, Any] | None, Callable[[Any], torch.Tensor]]:
    """The arguments of `Client.attention`, and what turns its output into PyTorch's result.

    There are no arguments if there is nothing to compute.
    """
    options = {"causal": is_causal, "scale": scale, "align": "top_left", "verify": "none"}
    if not dropout_p and _is_plain(query, key, value, mask, enable_gqa):
        return {"q": query, "k": key, "v": value, "mask": mask, **options}, _unchanged
    if any(
        t is not None and not is_causal_bias(t) and t.is_nested for t in (query, key, value, mask)
    ):
        raise ValueError("attnd takes no nested tensors: pad them, and pass q_lens and kv_lens")
    refuse_training(dropout_p, query, key, value, mask)
    query, key, value = autocast(query, key, value)
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError(
            f"query, key and value must share a dtype, "
            f"but have {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ValueError("query, key and value must have at least two axes")
    if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(f"attn_mask has dtype {mask.dtype}, but must be bool or floating point")
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (t[(None,) * (4 - t.ndim)] for t in (query, key, value))
    kv_heads = math.lcm(k.shape[-3], v.shape[-3])
    heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]
    for name, count in ("key", k.shape[-3]), ("value", v.shape[-3]):
        if not enable_gqa and count not in (1, heads):
            raise ValueError(f"query has {heads} heads and {name} has {count}: set enable_gqa=True")
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    shape = (*batch, heads, q.shape[-2], v.shape[-1])[-rank:]
    zeros = query.new_zeros(()).expand(shape)
    if 0 in shape or k.shape[-2] == 0:
        return None, lambda _: zeros.contiguous()

    q, k, v = (
        _repeat_heads(_flatten(t, batch), count)
        for t, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    )
    if mask is not None and len(batch) > 1 and mask.ndim > 3:
        mask = _flatten(mask, batch)
    return {"q": q, "k": k, "v": v, "mask": mask, **options}, lambda output: output.view_as(zeros)
