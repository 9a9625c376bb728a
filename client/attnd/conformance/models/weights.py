"""Faults that do not depend on q or k: the keys that count, their bias, and the denominator.

With q at zero, one reading gives a factor for each query and key. If the fault is of this kind,
those factors times exp of the right logits predict any call. What they look like then names it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from attnd.conformance.experiments import Experiments
from attnd.conformance.inputs import Array, Inputs, share, softmax
from attnd.conformance.models.merging import wrong_merge
from attnd.conformance.models.model import (
    Model,
    Models,
    centred,
    factor_name,
    first,
    regress,
    row_name,
    span,
    where,
)

Predict = Callable[[Inputs], Array]
_OFFSETS = "Check the strides and offsets of k and v, the page table, and the map of heads."


def _predict(table: Array, rest: Array, gain: Array, inputs: Inputs) -> Array:
    """`table` is [B, H, Lq, keys]: a row's own, or those of all sequences and heads in a line."""
    k, v = (np.nan_to_num(x).astype(float) for x in (inputs.k, inputs.v))
    if table.shape[3] == k.shape[2]:
        k, v = inputs.by_query_head(k), inputs.by_query_head(v)
    else:
        k, v = k.reshape(-1, k.shape[3]), v.reshape(-1, v.shape[3])
    logits = inputs.capped(np.nan_to_num(inputs.q) @ k.swapaxes(-1, -2) * inputs.scale)
    return gain * softmax(logits + np.log(table), np.log(rest)) @ v


def _predictors(lab: Experiments, table: Array) -> tuple[Predict, Predict]:
    """What a row's weights lack of 1 is a term of the denominator, or else a gain."""
    total = table.sum(-1, keepdims=True)
    whole = (abs(total - 1) < lab.roundoff) & ("sinks" not in lab.case.features)
    rest, sunk = np.where(whole, 0, 1 - total).clip(min=0), 1 - lab.flat.weights.sum(-1)[..., None]
    gain = share(total, 1 - sunk)
    return (
        partial(_predict, table, rest, 1),
        partial(_predict, share(table, gain), sunk.clip(min=0), gain),
    )


def _bias(lab: Experiments, gains: Array, known: Array, predict: Predict) -> Models:
    inputs = lab.inputs
    odd = abs(centred(gains, known)) > 4 * lab.roundoff
    rows = odd.any(-1)
    terms = {"mask": ("The mask", inputs.mask), "alibi_slopes": ("ALiBi's bias", inputs.alibi)}
    terms = {name: each for name, each in terms.items() if centred(each[1], known).any()}
    fix = "Add the bias once, after the scale and the softcap. With exp2, multiply it by log2(e)."
    for noun, term in terms.values():
        factor = 1 + regress(gains, known, [term])[0]
        if abs(centred(gains - (factor - 1) * term, known)).max() < 8 * lab.roundoff + 1e-4:
            detail = f"{noun} is multiplied by {factor_name(round(factor, 3), inputs)}."
            yield Model("wrong_bias_gain", "bias", detail, fix, predict)
            return
    if "mask" in terms:
        yield from _mask_misread(lab)
    row = first(rows)
    right = (inputs.mask + inputs.alibi)[row]
    key = int(abs(centred(gains, known))[row].argmax())
    detail = (
        f"The bias is wrong in {where(rows, inputs)}. In {row_name(row)}, key {key} gets "
        f"{right[key] + gains[row][key] - np.median(gains[row][known[row]]):.4g}, "
        f"not {right[key]:.4g}."
    )
    if "alibi_slopes" in terms:
        line = np.s_[row[0], row[1]]
        ratio = 1 + regress(gains[line], known[line], [inputs.alibi[line]])[0]
        slope = inputs.options["alibi_slopes"][row[1]]
        detail += f" That head's slope seems to be {ratio * slope:.4g}, not {slope:.4g}."
    # Rounding scatters a bias about the right line, where another fault bends or tilts the line.
    steps = np.diff(gains)[known[..., 1:] & known[..., :-1]]
    rounds = min((steps > 1e-4).mean(), (steps < -1e-4).mean()) > 0.01 and abs(
        centred(gains, known)
    ).max() < 2**-6 * max(abs(inputs.mask[known]).max(), -inputs.alibi.min())
    if rounds:
        detail = f"The bias, or the positions in it, are rounded. {detail}"
        yield Model("bias_rounded", "rounding", detail, "Keep them in f32.", predict)
    else:
        yield Model("wrong_bias", "bias", detail, fix, predict)


def _mask_misread(lab: Experiments) -> Models:
    mask = lab.inputs.options["mask"]

    def marked(bits: Array) -> Inputs:
        bits = bits.reshape(mask.shape)
        return lab.flat.but(mask=bits if mask.dtype == bool else bits - 1.0)

    found = lab.trace(mask.size, marked)
    own = np.broadcast_to(np.arange(mask.size).reshape(mask.shape), found.shape)
    if not (moved := (found >= 0) & (found != own) & lab.wrong[..., None]).any():
        return
    source, place = np.where(found < 0, own, found), first(moved)

    def predict(inputs: Inputs) -> Array:
        read = inputs.but(mask=inputs.options["mask"].take(source))
        return read.output

    yield Model(
        "mask_misread",
        "indexing",
        f"The mask of {where(moved.any(-1), lab.inputs)} is read from another place. That of "
        f"{row_name(place)}, key {place[3]} comes from "
        "sequence {}, head {}, row {}, key {}: ".format(*np.unravel_index(found[place], mask.shape))
        + f"offset {found[place]}, not {own[place]}.",
        "Check the mask's strides, its broadcasting, and the width of its offsets.",
        predict,
    )


def _visibility(lab: Experiments, dropped: Array, extra: Array, predict: Predict) -> Models:
    inputs, rows = lab.inputs, (dropped | extra).any(-1)
    row = np.unravel_index((dropped | extra).sum(-1).argmax(), rows.shape)
    changes = [
        f"{span('key', np.flatnonzero(keys[row]))} {'are' if keys[row].sum() > 1 else 'is'} {what}"
        for keys, what in ((dropped, "dropped"), (extra, "seen, though hidden"))
        if keys[row].any()
    ]
    if (dropped == dropped[row])[rows].all() and (extra == extra[row])[rows].all():
        detail = f"In {where(rows, inputs)}, {', and '.join(changes)}."
    else:
        detail = (
            f"The wrong keys count in {where(rows, inputs)}. "
            f"In {row_name(row)}, {', and '.join(changes)}."
        )
    if not lab.flat_weights[rows].any() and inputs.visible[rows].all():
        yield Model(
            "rows_unwritten",
            "indexing",
            f"The output of {where(rows, inputs)} stays zero.",
            "Launch enough blocks for every row, with the last partial tile.",
            predict,
        )
    if "block_table" in inputs.options and dropped.any() and (extra & ~inputs.stored).any():
        yield Model("keys_misplaced", "indexing", detail, _OFFSETS, predict)
    if "mask" in inputs.options:
        yield from _mask_misread(lab)
    if (
        0 < lab.flat_weights[row].sum() < lab.flat.weights[row].sum() * 0.9
        and "sinks" not in inputs.options
    ):
        detail += " The denominator still counts them, as when values are read from another place."
        yield Model("keys_misplaced", "indexing", detail, _OFFSETS, predict, sure=False)
        return
    fix = "Check the bounds of the loop over keys, and the test that hides a key."
    yield Model("wrong_keys", "visibility", detail, fix, predict)


def _denominator(lab: Experiments, with_term: Predict, with_gain: Predict) -> Models:
    inputs, given, right = lab.inputs, lab.flat_weights.sum(-1), lab.flat.weights.sum(-1)
    gains = np.where(right > 0, share(given, right), 1)
    if not (rows := abs(gains - 1) > 1.5 * lab.roundoff).any():
        return
    row = np.unravel_index(abs(gains - 1).argmax(), rows.shape)
    term = np.exp(lab.flat.scores()[row]).sum() * (1 / given[row] - 1)
    place = where(rows, inputs)
    alike = gains[0, 0][(lab.flat.scores()[0, 0] == lab.flat.scores()[0, 0, 0]).all(-1)]
    if (np.diff(np.sort(alike)) > 3 * lab.roundoff).sum() > max(len(alike) / 2, 3):
        detail = f"In {place}, rows with the same query and keys each get another denominator."
        fix = "Clear the running sum and maximum."
        yield Model("stray_sums", "garbage", detail, fix, lambda x: x.output[..., None, :])
    if "sinks" in inputs.options:
        sink = inputs.options["sinks"][row[1]]
        seen = f"counts as {np.log(term):.3g}" if 1 - given[row] > lab.roundoff else "is missing"
        detail = f"The sink is wrong in {place}. In {row_name(row)}, that of {sink:.3g} {seen}."
        fix = "Add each head's own sink to the denominator once, unscaled."
        yield Model("wrong_sink", "normalisation", detail, fix, with_term)
    elif term > 0.9:
        detail = f"In {place}, keys of zeros take weight: {term:.0f} of them in {row_name(row)}."
        yield Model("zero_keys_attended", "visibility", detail, "Score padding -inf.", with_term)
    else:
        detail = f"In {place}, the denominator has a term too many, of {term:.3g}."
        yield Model("wrong_denominator", "normalisation", detail, "Remove it.", with_term)
    # A gain that changes with the number of keys comes from the softmax.
    steady = np.ptp(gains, -1).max() < 4 * lab.roundoff * gains.max() and lab.case.keys <= 64
    yield Model(
        "output_gain" if steady else "wrong_denominator",
        "scale" if steady else "normalisation",
        f"The output is multiplied by a wrong factor in {place}: by "
        f"{factor_name(gains[row], inputs)} in {row_name(row)}.",
        "Check the division by the denominator, and any scale of v or of the output.",
        with_gain,
    )


def _stray_term(lab: Experiments, uneven: Array, steps: Array, predict: Predict) -> Model:
    """`steps` are the differences between neighbouring keys' scores, which should all be zero."""
    said = f"In {where(uneven.any(-1), lab.inputs)}, the scores hold a term that is not from q"
    if 0.25 < (steps > 0).mean() < 0.75 and (np.diff(np.sign(steps)) != 0).mean() > 0.4:
        fix = "Clear the scores' accumulator, and the padded channels of q and k."
        return Model("stray_scores", "garbage", f"{said}, and is irregular.", fix, predict)
    return Model("wrong_bias", "bias", f"{said}.", "Add no bias unless one is given.", predict)


def fixed_weights(lab: Experiments) -> Models:
    inputs, table, right = lab.inputs, lab.flat_weights, lab.flat.weights
    if not np.isfinite(table).all():
        return
    predict, with_gain = _predictors(lab, table)
    gains, known = lab.log_gains(table, right)
    dropped = (table == 0) & (right > 1e-3 * right.max(-1, keepdims=True))
    extra = (table > 0) & ~inputs.visible
    uneven = abs(centred(gains, known)) > 4 * lab.roundoff
    biased = centred(inputs.mask, known).any() or "alibi_slopes" in inputs.options
    if uneven.any() and biased:
        yield from _bias(lab, gains, known, predict)
    elif uneven.any():
        row = first(uneven.any(-1))
        counts = np.exp(gains[row] - gains[row][known[row]].min()) * known[row]
        most = np.flatnonzero(counts > counts.max() * (1 - 4 * lab.roundoff))
        detail = (
            f"Some keys count more than others in {where(uneven.any(-1), inputs)}. In "
            f"{row_name(row)}, {span('key', most)} count {counts.max():.3g} times"
        )
        if dropped[row].any():
            detail += f", in place of {span('key', np.flatnonzero(dropped[row]))}."
            yield Model("keys_misplaced", "indexing", detail, _OFFSETS, predict)
        elif len(most) == 1 and most[0] == inputs.kv_lens[row[0]] - 1:
            detail += ", as when reads past the end are clamped to it."
            yield Model("wrong_keys", "visibility", detail, "Score those -inf.", predict)
        else:
            yield from wrong_merge(lab)  # a rule says more, and with q at zero looks the same
            fix = "Let each key be in one split, and rescale each part by exp(its maximum - all's)."
            steps = np.diff(gains[row][known[row]])
            if (abs(steps) > 4 * lab.roundoff).mean() < 0.25:  # runs of keys count alike
                model = Model("keys_recounted", "normalisation", detail + ".", fix, predict)
                if lab.whole_tiles_cure():  # a tile that is moved back to fit looks the same
                    detail += ", as when the last tile's spare slots hold the tile before."
                    model = Model("stale_tile", "garbage", detail, "Score those -inf.", sure=False)
                yield model
                yield replace(model, predict=with_gain)
            else:
                yield _stray_term(lab, uneven, steps, predict)
    elif dropped.any() or extra.any():
        yield from _visibility(lab, dropped, extra, predict)
    else:
        yield from _denominator(lab, predict, with_gain)


def foreign_keys(lab: Experiments) -> Models:
    """Reads the weights on each sequence's and key head's values apart."""
    batch, heads = lab.inputs.k.shape[:2]
    if batch * heads == 1 or lab.flat_weights.size * batch * heads > 1 << 23:
        return
    picks = np.eye(batch * heads).reshape(-1, batch, heads, 1, 1)
    table = np.stack([lab.read_weights(lab.flat, pick, len(picks)) for pick in picks], -2)
    own = lab.inputs.by_query_head(np.arange(len(picks)).reshape(batch, heads, 1, 1))
    foreign = (table > 0) & (np.arange(len(picks)) != own)[..., None]
    if not foreign.any():
        return
    *row, unit, _ = first(foreign)
    place, (sequence, head) = tuple(row), divmod(unit, heads)
    lost = (table[place][int(own[row[0], row[1], 0, 0])] == 0) & lab.inputs.visible[place]
    detail = (
        f"Keys and values come from another place in {where(foreign.any((3, 4)), lab.inputs)}. "
        f"In {row_name(place)}, it reads {span('key', np.flatnonzero(foreign[place][unit]))} of "
        f"sequence {sequence}, key head {head}"
    ) + (f", in place of its own {span('key', np.flatnonzero(lost))}." if lost.any() else " too.")
    predict = _predictors(lab, table.reshape(*table.shape[:3], -1))[0]
    if not lost.any() and sequence != row[0]:
        yield Model("wrong_keys", "visibility", detail, "Stop at the sequence's end.", predict)
    yield Model("keys_misplaced", "indexing", detail, _OFFSETS, predict)
