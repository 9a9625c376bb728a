"""What a check finds."""

from __future__ import annotations

import html
from dataclasses import dataclass, field
from pathlib import Path

from attnd.diagnosis import Cause, Diagnosis

_OPENING = """<!doctype html><html lang=en><meta charset=utf-8>
<meta name=viewport content='width=device-width,initial-scale=1'><title>attnd check</title><style>
body{font:15px/1.45 system-ui,sans-serif;max-width:60rem;margin:1.5rem auto;padding:0 1rem;
color:#1b1f24;background:#fff;overflow-wrap:anywhere}h1{font-size:1.4rem}h2{font-size:1.1rem}
.maps{display:flex;flex-wrap:wrap;gap:1rem}figure{flex:1 1 16rem;margin:0}
svg{width:100%;height:12rem;border:1px solid #888}</style>"""


@dataclass
class Failure:
    group: str
    case: str  # the smallest that was found to fail
    path: Path | None  # that case, as a file for `python -m attnd diagnose`
    diagnosis: Diagnosis | None  # None if the kernel raised, or gave the wrong shape
    error: str = ""  # then says so
    diagnosed: str = ""  # the case that `diagnosis` is of, since a small one may show too little
    count: int = 1  # of the cases that fail and have all that the smallest has
    picture: str = field(default="", repr=False)  # of the weights that the kernel used, as HTML

    @property
    def cause(self) -> Cause | None:
        """What the experiments found. Unless it is `confirmed`, it is a guess."""
        return self.diagnosis.causes[0] if self.diagnosis else None

    def _lines(self) -> list[str]:
        lines = [*(str(self.cause or self.error).split("\n  "))]
        lines += [f"Found with {self.diagnosed}"] * bool(self.diagnosed)
        return [*lines, f"Smallest failing case: {self.case}", f"Saved as {self.path}"]

    def _html(self) -> str:
        title, *lines = map(html.escape, self._lines())
        return f"<h2>{title}</h2><p>{'<br>'.join(lines)}{self.picture}"

    def __str__(self) -> str:
        return "\n  ".join(self._lines())


@dataclass
class Report:
    seed: int
    dtypes: list[str]
    cases_run: int = 0
    failures: list[Failure] = field(default_factory=list)
    rounding: list[str] = field(default_factory=list)  # cases above the floor by rounding alone
    skipped: list[str] = field(default_factory=list)
    warnings: list[Failure] = field(default_factory=list)  # the worst of `rounding`, explained
    sufficient: bool = True  # there was time for a case of each group and each feature

    @property
    def passed(self) -> bool:
        return self.cases_run > 0 and self.sufficient and not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def _summary(self) -> str:
        verdict = "PASS" if self.passed else "FAIL" if self.failures else "TOO FEW CASES"
        return (
            f"{verdict}: {sum(each.count for each in self.failures)} of "
            f"{self.cases_run} cases fail, in {', '.join(self.dtypes)}, with seed {self.seed}"
        )

    def _notes(self) -> list[str]:
        said = f"{len(self.rounding)} cases pass, but round more than they need"
        rough = [f"{said}, as with {each}" for each in self.rounding[:1]]
        return [*(f"Skipped: {each}" for each in self.skipped), *rough]

    def __repr__(self) -> str:
        """So that `assert attnd.check(kernel)` says what failed."""
        return "\n".join(
            [self._summary(), *map(str, self.failures), *self._notes(), *map(str, self.warnings)]
        )

    def page(self) -> str:
        """The report as one self-contained page, with a picture of each failure."""
        parts = [_OPENING, f"<h1>{html.escape(self._summary())}</h1>"]
        notes = [f"<p>{html.escape(note)}" for note in self._notes()]
        return "\n".join(
            [*parts, *map(Failure._html, self.failures), *notes, *map(Failure._html, self.warnings)]
        )
