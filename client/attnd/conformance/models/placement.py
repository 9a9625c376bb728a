"""Faults of addressing: a query, key, value or output that comes from another place."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from attnd.conformance.experiments import Experiments
from attnd.conformance.inputs import Array, Inputs
from attnd.conformance.models.model import (
    TILES,
    Model,
    Models,
    centred,
    first,
    nearest,
    row_name,
    span,
    where,
)

_MOST_ROWS = 4096  # that are compared with each other


def _model(name: str, tensor: str, detail: str, predict: Callable[[Inputs], Array]) -> Model:
    return Model(name, "indexing", detail, f"Check the strides and offsets of {tensor}.", predict)


def _rows_of(x: Array) -> Array:
    """All rows in a line, and then one of zeros, which the number -1 picks."""
    rows = np.nan_to_num(x).reshape(-1, x.shape[-1])
    return np.concatenate([rows, np.zeros_like(rows[:1])]).astype(float)


def _origin(number: int, x: Array, noun: str = "row") -> str:
    if number in (-1, x[..., 0].size):
        return "zeros"
    sequence, head, row = np.unravel_index(number, x.shape[:3])
    return f"that of sequence {sequence}, head {head}, {noun} {row}"


def _own_keys(inputs: Inputs) -> Array:
    """[B, H, Lk]: the number of each key that a query head should read."""
    numbers = np.arange(inputs.k[..., 0].size).reshape(inputs.k.shape[:3])
    return inputs.by_query_head(numbers).astype(int)


def output_moved(lab: Experiments) -> Models:
    inputs, wrong, given = lab.inputs, lab.wrong, lab.output
    if wrong.size <= _MOST_ROWS:
        own = np.arange(wrong.size).reshape(wrong.shape)
        source = np.where(wrong, nearest(given, _rows_of(inputs.output)), own)
        if (wrong & (source < wrong.size) & (source != own)).any():
            row = first(wrong)
            detail = (
                f"The output of {where(wrong, inputs)} is another row's. That of {row_name(row)} "
                f"is {_origin(source[row], given)}."
            )
            yield _model(
                "rows_misplaced", "q and the output", detail, lambda x: _rows_of(x.output)[source]
            )

    calls = [lab.fresh() for _ in range(1 + 16 // int(wrong.sum()))]
    seen = np.concatenate([lab.run(x)[wrong] for x in calls]).T
    right = np.concatenate([x.output[wrong] for x in calls]).T
    channel = nearest(seen, _rows_of(right))
    if len(moved := np.flatnonzero(channel != np.arange(len(channel)))):
        held = "zeros" if channel[moved[0]] == len(channel) else f"channel {channel[moved[0]]}"

        def predict(x: Inputs) -> Array:
            wider = np.pad(x.output, [(0, 0)] * 3 + [(0, 1)])
            return np.where(wrong[..., None], wider[..., channel], x.output)

        detail = (
            f"In {where(wrong, inputs)}, the output is wrong in {span('channel', moved)} alone. "
            f"Channel {moved[0]} holds {held}."
        )
        if (channel < len(channel)).any():
            yield _model("channels_misplaced", "v and the output", detail, predict)


def queries_moved(lab: Experiments) -> Models:
    inputs, wrong = lab.inputs, lab.wrong
    if wrong.size > _MOST_ROWS:
        return
    gains, known = lab.log_gains(lab.weights, inputs.weights)
    used, keys = centred(gains + inputs.logits, known), inputs.by_query_head(inputs.k)
    source, queries = np.arange(wrong.size).reshape(wrong.shape), _rows_of(inputs.q) * inputs.scale
    for b, h in np.argwhere(wrong.any(-1)):
        logits, seen = queries @ keys[b, h].T, known[b, h].astype(float)
        spread = seen @ (logits**2).T - (seen @ logits.T) ** 2 / seen.sum(-1)[:, None].clip(min=1)
        best = (used[b, h] @ logits.T - spread / 2).argmax(-1)
        source[b, h] = np.where(wrong[b, h], best, source[b, h])
    row = first(wrong)
    detail = (
        f"In {where(wrong, inputs)}, q comes from another place. That of {row_name(row)} is "
        f"{_origin(source[row], inputs.q)}."
    )
    if (source[wrong] < wrong.size).any():
        yield _model(
            "queries_misplaced", "q", detail, lambda x: x.but(q=_rows_of(x.q)[source]).output
        )


def _moved(lab: Experiments, noun: str, source: Array) -> str:
    moved = source != _own_keys(lab.inputs)
    b, h, j = first(moved)
    rows = moved.any(-1, keepdims=True) & lab.inputs.rows
    return (
        f"In {where(rows, lab.inputs)}, {noun}s come from another place. In sequence {b}, "
        f"head {h}, that holds for {span(noun, np.flatnonzero(moved[b, h]))}, and {noun} {j} is "
        f"{_origin(source[b, h, j], lab.inputs.k, noun)}."
    )


def keys_moved(lab: Experiments) -> Models:
    inputs, own = lab.inputs, _own_keys(lab.inputs)
    one = np.eye(inputs.q.shape[3])[0]

    def marked(bits: Array) -> Inputs:
        return inputs.but(
            q=one / inputs.scale, k=(bits - 1.0).reshape(*inputs.k.shape[:3], 1) * one
        )

    found = lab.trace(inputs.k[..., 0].size, marked)
    best = (lab.flat_weights > 0).sum(-1, keepdims=True) * (found >= 0)  # long rows are surest
    found = np.take_along_axis(found, best.argmax(2)[:, :, None], 2)[:, :, 0]
    source = np.where((found < 0) & ~inputs.visible.any(2), own, found)

    def predict(x: Inputs) -> Array:
        return x.attend(
            x.scores(np.nan_to_num(x.q) @ _rows_of(x.k)[source].swapaxes(2, 3) * x.scale)
        )

    if (source != own).any() and (found >= 0).any():
        yield _model("keys_misplaced", "k", _moved(lab, "key", source), predict)


def values_moved(lab: Experiments) -> Models:
    """A query that gives one key all its weight has that key's value as its output."""
    inputs, source = lab.inputs, _own_keys(lab.inputs)
    queries, keys = inputs.q.shape[2], inputs.k.shape[2]
    signs = np.sign(lab.rng.standard_normal(inputs.k.shape[2:]))
    coded, values = inputs.but(k=signs), _rows_of(inputs.v)
    unread = inputs.visible.any(2)
    lab.afford(keys // queries + 1)
    while unread.any():
        aims, left = np.full(inputs.q.shape[:3], -1), unread.copy()
        for i in range(queries):
            open_ = left & inputs.visible[:, :, i]
            aims[:, :, i] = np.where(open_.any(-1), open_.argmax(-1), -1)
            left &= np.arange(keys) != aims[:, :, i, None]
        output = lab.run(coded.but(q=signs[aims] * 64 / (inputs.scale * signs.shape[1])))
        rows = np.nonzero(aims >= 0)
        source[rows[0], rows[1], aims[rows]] = nearest(output[rows], values)
        unread = left
    if (source != _own_keys(inputs)).any():
        detail = _moved(lab, "value", source)
        yield _model("values_misplaced", "v", detail, lambda x: x.weights @ _rows_of(x.v)[source])


def _reshapes(x: Array) -> Iterator[tuple[str, Array]]:
    b, h, n, d = x.shape
    yield "with heads and tokens swapped", x.reshape(b, n, h, d).swapaxes(1, 2)
    yield "with tokens and heads swapped", x.swapaxes(1, 2).reshape(x.shape)
    yield "with tokens and channels swapped", x.reshape(b, h, d, n).swapaxes(2, 3)
    yield "with channels and tokens swapped", x.swapaxes(2, 3).reshape(x.shape)
    yield "with sequences and heads swapped", x.reshape(h, b, n, d).swapaxes(0, 1)


def strides_swapped(lab: Experiments) -> Models:
    def predict(names: str, way: int, x: Inputs) -> Array:
        read = x.but(**{n: [*_reshapes(getattr(x, n))][way][1] for n in names if n != "o"})
        return [*_reshapes(read.output)][way][1] if "o" in names else read.output

    for names in ("qkv", "kv", "q", "k", "v", "o") if lab.wrong.mean() > 0.5 else ():
        for way, (words, _) in enumerate(_reshapes(lab.inputs.q)):
            listed = "the output" if names == "o" else ", ".join(names)
            detail = f"It addresses {listed} {words}."
            yield _model("strides_swapped", listed, detail, partial(predict, names, way))


def channels_overrun(lab: Experiments) -> Models:
    """Loads that are wider than a head run on into whatever follows it in memory."""
    width = lab.inputs.q.shape[3]

    def predict(wider: int, swapped: tuple[bool, bool], x: Inputs) -> Array:
        loads = []
        for tensor, swap in zip((x.q, x.k), swapped, strict=True):
            stored = np.nan_to_num(tensor.swapaxes(1, 2) if swap else tensor)
            starts = np.arange(0, stored.size, width).reshape(*stored.shape[:3], 1)
            load = stored.take(starts + np.arange(wider), mode="wrap")
            loads.append(load.swapaxes(1, 2) if swap else load)
        return x.attend(x.scores(loads[0] @ x.by_query_head(loads[1]).swapaxes(2, 3) * x.scale))

    has = lab.case.features
    swapped = bool(has & {"layout", "cu_seqlens_q"}), bool(has & {"layout", "cu_seqlens_k"})
    for wider in sorted({width + -width % tile for tile in TILES[:5]} - {width}):
        detail = f"Loads of q and k are {wider} channels wide, and run past the head's {width}."
        yield _model("channels_overrun", "q and k", detail, partial(predict, wider, swapped))


def channels_paired(lab: Experiments) -> Models:
    """With q at 1 in one channel, the logits are the channel of k that it is multiplied by."""
    inputs, width = lab.inputs, lab.inputs.q.shape[3]
    keys, partner = inputs.by_query_head(inputs.k), np.arange(width)
    for channel, one in enumerate(np.eye(width)):
        probe = inputs.but(q=one / inputs.scale / 2)
        gains, known = lab.log_gains(lab.read_weights(probe, times=width), probe.weights)
        used = centred(gains + probe.logits, known).sum(2)
        match = np.einsum("bhj,bhjc->c", used, keys)
        partner[channel] = match.argmax()
        if match.max() < 0.7 * np.sqrt((used**2).sum() * (keys[..., match.argmax()] ** 2).sum()):
            return
    if len(moved := np.flatnonzero(partner != np.arange(width))):
        detail = (
            f"In the dot product, {span('channel', moved)} of q meet other channels of k. "
            f"Channel {moved[0]} meets channel {partner[moved[0]]}."
        )
        yield _model(
            "channels_misplaced", "q and k", detail, lambda x: x.but(k=x.k[..., partner]).output
        )
