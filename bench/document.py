"""Writes measured tables into the manual."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.launch import ROOT

DOCS = ROOT / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def cpu_kind() -> str:
    """CPUs of one kind share a design, and so their figures."""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.M))
    flags = fields.get("flags", "").split()
    if fields.get("vendor_id") == "AuthenticAMD":
        family = int(fields["cpu family"])
        zen = {23: "2", 25: "4" if "avx512f" in flags else "3", 26: "5"}
        return f"AMD Zen {zen[family]}" if family in zen else f"AMD family {family}"
    for flag, name in ("amx_tile", "AMX"), ("avx512f", "AVX-512"), ("avx2", "AVX2"):
        if flag in flags:
            return f"Intel with {name}"
    return f"{platform.machine()} {fields.get('CPU part', '')}".strip()


def read(page: str, section: str) -> str:
    return (DOCS / page).read_text().split(f"<!-- {section} -->\n")[1].split("<!-- /")[0]


def publish_for_cpu(page: str, section: str, text: str) -> None:
    """Replaces only this kind of CPU's part of the section."""
    parts = dict(re.findall(r"### (.*?)\n\n(.*?)\s*(?=### |\Z)", read(page, section), re.S))
    parts[cpu_kind()] = text
    publish(page, section, "\n\n".join(f"### {cpu}\n\n{parts[cpu]}" for cpu in sorted(parts)))


def publish(page: str, section: str, text: str) -> None:
    """Prints the text, and puts it between the page's markers for this section."""
    print(f"\n{text}\n", flush=True)
    start, end = f"<!-- {section} -->\n", f"<!-- /{section} -->"
    before, rest = (DOCS / page).read_text().split(start)
    (DOCS / page).write_text(f"{before}{start}{text}\n{rest[rest.index(end) :]}")
