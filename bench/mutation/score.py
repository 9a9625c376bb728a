"""Prints the share of mutants that the suite catches, and its verdicts on correct kernels."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import attnd
from attnd.conformance import FEATURES
from attnd.conformance.judge import Judge
from attnd.conformance.subject import Subject
from attnd.conformance.suite import cases, essentials
from bench.bugs.kernel import Call, Kernel
from bench.mutation.correct import KERNELS
from bench.mutation.fuzzing import changes_a_result
from bench.mutation.mutants import Mutant, mutants

TAKEN = [field.name for field in dataclasses.fields(Call) if field.name in FEATURES]


def as_function(kernel: Kernel) -> Callable[..., Any]:
    return lambda q, k, v, **options: kernel(q=q, k=k, v=v, **options)


def verdict(client: attnd.Client, kernel: Kernel) -> str:
    """In f32. It stops at the first wrong output, since `check` would take long to explain it."""
    function, suite = as_function(kernel), cases(TAKEN, ["f32"], 0)
    judge, raises = Judge(client, Subject(function, "numpy", "cpu")), False
    for case in dict.fromkeys(essentials(suite) + suite):
        found = judge.outcome(case)
        raises |= isinstance(found, str)
        if not isinstance(found, str) and judge.is_failure(case, found):
            return "wrong output"
    # `check` skips the shapes that a kernel refuses, so not every exception is a failure.
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(ValueError):
        settings = {"dtypes": ["f32"], "seconds": None, "folder": folder, "progress": False}
        if not raises or client.check(function, TAKEN, **settings):
            return "missed"
    return "exception"


def verdicts(client: attnd.Client, some: Iterable[Mutant]) -> Iterator[tuple[Mutant, str]]:
    """Each mutant that changes a result, and what the suite catches it by."""
    for mutant in some:
        with np.errstate(all="ignore"):
            if changes_a_result(kernel := mutant.build()):
                yield mutant, verdict(client, kernel)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["held-out", "tuning", "correct"])
    parser.add_argument("--most", type=int, help="of the mutants")
    arguments, engine = parser.parse_args(), attnd.Engine(threads=1)
    if arguments.part == "correct":
        for kind in KERNELS:
            report = engine.check(as_function(kind()), TAKEN, seconds=None, progress=False)
            print(f"{kind.__name__}: {report}", flush=True)
        return
    some, counts = mutants(arguments.part == "held-out")[: arguments.most], Counter[str]()
    for mutant, found in verdicts(engine, some):
        counts[found] += 1
        if found == "missed":
            print(f"Missed {mutant}", flush=True)
    caught = counts.total() - counts["missed"]
    print(
        f"Of {len(some)} {arguments.part} mutants, {counts.total()} change a result. The suite "
        f"catches {caught} ({caught / max(counts.total(), 1):.1%}), of which "
        f"{counts['exception']} only by an exception."
    )


if __name__ == "__main__":
    main()
