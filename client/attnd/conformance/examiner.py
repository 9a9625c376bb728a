"""Turns failing cases into a report's failures: finds their causes, and the smallest of each."""

from __future__ import annotations

import contextlib
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from attnd._calls import encode
from attnd.conformance.cases import Case
from attnd.conformance.experiments import Experiments, Inconclusive
from attnd.conformance.explain import as_guess, explain
from attnd.conformance.judge import TOO_ROUGH, Judge, Outcome, roughness
from attnd.conformance.models.memory import rows_that_remember
from attnd.conformance.picture import picture
from attnd.conformance.report import Failure
from attnd.conformance.shrinking import shrink
from attnd.diagnosis import Cause, Diagnosis

# The least queries and keys of each examination. One shape may fit causes that another tells apart.
_ROOMS = [(8, 48), (20, 140), (8, 70), (8, 48)]
# A fault of one family can look like a fault of a later one, but seldom the other way round.
_FAMILIES = [
    *("garbage", "indexing", "visibility", "scale"),
    *("bias", "normalisation", "range", "rounding", None),
]


@dataclass
class _Finding:
    original: Case
    lab: Experiments
    diagnosis: Diagnosis  # of the experiments' case
    cause: Cause

    def rank(self) -> tuple[bool, bool, int]:
        return self.lab.case.is_hard, not self.cause.confirmed, _FAMILIES.index(self.cause.family)


def _kind(found: Outcome) -> str:
    if isinstance(found, str):
        return found.partition(":")[0]
    return " ".join(cause.name for cause in found.causes[:1])


def _includes(case: Case, small: Case) -> bool:
    """Whether a failing case has all that made another fail."""
    alike = case.logits if "moderate" not in (case.logits, small.logits) else small.logits
    traits = {*replace(small, primed=False, logits=alike).traits}
    return small.features <= case.features and traits <= {*case.traits}


def _distance(one: Case, other: Case) -> int:
    """In what shrinking keeps."""
    return sum(getattr(one, name) != getattr(other, name) for name in ("width", "page", "variant"))


def _next(left: list[Case], findings: list[_Finding]) -> Case:
    """A plain case of a handy size, and then those least like the ones before."""

    def order(case: Case) -> tuple[bool, bool, bool, int, int]:
        covered = any(_includes(case, each.lab.case) for each in findings)
        handy = 2 < case.queries < 600 and 32 < case.keys < 1200 and case.page > 1
        distance = min((_distance(case, each.original) for each in findings), default=0)
        return covered and len(findings) > 1, case.is_hard, not handy, -distance, len(case.features)

    return min(left, key=order)


@dataclass
class Examiner:
    judge: Judge
    folder: Path | None
    deadline: float

    def _lab(self, case: Case, found: Diagnosis) -> Experiments:
        lab = Experiments(self.judge.subject, case, 0, self.deadline)
        floor = found.noise_floor
        lab.tolerance = min(max(lab.errors.max() / 2, 2.5 * floor), TOO_ROUGH * floor, 0.1)
        return lab

    def _worst_error(self, case: Case) -> float:
        """A diagnosis of each step of shrinking would be slow, so that goes by this."""
        try:
            return float(Experiments(self.judge.subject, case, 0, self.deadline).errors.max())
        except Inconclusive:
            return 0

    def _shrunk_alike(self, case: Case, found: Outcome) -> Case:
        def fails(each: Case) -> bool:
            with contextlib.suppress(NotImplementedError):
                return _kind(self.judge.outcome(each)) == _kind(found)
            return False

        return shrink(case, fails, self.deadline)

    def _save(self, case: Case, with_output: bool) -> Path:
        subject = self.judge.subject
        self.folder = self.folder or Path(tempfile.mkdtemp(prefix="attnd-check-"))
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"{case.group}-{case.dtype}-{case.seed}.safetensors"
        arguments = subject.convert(case.inputs().arguments(), case.dtype)
        for earlier in case.earlier():
            subject.prime(earlier)
        results = subject.run(arguments) if with_output else {}
        path.write_bytes(b"".join(encode(arguments | results)))
        return path

    def _roomy(self, case: Case, found: Diagnosis, room: tuple[int, int]) -> Case:
        """A smaller case whose error is of the same kind, so that it is the same fault's."""
        lab = self._lab(replace(case, primed=True), found)
        case = replace(case, primed=bool(rows_that_remember(lab).any()))
        worst, empty = self._worst_error(case), case.inputs().has_empty_rows
        low, high = max(lab.tolerance, min(worst / 2, 0.15)), 5 * worst

        def fails(each: Case) -> bool:
            return low < self._worst_error(each) <= high and each.inputs().has_empty_rows <= empty

        grown = replace(case, queries=max(case.queries, room[0]), keys=max(case.keys, room[1]))
        case = grown if grown != case and grown.is_valid() and fails(grown) else case
        # Just past a tile's edge, a fault touches too few keys to show its kind.
        small = shrink(case, fails, self.deadline, room)
        wider = replace(small, keys=small.keys + 21)
        wider = wider if wider.is_valid() else replace(wider, queries=wider.keys)
        return wider if 0 < small.keys % 64 < 12 and wider.is_valid() and fails(wider) else small

    def _find(self, case: Case, found: Diagnosis, room: tuple[int, int]) -> _Finding:
        lab = Experiments(self.judge.subject, case, 0.1, self.deadline)
        with contextlib.suppress(Inconclusive, NotImplementedError):
            roomy = self._roomy(case, found, room)
            again = self.judge.outcome(roomy)
            if isinstance(again, str) or again.passed:
                roomy, again = case, found
            lab, found = self._lab(roomy, again), again
        return _Finding(case, lab, found, explain(lab, found, self.judge.diagnose))

    def _failure(self, finding: _Finding, cause: Cause) -> Failure:
        lab, group = finding.lab, finding.original.group
        if cause.name == "wrong_lse":
            small = self._shrunk_alike(lab.case, finding.diagnosis)
        else:
            least = 2 * lab.tolerance
            small = shrink(lab.case, lambda each: self._worst_error(each) > least, self.deadline)
        diagnosis = replace(finding.diagnosis, causes=[cause])
        failure = Failure(group, str(small), self._save(small, True), diagnosis, count=0)
        failure.diagnosed = str(lab.case)
        with contextlib.suppress(Inconclusive):
            failure.picture = picture(lab)
        return failure

    def _findings(self, failing: dict[Case, Diagnosis]) -> list[_Finding]:
        """The likeliest root cause comes first."""
        left, findings = [*failing], list[_Finding]()
        for room in _ROOMS[: len(left)]:
            case = _next(left, findings)
            covered = any(_includes(case, each.lab.case) for each in findings)
            families = [each.cause.family for each in findings if each.cause.confirmed]
            agreed = len(families) > len({*families})
            if covered and (agreed or len(findings) > 2 or (families and case.keys > 1200)):
                break
            left.remove(case)
            findings.append(self._find(case, failing[case], room))
        findings.sort(key=_Finding.rank)
        family = findings[0].cause.family
        return sorted(findings, key=lambda f: not (f.cause.confirmed and f.cause.family == family))

    def wrong_outputs(self, failing: dict[Case, Diagnosis]) -> list[Failure]:
        kept: list[tuple[_Finding, Failure]] = []
        for finding in self._findings(failing) if failing else []:
            cause = finding.cause
            if any(
                _includes(finding.lab.case, each.lab.case) or each.cause.name == cause.name
                for each, _ in kept
            ):
                continue
            if kept and cause.confirmed and cause.family != kept[0][0].cause.family:
                cause = as_guess(cause, " The first failure's cause may have this effect too.")
            kept.append((finding, self._failure(finding, cause)))
        for case in failing:
            own = [failure for each, failure in kept if case == each.original]
            alike = [failure for each, failure in kept if _includes(case, each.lab.case)]
            [*own, *alike, kept[0][1]][0].count += 1
        return [failure for _, failure in kept]

    def failures(self, failing: dict[Case, Outcome]) -> list[Failure]:
        errors: dict[str, Failure] = {}
        for case, found in failing.items():
            if isinstance(found, str) and _kind(found) in errors:
                errors[_kind(found)].count += 1
            elif isinstance(found, str):
                small = self._shrunk_alike(case, found)
                error = again if isinstance(again := self.judge.outcome(small), str) else found
                path = self._save(small, False)
                errors[_kind(found)] = Failure(case.group, str(small), path, None, error)
        wrong = {case: found for case, found in failing.items() if isinstance(found, Diagnosis)}
        return [*self.wrong_outputs(wrong), *errors.values()]

    def roughest(self, rough: dict[Case, Diagnosis]) -> list[Failure]:
        """Explains rounding that is far above the floor, though it fails no case."""
        cases = [case for case in rough if roughness(rough[case]) > TOO_ROUGH / 2]
        cases.sort(key=lambda case: (rough[case].accuracy.rel_l2 > 0.3, -roughness(rough[case])))
        return self.wrong_outputs({case: rough[case] for case in cases[:2]})[:1]
