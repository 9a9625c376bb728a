"""Decides where each attention call of a RemoteCache runs: on attnd, on the device, or on both."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

import attnd
from attnd.hf._history import History
from attnd.hf._local import Attended, attend_locally

# Writes a history's new tokens if they are given, and attends if the arguments hold a q.
Remote = Callable[[tuple[torch.Tensor, torch.Tensor] | None, dict[str, Any]], attnd.Result[Any]]
_MOST_THREADS = 256  # each serves one cache at a time


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """They start as caches need them, and then stay. A forked process needs its own."""
    return ThreadPoolExecutor(_MOST_THREADS, "attnd")


class _Recent(NamedTuple):
    """A layer's latest keys and values, in `blhd`."""

    start: int
    k: torch.Tensor
    v: torch.Tensor


@dataclass
class Placement:
    prefill: str
    local_tokens: int
    _recent: dict[int, _Recent] = field(default_factory=dict)
    _writing: Future[Any] | None = None

    def __post_init__(self) -> None:
        if self.prefill not in ("remote", "local"):
            raise ValueError(f"prefill is {self.prefill!r}, but must be 'remote' or 'local'")
        if type(self.local_tokens) is not int or self.local_tokens < 0:
            raise ValueError(f"local_tokens is {self.local_tokens!r}, but must be an int from 0 up")

    def copy(self) -> Placement:
        return replace(self, _recent=dict(self._recent))

    def attend(
        self,
        history: History,
        q: torch.Tensor,
        arguments: dict[str, Any],
        remote: Remote,
        empty: bool,
    ) -> Attended:
        """`empty` says that the cache holds no token before these."""
        prefills = self.prefill == "local" and empty and len(history.span) > 1
        if not (prefills or self.local_tokens):
            return remote(None if history.sent else history.stored(), arguments | {"q": q})
        k, v = history.stored()
        new = None if history.sent else (k, v)
        recent = self.remember(history.layer, history.position, k, v)
        if prefills:
            return self._prefill(q, k, v, not history.sent, arguments, remote)
        if recent and recent.start <= history.position and q.shape[1] == k.shape[1]:
            return self._attend_on_both(q, new, recent, arguments, remote)
        return remote(new, arguments | {"q": q})

    def _prefill(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        writes: bool,
        arguments: dict[str, Any],
        remote: Remote,
    ) -> Attended:
        if writes:  # a copy on the host, so that the device can free its own
            on_host = k.to("cpu", copy=True), v.to("cpu", copy=True)
            self._start(lambda: remote(on_host, {"q": None}))
        if (mask := arguments.get("mask")) is not None:  # earlier columns are padding
            arguments = arguments | {"mask": mask[..., -k.shape[1] :]}
        return attend_locally(q, k, v, arguments)

    def _attend_on_both(
        self,
        q: torch.Tensor,
        new: tuple[torch.Tensor, torch.Tensor] | None,
        recent: _Recent,
        arguments: dict[str, Any],
        remote: Remote,
    ) -> Attended:
        keys = recent.start + recent.k.shape[1]
        mask = earlier = torch.arange(keys, device=q.device).view(1, 1, 1, -1) < recent.start
        if (given := arguments.get("mask")) is not None:
            mask = given.to(q.device).expand(*given.shape[:-1], keys)
            earlier = mask.masked_fill(~earlier, -torch.inf if mask.is_floating_point() else 0)
        arguments = arguments | {"return_lse": True}
        far = self._start(
            lambda: remote(new, arguments | {"q": q, "mask": earlier, "out_dtype": "f32"})
        )
        own = {"mask": None if given is None else mask[..., recent.start :], "sinks": None}
        near = attend_locally(q, recent.k, recent.v, arguments | own)
        result = far.result()
        states: list[tuple[Any, Any]] = [(result.output, result.lse), (near.output, near.lse)]
        output, lse = attnd.merge_states(states, "blhd")
        result.output, result.lse = output.to(q.dtype), lse
        return result

    def _start(self, call: Callable[[], attnd.Result[Any]]) -> Future[attnd.Result[Any]]:
        """One call at a time, so that a slow server cannot make layers pile up in memory."""
        if self._writing:
            self._writing.result()
        self._writing = _threads(os.getpid()).submit(call)
        return self._writing

    def finish(self, quietly: bool = False) -> None:
        """Waits until attnd has all that was sent. A call that failed raises here."""
        if self._writing:
            wait([self._writing])
            writing, self._writing = self._writing, None
            if not quietly:
                writing.result()

    # ---- The latest tokens ----

    def remember(
        self, layer: int, position: int, k: torch.Tensor, v: torch.Tensor
    ) -> _Recent | None:
        """Like a write, it replaces everything from `position` on."""
        if not self.local_tokens:
            return None
        end, old = position + k.shape[1], self._recent.get(layer)
        start = max(end - self.local_tokens, 0)
        if old and len(old.k) == len(k) and old.start <= position <= old.start + old.k.shape[1]:
            start = max(start, old.start)
            kept = slice(start - old.start, position - old.start)
            parts = (old.k[:, kept], k), (old.v[:, kept], v)
        else:
            start = max(start, position)
            parts = (k[:, :0], k), (v[:, :0], v)
        skipped = max(start - position, 0)
        keys, values = (torch.cat([before, new[:, skipped:]], 1) for before, new in parts)
        self._recent[layer] = _Recent(start, keys, values)
        return self._recent[layer]

    def select(self, rows: torch.Tensor) -> None:
        for layer, (start, k, v) in self._recent.items():
            self._recent[layer] = _Recent(start, k[rows.to(k.device)], v[rows.to(v.device)])

    def forget(self) -> None:
        self._recent = {}
