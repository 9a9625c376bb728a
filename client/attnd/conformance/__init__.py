"""A conformance suite for someone else's attention kernel. docs/diagnosis.md describes it."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from attnd.conformance.cases import FEATURES, Case
from attnd.conformance.examiner import Examiner
from attnd.conformance.judge import Judge
from attnd.conformance.report import Failure, Report
from attnd.conformance.runner import go_through
from attnd.conformance.subject import Kernel, Subject, meet
from attnd.conformance.suite import GROUPS, SHAPES, cases

if TYPE_CHECKING:
    from attnd.client import Client

__all__ = ["FEATURES", "GROUPS", "Failure", "Report", "run"]

_GRACE = 20  # seconds past the deadline, in which failures are still examined


def _parameters(kernel: Kernel) -> list[inspect.Parameter]:
    try:
        return [p for p in inspect.signature(kernel).parameters.values() if p.name in FEATURES]
    except ValueError:  # a built-in has no signature
        return []


def _plain(kernel: Kernel) -> Case:
    """A call with only the features that have no default in the kernel's signature."""
    required = frozenset(p.name for p in _parameters(kernel) if p.default is p.empty)
    return Case("plain", queries=64, keys=64, features=required, required=required)


def _claimed(kernel: Kernel, features: Collection[str] | None) -> set[str]:
    if features is None:
        return {parameter.name for parameter in _parameters(kernel)}
    claimed = {*features.replace(",", " ").split()} if isinstance(features, str) else {*features}
    if unknown := claimed - {*FEATURES}:
        raise ValueError(f"features holds {min(unknown)!r}, but may hold {', '.join(FEATURES)}")
    return claimed | ({"kv_lens"} if "block_table" in claimed else set())


def _without_refused_shapes(subject: Subject, suite: list[Case], report: Report) -> list[Case]:
    plain = replace(_plain(subject.kernel), dtype=report.dtypes[0])
    for name, sizes in SHAPES.items():
        features = plain.features | ({"block_table", "kv_lens"} if name == "page" else set())
        refusals = {}
        for size in sizes:
            changes: dict[str, Any] = {name: size, "features": features}
            meant = any(getattr(c, name) == size and features <= c.features for c in suite)
            if meant and (refusal := subject.refusal(replace(plain, **changes))):
                refusals[size] = refusal.splitlines()[0][:100]
        if name == "page" and len(refusals) == len(sizes):
            continue  # it claims pages, so it must take some size
        report.skipped += [
            f"{name.replace('_', ' ')} {n}, for {why}" for n, why in refusals.items()
        ]
        suite = [c for c in suite if not (getattr(c, name) in refusals and features <= c.features)]
    return suite


def run(
    client: Client,
    kernel: Kernel,
    features: Collection[str] | None = None,
    *,
    dtypes: Sequence[object] | None = None,
    tensors: str | None = None,
    device: str = "cpu",
    groups: Collection[str] = GROUPS,
    seed: int = 0,
    seconds: float | None = 45,
    allow_rounding: bool = False,
    folder: str | Path | None = None,
    html: str | Path | None = None,
    progress: bool = True,
) -> Report:
    deadline = time.monotonic() + (seconds or math.inf)
    if unknown := {*groups} - {*GROUPS}:
        raise ValueError(f"groups holds {min(unknown)!r}, but may hold {', '.join(GROUPS)}")
    claimed, plain = _claimed(kernel, features), _plain(kernel)
    subject, taken = meet(kernel, plain, tensors, dtypes, device)
    report = Report(seed, taken)
    suite = [case for case in cases(claimed, taken, seed, plain.required) if case.group in groups]
    suite = _without_refused_shapes(subject, suite, report)
    judge = Judge(client, subject, allow_rounding)
    examiner = Examiner(judge, Path(folder) if folder else None, deadline + _GRACE)
    with np.errstate(all="ignore"):
        failing, rough = go_through(judge, suite, report, deadline, progress)
        report.failures = examiner.failures(failing)
        report.warnings = [] if failing else examiner.roughest(rough)
    if html:
        Path(html).write_text(report.page(), "utf-8")
    return report
