"""One layer's attention over vLLM's pages, in place. python/pages.c does the work."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

import attnd
from attnd.engine import prepare


@dataclass
class Step:
    """What the scheduler has put into one forward pass. The names are vLLM's."""

    num_actual_tokens: int
    query_start_loc: torch.Tensor  # [requests + 1]
    seq_lens: torch.Tensor  # [requests], with the new tokens
    block_table: torch.Tensor  # [requests, blocks]
    slot_mapping: torch.Tensor  # [tokens]: where each is stored, or -1 for nowhere
    causal: bool = True

    @cached_property
    def slots(self) -> torch.Tensor:
        return self.slot_mapping[: self.num_actual_tokens].long()

    @cached_property
    def prepared(self) -> object:
        return prepare(
            cu_seqlens_q=self.query_start_loc,
            kv_lens=self.seq_lens,
            block_table=self.block_table,
            causal=self.causal,
        )

    def part(self, first: int, end: int) -> Step:
        """Requests `first` to `end` - 1."""
        starts = self.query_start_loc[first : end + 1]
        slots = self.slot_mapping[int(starts[0]) : int(starts[-1])]
        lengths, table = self.seq_lens[first:end], self.block_table[first:end]
        return Step(len(slots), starts - starts[0], lengths, table, slots, self.causal)


class Layer:
    """`window` counts the current token, as in vLLM. `fp8` is what pages of bytes hold. Other
    keywords are attnd's."""

    def __init__(
        self,
        engine: attnd.Engine,
        scale: float,
        window: int | None = None,
        fp8: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        reach = (window or 0) - 1
        self._engine, self._fp8 = engine, fp8
        self._attend_pages = engine._link.native.attend_pages
        self._options = {name: value for name, value in options.items() if value is not None}
        self._options = {"verify": "none", **self._options, "scale": scale, "align": "bottom_right"}
        self._options |= {"window_left": reach, "window_right": reach} if reach >= 0 else {}
        self._sinks = options.get("sinks")
        self._pages: torch.Tensor | None = None
        self._sinks_address = 0

    def _split(self, pages: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """vLLM gives each head of a page [block, 2 D] elements. All its keys come first there, and
        then its values, so that each is one run of memory."""
        count, heads, rows, _ = pages.shape
        return pages.view(count, heads, 2, rows, -1).unbind(2)

    def _on(self, pages: torch.Tensor) -> object:
        """The prepared layer. Loading weights may give the sinks other memory."""
        address = 0 if self._sinks is None else self._sinks.data_ptr()
        if pages is not self._pages or address != self._sinks_address:
            k, v = self._split(pages.view(self._fp8) if self._fp8 else pages)
            self._prepared = prepare(k=k, v=v, **self._options)
            self._pages, self._sinks_address = pages, address
        return self._prepared

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        pages: torch.Tensor,
        step: Step,
        out: torch.Tensor,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
    ) -> None:
        """First stores k and v, if given, divided by their scales. All are [tokens, heads, D]."""
        slots = None if k is None else step.slots
        self._attend_pages(self._on(pages), step.prepared, q, out, slots, k, v, k_scale, v_scale)

    def write(
        self,
        k: torch.Tensor,
        v: torch.Tensor | None,
        pages: torch.Tensor,
        slots: torch.Tensor,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
    ) -> None:
        self._attend_pages(self._on(pages), None, None, None, slots, k, v, k_scale, v_scale)

    def encode(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, step: Step, out: torch.Tensor
    ) -> None:
        """The step's tokens see only each other, and nothing is stored."""
        q, k, v, out = (each[: step.num_actual_tokens] for each in (q, k, v, out))
        offsets = {"cu_seqlens_q": step.query_start_loc, "cu_seqlens_k": step.query_start_loc}
        self._engine.attention(q, k, v, out=out, causal=step.causal, **offsets, **self._options)


class LatentLayer(Layer):
    """Its pages are [pages, block, D], for one head. A value is its key's first `rank` channels."""

    def __init__(self, engine: attnd.Engine, rank: int, scale: float, **settings: Any) -> None:
        super().__init__(engine, scale, **settings)
        self._rank = rank

    def _split(self, pages: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return pages[:, None], pages[:, None, :, : self._rank]


class LatentStep:
    """A step as vLLM's latent attention reads it.

    What vLLM calls decoding attends over the latent pages, and serves any request. What it calls
    prefill expands the keys and values of each head, and then needs a third of the products. That
    is left the last requests that have no earlier tokens, since those would be expanded too.
    """

    def __init__(self, step: Step) -> None:
        count, continued = len(step.seq_lens), step.seq_lens > step.query_start_loc.diff()
        self.num_decodes = int(continued.nonzero()[-1]) + 1 if continued.any() else 0
        self.num_prefills = count - self.num_decodes
        self.decode = step.part(0, self.num_decodes)
        self.prefill = step.part(self.num_decodes, count)
        self.num_decode_tokens = self.decode.num_actual_tokens
        self.num_actual_tokens = self.num_decode_tokens + self.prefill.num_actual_tokens
