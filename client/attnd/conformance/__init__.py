"""A conformance suite for someone else's attention kernel. docs/diagnosis.md describes it."""

from __future__ import annotations

import inspect
import math
import sys
import tempfile
import time
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnd._calls import encode
from attnd.conformance.cases import FEATURES, GROUPS, Case, cases, essentials
from attnd.conformance.report import Failure, Report
from attnd.conformance.shrinking import read_weights, shrink, worst_error
from attnd.conformance.subject import Kernel, Subject, meet
from attnd.diagnosis import Diagnosis
from attnd.errors import InvalidRequest

if TYPE_CHECKING:
    from attnd.client import Client

__all__ = ["FEATURES", "GROUPS", "Failure", "Report", "run"]

_MOST_KINDS = 8  # of failure, and
_MOST_FAILING = 40  # cases, after which nothing new is likely
_TOO_ROUGH = 8  # times the noise floor, on moderate logits

# Shapes that a kernel may refuse outright, each with a plain case of its kind.
_SHAPES = {
    "group_size": [2, 3, 4, 8],
    "value_width": [32],
    "width": [32, 40, 80, 96, 128, 256],
    "page": [1, 16, 32, 128],
}


@dataclass
class _Run:
    client: Client
    subject: Subject
    report: Report
    folder: Path | None
    allow_rounding: bool
    deadline: float

    def judge(self, case: Case) -> Diagnosis | str:
        """A text says how the kernel failed to give an output."""
        arguments = self.subject.convert(case.arguments(), case.dtype)
        try:
            results = self.subject.run(arguments)
        except NotImplementedError:
            raise
        except Exception as error:
            return f"The kernel raised {type(error).__name__}: {error}"
        try:
            return self.client.diagnose(**arguments, **results)
        except (InvalidRequest, TypeError) as error:
            if getattr(error, "field", "candidate") not in ("candidate", "lse"):
                raise
            return f"The kernel's result is malformed: {error}"

    def is_failure(self, case: Case, found: Diagnosis | str) -> bool:
        if isinstance(found, str) or found.severity == "fault":
            return True
        rough = found.accuracy.rel_l2 > _TOO_ROUGH * found.noise_floor
        return rough and case.logits == "moderate" and not self.allow_rounding

    def still_fails(self, case: Case, found: Diagnosis | str) -> bool:
        """A diagnosis of each step would be slow, so this goes by the error's size."""
        try:
            if isinstance(found, str) or found.causes[0].name == "wrong_lse":
                return _kind(self.judge(case)) == _kind(found)
            return worst_error(self.client, self.subject, case) > _tolerance(found)
        except Exception:
            return False

    def examine(self, case: Case, found: Diagnosis | str) -> Failure:
        deadline = min(time.monotonic() + 3, self.deadline)
        small = shrink(case, lambda each: self.still_fails(each, found), deadline)
        again = self.judge(small)
        if not self.is_failure(small, again):
            small, again = case, found
        if isinstance(found, str) or isinstance(again, str):
            return Failure(case.group, str(small), self.save(small, False), None, str(again))
        weights = read_weights(self.client, self.subject, small, _tolerance(found))
        # A small case may fit several causes, so the large one has the last word.
        best = found if found.causes[0].confirmed or not again.causes[0].confirmed else again
        failure = Failure(case.group, str(small), self.save(small, True), best, weights=weights)
        failure.diagnosed = str(case if best is found else small)
        return failure

    def save(self, case: Case, with_output: bool) -> Path:
        self.folder = self.folder or Path(tempfile.mkdtemp(prefix="attnd-check-"))
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"{case.group}-{case.dtype}-{case.seed}.safetensors"
        arguments = self.subject.convert(case.arguments(), case.dtype)
        results = self.subject.run(arguments) if with_output else {}
        path.write_bytes(b"".join(encode(arguments | results)))
        return path

    def go_through(self, suite: list[Case], progress: bool) -> None:
        report, kinds, shown = self.report, dict[str, Failure](), 0.0
        first = essentials(suite)
        suite = [*dict.fromkeys(first + suite)]
        for done, case in enumerate(suite):
            failing = sum(each.count for each in report.failures)
            if (
                time.monotonic() > self.deadline
                or failing >= _MOST_FAILING
                or len(kinds) >= _MOST_KINDS
            ):
                why = "enough have failed" if time.monotonic() <= self.deadline else "time ran out"
                report.skipped.append(f"the last {len(suite) - done} cases, since {why}")
                report.sufficient = done >= len(first)
                if not failing:
                    warnings.warn(f"attnd.check skipped {report.skipped[-1]}", stacklevel=1)
                return
            if progress and time.monotonic() > shown + 2:
                print(f"attnd: case {done + 1} of {len(suite)}, {failing} failed", file=sys.stderr)
                shown = time.monotonic()
            try:
                found = self.judge(case)
            except NotImplementedError as error:
                if (note := f"cases that raise NotImplementedError: {error}") not in report.skipped:
                    report.skipped.append(note)
                continue
            report.cases_run += 1
            if not self.is_failure(case, found):
                report.rounding += [] if isinstance(found, str) or found.passed else [str(case)]
            elif _kind(found) in kinds:
                kinds[_kind(found)].count += 1
            else:
                report.failures.append(kinds.setdefault(_kind(found), self.examine(case, found)))


def _tolerance(found: Diagnosis) -> float:
    return min(_TOO_ROUGH * found.noise_floor, 0.1)


def _kind(found: Diagnosis | str) -> str:
    if isinstance(found, str):
        return found.partition(":")[0]
    return " ".join(f"{cause.name} {cause.family}" for cause in found.causes[:1])


def _claimed(kernel: Kernel, features: Collection[str] | None) -> set[str]:
    if features is None:
        try:
            return {*inspect.signature(kernel).parameters} & {*FEATURES}
        except ValueError:  # a built-in has no signature
            return set()
    claimed = {*features.replace(",", " ").split()} if isinstance(features, str) else {*features}
    if unknown := claimed - {*FEATURES}:
        raise ValueError(f"features holds {min(unknown)!r}, but may hold {', '.join(FEATURES)}")
    return claimed | ({"kv_lens"} if "block_table" in claimed else set())


def _without_refused_shapes(subject: Subject, suite: list[Case], report: Report) -> list[Case]:
    plain = Case("plain", dtype=report.dtypes[0], queries=64, keys=64)
    for name, sizes in _SHAPES.items():
        features = frozenset({"block_table", "kv_lens"} if name == "page" else ())
        for size in sizes:
            meant = {c for c in suite if getattr(c, name) == size and features <= c.features}
            changes: dict[str, Any] = {name: size, "features": features}
            if meant and (refusal := subject.refusal(replace(plain, **changes))):
                report.skipped.append(
                    f"{name.replace('_', ' ')} {size}, for {refusal.splitlines()[0][:100]}"
                )
                suite = [case for case in suite if case not in meant]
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
    progress: bool = True,
) -> Report:
    deadline = time.monotonic() + (seconds or math.inf)
    if unknown := {*groups} - {*GROUPS}:
        raise ValueError(f"groups holds {min(unknown)!r}, but may hold {', '.join(GROUPS)}")
    claimed = _claimed(kernel, features)
    subject, taken = meet(kernel, tensors, dtypes, device)
    report = Report(seed, taken)
    suite = [case for case in cases(claimed, taken, seed) if case.group in groups]
    suite = _without_refused_shapes(subject, suite, report)
    place = Path(folder) if folder else None
    _Run(client, subject, report, place, allow_rounding, deadline).go_through(suite, progress)
    return report
