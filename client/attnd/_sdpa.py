"""The shapes that PyTorch's scaled_dot_product_attention allows, in attnd's four axes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from attnd.client import Client


def refuse_training(dropout: float, *tensors: torch.Tensor | None) -> None:
    if dropout:
        raise NotImplementedError(f"dropout is {dropout}, but attnd has none: call model.eval()")
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        raise NotImplementedError("attnd computes no gradients: run it under torch.no_grad()")


def _flatten(tensor: torch.Tensor, batch: torch.Size) -> torch.Tensor:
    """Broadcasts the axes before the last three to `batch`, and joins them into one."""
    return tensor.expand(*batch, *tensor.shape[-3:]).reshape(batch.numel(), *tensor.shape[-3:])


def attend(
    client: Client,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    enable_gqa: bool,
    options: dict[str, Any],
) -> torch.Tensor:
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = (
            t if t.dtype == torch.float64 else t.to(dtype) for t in (query, key, value)
        )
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
    kv_heads = max(k.shape[-3], v.shape[-3])
    heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]
    if not enable_gqa and kv_heads not in (1, heads):
        raise ValueError(f"query has {heads} heads and key has {kv_heads}: set enable_gqa=True")
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    shape = (*batch, heads, q.shape[-2], v.shape[-1])[-rank:]
    if 0 in shape or k.shape[-2] == 0:
        return query.new_zeros(shape)

    q, k, v = (
        _flatten(t, batch).expand(-1, count, -1, -1)
        for t, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    )
    if mask is not None and len(batch) > 1 and mask.ndim > 3:
        mask = _flatten(mask, batch)
    return client.attention(q, k, v, mask=mask, **options).output.view(shape)
