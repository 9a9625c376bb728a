"""Left padding, which a RemoteCache neither sends nor stores.

The model counts the columns of its batch. attnd holds only each row's own tokens, so a column's
position there is less by the row's padding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

import attnd
from attnd.hf._errors import Unsupported
from attnd.hf._host import host_range, host_tensor

# Takes each row's position and the call's arguments.
Send = Callable[[list[int], dict[str, Any]], attnd.Result[Any]]


def leading_zeros(mask: torch.Tensor) -> torch.Tensor:
    """Of each row of an attention mask, on the CPU."""
    return (mask == 0).cumprod(1).sum(1).cpu()


class Padding:
    def __init__(self, columns: Iterable[int] = ()) -> None:
        self.columns = list(columns)  # for each row, or empty if none has any
        if not any(self.columns):
            self.columns = []
        self._last_mask: tuple[Any, ...] = (), None, None  # the layers of a step share it

    def __bool__(self) -> bool:
        return bool(self.columns)

    def for_call(self, start: int, mask: torch.Tensor | None) -> Padding:
        """A row that holds no token before column `start` takes its padding from the mask."""
        held = [min(each, start) for each in self.columns] if start else []
        if mask is None or (start and start not in held):
            return Padding(held)
        given = leading_zeros(mask).tolist()
        if not start or len(given) != len(held):
            return Padding(held or given)
        pairs = zip(held, given, strict=True)
        return Padding(max(old, new) if old == start else old for old, new in pairs)

    def select(self, rows: torch.Tensor) -> Padding:
        return Padding(host_tensor(self.columns)[rows.cpu()].tolist() if self else ())

    def positions(self, column: int) -> list[int]:
        return [max(column - each, 0) for each in self.columns]

    def call(self, send: Send, end: int, arguments: dict[str, Any]) -> attnd.Result[Any]:
        """Makes a call in `blhd` on the columns up to `end`. A padded query's output is zero."""
        q = arguments.get("q")
        rows, count = (arguments["k"] if q is None else q).shape[:2]
        if rows != len(self.columns):
            raise ValueError(f"the call has {rows} rows, but the cache has {len(self.columns)}")
        start = end - count
        if q is not None:
            arguments = arguments | {"mask": self._mask(start, end, arguments)}
        if start >= max(self.columns):
            return send(self.positions(start), arguments)

        real = host_range(start, end) >= host_tensor(self.columns)[:, None]
        tensors = {name: arguments[name] for name in "qkv" if arguments.get(name) is not None}
        if real.any():
            packed: dict[str, Any] = {name: each[real] for name, each in tensors.items()}
            packed["cu_seqlens_q"] = [0, *real.sum(1).cumsum(0).tolist()]
        else:  # a tensor cannot be empty
            packed = {name: torch.zeros_like(each[:, :1]) for name, each in tensors.items()}
            packed |= {"mask": None} | ({"kv_lens": [0] * rows} if "k" in tensors else {})
        result = send(self.positions(start), arguments | packed)
        if q is not None:
            output, lse = result.output, result.lse
            result.output = output.new_zeros(rows, count, *output.shape[-2:])
            if lse is not None:
                result.lse = lse.new_full((rows, q.shape[2], count), -torch.inf)
            if real.any():
                result.output[real] = output
                if lse is not None and result.lse is not None:
                    result.lse.mT[real] = lse.T
        return result

    def _mask(self, start: int, end: int, arguments: dict[str, Any]) -> torch.Tensor | None:
        if arguments.get("block_mask") is not None:
            raise Unsupported("a block_mask counts columns, so it cannot serve a left-padded batch")
        mask, window = arguments.get("mask"), arguments.get("window_left", -1)
        first = max(start - window, 0) if window >= 0 else 0  # that any query may see
        if mask is None and first >= max(self.columns):
            return None
        if self._last_mask[0] != (start, end, first) or self._last_mask[1] is not mask:
            whole = host_tensor([True]) if mask is None else mask.cpu()
            self._last_mask = (start, end, first), mask, self._shifted(whole, first, start, end)
        shifted: torch.Tensor | None = self._last_mask[2]
        return shifted

    def _shifted(self, mask: torch.Tensor, first: int, start: int, end: int) -> torch.Tensor | None:
        """Moves each row's mask to its own tokens. None if it hides nothing but the padding."""
        padding = host_tensor(self.columns)[:, None, None, None]
        mask = mask[(None,) * (4 - mask.ndim)].expand(len(padding), -1, -1, end)
        if mask.shape[2] > 1:
            queries = host_range(end - start)[:, None] + (padding - start).clamp(min=0)
            queries = queries[:, :, : max(end - max(start, min(self.columns)), 1)]
            mask = mask.take_along_dim(queries.clamp(max=end - start - 1), 2)
        shown = mask > torch.finfo(mask.dtype).min / 2 if mask.is_floating_point() else mask != 0
        if (shown[..., first:] & (host_range(first, end) < padding) & (padding < end)).any():
            raise Unsupported(
                "this call attends to left padding, which attnd has not stored: give every call "
                "the attention_mask of all tokens so far"
            )
        keys = host_range(max(end - min(self.columns), 1)) + padding
        mask = mask.take_along_dim(keys.clamp(max=end - 1), 3)
        return None if mask.dtype == torch.bool and (mask | (padding >= end)).all() else mask
