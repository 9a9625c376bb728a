"""Writes measured tables into the manual."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.launch import ROOT

DOCS = ROOT / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def cpu_name() -> str:
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.M))
    family = f" (family {fields['cpu family']})" if "cpu family" in fields else ""
    return str(fields.get("model name", "an unnamed CPU")) + family


def publish(page: str, section: str, text: str) -> None:
    """Prints the text, and puts it between the page's markers for this section."""
    print(f"\n{text}\n", flush=True)
    start, end = f"<!-- {section} -->\n", f"<!-- /{section} -->"
    before, rest = (DOCS / page).read_text().split(start)
    (DOCS / page).write_text(f"{before}{start}{text}\n{rest[rest.index(end) :]}")
