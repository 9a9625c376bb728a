"""Memory that is no input: an earlier call's, padding, and what was never written."""

from __future__ import annotations

import numpy as np

from attnd.conformance.experiments import Experiments, row_errors
from attnd.conformance.inputs import Array, Inputs
from attnd.conformance.models.model import Model, Models, nearest, span, where

_CLEAR = "Clear each buffer before it is read, or read only what this call has written."


def rows_that_remember(lab: Experiments) -> Array:
    """The rows whose output changes with the calls that come before."""
    one, other = (lab.run(lab.inputs, lab.case.earlier(seed)) for seed in (1, 2))
    return row_errors(one, other) > lab.tolerance


def stale_state(lab: Experiments) -> Models:
    if not lab.case.primed or not (rows := rows_that_remember(lab)).any():
        return

    if (row_errors(lab.run(lab.inputs), lab.output) > lab.tolerance).any():
        detail = (
            f"The output of {where(rows, lab.inputs)} changes when the same calls are repeated."
        )
        yield Model("unrepeatable", "garbage", detail, f"Look for a race. {_CLEAR}")

    def both_calls(inputs: Inputs) -> Array:
        """The output is linear in values, so each call's share shows with the other's at zero."""
        own = lab.run(inputs, [each.but(v=0) for each in lab.case.earlier()])
        left = lab.run(inputs.but(v=0))
        return own + left if left.any() else inputs.output

    said = f"The output of {where(rows, lab.inputs)} depends on the call before:"
    yield Model(
        "stale_state",
        "garbage",
        f"{said} that call's values are mixed in, as when a split or an accumulator that this call "
        "did not write is merged.",
        _CLEAR,
        both_calls,
    )
    yield Model(
        "stale_state",
        "garbage",
        f"{said} a maximum or a sum that it left behind changes the denominator.",
        _CLEAR,
        lambda inputs: inputs.output[..., None, :],
    )
    yield Model("stale_state", "garbage", said[:-1] + ".", _CLEAR)


def padding_leaks(lab: Experiments) -> Models:
    if not lab.case.poisoned:
        return
    clean = lab.inputs.but(**{name: np.nan_to_num(getattr(lab.inputs, name)) for name in "qkv"})
    wrong = {
        name: row_errors(lab.run(clean.but(**{name: getattr(lab.inputs, name)})), clean.output)
        > lab.tolerance
        for name in "qkv"
    }
    if leaking := [name for name, rows in wrong.items() if rows.any()]:
        spoilt = ~np.isfinite(lab.output)
        yield Model(
            "padding_leaks",
            "garbage",
            f"NaN in the padding of {' and '.join(leaking)} reaches {where(lab.wrong, clean)}. "
            "With finite padding the output is right, so it is read and then multiplied by 0 or "
            "added to -inf.",
            "Mask the loads of padding, or select the result, since 0 times NaN is NaN.",
            lambda inputs: np.where(
                spoilt & np.isnan([inputs.q.sum(), inputs.k.sum()]).any(), np.nan, inputs.output
            ),
            lambda x: [x, x.but(**{name: np.nan_to_num(getattr(x, name)) for name in "qkv"})],
        )


def unwritten_memory(lab: Experiments) -> Models:
    """With all values at zero, whatever else the output holds came from no input."""
    junk = lab.run(lab.inputs.but(v=0))
    spoilt = junk != 0
    if not spoilt.any() or lab.case.logits != "moderate" or lab.case.extreme:
        return
    channels = np.flatnonzero(spoilt.any((0, 1, 2)))
    place = where(spoilt.any(-1), lab.inputs)
    place += f", {span('channel', channels)}" * (len(channels) < junk.shape[3])
    if not np.isfinite(junk).all():
        cured = lab.whole_tiles_cure()
        yield Model(
            "unwritten_memory",
            "garbage",
            f"The output of {place} is not finite, even if every value is zero."
            + " With sizes that are multiples of 128, it is right." * bool(cured),
            _CLEAR,
            lambda inputs: np.where(spoilt, np.nan, inputs.output),
            sure=bool(cured) or not spoilt[spoilt.any(-1)].all(),
        )
        return
    said = (
        f"The output of {place} holds numbers that come from no value: it is not zero when all are."
    )

    def beside(inputs: Inputs) -> Array:
        return np.stack([lab.run(inputs.but(v=0)), inputs.output], -2)

    def instead(inputs: Inputs) -> Array:
        return np.where(spoilt, lab.run(inputs.but(v=0)), inputs.output)

    yield Model("unwritten_memory", "garbage", said, _CLEAR, instead)
    yield Model("unwritten_memory", "garbage", said, _CLEAR, beside)
    yield Model(
        "unwritten_memory",
        "garbage",
        said,
        _CLEAR,
        sure=bool(abs(junk).max() > lab.tolerance * abs(lab.inputs.output).mean()),
    )


def accumulator_kept(lab: Experiments) -> Models:
    """What a wrong row holds beside its own answer is the answer of another."""
    right, wrong = lab.inputs.output, lab.wrong
    if right[..., 0].size > 4096 or not np.isfinite(lab.output).all():
        return
    units = right / np.linalg.norm(right, axis=-1, keepdims=True).clip(min=1e-30)
    rest = lab.output - units * (units * lab.output).sum(-1, keepdims=True)
    source = nearest(rest, units.reshape(-1, right.shape[3]))
    own = (units * lab.output).sum(-1) > 0.2 * np.linalg.norm(right, axis=-1)
    if not own[wrong].all():
        return

    def predict(inputs: Inputs) -> Array:
        other = inputs.output.reshape(-1, right.shape[3])[source] * wrong[..., None]
        return np.stack([inputs.output, other], -2)

    others = np.isin(np.arange(wrong.size), source[wrong]).reshape(wrong.shape)
    if others.any():
        yield Model(
            "accumulator_kept",
            "garbage",
            f"The output of {where(wrong, lab.inputs)} also holds that of "
            f"{where(others, lab.inputs)}, as when an accumulator is not cleared between them.",
            _CLEAR,
            predict,
        )
