"""Forks, prefixes, saves and deletions. The caller holds the locks of the sequences."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from attnd.cluster._attention import attend_cached, no_rows
from attnd.cluster._layout import PAGE, Layout, invalid, part_of
from attnd.cluster._log import Log, new_write
from attnd.cluster._servers import Servers
from attnd.errors import AttndError, Conflict


def lengths(layout: Layout, sequence: int) -> list[int]:
    """By layer. It raises unless all parts hold the same tokens."""
    logs = (Log(layout, layer, [sequence]) for layer in range(layout.layers))
    return [log.lengths(log.ends())[0] for log in logs]


def begin(layout: Layout, sequence: int, replace: bool = False) -> None:
    """Makes the sequence an empty one, by a match of no tokens."""
    layout.servers.each(lambda n: layout.parts[n].match(sequence, [], replace=replace))


def new(layout: Layout) -> int:
    sequence = secrets.randbits(53)
    begin(layout, sequence)
    return sequence


def delete(servers: Servers, cache: str, sequence: int) -> None:
    servers.delete(lambda n: part_of(servers, cache, n).delete_sequence(sequence))


def save(layout: Layout, sequence: int, replace: bool) -> None:
    lengths(layout, sequence)  # so that a failed write cannot spoil the last save
    layout.servers.each(lambda n: layout.parts[n].save(sequence, replace))


@contextmanager
def staged(layout: Layout, to: int, replace: bool) -> Iterator[int]:
    """Gives an unused id. What is built there in several calls then reaches `to` in one."""
    scratch = secrets.randbits(53)
    try:
        yield scratch
        _copy(layout, scratch, to, replace)
    finally:
        with suppress(AttndError, OSError):
            delete(layout.servers, layout.name, scratch)


def _copy(layout: Layout, source: int, to: int, replace: bool) -> None:
    made = []

    def copy(server: int) -> None:
        layout.parts[server].fork(source, to, replace=replace)
        made.append(server)

    try:
        layout.servers.each(copy)
    except (AttndError, OSError):
        if made and not replace:  # or they would refuse the next try
            with suppress(AttndError, OSError):
                layout.servers.each(lambda n: layout.parts[n].delete_sequence(to), made)
        raise


def fork(layout: Layout, source: int, to: int, length: int | None, replace: bool) -> None:
    if length is None:
        _copy(layout, source, to, replace)
        return
    with staged(layout, to, replace) as scratch:
        _copy(layout, source, scratch, False)
        for layer in range(layout.layers):
            k, v = no_rows(layout, layer, 1, layout.kv_heads[layer])
            place = {"layer": layer, "seq_ids": [scratch], "position": length, "kv_lens": [0]}
            try:
                attend_cached(layout, {"k": k, "v": v} | place)
            except AttndError as error:
                cause = error.message.replace(str(scratch), str(source))
                message = f"a fork cannot have length {length}: {cause}"
                raise type(error)(message, error.status, error.code, "length") from None


def _page_names(layout: Layout, tokens: Any) -> list[list[int]]:
    """For each server, the tokens by which it publishes and matches its pages.

    A page depends on those before it, which other servers may hold. So in place of its tokens, it
    has the bytes of a digest of all tokens so far.
    """
    if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
        raise invalid("tokens", "must be a list of integers")
    pages, digest = [], b""
    for end in range(PAGE, len(tokens) + 1, PAGE):
        digest = hashlib.sha512(digest + repr(tokens[end - PAGE : end]).encode()).digest()
        pages.append(digest)
    servers = range(len(layout.servers))
    return [[*b"".join(pages[layout.stripe(n) :: layout.stripes])] for n in servers]


def publish(layout: Layout, sequence: int, tokens: Any, salt: str | None) -> None:
    names = _page_names(layout, tokens)
    for layer, length in enumerate(lengths(layout, sequence)):
        if length < len(tokens):
            held = f"sequence {sequence} has length {length} in layer {layer}"
            raise Conflict(f"there are {len(tokens)} tokens, but {held}", 409, "conflict", "tokens")
    layout.servers.each(lambda n: layout.parts[n].publish(sequence, names[n], salt))


def match(layout: Layout, sequence: int, tokens: Any, salt: str | None, replace: bool) -> int:
    names, write = _page_names(layout, tokens), new_write()
    length = len(tokens) // PAGE * PAGE

    def match_part(server: int) -> int:
        wanted = names[server][: layout.held(server, length)]
        return layout.parts[server].match(scratch, wanted, salt, replace=True)

    def write_logs(server: int) -> None:
        """The pages may come from several sequences, so their old entries do not fit together."""
        for layer in range(layout.layers):
            Log(layout, layer, [scratch]).commit(server, [0], [length], write)

    if not replace:
        begin(layout, sequence)  # which is refused if it holds tokens
    with staged(layout, sequence, True) as scratch:
        while (found := layout.covered(layout.servers.each(match_part))) < length:
            length = found
        layout.servers.each(write_logs)
    return length
