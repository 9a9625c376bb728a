"""The tokens that a RemoteCache has run, so that replies can be published as well as prompts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from attnd.hf._errors import NotReusable
from attnd.hf._forward import Forward
from attnd.hf._identity import Snapshot, identify
from attnd.hf._sequences import PAGE_TOKENS, Sequences
from attnd.hf._tokens import padding_of, unpadded


@dataclass
class Transcript:
    """The cache's rows start with `tokens`, as the model with this identity computes them.

    A step cannot afford to read every weight, so it checks a snapshot. The identity itself is
    checked before anything is published.
    """

    model: Any
    snapshot: Snapshot
    salt: str
    tokens: torch.Tensor  # [batch, columns], with PADDING
    published: int  # columns
    _extends: bool = False  # the call that is under way

    def truncate(self, length: int) -> None:
        self.tokens, self.published = self.tokens[:, :length], min(self.published, length)

    def select(self, rows: torch.Tensor) -> None:
        self.tokens = self.tokens[rows.cpu()]

    def begin(self, call: Forward, start: int) -> None:
        self.truncate(start)
        if not start:
            self.tokens = self.tokens.new_empty(call.rows, 0)
        self._extends = False
        if start > self.tokens.shape[1] or call.model is not self.model:
            return
        try:
            call.check_plain(self.tokens)
        except NotReusable:
            return
        if self.snapshot.is_current():
            call.state_positions(start)
            self._extends = True

    def end(self, call: Forward) -> None:
        """After a call that worked."""
        if self._extends:
            self.tokens = torch.cat([self.tokens, call.tokens], 1)

    def new_pages(self, end: int) -> torch.Tensor:
        """How many more each row would have published, by that column."""
        padding = padding_of(self.tokens)
        now, then = ((each - padding).clamp(min=0) // PAGE_TOKENS for each in (self.published, end))
        return (then - now).clamp(min=0)

    def publish(self, sequences: Sequences, end: int) -> None:
        """The caller has just checked the identity."""
        rows = zip(unpadded(self.tokens[:, :end]), self.new_pages(end).tolist(), strict=True)
        distinct = {tuple(tokens): row for row, (tokens, pages) in enumerate(rows) if pages}
        for tokens, row in distinct.items():
            sequences.publish(row, list(tokens), self.salt)
        self.published = max(self.published, end)

    def publish_the_rest(self, sequences: Sequences) -> None:
        """Raises NotReusable if the model has changed."""
        if self.new_pages(self.tokens.shape[1]).any():
            if identify(self.model) != self.snapshot.identity:
                raise NotReusable("the model or its settings changed before the cache was closed")
            self.publish(sequences, self.tokens.shape[1])
