"""Finds a failure's cause: fits models to experiments, and tests each on inputs it has not seen."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from attnd.conformance.experiments import Experiments, Inconclusive, row_errors
from attnd.conformance.inputs import Array, Inputs
from attnd.conformance.models import (
    elements,
    limits,
    logits,
    memory,
    merging,
    noise,
    placement,
    rounding,
    weights,
)
from attnd.conformance.models.model import Model, Models, where
from attnd.diagnosis import Cause, Diagnosis

Fit = Callable[[Experiments], Models]
Diagnose = Callable[[Inputs], Diagnosis]

# The first model that predicts is the cause, so a narrow one precedes any that includes it.
_OF_ANY_OUTPUT: list[Fit] = [
    memory.stale_state,
    memory.padding_leaks,
    logits.negative_scale,
    limits.empty_rows,
    limits.out_of_range,
    limits.hidden_tile,
    memory.unwritten_memory,
]
_OF_FINITE_OUTPUT: list[Fit] = [
    placement.strides_swapped,
    weights.fixed_weights,
    logits.wrong_scale,
    logits.wrong_softcap,
    logits.scales_of_each_call,
    placement.output_moved,
    weights.foreign_keys,
    logits.channel_gains,
    placement.channels_overrun,
    placement.channels_paired,
    placement.queries_moved,
    merging.hidden_keys_in_sum,
    merging.wrong_merge,
]
_OF_ROUNDING: list[Fit] = [
    rounding.state_rounded,
    rounding.splits_rounded,
    rounding.product_rounded,
    noise.rounding_noise,
]
_COSTLY_OR_LOOSE: list[Fit] = [
    merging.parts_misweighted,
    placement.values_moved,
    placement.keys_moved,
    memory.accumulator_kept,
    merging.channels_misweighted,
    elements.elements_moved,
]
# A diagnosis fits these to each row anew, so finding them again predicts nothing.
_REFITTED = {
    *("wrong_keys", "parts_misweighted", "wrong_denominator", "keys_replaced", "wrong_data"),
    *("uneven_scale", "uneven_slopes"),
}
_TRIALS = 3  # fresh calls that a model must predict
_ENOUGH = 0.95  # of the squared error, for a model to be confirmed
_PROMISING = 0.7  # and for it to be the guess


def _compare(model: Model, inputs: Inputs, given: Array) -> tuple[Array, Array]:
    """Each row's error against the model, and against the right output."""
    assert model.predict
    predicted, right, judged = model.predict(inputs), inputs.output, model.judged(inputs)
    if predicted.ndim > given.ndim:
        basis = np.nan_to_num(predicted)
        factors = np.nan_to_num(given)[..., None, ::2] @ np.linalg.pinv(basis[..., ::2], 1e-6)
        predicted = (factors @ basis)[..., 0, 1::2]
        given, right = given[..., 1::2], right[..., 1::2]
    return row_errors(given, predicted)[judged], row_errors(given, right)[judged]


class _Search:
    def __init__(self, lab: Experiments) -> None:
        self.lab, self.guesses = lab, list[Cause]()

    def score(self, model: Model, calls: list[tuple[Inputs, Array]]) -> tuple[float, bool]:
        """The share of the error that the model removes, and whether it leaves every row right."""
        pairs = [_compare(model, inputs, given) for inputs, given in calls]
        left, error = (np.concatenate(each).clip(max=1) for each in zip(*pairs, strict=True))
        wrong = error > self.lab.tolerance
        if not wrong.any():
            return 0, False
        explains = 1 - (left[wrong] ** 2).sum() / (error[wrong] ** 2).sum()
        # Readings carry the kernel's rounding, and a replay of rounding may round the other way.
        allowed = max(1.5 * self.lab.tolerance, error.max() / 200)
        allowed = max(allowed, error.max() / 2) if model.family == "rounding" else allowed
        return max(float(explains), 0), bool(left.max() <= allowed)

    def test(self, model: Model) -> Cause:
        lab = self.lab
        if not model.predict:
            return Cause(model.name, 0, model.detail, model.fix, model.family, model.sure)
        explains, holds = self.score(model, [(lab.inputs, lab.output)])
        holds &= model.sure
        if explains >= _PROMISING or model.name == "out_of_range":
            trials = [each for _ in range(_TRIALS) for each in model.trials(lab.fresh())]
            explains, holds = self.score(model, [(each, lab.run(each)) for each in trials])
        enough = 0.85 if model.family == "rounding" else _ENOUGH
        confirmed = holds and model.sure and explains >= enough
        return Cause(model.name, explains, model.detail, model.fix, model.family, confirmed)

    def causes(self, fits: list[Fit]) -> Iterator[Cause]:
        for fit in fits:
            with contextlib.suppress(Inconclusive, np.linalg.LinAlgError):
                for model in fit(self.lab):
                    cause = self.test(model)
                    if cause.confirmed:
                        yield cause
                    elif cause.explains >= _PROMISING or not model.sure:
                        self.guesses.append(cause)


def _numbers(cause: Cause) -> list[float]:
    return [float(each) for each in re.findall(r"\d+(?:\.\d+)?", cause.detail)]


def _replayed(lab: Experiments, found: Diagnosis, diagnose: Diagnose) -> Iterator[Cause]:
    """A fault that a diagnosis has replayed, if fresh inputs give it again, with its numbers."""
    if (
        len(found.causes) != 1
        or not (cause := found.causes[0]).confirmed
        or cause.name in _REFITTED
    ):
        return
    for again in diagnose(lab.fresh()).causes[:1]:
        alike = (again.name, again.family, again.confirmed) == (cause.name, cause.family, True)
        numbers = _numbers(cause), _numbers(again)
        if alike and len(numbers[0]) == len(numbers[1]) and np.allclose(*numbers, rtol=0.02):
            yield cause


def _crosstalk(lab: Experiments) -> Iterator[Cause]:
    """Changes all that the worst row should not read, one tensor at a time."""
    inputs, other = lab.inputs, lab.fresh()
    b, h, i = np.unravel_index(lab.errors.argmax(), lab.errors.shape)
    for name in "qkv":
        changed = getattr(other, name).copy()
        own = (b, h, i) if name == "q" else (b, h // lab.case.group_size, slice(inputs.kv_lens[b]))
        changed[own] = getattr(inputs, name)[own]
        errors = row_errors(lab.run(inputs.but(**{name: changed})), lab.output)
        if errors[b, h, i] > lab.tolerance and np.isfinite(lab.output).all():
            place = where(errors == errors[b, h, i], inputs)
            detail = f"The output of {place} changes with parts of {name} that are not its own."
            yield Cause("wrong_data", 0, detail, "Check strides and offsets.", "indexing", False)


def as_guess(cause: Cause, reason: str = "") -> Cause:
    detail = f"A guess: {cause.detail.removeprefix('A guess: ')}{reason}"
    return replace(cause, confirmed=False, detail=detail)


def _guess(search: _Search, found: Diagnosis) -> Cause:
    """Dependence that an experiment has shown outweighs a model that nearly fits."""
    first = found.causes[:1]
    guesses = [each for each in search.guesses if each.family == "garbage" and not each.explains]
    if search.lab.case.strains_range:
        guesses += [each for each in first if each.family == "rounding" and each.confirmed]
        guesses += [each for each in search.guesses + first if each.family == "range"]
    with contextlib.suppress(Inconclusive):
        guesses += _crosstalk(search.lab)
    guesses += [each for each in first if each.confirmed or each.family == "rounding"]
    guesses += sorted(search.guesses, key=lambda each: -each.explains)
    return as_guess([*guesses, *first][0])


def explain(lab: Experiments, found: Diagnosis, diagnose: Diagnose) -> Cause:
    """`found` is the diagnosis of the experiments' case."""
    search = _Search(lab)

    def confirmed() -> Iterator[Cause]:
        if not lab.wrong.any():  # the lse is wrong, or the output by little
            yield from _replayed(lab, found, diagnose)
            return
        yield from search.causes(_OF_ANY_OUTPUT)
        if not np.isfinite(lab.output).all():
            yield from _replayed(lab, found, diagnose)
            return
        noisy = noise.is_mostly_noise(lab)
        yield from search.causes([] if noisy else _OF_FINITE_OUTPUT)
        yield from _replayed(lab, found, diagnose)
        yield from search.causes(_OF_ROUNDING + _COSTLY_OR_LOOSE)

    with np.errstate(all="ignore"):
        with contextlib.suppress(Inconclusive, NotImplementedError):
            for cause in confirmed():
                # With such numbers one key takes all the weight, and any model may fit.
                if not lab.case.strains_range or cause.family in ("range", "rounding"):
                    return cause
        return _guess(search, found)
