"""The tokens that a RemoteCache has run after its prompt, so that a reply can be published too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from attnd.hf._errors import NotReusable
from attnd.hf._forward import Forward
from attnd.hf._identity import Snapshot, identify
from attnd.hf._sequences import PAGE_TOKENS, Sequences


@dataclass
class Transcript:
    """Every row of the cache starts with `tokens`, as the model with this identity computes them.

    A step cannot afford to read every weight, so it checks a snapshot. The identity itself is
    checked before anything is published.
    """

    model: Any
    snapshot: Snapshot
    salt: str
    tokens: list[int]
    published: int
    _extends: bool = False  # the call that is under way

    def truncate(self, length: int) -> None:
        if length < len(self.tokens):
            self.tokens = self.tokens[:length]
            self.published = min(self.published, length)

    def begin(self, call: Forward, start: int) -> None:
        self.truncate(start)
        self._extends = False
        if start > len(self.tokens) or call.model is not self.model:
            return
        try:
            call.check_plain(start)
        except NotReusable:
            return
        if call.ids is not None and len(call.ids) == 1 and self.snapshot.is_current():
            call.state_positions(start)
            self._extends = True

    def end(self, call: Forward) -> None:
        """After a call that worked."""
        if self._extends and call.ids is not None:
            self.tokens = self.tokens + call.ids[0].tolist()

    def publish(self, sequences: Sequences) -> None:
        """Raises NotReusable if the model has changed."""
        if len(self.tokens) // PAGE_TOKENS > self.published // PAGE_TOKENS:
            if identify(self.model) != self.snapshot.identity:
                raise NotReusable("the model or its settings changed before the cache was closed")
            sequences.publish(self.tokens, self.salt)
