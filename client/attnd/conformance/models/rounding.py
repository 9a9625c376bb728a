"""Rounding that belongs to a kernel's tiles or splits. A diagnosis replays the rest."""

from __future__ import annotations

from functools import partial
from itertools import product

import numpy as np

from attnd.conformance.experiments import Experiments
from attnd.conformance.inputs import Array, Inputs, rounded, share
from attnd.conformance.models.model import TILES, Model, Models

_FIX = "Keep it in f32."
_STATES = {
    "The accumulator and the running sum are": {"output", "sum"},
    "The accumulator is": {"output"},
    "The running sum is": {"sum"},
    "The running maximum is": {"maximum"},
    "The factor that rescales earlier tiles is": {"factor"},
}


def _online(tile: int, dtype: str, narrow: set[str], inputs: Inputs) -> Array:
    def kept(name: str, x: Array) -> Array:
        return rounded(x, dtype if name in narrow else "f32")

    scores, v = rounded(inputs.scores(), "f32"), rounded(inputs.by_query_head(inputs.v), "f32")
    top, total, output = np.float32(-1e30), np.float32(0), np.float32(0)
    for start in range(0, scores.shape[3], tile):
        part = scores[..., start : start + tile]
        raised = np.maximum(top, part.max(-1, keepdims=True))
        weights, factor = np.exp(part - raised), kept("factor", np.exp(top - raised))
        weighed = rounded(weights, inputs.dtype) @ v[:, :, start : start + tile]
        total = kept("sum", total * factor + weights.sum(-1, keepdims=True))
        output, top = kept("output", output * factor + weighed), kept("maximum", raised)
    return share(output, total + np.exp(inputs.sink - top))


def state_rounded(lab: Experiments) -> Models:
    tiles = [tile for tile in TILES if tile < 2 * lab.case.keys <= 1100 * tile]
    for (words, narrow), dtype, tile in product(_STATES.items(), ("bf16", "f16"), tiles):
        detail = f"{words} rounded to {dtype} after each tile of {tile} keys."
        yield Model(
            "state_rounded", "rounding", detail, _FIX, partial(_online, tile, dtype, narrow)
        )


def _split(size: int, dtype: str, lse: bool, inputs: Inputs) -> Array:
    scores, v = inputs.scores(), inputs.by_query_head(inputs.v)
    cuts = np.arange(size, scores.shape[3], size)
    logs, outputs = [], []
    for part, values in zip(np.split(scores, cuts, 3), np.split(v, cuts, 2), strict=True):
        logs.append(np.logaddexp.reduce(part, -1, keepdims=True))
        outputs.append(np.nan_to_num(np.exp(part - logs[-1])) @ values)
    kept = rounded(logs, dtype) if lse else np.array(logs)
    weights = np.nan_to_num(np.exp(kept - np.logaddexp.reduce(kept, 0)))
    return (weights * (outputs if lse else rounded(outputs, dtype))).sum(0)


def splits_rounded(lab: Experiments) -> Models:
    sizes = [size for size in TILES if size < lab.case.keys <= 64 * size]
    for lse, dtype, size in product((True, False), ("bf16", "f16"), sizes):
        what = "log-sum-exp" if lse else "output"
        detail = f"The {what} of each split of {size} keys is rounded to {dtype} before the merge."
        yield Model("splits_rounded", "rounding", detail, _FIX, partial(_split, size, dtype, lse))


def _product(step: int, dtype: str, inputs: Inputs) -> Array:
    q, k, total = np.nan_to_num(inputs.q), inputs.by_query_head(inputs.k).swapaxes(2, 3), 0
    for c in range(0, q.shape[3], step):
        total = rounded(total + rounded(q[..., c : c + step] @ k[:, :, c : c + step], dtype), dtype)
    return inputs.attend(inputs.scores(total * inputs.scale))


def product_rounded(lab: Experiments) -> Models:
    for dtype, step in product(("f16", "bf16"), (32, 16, 8, 4, 2, 1)):
        detail = f"The dot product is accumulated in {dtype}, {step} channels at a time."
        yield Model("product_rounded", "rounding", detail, _FIX, partial(_product, step, dtype))
