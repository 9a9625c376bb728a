"""Numbers that leave their range, and rows or tiles that see no key."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from attnd.conformance.experiments import Experiments, row_errors
from attnd.conformance.inputs import Array, Inputs
from attnd.conformance.models.model import TILES, Model, Models, where

_SUBTRACT = "Start the maximum at -inf, keep it and the sums in f32, and subtract it before exp."


def _filled(rows: Array, fill: float, inputs: Inputs) -> Array:
    return np.where(rows[..., None], fill, inputs.output)


def empty_rows(lab: Experiments) -> Models:
    inputs, wrong = lab.inputs, lab.wrong
    empty = inputs.rows & ~inputs.visible.any(-1)
    if (wrong & ~empty).any() or lab.case.poisoned:
        return
    said = f"Rows that see no key, as in {where(wrong, inputs)},"
    fix = "Give zeros where the denominator is zero."
    if np.isfinite(lab.output).all():
        weights = lab.weights
        if (weights.sum(-1)[wrong] > 0).all():
            yield Model(
                "empty_rows",
                "visibility",
                f"{said} give a mean of hidden values, as when those have a finite score.",
                f"Hide keys with -inf. {fix}",
                lambda x: np.where(wrong[..., None], x.weigh(weights), x.output),
            )
        return
    predict = partial(_filled, wrong, np.nan)
    if not inputs.kv_lens[wrong.any((1, 2))].any():
        # Rows that are empty for another reason show whether it divides 0 by 0.
        hidden = inputs.but(q=-np.inf, k=1)
        if np.isfinite(lab.run(hidden)[~wrong]).all():
            yield Model(
                "unwritten_memory",
                "garbage",
                f"A sequence with no keys gives NaN, in {where(wrong, inputs)}. Rows whose scores "
                "are all -inf do not, so its accumulator or output is never written.",
                "Write zeros for a sequence that has no tile to run.",
                predict,
            )
    yield Model("empty_rows", "normalisation", f"{said} give NaN.", fix, predict)


def hidden_tile(lab: Experiments) -> Models:
    lost, visible = ~np.isfinite(lab.output).all(-1), lab.inputs.visible
    if not lost.any() or lab.case.poisoned:
        return
    for tile in TILES[::-1]:
        starts = np.arange(0, visible.shape[3], tile)
        hidden = ~np.logical_or.reduceat(visible, starts, -1)
        last = ((lab.inputs.kv_lens - 1) // tile)[:, None, None, None]
        hidden &= starts // tile <= last
        for which, rows in (
            ("its first", hidden[..., 0]),
            ("its last", (hidden & (starts // tile == last)).any(-1)),
            ("a whole", hidden.any(-1)),
        ):
            rows = rows & lab.inputs.rows
            # A kernel that skips the tiles which no row of a block sees spoils only some of them.
            if (rows == lost).all() or (tile == TILES[0] and (rows >= lost).all()):
                yield Model(
                    "hidden_tile",
                    "range",
                    f"A row gives NaN if it sees no key in {which} tile of {tile}, as in "
                    f"{where(lost, lab.inputs)}. Its maximum there is -inf, or a fill value.",
                    "Guard each exp(x - maximum) against a maximum that has seen no key.",
                    partial(_filled, lost, np.nan),
                    sure=bool((rows == lost).all() or (lab.inputs.rows & ~rows).any()),
                )


def _largest(x: Array, inputs: Inputs) -> Array:
    return np.where(inputs.visible, x, -np.inf).max(-1)


def _value_sum(x: Inputs) -> Array:
    return abs(x.output).max(-1) / x.weights.max(-1)


# What may overflow: the input that drives it, its size in each row, and the fix.
_QUANTITIES: dict[str, tuple[str, Callable[[Inputs], Array], str]] = {
    "its largest score is above ": ("q", lambda x: x.scores().max(-1), _SUBTRACT),
    "its largest score is below -": ("q", lambda x: -x.scores().max(-1), _SUBTRACT),
    "a logit is above ": ("q", lambda x: _largest(x.logits, x), "Use a tanh that saturates."),
    "a logit is below -": ("q", lambda x: _largest(-x.logits, x), "Keep logits in f32."),
    "a logit's size is above ": ("q", lambda x: _largest(abs(x.logits), x), "Keep logits in f32."),
    "a logit, even a hidden one, is above ": ("q", lambda x: x.logits.max(-1), "Mask first."),
    "a hidden logit is above its largest score by ": (
        "q",
        lambda x: x.logits.max(-1) - x.scores().max(-1),
        "Take the maximum after the mask.",
    ),
    "its scores lie further apart than ": (
        "q",
        lambda x: x.scores().max(-1) + _largest(-x.scores(), x),
        "Subtract the maximum over all tiles and splits, and let exp underflow to 0.",
    ),
    "its sum of weighted values is above ": ("v", _value_sum, "Accumulate values in f32."),
    "its sink is above its largest score by ": (
        "sinks",
        lambda x: x.sink[..., 0] - x.scores().max(-1),
        "Count the sink in the maximum.",
    ),
    "its mask's size is above ": ("mask", lambda x: _largest(abs(x.mask), x), _SUBTRACT),
}


def _scaled(name: str, factor: float, inputs: Inputs) -> Inputs:
    return inputs.but(**{name: factor * inputs.options.get(name, getattr(inputs, name, 0))})


def _sweep(lab: Experiments, name: str) -> list[tuple[Inputs, Array]]:
    """Scales an input down until the kernel is right, and then closes in on where that starts."""
    calls = [(lab.inputs, lab.output)]

    def is_right(power: float) -> bool:
        inputs = _scaled(name, 2.0**-power, lab.inputs)
        calls.append((inputs, output := lab.run(inputs)))
        return bool((row_errors(output, inputs.output) < 0.25).all())

    low, high = 0.0, next((float(p) for p in (2, 4, 8, 16, 32, 64, 112) if is_right(p)), 0)
    while high - low > 0.1:
        middle = (low + high) / 2
        low, high = (low, middle) if is_right(middle) else (middle, high)
    return calls if high else []


def _limit(
    lab: Experiments, words: str, calls: list[tuple[Inputs, Array]]
) -> Iterator[tuple[float, Model]]:
    """Each with how far the sizes of right and of wrong rows overlap."""
    name, measure, fix = _QUANTITIES[words]
    fill = 0.0 if np.isfinite(lab.output).all() else np.nan
    sizes, outputs = np.stack([measure(x) for x, _ in calls]), np.stack([y for _, y in calls])
    bad = np.stack([row_errors(y, x.output) >= 0.25 for x, y in calls])
    blank = bad & (~outputs.any(-1) if fill == 0 else ~np.isfinite(outputs).all(-1))
    for prone in lab.inputs.visible.any(-1), bad.any(0):
        if not (blank & prone).any() or not (~blank & prone).any():
            continue
        low, high = sorted([sizes[bad].min(), sizes[~blank & prone].max()])
        if not (low > 8 and high < 8 * low):
            continue

        def judged(x: Inputs, low: float = low, high: float = high) -> Array:
            return ~((measure(x) > low / 1.5) & (measure(x) < high * 1.1))

        def predict(x: Inputs, prone: Array = prone, high: float = high) -> Array:
            return _filled(prone & (measure(x) > high), fill, x)

        def trials(x: Inputs, low: float = low) -> list[Inputs]:
            tame = min(low / 4, 30 if name == "q" else np.inf) / np.nanmax(measure(x)[lab.wrong])
            return [x, _scaled(name, 2 ** np.floor(np.log2(abs(tame))), x)]

        yield (
            max(sizes[~blank & prone].max() / sizes[bad].min(), 1),
            Model(
                "out_of_range",
                "range",
                f"A row gives {'zeros' if fill == 0 else 'NaN or infinity'} once {words}"
                f"{np.sqrt(low) * np.sqrt(high):.3g} or so, as in {where(bad[0], lab.inputs)}.",
                fix,
                predict,
                trials,
                judged,
            ),
        )


def out_of_range(lab: Experiments) -> Models:
    case = lab.case
    if not (case.logits != "moderate" or case.values != "moderate" or case.extreme):
        return
    for name in "q", "v", "sinks", "mask":
        if name not in "qv" and lab.inputs.options.get(name, np.array(True)).dtype == bool:
            continue
        if lab.errors.max() < 0.25 or not (calls := _sweep(lab, name)):
            continue
        driven = [words for words, (driver, _, _) in _QUANTITIES.items() if driver == name]
        fits = [each for words in driven for each in _limit(lab, words, calls)]
        yield from (model for _, model in sorted(fits, key=lambda each: round(each[0], 1)))
        if name == "q":
            yield from _finite_scores(lab, calls[-1][0])
        yield Model(
            "out_of_range",
            "range",
            f"The output of {where(lab.wrong, lab.inputs)} is right once {name} is scaled down.",
            _SUBTRACT,
            sure=not (np.isfinite(lab.output).all() and lab.output[lab.wrong].any()),
        )


def _finite_scores(lab: Experiments, edge: Inputs) -> Models:
    """`edge` is the case, scaled to where the fault begins."""
    hidden = ~lab.inputs.visible & lab.inputs.rows[..., None]
    if (lab.weights * hidden).max() > 0.01 or not lab.weights[lab.wrong].any():
        tops = edge.scores().max(-1)[lab.wrong]
        fill = tops.min()
        reached = hidden & (lab.read_weights(lab.inputs.but(q=lab.inputs.q.mean((0, 1, 2)))) > 0)
        detail = (
            "Hidden keys take the weight once a row's scores are below about "
            f"{fill:.2g}, as in {where(lab.wrong, lab.inputs)}: they have a finite score."
        )

        def filled(x: Inputs) -> Array:
            return x.attend(np.where(reached, fill, x.scores()))

        if fill < -100:
            yield Model("finite_fill", "range", detail, "Hide keys with -inf.", filled)
    limit = _largest(abs(edge.logits), edge)[lab.wrong].max()
    yield Model(
        "logits_clamped",
        "range",
        f"Logits saturate at about {limit:.2g}, so larger ones all weigh the same.",
        "Keep logits in f32, and do not clamp them.",
        lambda x: x.attend(x.scores(x.logits.clip(-limit, limit))),
    )
