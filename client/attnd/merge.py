"""Joins attention over parts of a context into attention over all of it."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from attnd._tensors import torch_of
from attnd.results import Result, Tensor


def merge_states(
    parts: Iterable[Result[Tensor] | tuple[Tensor, Tensor]], layout: str = "bhld"
) -> tuple[Tensor, Tensor]:
    """Takes results made with `return_lse=True`, or (output, lse) pairs, and returns such a pair.

    The parts must share their queries and have no key in common. Give `sinks` to one part only.
    """
    states: list[tuple[Any, Any]] = [
        (p.output, p.lse) if isinstance(p, Result) else p for p in parts
    ]
    if not states or any(lse is None for _, lse in states):
        raise ValueError("merge_states needs at least one part, and each needs return_lse=True")
    if layout not in ("bhld", "blhd"):
        raise ValueError(f"layout is {layout!r}, but must be bhld or blhd")
    first = states[0][0]
    torch = torch_of(first)
    library = torch or np
    with np.errstate(invalid="ignore"):
        total = reduce(library.logaddexp, (lse for _, lse in states))
    shift = library.where(
        library.isneginf(total), library.zeros_like(total), total
    )  # no key at all
    weights = [library.exp(lse - shift) for _, lse in states]
    weight_sum = sum(weights) + library.isneginf(total)  # 1, but for the rounding of a large lse
    output: Any = 0
    for (part, _), weight in zip(states, weights, strict=True):
        share = weight / weight_sum
        share = share.swapaxes(-1, -2) if layout == "blhd" else share
        output = output + part * share.reshape(*part.shape[:-1], 1)
    return (output.to(first.dtype) if torch else output.astype(first.dtype)), total
