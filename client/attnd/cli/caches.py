"""attnctl ls and rm."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

from attnd import Client, NotFound
from attnd._transport import path_of
from attnd.cli.commands import (
    Commands,
    add_yes,
    cache_name,
    confirm,
    connect,
    get_json,
    sequence_id,
)
from attnd.cli.terminal import (
    UNKNOWN,
    counted,
    duration,
    note,
    print_json,
    print_table,
    printable,
    size,
)

Listed = dict[str, Any]  # a cache or a sequence, as the server lists it

_CACHES_PER_PAGE = 32  # each comes with as many sequences
_SEQUENCES_PER_PAGE = 1000


def _describe(client: Client, name: str, limit: int, after: object = None) -> Listed:
    return get_json(client, path_of(name), "sequences", limit=limit, after=after)


def _sequences(client: Client, page: Listed) -> Iterator[Listed]:
    """Those of this page of a cache's listing, and of all later ones."""
    yield from page["sequences"]
    while "next" in page:
        page = _describe(client, page["name"], _SEQUENCES_PER_PAGE, page["next"])
        yield from page["sequences"]


def _whole(client: Client, page: Listed) -> Listed:
    cache = page | {"sequences": [*_sequences(client, page)]}
    cache.pop("next", None)
    return cache


def _caches(client: Client, after: str | None) -> Iterator[Listed]:
    while True:
        page = get_json(client, "/v1/caches", "caches", limit=_CACHES_PER_PAGE, after=after)
        for cache in page["caches"]:
            try:
                yield _whole(client, cache)
            except NotFound:  # it was deleted between two pages
                continue
        if not (after := page.get("next")):
            return


def find_sequences(client: Client, name: str, ids: list[int]) -> dict[int, Listed]:
    """Those that exist. A listing's first page also has the server look in its bucket."""
    pages = [_describe(client, name, 1, after) for after in (None, *(i - 1 for i in ids if i))]
    return {each["id"]: each for page in pages for each in page["sequences"] if each["id"] in ids}


def _tokens(sequences: list[Listed]) -> int:
    return sum(max(sequence["lengths"]) for sequence in sequences)


def _bytes(sequences: list[Listed]) -> int | None:
    """None if the server is too old to say."""
    sizes: list[Any] = [sequence.get("bytes") for sequence in sequences]
    return None if None in sizes else sum(sizes)


def contents(sequences: list[Listed]) -> str:
    return f"{counted(_tokens(sequences), 'token')}, {size(_bytes(sequences))}"


def _cache_row(cache: Listed) -> list[object]:
    sequences = cache["sequences"]
    return [
        cache["name"],
        cache["dtype"],
        f"{len(sequences):,}",
        f"{_tokens(sequences):,}",
        size(cache.get("total_bytes")),
        size(cache["bytes"]),
        duration(cache.get("idle_s")),
        duration(cache["ttl_s"]),
        cache.get("model") or UNKNOWN,
    ]


def _sequence_row(sequence: Listed) -> list[object]:
    least, most = min(sequence["lengths"]), max(sequence["lengths"])
    return [
        sequence["id"],
        f"{most:,}" if least == most else f"{least:,} to {most:,}",
        size(sequence.get("bytes")),
        duration(sequence.get("idle_s")),
    ]


def _first(listed: Iterator[Listed], limit: int | None, key: str) -> tuple[list[Listed], Listed]:
    """Up to `limit` entries, and the `next` member if more follow."""
    shown = [*itertools.islice(listed, limit)]
    return shown, {"next": shown[-1][key]} if next(listed, None) else {}


def _ls(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        if arguments.cache:
            page = _describe(client, arguments.cache, _SEQUENCES_PER_PAGE, arguments.after)
            shown, more = _first(_sequences(client, page), arguments.limit, "id")
            page.pop("next", None)
            listing = page | {"sequences": shown}
        else:
            shown, more = _first(_caches(client, arguments.after), arguments.limit, "name")
            listing = {"caches": shown}
    if arguments.json:
        print_json(listing | more)
        return
    if not shown:
        note(f"There are no {'sequences' if arguments.cache else 'caches'} to list.")
    elif arguments.cache:
        print_table([">Sequence", ">Tokens", ">Size", ">Idle"], map(_sequence_row, shown))
    else:
        numbers = ">Sequences", ">Tokens", ">Size", ">Memory", ">Idle", ">TTL"
        print_table(["Cache", "Dtype", *numbers, "Model"], map(_cache_row, shown))
    if more:
        note(f"More follow: pass --after={more['next']}")


def _remove_cache(client: Client, name: str, arguments: argparse.Namespace) -> None:
    held = [*_sequences(client, _describe(client, name, _SEQUENCES_PER_PAGE))]
    what = f"cache {printable(name)} ({counted(len(held), 'sequence')}, {contents(held)})"
    confirm(f"delete {what}", arguments)
    client.cache(name).delete()
    note(f"Deleted {what}.")


def _remove_sequences(client: Client, name: str, arguments: argparse.Namespace) -> None:
    found = find_sequences(client, name, arguments.ids)
    for sequence in arguments.ids:
        if sequence not in found:
            raise NotFound(f"cache '{name}' has no sequence {sequence}; nothing was deleted", 404)
    held = [*found.values()]
    which = counted(len(held), "sequence") if len(held) > 1 else f"sequence {held[0]['id']}"
    confirm(f"delete {which} of {printable(name)} ({contents(held)})", arguments)
    for listed in held:
        client.cache(name).delete_sequence(listed["id"])
        note(f"Deleted sequence {listed['id']} of {name}.")


def _rm(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        (_remove_sequences if arguments.ids else _remove_cache)(client, arguments.cache, arguments)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_commands(commands: Commands) -> None:
    ls = commands.add("ls", _ls, "list the caches, or one cache's sequences", takes_json=True)
    ls.add_argument("cache", nargs="?", type=cache_name)
    ls.add_argument("--limit", type=_positive, metavar="N", help="list no more than N")
    ls.add_argument("--after", metavar="NAME_OR_ID", help="start behind this cache or sequence")
    rm = commands.add("rm", _rm, "delete a cache, or some of its sequences")
    rm.add_argument("cache", type=cache_name)
    rm.add_argument("ids", nargs="*", default=[], type=sequence_id, metavar="id")
    add_yes(rm)
