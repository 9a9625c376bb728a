"""The verdict on one case."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from attnd.conformance.cases import Case
from attnd.conformance.inputs import Inputs
from attnd.conformance.subject import Subject
from attnd.diagnosis import Diagnosis
from attnd.errors import InvalidRequest

if TYPE_CHECKING:
    from attnd.client import Client

TOO_ROUGH = 8  # times the noise floor

Outcome = Diagnosis | str  # a text says how the kernel failed to give an output


def roughness(found: Diagnosis) -> float:
    """The error, in noise floors."""
    return found.accuracy.rel_l2 / max(found.noise_floor, 1e-30)


@dataclass
class Judge:
    client: Client
    subject: Subject
    allow_rounding: bool = False

    def diagnose(self, inputs: Inputs) -> Diagnosis:
        arguments = self.subject.convert(inputs.arguments(), inputs.dtype)
        return self.client.diagnose(**arguments, **self.subject.run(arguments))

    def outcome(self, case: Case) -> Outcome:
        arguments = self.subject.convert(case.inputs().arguments(), case.dtype)
        for earlier in case.earlier():
            self.subject.prime(earlier)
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

    def is_failure(self, case: Case, found: Outcome) -> bool:
        if isinstance(found, str) or found.severity == "fault":
            return True
        rough = not found.passed and roughness(found) > TOO_ROUGH
        return rough and case.logits == "moderate" and not self.allow_rounding
