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
from attnd.hf._sequences import PAGE_TOKENS, Sequences
from attnd.hf._transcript import Transcript


class Owner(Protocol):
    _sequences: Sequences

    def get_seq_length(self) -> Any: ...
    def _set_length(self, length: int) -> None: ...


def tokens_of(prompt: Any) -> list[int]:
    ids = torch.as_tensor(prompt)
    if ids.is_floating_point() or ids.ndim == 0 or ids.numel() != ids.shape[-1]:
        raise Unsupported(
            f"prefix must be the token ids of one prompt, but is {ids.dtype} {list(ids.shape)}"
        )
    return ids.flatten().tolist()


def warn_not_reused(reason: NotReusable) -> None:
    message = f"attnd neither reuses nor publishes this prompt, because {reason}"
    warnings.warn(message, NotReused, stacklevel=3)


@dataclass
class Prefix:
    """Follows a cache's calls for as long as each of its rows holds the start of `prompt`."""

    prompt: list[int]
    identity: str
    user_salt: str | None
    matched: int = 0
    unconfirmed: bool = False  # the cache starts with a match that no call has yet been checked for
    overwritten: bool = False  # by a call that failed
    _common: int | None = None  # the prompt's tokens after the current call, if that is plain
    _snapshot: Snapshot | None = None  # of the model, when its identity was last checked

    @property
    def salt(self) -> str:
        """Of all that is matched and published."""
        if self.user_salt is None:
            return self.identity
        return hashlib.sha256(json.dumps([self.identity, self.user_salt]).encode()).hexdigest()

    def match(self, cache: Owner) -> None:
        """The last token is left to run, since the caller needs its logits."""
        self.matched = cache._sequences.match(self.prompt[:-1], self.salt)
        self.unconfirmed = self.matched > 0
        cache._set_length(self.matched)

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
        try:
            call.check_plain(start)
            self._check_identity(call.model)
        except NotReusable as reason:
            if self.unconfirmed and start:
                call.prepend(self.prompt[:start], str(reason))
                start = 0
            warn_not_reused(reason)
            self._common = None
        else:
            if self.overwritten and start:
                call.prepend(self.prompt[:start], "a call has failed")
                start = 0
            call.state_positions(start)
            self._common = start + call.common_length(self.prompt[start:])
            start = self._skip(cache, call, start, min(self._common, start + call.skippable()))
        self.overwritten |= start < held
        if start != held:
            cache._set_length(start)

    def _check_identity(self, model: Any) -> None:
        self._snapshot = Snapshot(model)
        if self._snapshot.identity != self.identity:
            raise NotReusable("the model or its settings changed after the cache was made")

    def _skip(self, cache: Owner, call: Forward, start: int, most: int) -> int:
        """Takes the tokens that are published out of the call, and gives its new start."""
        if min(most, self.matched) <= start:
            return start
        found = cache._sequences.match(self.prompt[:-1], self.salt, more_than=start)
        if found <= start:  # they have been evicted
            return start
        call.skip(min(found, most) - start)
        return min(found, most)

    def _continues(self, call: Forward, held: int) -> bool:
        """Whether the caller has left out the matched tokens, rather than given them again."""
        spans = {0: self.prompt[:held], held: self.prompt[held:]}
        fitting = {
            start
            for start, tokens in spans.items()
            if call.common_length(tokens) == min(call.length, len(tokens))
        }
        starts = {start for start in fitting or spans if call.may_start_at(start)}
        if len(starts) == len(fitting) == 2:  # the prompt repeats itself
            if call.length <= len(spans[held]):
                return True
            if call.length == len(self.prompt):
                return False
        if len(starts) != 1:
            raise Unsupported(
                f"the cache starts with {held} tokens of its prefix, and attnd cannot tell whether "
                f"this call's {call.length} tokens follow or replace them: give an attention_mask "
                "for the whole prompt, or leave out prefix"
            )
        return held in starts

    def end(self, cache: Owner, call: Forward) -> bool:
        """After a call that worked. Says whether the prompt goes on."""
        goes_on = self._common == cache.get_seq_length() < len(self.prompt)
        if not goes_on and (self._common or 0) >= self.matched + PAGE_TOKENS:
            try:
                self._check_identity(call.model)  # another thread may have changed it meanwhile
                cache._sequences.publish(self.prompt[: self._common], self.salt)
            except NotReusable as reason:
                warn_not_reused(reason)
                self._common = None
        self.unconfirmed = self.overwritten = False
        return bool(goes_on)

    def transcript(self, cache: Owner, call: Forward) -> Transcript | None:
        """After the call that ended the prompt, if that was plain."""
        if self._common is None or self._snapshot is None or call.ids is None or len(call.ids) > 1:
            return None
        tokens = self.prompt[: cache.get_seq_length() - call.length] + call.ids[0].tolist()
        return Transcript(call.model, self._snapshot, self.salt, tokens, self._common)
