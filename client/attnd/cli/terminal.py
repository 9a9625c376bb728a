"""Tables, progress bars and units. Only results go to standard output."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from attnd._streams import Progress

UNKNOWN = "-"
_UNWRAPPED = 1 << 14  # columns for a pipe, so that grep finds whole names


def printable(value: object, keep: str = "") -> str:
    """Escapes all that could move the cursor, or reorder or hide text."""
    return "".join(
        each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in str(value)
    )


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None))


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with > is that of numbers. A column with nothing known is left out."""
    cells = [*rows]
    shown = [i for i in range(len(headings)) if not i or any(row[i] != UNKNOWN for row in cells)]
    table = Table(box=None, pad_edge=False, show_header=any(headings))
    for heading in (headings[i] for i in shown):
        if heading.startswith(">"):
            table.add_column(heading[1:], justify="right", no_wrap=True)
        else:
            table.add_column(heading, overflow="fold", min_width=len(heading))
    for row in cells:
        table.add_row(*(Text(printable(row[i])) for i in shown))
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
    with console.capture() as captured:
        console.print(table)
    encoding = sys.stdout.encoding
    for line in captured.get().encode(encoding, "backslashreplace").decode(encoding).splitlines():
        print(line.rstrip())


def _bar(*columns: progress.ProgressColumn) -> progress.Progress:
    """It shows only on a terminal, and leaves no trace."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *columns,
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
    )


@contextmanager
def transfer_bar(description: str) -> Iterator[Progress]:
    with _bar(progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()) as bar:
        task = bar.add_task(printable(description), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def activity_bar(description: str) -> Iterator[None]:
    """For work whose end is not known."""
    with _bar() as bar:
        bar.add_task(printable(description), total=None)
        yield


def size(count: float | None) -> str:
    if count is None:
        return UNKNOWN
    for unit in "B", "KiB", "MiB", "GiB", "TiB":
        if count < 1023.95 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.{0 if unit == 'B' else 1}f} {unit}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    for unit, length in ("d", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
