"""Scores diagnosis on re-created faults. Arguments are SET or SET:FAULT,FAULT; the default is all.

A set is a module of this package with a list `BUGS`. Each fault is scored in two ways. `diagnose`
gets one output, on the inputs that show the fault. `check` gets the kernel, its dtype, its
kind of mask and the names of its features, as its author knows them, and must find its own inputs.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import math
import pkgutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import attnd
from attnd.conformance import FEATURES, Report
from attnd.conformance.cases import POSITIONAL, Case
from attnd.conformance.experiments import Experiments, Inconclusive
from attnd.conformance.subject import DTYPES, Subject
from attnd.diagnosis import Cause
from bench.bugs.kernel import Bug, Kernel
from bench.document import table

SECONDS = 120  # in which `check` must find a fault


class Outcome(NamedTuple):
    caught: bool
    right: bool  # the first cause has the fault's family
    confirmed: bool  # and is confirmed
    misled: bool  # a cause of another family is confirmed

    def __str__(self) -> str:
        return ", ".join(name for name, holds in self._asdict().items() if holds) or "missed"


def outcome(bug: Bug, causes: list[Cause]) -> Outcome:
    right = bool(causes) and causes[0].family in bug.families
    misled = any(cause.confirmed and cause.family not in bug.families for cause in causes)
    return Outcome(bool(causes), right, right and causes[0].confirmed, misled)


def diagnose(client: attnd.Client, bug: Bug, kernel: type[Kernel]) -> attnd.Diagnosis:
    inputs = bug.inputs(np.random.default_rng(0))
    return client.diagnose(**inputs, candidate=kernel()(**inputs))


def as_claimed(bug: Bug) -> tuple[Any, list[str], str]:
    """The kernel, its features and its dtype. One instance serves all calls, so it keeps state."""
    example, instance = bug.inputs(np.random.default_rng(0)), bug.kernel()
    given = {*example} & {*FEATURES}
    dtype = next(code for code, name in DTYPES.items() if name == example["q"].dtype.name)

    def kernel(q: Any, k: Any, v: Any, **options: Any) -> Any:
        if "mask" in options:
            mask, like = options["mask"], example["mask"]
            if (mask.dtype == bool) != (like.dtype == bool):
                raise NotImplementedError(f"a mask of {mask.dtype}")
            if mask.size == np.prod(shape := mask.shape[-like.ndim :]):
                options["mask"] = mask.reshape(shape)
        try:
            return instance(q=q, k=k, v=v, **options)
        except Exception as error:  # a re-creation need only take calls like its report's
            raise NotImplementedError(type(error).__name__) from error

    def fitness(features: set[str]) -> int:
        """On a plain call: 0 if it raises, 1 if it is wrong, and 2 if it is right."""
        case = Case("plain", dtype=dtype, queries=64, keys=64, features=frozenset(features))
        for variant in range(2 * case.is_valid()):
            lab = Experiments(subject, replace(case, variant=variant), 0.1, math.inf)
            with contextlib.suppress(Inconclusive), np.errstate(all="ignore"):
                return 1 if lab.wrong.any() else 2
        return 0

    # It cannot do without a feature if it does worse without.
    subject = Subject(kernel, "numpy", "cpu")
    best = fitness(given)
    required = set() if fitness(set()) >= max(best, 1) else {*given}
    for name in 2 * sorted(required):
        required -= {name} if fitness(required - {name}) >= max(best, 1) else set()
    lesser = {name: given - {name} for name in given - {"kv_lens", "cu_seqlens_q", "cu_seqlens_k"}}
    required |= {name for name, others in lesser.items() if fitness(others) < best}
    kernel.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in sorted(required)]
    )
    return kernel, sorted(given | ({"align"} if given & POSITIONAL else set())), dtype


def check(client: attnd.Client, bug: Bug, seconds: float | None = SECONDS) -> Report:
    kernel, features, dtype = as_claimed(bug)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"tensors": "numpy", "seconds": seconds, "folder": folder, "progress": False}
        return client.check(kernel, features, dtypes=[dtype], **settings)


def causes_of(report: Report) -> list[Cause]:
    return [failure.cause for failure in report.failures + report.warnings if failure.cause]


def _score(client: attnd.Client, bug: Bug) -> tuple[Outcome, Outcome, bool]:
    """Through `check`; from one output; and whether a correct kernel's output fails."""
    start = time.process_time()
    try:
        report = check(client, bug)
    except ValueError as error:  # it takes no plain call, and counts as missed
        report = Report(0, [], skipped=[str(error)])
    causes = diagnose(client, bug, bug.kernel).causes
    checked, diagnosed = outcome(bug, causes_of(report)), outcome(bug, causes)
    alarmed = not diagnose(client, bug, Kernel).passed
    print(f"\n{bug.name} ({', '.join(bug.families)}), {time.process_time() - start:.1f} s")
    print(f"  check: {checked}{'; as a warning' * bool(report.warnings)}")
    for failure in report.failures + report.warnings:
        print(f"    {str(failure.cause or failure.error).splitlines()[0]}")
        print(f"      with {failure.diagnosed or failure.case}")
    for note in [] if report.failures else report.skipped:
        print(f"    Skipped: {note}")
    names = "".join(f"; {cause.label}, {cause.family}" for cause in causes[:1])
    print(f"  diagnose: {diagnosed}{names}{'; the control fails' * alarmed}", flush=True)
    return checked, diagnosed, alarmed


def main() -> None:
    modules = [each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)])]
    engine, rows = attnd.Engine(threads=1), []
    for argument in sys.argv[1:] or [each for each in modules if each not in ("kernel", "score")]:
        name, _, only = argument.partition(":")
        bugs = getattr(importlib.import_module(f"bench.bugs.{name}"), "BUGS", [])
        scores = [_score(engine, bug) for bug in bugs if not only or bug.name in only.split(",")]
        if not scores:
            continue
        checked, diagnosed, alarms = zip(*scores, strict=True)
        for way, outcomes, controls in ("check", checked, ""), ("diagnose", diagnosed, sum(alarms)):
            counts = [str(sum(column)) for column in zip(*outcomes, strict=True)]
            rows.append([name, str(len(scores)), way, *counts, str(controls)])
    header = ["Caught", "Right family first", "Right and confirmed", "Confirmed wrongly"]
    print(f"\n{table(['Set', 'Faults', 'Through', *header, 'Controls that fail'], rows)}")


if __name__ == "__main__":
    main()
