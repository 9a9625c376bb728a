"""Faults of the online softmax: tiles or splits that are right within, but merged wrongly."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from attnd.conformance.experiments import Experiments
from attnd.conformance.inputs import Array, Inputs, share, softmax
from attnd.conformance.models.model import (
    TILES,
    Model,
    Models,
    first,
    regress,
    row_name,
    span,
    where,
)

_FIX = "Weigh each part by exp(its log-sum-exp - the whole's). Rescale sum and output alike."


class _Parts:
    """Each part's own softmax. Arrays are [B, H, Lq, parts]."""

    def __init__(self, starts: Array, inputs: Inputs) -> None:
        scores = inputs.scores()
        self.inputs, self.of_key = (
            inputs,
            np.searchsorted(starts, np.arange(scores.shape[3]), "right") - 1,
        )
        self.top = np.maximum.reduceat(scores, starts, -1)
        self.seen = self.top > -np.inf
        within = np.exp(scores - np.where(self.seen, self.top, 0)[..., self.of_key])
        self.total = np.add.reduceat(within, starts, -1)
        self.within = share(within, self.total[..., self.of_key])
        self.running = np.maximum.accumulate(self.top, -1)
        self.from_the_end = self.seen[..., ::-1].cumsum(-1)[..., ::-1]
        self.final = self.running[..., -1:]

    def sums(self, top: Array) -> Array:
        """Each part's sum of exp(score - top)."""
        return np.where(self.seen, self.total * np.exp(self.top - top), 0)

    def merged(self, weights: Array) -> Array:
        return self.inputs.weigh(self.within * weights[..., self.of_key])

    def outputs(self) -> Array:
        return np.stack([self.merged(pick) for pick in np.eye(self.top.shape[3])], -2)


# How a part may be weighed, in the output or in the denominator.
_RULES: dict[str, Callable[[_Parts], Array]] = {
    "is right": lambda p: p.sums(p.final),
    "is not rescaled when the maximum rises": lambda p: p.sums(p.running),
    "takes each part against its own maximum": lambda p: p.total,
    "weighs all parts alike": lambda p: p.seen * 1.0,
    "weighs parts by their maxima, without their sums": lambda p: share(p.sums(p.final), p.total),
    "has only the last part": lambda p: p.sums(p.final) * (p.from_the_end == 1),
    "has only the first part": lambda p: p.sums(p.final) * (p.seen.cumsum(-1) == 1),
    "lacks the last part": lambda p: p.sums(p.final) * (p.from_the_end > 1),
}


def _by_rule(starts: Array, above: str, below: str, inputs: Inputs) -> Array:
    parts = _Parts(starts, inputs)
    whole = _RULES[below](parts).sum(-1, keepdims=True) + np.exp(inputs.sink - parts.final)
    return parts.merged(share(_RULES[above](parts), np.nan_to_num(whole)))


def _by_powers(starts: Array, powers: Array, inputs: Inputs) -> Array:
    parts = _Parts(starts, inputs)
    logs = powers[0] * parts.top + powers[1] * np.log(parts.total)
    return parts.merged(softmax(np.where(parts.seen, logs, -np.inf), inputs.sink))


def _starts(lab: Experiments) -> Array:
    """The keys at which the ratio of used to right weights jumps."""
    edges = np.zeros(lab.inputs.k.shape[2], bool)
    for inputs in lab.inputs, lab.fresh(), lab.fresh():
        gains, known = lab.log_gains(lab.read_weights(inputs, times=3), inputs.weights)
        jumps = abs(np.diff(gains)) * (known[..., 1:] & known[..., :-1])
        edges[1:] |= (jumps > 6 * lab.roundoff).any((0, 1, 2))
    starts = np.array([0, *np.flatnonzero(edges)])
    step = int(np.gcd.reduce(starts))  # a tile in which no maximum rose leaves no edge
    return np.arange(0, len(edges), step) if step >= 16 else starts


def wrong_merge(lab: Experiments) -> Models:
    inputs, keys = lab.inputs, lab.inputs.k.shape[2]
    starts = _starts(lab)
    if len(starts) > max(keys / 8, 2):
        return
    # If only the denominator is wrong, the weights show no edges.
    tilings = [starts] if len(starts) > 1 else [np.arange(0, keys, 1 << n) for n in range(4, 11)]
    for tiling in (each for each in tilings if len(each) > 1):
        said = (
            f"Keys are taken in {len(tiling)} parts, of which the second starts at key {tiling[1]}."
        )
        pairs = [("is right", rule) for rule in _RULES]
        if len(starts) > 1:
            pairs = [(rule, other) for rule in _RULES for other in (rule, "is right")]
        for above, below in pairs:
            rule = f"The output {above}, and the denominator {below}."
            rule = (
                f"The merge {above}."
                if above == below
                else rule.replace("output is right", "numerator is right")
            )
            predict = partial(_by_rule, tiling, above, below)
            yield Model("wrong_merge", "normalisation", f"{said} {rule}", _FIX, predict)
    if len(starts) > 1:
        parts = _Parts(starts, inputs)
        used = np.add.reduceat(lab.weights, starts, -1)
        known = parts.seen & (used > 1e-4)
        powers = regress(np.log(used), known, [parts.top, np.log(parts.total)])
        yield Model(
            "wrong_merge",
            "normalisation",
            f"Parts that start at {span('key', starts)} are weighed by exp({powers[0]:.3g} maximum "
            f"+ {powers[1]:.3g} log sum), where both factors should be 1. log2(e) is 1.44.",
            _FIX,
            partial(_by_powers, starts, powers),
        )


def hidden_keys_in_sum(lab: Experiments) -> Models:
    def predict(x: Inputs) -> Array:
        return x.weigh(x.visible * softmax(np.where(x.stored, x.capped(x.logits), -np.inf), x.sink))

    detail = "Hidden keys count in the denominator, as when the mask follows the softmax."
    yield Model("wrong_denominator", "normalisation", detail, "Mask the scores first.", predict)


def parts_misweighted(lab: Experiments) -> Models:
    """By a rule that is not known. It still predicts that each part is right within."""
    starts, wrong = _starts(lab), lab.wrong
    if len(starts) > lab.inputs.v.shape[3] / 8 or lab.inputs.k.shape[2] < 16 * len(starts):
        return
    row = first(lab.errors == lab.errors.max())
    used, right = (np.add.reduceat(x[row], starts) for x in (lab.weights, lab.inputs.weights))
    factors = ", ".join(f"{each:.3g}" for each in np.where(right > 0, share(used, right), 1))
    detail = (
        f"In {where(wrong, lab.inputs)}, the parts that start at {span('key', starts)} are right "
        f"within, but weighed wrongly: by {factors} in {row_name(row)}."
        if len(starts) > 1
        else f"In {where(wrong, lab.inputs)}, the weights are in the right proportions, but the "
        f"denominator is wrong: the output of {row_name(row)} is {factors} times the right one."
    )

    def predict(x: Inputs) -> Array:
        return _Parts(starts, x).outputs()

    # Rounding or overflow of the sums would look the same, and so would parts that are dropped.
    plain = lab.case.logits in ("moderate", "rising", "large") and lab.case.keys < 4096
    sure = plain and (len(starts) > 1 or lab.errors.max() > 0.06) and (used > 0)[right > 1e-3].all()
    name = "parts_misweighted" if len(starts) > 1 else "wrong_denominator"
    yield Model(name, "normalisation", detail, _FIX, predict, sure=bool(sure))


def channels_misweighted(lab: Experiments) -> Models:
    """Some channels of the accumulator miss the rescaling that the others get."""
    errors = abs(lab.output - lab.inputs.output)[lab.wrong].mean(0)
    odd = errors > np.sqrt(errors.max() * errors.min())
    if errors.min() > errors.max() / 8:
        return

    def predict(starts: Array, x: Inputs) -> Array:
        return np.where(
            odd, _by_rule(starts, "is not rescaled when the maximum rises", "is right", x), x.output
        )

    for tile in (each for each in TILES if each < lab.case.keys):
        detail = (
            f"The accumulator's {span('channel', np.flatnonzero(odd))} are not rescaled when the "
            f"maximum rises between tiles of {tile} keys."
        )
        starts = np.arange(0, lab.inputs.k.shape[2], tile)
        yield Model("wrong_merge", "normalisation", detail, _FIX, partial(predict, starts))
