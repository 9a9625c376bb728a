"""The token ids of a batch, as prefixes are matched and published by them."""

from __future__ import annotations

from typing import Any

import torch

from attnd.hf._errors import NotReusable, Unsupported
from attnd.hf._host import host_range
from attnd.hf._padding import leading_zeros

PADDING = -1  # in place of a token


def read_prompt(prefix: Any, attention_mask: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives its ids, and the same with PADDING. Both are [batch, columns], on the CPU."""
    expected = "prefix must be the token ids of one prompt, or of a left-padded batch"
    try:
        ids = torch.as_tensor(prefix, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise Unsupported(f"{expected}: {error}") from None
    if ids.is_floating_point() or ids.ndim not in (1, 2) or not len(ids):
        raise Unsupported(f"{expected}, but is {ids.dtype} {list(ids.shape)}")
    ids = torch.atleast_2d(ids).to(torch.long, copy=True)
    if attention_mask is None:
        return ids, ids
    mask = torch.atleast_2d(torch.as_tensor(attention_mask, device="cpu"))
    if mask.shape != ids.shape:
        raise ValueError(f"attention_mask is {list(mask.shape)}, but prefix is {list(ids.shape)}")
    real = host_range(ids.shape[1]) >= leading_zeros(mask)[:, None]
    if not (mask == real).all():
        raise NotReusable("its attention_mask hides more than left padding")
    return ids, ids.masked_fill(~real, PADDING)


def padding_of(tokens: torch.Tensor) -> torch.Tensor:
    return (tokens == PADDING).sum(1)


def unpadded(tokens: torch.Tensor) -> list[list[int]]:
    return [row[row != PADDING].tolist() for row in tokens]


def common_length(a: torch.Tensor, b: torch.Tensor) -> int:
    """The number of first columns in which two batches agree."""
    width = min(a.shape[1], b.shape[1]) if len(a) == len(b) else 0
    return int((a[:, :width] == b[:, :width]).all(0).cumprod(0).sum()) if width else 0
