"""Takes a kernel through the cases."""

from __future__ import annotations

import sys
import time
import warnings

from attnd.conformance.cases import Case
from attnd.conformance.judge import Judge, Outcome
from attnd.conformance.report import Report
from attnd.conformance.suite import essentials
from attnd.diagnosis import Diagnosis

_MOST_WRONG = 12  # outputs, and
_MOST_FAILING = 40  # cases, after which nothing new is likely


def go_through(
    judge: Judge, suite: list[Case], report: Report, deadline: float, progress: bool
) -> tuple[dict[Case, Outcome], dict[Case, Diagnosis]]:
    """Returns the cases that fail, and those that pass but round more than they need."""
    failing, rough, shown = dict[Case, Outcome](), dict[Case, Diagnosis](), 0.0
    first = essentials(suite)
    # A fault shows most plainly where the numbers are not hard too.
    suite = [*dict.fromkeys(first + sorted(suite, key=lambda case: case.is_hard))]
    for done, case in enumerate(suite):
        late = time.monotonic() > deadline
        wrong = sum(isinstance(each, Diagnosis) for each in failing.values())
        enough = wrong >= _MOST_WRONG or len(failing) >= _MOST_FAILING
        if late or (enough and done >= len(first)):
            why = "time ran out" if late else "enough have failed"
            report.skipped.append(f"the last {len(suite) - done} cases, since {why}")
            report.sufficient = done >= len(first)
            if not failing:
                warnings.warn(f"attnd.check skipped {report.skipped[-1]}", stacklevel=1)
            break
        if progress and time.monotonic() > shown + 2:
            print(f"attnd: case {done + 1} of {len(suite)}, {len(failing)} failed", file=sys.stderr)
            shown = time.monotonic()
        try:
            found = judge.outcome(case)
        except NotImplementedError as error:
            if (note := f"cases that raise NotImplementedError: {error}") not in report.skipped:
                report.skipped.append(note)
            continue
        report.cases_run += 1
        if judge.is_failure(case, found):
            failing[case] = found
        elif isinstance(found, Diagnosis) and not found.passed:
            rough[case] = found
    report.rounding = [*map(str, rough)]
    return failing, rough
