"""Scores diagnosis on the re-created bugs. Arguments name the sets; the default is all three."""

from __future__ import annotations

import importlib
import sys
from typing import NamedTuple

import numpy as np

import attnd
from bench.bugs.kernel import Bug, Kernel
from bench.document import table

SEEDS = range(3)


class Outcome(NamedTuple):
    right: bool  # the first cause has the bug's family
    confirmed: bool
    misled: bool  # a cause of another family is confirmed
    alarmed: bool  # the control does not pass
    report: attnd.Diagnosis


def examine(client: attnd.Client, bug: Bug, seed: int) -> Outcome:
    inputs = bug.inputs(np.random.default_rng(seed))
    report = client.diagnose(**inputs, candidate=bug.kernel()(**inputs))
    control = client.diagnose(**inputs, candidate=Kernel()(**inputs))
    confirmed = [cause.family in bug.families for cause in report.causes if cause.confirmed]
    right = bool(report.causes) and report.causes[0].family in bug.families
    return Outcome(right, any(confirmed), not all(confirmed), not control.passed, report)


def main() -> None:
    engine, rows = attnd.Engine(), []
    for name in sys.argv[1:] or ["known", "tuning", "held_out"]:
        bugs: list[Bug] = importlib.import_module(f"bench.bugs.{name}").BUGS
        outcomes = []
        for bug in bugs:
            outcomes += (found := [examine(engine, bug, seed) for seed in SEEDS])
            worst = min(found, key=lambda each: (not each.misled, each.right, each.confirmed))
            causes = [f"{c.name} ({c.family}{'!' * c.confirmed})" for c in worst.report.causes[:3]]
            print(f"{sum(each.right for each in found)} {bug.name} {bug.families}:", *causes)
        counts = [sum(outcome[column] is True for outcome in outcomes) for column in range(4)]
        rows.append([name, str(len(bugs)), *(f"{count} of {len(outcomes)}" for count in counts)])
    header = ["Right family first", "Right and confirmed", "Wrong and confirmed", "Controls failed"]
    print(table(["Set", "Bugs", *header], rows))


if __name__ == "__main__":
    main()
