"""Faults of the logits: their scale, and the softcap."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from attnd.conformance.experiments import Experiments, row_errors
from attnd.conformance.inputs import Array, Inputs, share
from attnd.conformance.models.model import (
    TILES,
    Model,
    Models,
    centred,
    factor_name,
    regress,
    span,
    where,
)

_SCALE = "Scale once, by the call's scale. Add log2(e) only with exp2. Check each scale's index."
_CAP = "Compute cap * tanh(score / cap) after the scale, and before the bias and any log2(e)."


def _rescaled(factors: Array, inputs: Inputs) -> Array:
    return inputs.attend(inputs.scores(inputs.logits * factors))


def _scales(lab: Experiments) -> Iterator[tuple[str, Array]]:
    """The factor on the logits: one for all, and then one for each of ever smaller groups."""
    # Small logits keep every weight readable, and the softcap out of the way.
    tame = lab.inputs.options.get("softcap", 20) / 20 / lab.inputs.logits.std()
    inputs = lab.inputs.but(q=lab.inputs.q * 2 ** np.floor(np.log2(tame)))
    gains, known = lab.log_gains(lab.read_weights(inputs), inputs.weights)
    x, y = centred(inputs.logits, known), centred(gains, known)
    for axes in (0, 1, 2, 3), (2, 3), (3,):
        factors = 1 + share((x * y).sum(axes, keepdims=True), (x * x).sum(axes, keepdims=True))
        odd = np.broadcast_to(abs(factors[..., 0] - 1) > 2 * lab.roundoff, x.shape[:3])
        if odd.any():
            worst = factor_name(factors.flat[abs(factors - 1).argmax()], inputs)
            most = "as much as " * (factors.size > 1)
            yield f"In {where(odd, inputs)}, the logits are multiplied by {most}{worst}.", factors
    keys = np.arange(x.shape[3])
    for tile in (each for each in TILES[::-1] if each < len(keys) <= 40 * each):
        terms = [inputs.logits * (keys // tile == i) for i in range(keys[-1] // tile + 1)]
        factors = 1 + regress(gains, known, terms)
        listed = ", ".join(f"{each:.3g}" for each in factors[:6])
        yield (
            f"Each tile of {tile} keys has a scale of its own: {listed} times the right one.",
            (factors[keys // tile]),
        )


def negative_scale(lab: Experiments) -> Models:
    inputs = lab.inputs
    if inputs.scale > 0:
        return
    mirrored = inputs.but(q=-inputs.q, scale=-inputs.scale)
    if row_errors(lab.run(mirrored), inputs.output).max() <= lab.tolerance:
        detail = "A negative scale is wrong, though the same logits from a positive one are right."
        fix = "Scale the scores before taking their maximum, and take no root of the scale."
        yield Model("negative_scale", "scale", detail, fix)


def wrong_scale(lab: Experiments) -> Models:
    for detail, factors in _scales(lab):
        # Logits of zero may as well come from a q or k that is never loaded.
        sure = bool(abs(factors).min() > 1e-3)
        yield Model("wrong_scale", "scale", detail, _SCALE, partial(_rescaled, factors), sure=sure)


def channel_gains(lab: Experiments) -> Models:
    """A factor for each channel of the dot product."""
    inputs = lab.inputs
    q, k = np.nan_to_num(inputs.q) * inputs.scale, inputs.by_query_head(inputs.k)
    gains, known = lab.log_gains(lab.weights, inputs.weights)
    if not 1.5 * q.shape[3] < known.sum() <= known.size < (1 << 22) / q.shape[3]:
        return
    terms = [q[..., c, None] * k[..., None, :, c] for c in range(q.shape[3])]
    factors = 1 + regress(gains, known, terms)
    whole = abs(factors - np.rint(factors)).max() < 0.2
    factors = np.rint(factors) if whole else factors
    if (odd := abs(factors - 1) > 0.05).any():
        yield Model(
            "channels_lost" if whole else "wrong_scale",
            "indexing" if whole else "scale",
            f"In the dot product, {span('channel', np.flatnonzero(odd))} count "
            f"{factors[odd][0] + 0:.3g} times.",
            "Loop over the whole head size once, with its last partial tile.",
            lambda x: x.attend(
                x.scores((x.q * factors) @ x.by_query_head(x.k).swapaxes(2, 3) * x.scale)
            ),
        )


def _capped(height: float, width: float, inputs: Inputs) -> Array:
    scores = height * np.tanh(inputs.logits / width) + inputs.alibi + inputs.mask
    return inputs.attend(np.where(inputs.allowed, scores, -np.inf))


def wrong_softcap(lab: Experiments) -> Models:
    inputs, cap = lab.inputs, lab.inputs.options.get("softcap")
    if not cap:
        return
    model = partial(Model, "wrong_softcap", "bias")
    yield model("The softcap is not applied.", _CAP, partial(_capped, 1e9, 1e9))

    def late(hidden: bool, x: Inputs) -> Array:
        scores = np.where(x.allowed, x.logits + x.alibi + x.mask, -np.inf)
        counted = x.stored & x.rows[..., None] if hidden else x.allowed
        return x.attend(np.where(counted, x.capped(scores), -np.inf))

    said = "The softcap follows the bias and the mask"
    yield model(
        f"{said}.",
        _CAP,
        lambda x: x.attend(np.where(x.visible, x.capped(x.logits + x.alibi + x.mask), -np.inf)),
    )
    for hidden in False, True:
        yield model(f"{said}, and lifts hidden keys to -{cap:g}.", _CAP, partial(late, hidden))

    gains, known = lab.log_gains(lab.weights, inputs.weights)
    used = centred(gains + inputs.capped(inputs.logits), known)

    def fit(width: float) -> tuple[float, float, float]:
        curve = centred(np.tanh(inputs.logits / width), known)
        height = float(share((curve * used).sum(), (curve * curve).sum()))
        return ((used - height * curve) ** 2).sum(), height, width

    height = width = cap
    for reach in 7.0 / 4 ** np.arange(9):
        _, height, width = min(map(fit, width * np.exp(np.linspace(-reach, reach, 11))))
    yield model(
        f"The softcap is {height:.4g} tanh(s / {width:.4g}), not {cap:g} tanh(s / {cap:g}).",
        _CAP,
        partial(_capped, height, width),
    )
    # Any other function of the logit alone, such as a clamp or a poor tanh.
    knots = np.unique(np.quantile(inputs.logits[known], np.linspace(0, 1, 41)))
    hats = [np.interp(inputs.logits, knots, row) for row in np.eye(len(knots))]
    curve = regress(used, known, hats)
    curve -= np.interp(0, knots, curve)
    yield model(
        f"The softcap has another curve: it turns {knots[-2]:.3g} into {curve[-2]:.3g}, "
        f"not {inputs.capped(knots[-2]):.3g}.",
        _CAP,
        lambda x: x.attend(x.scores(0 * x.logits) + np.interp(x.logits, knots, curve)),
        judged=lambda x: ((x.logits < knots[-1]) | ~x.visible).all(-1),
    )


def _head_factors(given: Array, right: Array) -> Array:
    sums = [(each * right).sum((2, 3), keepdims=True) for each in (given, right)]
    return np.where(sums[1] == 0, 1, share(*sums))


def _head_scales(given: Array, inputs: Inputs) -> Array:
    """The factor on each head's logits that best gives this output, by Gauss-Newton."""
    logs = np.zeros((*inputs.q.shape[:2], 1, 1))
    for _ in range(10):
        now, later = (_rescaled(np.exp(logs + step), inputs) for step in (0, 1e-4))
        slope = (later - now) / 1e-4
        sums = [(each * slope).sum((2, 3), keepdims=True) for each in (given - now, slope)]
        logs += share(*sums).clip(-1, 1)
    return np.exp(logs)


def scales_of_each_call(lab: Experiments) -> Models:
    """A factor for each head that depends on the data, as the scale of a quantised tensor does."""
    inputs = lab.inputs
    fix = "Check that each sequence and head is multiplied by its own scale, once."

    def said(factors: Array) -> tuple[str, str]:
        worst = factors.flat[abs(factors - 1).argmax()]
        return f"In {where(lab.wrong, inputs)},", f"by a factor for each head, such as {worst:.3g}."

    lab.afford(100)
    # With few rows or keys, a factor that is fitted anew would fit a wrong denominator too.
    if inputs.q_lens.max() < 4 or inputs.kv_lens.max() < 8:
        return
    gains = _head_factors(lab.output, inputs.output)
    one_tile = Experiments(lab.subject, replace(lab.case, queries=16, keys=16), 0, lab.deadline)
    if gains.all() and "sinks" not in inputs.options and one_tile.errors.max() > lab.tolerance:
        yield Model(
            "output_gain",
            "scale",
            "{} the output is multiplied {}".format(*said(gains)),
            fix,
            lambda x: x.output * _head_factors(lab.run(x), x.output),
        )
    if (scales := _head_scales(lab.output, inputs)).min() > 0.01:
        yield Model(
            "wrong_scale",
            "scale",
            "{} the logits are multiplied {}".format(*said(scales)),
            fix,
            lambda x: _rescaled(_head_scales(lab.run(x), x), x),
        )
