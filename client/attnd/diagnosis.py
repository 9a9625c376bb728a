"""The reply of /v1/diagnose. docs/diagnosis.md explains each field."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from attnd.results import record


@dataclass
class Comparison:
    pcc: float | None
    rel_l2: float
    max_abs: float
    gain: float | None
    nonfinite: int

    def __post_init__(self) -> None:  # either may have come as "Infinity"
        self.rel_l2, self.max_abs = float(self.rel_l2), float(self.max_abs)


@dataclass
class Head(Comparison):
    batch: int
    head: int


@dataclass
class Stage(Comparison):
    verdict: str
    output_rel_l2: float


@dataclass
class Row:
    batch: int
    head: int
    row: int
    rel_l2: float


@dataclass
class Cause:
    name: str
    explains: float
    detail: str
    fix: str
    family: str | None
    confirmed: bool

    @property
    def label(self) -> str:
        """The name, for where it stands alone."""
        return self.name if self.confirmed else f"{self.name} (a guess)"

    def __str__(self) -> str:
        kind = f"{self.name} ({self.family or 'no family'})"
        if self.confirmed:
            return f"Confirmed cause: {kind}. {self.detail}\n  Fix: {self.fix}"
        return f"Not confirmed: {kind}. {self.detail}\n  If so: {self.fix}"


@dataclass
class Diagnosis:
    verdict: str
    accuracy: Comparison
    noise_floor: float  # relative L2
    causes: list[Cause]
    stages: dict[str, Stage]  # those that were judged
    inputs: dict[str, Any]
    worst_rows: list[Row]
    heads: list[Head]
    severity: str
    where: str
    keys: dict[str, Any]
    channels: list[float]  # the relative L2 of each
    lse: dict[str, Any]

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @staticmethod
    def parse(values: dict[str, Any]) -> Diagnosis:
        return Diagnosis(
            values["verdict"],
            record(Comparison, values["accuracy"]),
            float(values["noise_floor"]["rel_l2"]),
            [record(Cause, each) for each in values["causes"]],
            {name: record(Stage, each) for name, each in values["stages"].items() if each},
            values["inputs"],
            [
                record(Row, each | {"rel_l2": float(each["rel_l2"])})
                for each in values["worst_rows"]
            ],
            [record(Head, each) for each in values["heads"]],
            values["severity"],
            values["where"],
            values["keys"],
            [float("nan" if each is None else each) for each in values["channels"]],
            values["lse"],
        )

    def __str__(self) -> str:
        accuracy, inputs = self.accuracy, self.inputs
        pcc = "undefined" if accuracy.pcc is None else f"{accuracy.pcc:.6f}"
        lines = [
            f"{self.verdict.upper()}: PCC {pcc}, relative L2 {accuracy.rel_l2:.3g} "
            f"(noise floor {self.noise_floor:.3g}), {accuracy.nonfinite} values not finite"
        ]
        for cause in self.causes:
            verb = "explains" if cause.confirmed else "would explain"
            share = f"  It {verb} {cause.explains:.1%} of the error."
            lines += [str(cause), share] if cause.explains else [str(cause)]
        lines += [] if self.passed else [f"Severity: {self.severity}. {self.where}".rstrip()]
        lines += [f"Stage {name}: {each.verdict}" for name, each in self.stages.items()]
        lines.append(
            f"Logits range from {float(inputs['logit_min']):.4g} "
            f"to {float(inputs['logit_max']):.4g}."
        )
        for name, outliers in inputs["outlier_channels"].items():
            if outliers:
                lines.append(
                    f"Outlier channels of {name}: {[each['channel'] for each in outliers]}"
                )
        if not self.passed:
            lines += [
                f"Worst: batch {r.batch}, head {r.head}, row {r.row}, relative L2 {r.rel_l2:.3g}"
                for r in self.worst_rows[:3]
            ]
        return "\n".join(lines)
