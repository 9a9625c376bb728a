"""The write log, by which a call knows that the parts of a sequence belong together.

For each layer, every part has an entry for every token of the whole sequence: the length up to it,
and the random id of the write that put it there. The log is a layer of the part, so the server
forks, saves and restores it together with the keys. An entry is a value, which a query reads by
attending to it alone.

A write goes ahead only where the logs agree up to its position. So, as in Raft, logs that agree in
one entry agree in all before it. Each server then does three things in turn:

1. It appends a marker, which says that its tokens from the position on are in doubt.
2. It writes the keys and values.
3. It writes the new entries at the position, which removes the marker.

Wherever that is cut off, a part holds the tokens that its log vouches for.
"""

from __future__ import annotations

import secrets
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from attnd.cluster import _entries
from attnd.cluster._layout import Layout
from attnd.errors import Conflict, NotFound

_MARKER = 1 << 31  # in the lower half of an entry, beside the length
_locks: weakref.WeakValueDictionary[tuple[str, int], Any] = weakref.WeakValueDictionary()
_locks_lock = threading.Lock()


@contextmanager
def locked(name: str, ids: Iterable[int]) -> Iterator[None]:
    """Threads take turns on a sequence, since no server's own lock covers the other parts."""
    with _locks_lock:
        locks = [_locks.setdefault((name, id_), threading.RLock()) for id_ in sorted(set(ids))]
    with ExitStack() as stack:
        for lock in locks:
            stack.enter_context(lock)
        yield


def new_write() -> int:
    return secrets.randbits(32)


class Entry(NamedTuple):
    length: int
    write: int  # of a marker: the first token in doubt
    is_marker: bool = False

    @property
    def sure(self) -> int:
        """The tokens that a log which ends with this entry vouches for."""
        return self.write if self.is_marker else self.length

    def packed(self) -> int:
        return self.write << 32 | self.length | _MARKER * self.is_marker


Ends = list[Entry | None]  # a log's last entry for each sequence, or None if it is missing


@dataclass
class Log:
    """One layer's, for the sequences of a batch."""

    layout: Layout
    layer: int
    ids: list[int]

    def ends(self) -> list[Ends]:
        """By server."""
        return self.layout.servers.each(self.ends_on)

    def ends_on(self, server: int) -> Ends:
        try:
            return [*self._read(server, self.ids, window_left=0)]
        except NotFound as error:
            if error.field != "seq_ids":
                raise
        if len(self.ids) == 1:
            return [None]
        return [Log(self.layout, self.layer, [id_]).ends_on(server)[0] for id_ in self.ids]

    def lengths(self, ends: list[Ends]) -> list[int]:
        """Each sequence's length. It raises unless all parts hold the same tokens."""
        lengths = []
        for id_, column in zip(self.ids, zip(*ends, strict=True), strict=True):
            found = self._present(id_, column)
            if not _agree(found):
                raise self._disagreement(id_, found)
            lengths.append(found[0].length)
        return lengths

    def check_positions(self, ends: list[Ends], positions: list[int]) -> None:
        """Raises unless all parts hold the same tokens before these positions."""
        for id_, column, position in zip(self.ids, zip(*ends, strict=True), positions, strict=True):
            if position:  # a sequence that no server has is an empty one
                found = self._present(id_, column) if any(column) else [Entry(0, 0)]
                self._check_position(id_, found, position)

    def _check_position(self, id_: int, ends: list[Entry], position: int) -> None:
        def entry_before(server: int) -> Entry:
            count = ends[server].length + ends[server].is_marker
            mask = np.arange(count) == position - 1
            try:
                return self._read(server, [id_], mask=mask, window_left=count - position)[0]
            except Conflict as error:
                if error.field != "window_left":
                    raise
            problem = f"the window of layer {self.layer} has freed that token of sequence {id_}"
            raise Conflict(f"position is {position}, but {problem}", 409, "conflict", "position")

        if _agree(ends):
            if position > ends[0].length:
                held = f"sequence {id_} has length {ends[0].length} in layer {self.layer}"
                raise Conflict(f"position is {position}, but {held}", 409, "conflict", "position")
            if position == ends[0].length or not self.layout.window[self.layer]:
                return
        if position > min(end.sure for end in ends) or not _agree(
            self.layout.servers.each(entry_before)
        ):
            raise self._disagreement(id_, ends)

    def mark(self, server: int, ends: Ends, positions: list[int]) -> None:
        found = [end or Entry(0, 0) for end in ends]
        markers = [
            Entry(end.length, min(end.sure, position), True)
            for end, position in zip(found, positions, strict=True)
        ]
        self._end_with(server, markers)

    def restore(self, server: int, ends: Ends) -> None:
        """Takes back whatever has been added since the log had these ends."""
        self._end_with(server, [end or Entry(0, 0) for end in ends])

    def commit(self, server: int, positions: list[int], rows: list[int], write: int) -> None:
        lengths = np.add.outer(positions, np.arange(1, max(*rows, 1) + 1)).astype(np.uint64)
        self._write(server, lengths | np.uint64(write << 32), positions, rows)

    def _end_with(self, server: int, ends: list[Entry]) -> None:
        entries = np.array([[end.packed()] for end in ends], np.uint64)
        rows = [int(end.is_marker) for end in ends]
        self._write(server, entries, [end.length for end in ends], rows)

    def _write(self, server: int, entries: Any, positions: list[int], rows: list[int]) -> None:
        layout = self.layout
        v = _entries.to_values(entries[:, None], layout.log_width)
        k = np.zeros((*v.shape[:3], layout.groups), v.dtype)
        k, v = (np.concatenate([v, k], -1), None) if layout.latent else (k, v)
        layout.parts[server].attention(
            None,
            k,
            v,
            layer=2 * self.layer + 1,
            seq_ids=self.ids,
            positions=positions,
            kv_lens=rows,
        )

    def _read(self, server: int, ids: list[int], **choice: Any) -> list[Entry]:
        q = np.zeros((len(ids), 1, 1, self.layout.log_head_dim), np.float32)
        part = self.layout.parts[server]
        values = part.attention(q, layer=2 * self.layer + 1, seq_ids=ids, **choice).output[:, 0, 0]
        if values.shape[1] != self.layout.log_width:
            raise Conflict(f"{part.name} has been created anew, in another dtype", 409, "conflict")
        entries = _entries.from_values(values).tolist()
        return [Entry(each % _MARKER, each >> 32, bool(each & _MARKER)) for each in entries]

    def _present(self, id_: int, ends: Sequence[Entry | None]) -> list[Entry]:
        if None in ends:
            place = f" on {self.layout.servers.describe(ends.index(None))}" if any(ends) else ""
            message = f"cache '{self.layout.name}' has no sequence {id_}{place}"
            raise NotFound(message, 404, "not_found", "seq_ids")
        return [end for end in ends if end]

    def _disagreement(self, id_: int, ends: list[Entry]) -> Conflict:
        return Conflict(
            f"the servers hold different writes of sequence {id_} in layer {self.layer}, with "
            f"lengths {[end.sure for end in ends]}; a write failed, or a server lost tokens, so "
            "write again from a position before that",
            409,
            "conflict",
            "seq_ids",
        )


def _agree(entries: list[Entry]) -> bool:
    return len(set(entries)) == 1 and not entries[0].is_marker
