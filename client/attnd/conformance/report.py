"""What a check finds."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from attnd.diagnosis import Diagnosis


@dataclass
class Failure:
    group: str
    case: str  # the smallest that was found to fail
    path: Path | None  # that case, as a file for `python -m attnd diagnose`
    diagnosis: Diagnosis | None  # None if the kernel raised, or gave the wrong shape
    error: str = ""  # then says so
    weights: str = ""  # what one-hot values show
    diagnosed: str = ""  # the case that `diagnosis` is of, since a small one may show too little
    count: int = 1  # of the cases that fail alike

    def __str__(self) -> str:
        lines = [f"{self.count} like this, the smallest with {self.case}", self.error]
        if self.diagnosis:
            lines += [f"Diagnosed with {self.diagnosed}:"] * (self.diagnosed != self.case)
            lines += [
                f"{c.name} ({c.family}): {c.detail} {c.fix}" for c in self.diagnosis.causes[:2]
            ]
        return "\n  ".join(filter(None, [*lines, self.weights, str(self.path or "")]))


@dataclass
class Report:
    seed: int
    dtypes: list[str]
    cases_run: int = 0
    failures: list[Failure] = field(default_factory=list)
    rounding: list[str] = field(default_factory=list)  # cases above the floor by rounding alone
    skipped: list[str] = field(default_factory=list)
    sufficient: bool = True  # there was time for a case of each group and each feature

    @property
    def passed(self) -> bool:
        return self.cases_run > 0 and self.sufficient and not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """So that `assert attnd.check(kernel)` says what failed."""
        verdict = "PASS" if self.passed else "FAIL" if self.failures else "TOO FEW CASES"
        lines = [
            f"{verdict}: {sum(each.count for each in self.failures)} of "
            f"{self.cases_run} cases fail, in {', '.join(self.dtypes)}, with seed {self.seed}"
        ]
        lines += [*map(str, self.failures), *(f"Skipped: {each}" for each in self.skipped)]
        if self.rounding:
            lines.append(
                f"{len(self.rounding)} round more than they need, as with {self.rounding[0]}"
            )
        return "\n".join(lines)
