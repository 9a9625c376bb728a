"""Rounding of any kind, which is told from all other faults by being nowhere smooth.

A wrong scale, key or stride gives an error that moves a little when the inputs move a little.
The error of rounding is drawn anew. Which inputs redraw it shows where the rounding is.
"""

from __future__ import annotations

import numpy as np

from attnd.conformance.experiments import Experiments, row_errors
from attnd.conformance.inputs import Array, Inputs
from attnd.conformance.models.model import Model, Models

_NUDGE = 0.06  # of a value's size, or of one unit of a score
_REDRAWN = 0.12  # a smooth error changes by under 0.01 of its square, and noise by 1


def _nudged(lab: Experiments, inputs: Inputs, name: str) -> Inputs:
    x = inputs.options[name] if name in inputs.options else getattr(inputs, name)
    noise = _NUDGE * lab.rng.standard_normal(x.shape)
    if name in ("q", "k"):
        other = np.nan_to_num(inputs.k if name == "q" else inputs.q)
        step = 1 / (abs(inputs.scale) * np.sqrt((other**2).sum(-1).mean()))
        return inputs.but(**{name: x + noise * step})
    size = {"v": np.nanstd(x), "alibi_slopes": 1 / lab.case.keys}.get(name, 1)
    return inputs.but(**{name: (x + noise * size).astype(np.float32)})


def _change(one: Array, other: Array) -> float:
    """The median row's: 0 if they are equal, and 1 if they have nothing in common."""
    sizes = (one**2 + other**2).sum(-1)
    return float(np.median(((one - other) ** 2).sum(-1) / sizes))


def _redraws(lab: Experiments, inputs: Inputs, name: str, least: float) -> bool:
    moved = _nudged(lab, inputs, name)
    before, after = lab.run(inputs), lab.run(moved)
    errors = row_errors(before, inputs.output)
    if not (rows := errors > lab.tolerance).any():
        return False
    smooth = _change(inputs.output[rows], moved.output[rows])
    change = _change((before - inputs.output)[rows], (after - moved.output)[rows])
    usual = (lab.roundoff / np.median(errors[rows])) ** 2  # the share of any kernel's rounding
    return bool(change > max(least + min(usual, 0.4), 16 * smooth))


def _place(names: set[str]) -> str:
    if names & {"mask", "alibi_slopes"} and not names & {"q", "k", "v"}:
        return "the bias"
    if names >= {"q", "k"}:
        return "the inputs or the sums" if "v" in names else "q and k, the logits or the weights"
    return " and ".join(sorted(names))


def _noisy_inputs(lab: Experiments, least: float) -> set[str]:
    inputs = lab.inputs
    if not np.array_equal(lab.run(inputs), lab.output):
        return set()
    biases = [
        n for n in ("mask", "alibi_slopes") if np.asarray(inputs.options.get(n)).dtype == "f4"
    ]
    calls = [inputs, lab.fresh(), lab.fresh()]
    return {n for n in ("q", "k", "v", *biases) if all(_redraws(lab, x, n, least) for x in calls)}


def is_mostly_noise(lab: Experiments) -> bool:
    return bool(_noisy_inputs(lab, 0.5))


def rounding_noise(lab: Experiments) -> Models:
    # Truncation is mostly a bias, but a slight one.
    if names := _noisy_inputs(lab, _REDRAWN / (3 if lab.errors.max() < 0.01 else 1)):
        yield Model(
            "rounding_noise",
            "rounding",
            f"Too few bits are kept of {_place(names)}. The error, up to {lab.errors.max():.2g} of "
            f"a row, is drawn anew by a slight change of {' or '.join(sorted(names))}, as only "
            "that of rounding is.",
            "Keep it in f32, or quantise it in smaller blocks.",
        )
