"""Makes a failing case small."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from attnd.conformance.cases import TRAITS, Case

Room = tuple[int, int]  # the least queries and keys, which experiments need to tell causes apart


def _neighbours(case: Case, room: Room | None) -> Iterator[Case]:
    """The boldest first."""
    for name in sorted(case.features - case.required):
        yield replace(case, features=case.features - {name})
    for name in (*TRAITS, "width", "value_width"):
        if getattr(case, name) != getattr(Case, name):
            yield replace(case, **{name: getattr(Case, name)})
    floors = dict(zip(("queries", "keys"), room or (1, 1), strict=True))
    for names in ("batch", "kv_heads", "group_size", "queries keys", "queries", "keys"):
        sizes = {name: getattr(case, name) for name in names.split()}
        least = min(sizes.values())
        cuts = [least - 1, *(least >> shift for shift in range(1, 3 if room else 18))]
        for cut in filter(None, dict.fromkeys(cuts)):
            if all(size - cut >= floors.get(name, 1) for name, size in sizes.items()):
                yield replace(case, **{name: size - cut for name, size in sizes.items()})


def shrink(
    case: Case, fails: Callable[[Case], bool], deadline: float, room: Room | None = None
) -> Case:
    """With `room`, it takes only large steps."""
    while True:
        timely = (each for each in _neighbours(case, room) if time.monotonic() < deadline)
        smaller = next((each for each in timely if each.is_valid() and fails(each)), None)
        if not smaller:
            return case
        case = smaller
