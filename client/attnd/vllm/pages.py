"""One layer's attention over vLLM's pages, in place."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray

import attnd


@dataclass
class Step:
    """What the scheduler has put into one forward pass. The names are vLLM's."""

    num_actual_tokens: int
    query_start_loc: torch.Tensor  # [requests + 1]
    seq_lens: torch.Tensor  # [requests], with the new tokens
    block_table: torch.Tensor  # [requests, blocks]
    slot_mapping: torch.Tensor  # [tokens]: where each is stored, or -1 for nowhere
    block_size: int
    causal: bool = True

    @cached_property
    def places(self) -> tuple[Any, NDArray[Any], NDArray[Any]]:
        """The tokens that are stored, and the page and row of each. All layers share them."""
        slots = self.slot_mapping.numpy()[: self.num_actual_tokens]
        tokens: Any = slice(len(slots)) if (slots >= 0).all() else (slots >= 0).nonzero()[0]
        return tokens, slots[tokens] // self.block_size, slots[tokens] % self.block_size

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """As NumPy arrays, which an Engine reads a little faster."""
        return {
            "cu_seqlens_q": self.query_start_loc.numpy(),
            "kv_lens": self.seq_lens.numpy(),
            "block_table": self.block_table.numpy(),
            "causal": self.causal,
        }


class Layer:
    """`window` counts the current token, as in vLLM. Other keywords are attnd's."""

    def __init__(self, engine: attnd.Client, window: int | None = None, **options: Any) -> None:
        reach = (window or 0) - 1
        self._engine = engine
        self._options = {name: value for name, value in options.items() if value is not None}
        self._options = {"verify": "none", **self._options, "align": "bottom_right"}
        self._options |= {"window_left": reach, "window_right": reach} if reach >= 0 else {}
        self._pages: torch.Tensor | None = None

    def _split(self, pages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """vLLM gives each head of a page [block, 2 D] elements. All its keys come first there, and
        then its values, so that each is one run of memory."""
        if pages is not self._pages:
            count, heads, rows, _ = pages.shape
            self._pages, self._halves = pages, pages.view(count, heads, 2, rows, -1).unbind(2)
            self._bits = [*map(_bits, self._halves)]
        return self._halves[0], self._halves[1]

    def write(self, k: torch.Tensor, v: torch.Tensor, pages: torch.Tensor, step: Step) -> None:
        """k and v are [tokens, heads, D]."""
        tokens, numbers, rows = step.places
        self._split(pages)
        for pool, new in zip(self._bits, (k, v), strict=True):
            pool[numbers, :, rows] = _bits(new)[tokens]

    def attend(self, q: torch.Tensor, pages: torch.Tensor, step: Step, out: torch.Tensor) -> None:
        q, out = _unpadded(step, q, out)
        k, v = self._split(pages)
        self._engine.attention(q, k, v, out=out, **step.arguments, **self._options)

    def encode(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, step: Step, out: torch.Tensor
    ) -> None:
        """An encoder's tokens see each other, and nothing is stored."""
        q, k, v, out = _unpadded(step, q, k, v, out)
        offsets = {"cu_seqlens_q": step.query_start_loc, "cu_seqlens_k": step.query_start_loc}
        self._engine.attention(q, k, v, out=out, causal=step.causal, **offsets, **self._options)


def _bits(tensor: torch.Tensor) -> NDArray[Any]:
    """NumPy scatters a few rows in a fifth of PyTorch's time."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _unpadded(step: Step, *tensors: torch.Tensor) -> list[torch.Tensor]:
    count = step.num_actual_tokens
    return [each if each.shape[0] == count else each[:count] for each in tensors]
