"""Prefix reuse for a RemoteCache. It is right, or it does not happen.

Keys are a function of their tokens if the model has an identity (`_identity.py`) and the call is
plain (`_forward.py`). Both are checked at each call that reuses or publishes keys, since a model
can change after its cache was made. A call that fails either check computes the whole prompt.
"""

from __future__ import annotations

import hashlib
import json
import warnings
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from attnd.hf._errors import NotReusable, NotReused, Unsupported
from attnd.hf._forward import Forward
from attnd.hf._identity import Snapshot
from attnd.hf._padding import Padding
from attnd.hf._sequences import Sequences
from attnd.hf._tokens import common_length, padding_of, unpadded
from attnd.hf._transcript import Transcript

# Fewer new pages than this, after a hit, are not worth reading the weights again before the first
# token. They are published with the reply.
_PAGES_WORTH_A_CHECK = 4


class Owner(Protocol):
    _sequences: Sequences
    _padding: Padding

    def get_seq_length(self) -> Any: ...
    def _set_length(self, length: int) -> None: ...


def warn_not_reused(reason: NotReusable) -> None:
    message = f"attnd neither reuses nor publishes this prompt, because {reason}"
    warnings.warn(message, NotReused, stacklevel=3)


@dataclass
class Prefix:
    """Follows a cache's calls for as long as its rows hold the start of the prompt."""

    ids: torch.Tensor  # [batch, columns]
    tokens: torch.Tensor  # the same, with PADDING
    snapshot: Snapshot  # of the model, when its identity was last checked
    user_salt: str | None
    matched: int = 0  # columns
    unconfirmed: bool = False  # the cache starts with a match that no call has yet been checked for
    overwritten: bool = False  # by a call that failed
    _common: int | None = None  # the prompt's columns after the current call, if that is plain
    _checked: bool = False  # the identity, as the current call began

    @property
    def salt(self) -> str:
        """Of all that is matched and published."""
        identity = self.snapshot.identity
        if self.user_salt is None:
            return identity
        return hashlib.sha256(json.dumps([identity, self.user_salt]).encode()).hexdigest()

    def select(self, rows: torch.Tensor) -> None:
        self.ids, self.tokens = self.ids[rows.cpu()], self.tokens[rows.cpu()]

    def match(self, cache: Owner) -> None:
        self.matched = self._find(cache, more_than=-1)
        self.unconfirmed = self.matched > 0
        cache._set_length(self.matched)

    def _find(self, cache: Owner, more_than: int) -> int:
        """The columns that every row can skip. The caller needs the last one's logits."""
        tokens = self.tokens[:, :-1]
        padding = padding_of(tokens).tolist()
        found = cache._sequences.match(unpadded(tokens), padding, self.salt, more_than)
        if found > more_than:
            cache._padding = Padding(padding)
        return found

    def begin_generate(self, cache: Owner, inputs: torch.Tensor, mask: torch.Tensor | None) -> None:
        """Shows `generate` an empty cache. It then prepares the whole prompt as it always does, and
        `begin` sees the tokens that the match would stand for. A longer mask means that the caller
        has left those out already."""
        if self.unconfirmed and (mask is None or mask.shape[-1] <= inputs.shape[1]):
            self.unconfirmed = False
            cache._set_length(0)

    def begin(self, cache: Owner, call: Forward) -> None:
        """Fits the cache and the call to each other."""
        start = held = int(cache.get_seq_length())
        if self.unconfirmed and held and not self._continues(call, held):
            start = 0
        if start and call.rows not in (0, len(self.ids)):
            raise Unsupported(f"the call has {call.rows} rows, but prefix has {len(self.ids)}")
        self._checked = False
        try:
            call.check_plain(self.tokens[:, :start])
            self._common = start + common_length(call.tokens, self.tokens[:, start:])
            most = min(self._common, start + call.skippable())
            reuses = (self.unconfirmed and start) or min(most, self.matched) > start
            if reuses or not self.snapshot.is_current():
                self._check_identity(call.model)
                self._checked = True
        except NotReusable as reason:
            if self.unconfirmed and start:
                call.prepend(self.ids[:, :start], str(reason))
                start = 0
            warn_not_reused(reason)
            self._common = None
        else:
            if self.overwritten and start:
                call.prepend(self.ids[:, :start], "a call has failed")
                start, most = 0, min(self._common, call.skippable())
            call.state_positions(start)
            if min(most, self.matched) > start and (found := self._find(cache, start)) > start:
                call.skip(min(found, most) - start)
                start = min(found, most)
        self.overwritten |= start < held
        if start != held:
            cache._set_length(start)

    def _check_identity(self, model: Any) -> None:
        snapshot = Snapshot(model)
        if snapshot.identity != self.snapshot.identity:
            raise NotReusable("the model or its settings changed after the cache was made")
        self.snapshot = snapshot

    def _continues(self, call: Forward, held: int) -> bool:
        """Whether the caller has left out the matched tokens, rather than given them again."""
        spans = {0: self.ids[:, :held], held: self.ids[:, held:]}
        fitting = {
            start
            for start, ids in spans.items()
            if call.common_length(ids) == min(call.length, ids.shape[1])
        }
        starts = {start for start in fitting or spans if call.may_start_at(start)}
        if len(starts) == len(fitting) == 2:  # the prompt repeats itself
            if call.length <= spans[held].shape[1]:
                return True
            if call.length == self.ids.shape[1]:
                return False
        if len(starts) != 1:
            raise Unsupported(
                f"the cache starts with {held} tokens of its prefix, and attnd cannot tell whether "
                f"this call's {call.length} tokens follow or replace them: give an attention_mask "
                "for the whole prompt, or leave out prefix"
            )
        return held in starts

    def end(self, cache: Owner, call: Forward) -> Prefix | Transcript | None:
        """After a call that worked. Gives what follows the cache's next call."""
        self.unconfirmed = self.overwritten = False
        if self._common is None:
            return None
        length = int(cache.get_seq_length())
        before = self.tokens[:, : length - call.length]
        tokens = torch.cat([before, call.tokens], 1) if before.numel() else call.tokens
        published = min(self.matched, self._common)
        transcript = Transcript(call.model, self.snapshot, self.salt, tokens, published)
        goes_on = self._common == length < self.ids.shape[1]
        pages = 0 if goes_on else int(transcript.new_pages(self._common).sum())
        if not self._checked or pages >= _PAGES_WORTH_A_CHECK or not self.snapshot.is_current():
            try:
                self._check_identity(call.model)  # another thread may have changed it meanwhile
            except NotReusable as reason:
                warn_not_reused(reason)
                return None
            transcript.snapshot = self.snapshot
            if pages:
                transcript.publish(cache._sequences, self._common)
        return self if goes_on else transcript
