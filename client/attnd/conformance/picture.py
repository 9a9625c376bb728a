"""The weights that a kernel used beside the right ones, as HTML."""

from __future__ import annotations

import html

import numpy as np

from attnd.conformance.experiments import Experiments
from attnd.conformance.inputs import Array

_MOST_ROWS, _MOST_COLUMNS = 32, 64  # of cells


def _binned(x: Array) -> Array:
    for axis, most in enumerate((_MOST_ROWS, _MOST_COLUMNS)):
        starts = np.arange(0, x.shape[axis], -(-x.shape[axis] // most))
        x = np.add.reduceat(x, starts, axis)
    return x


def _map(title: str, cells: Array, largest: float) -> str:
    """Blue is above zero, red is below, and black is not finite."""
    boxes = [
        f"<rect x={x} y={y} width=1 height=1 fill="
        + (
            f"'hsl({215 if value > 0 else 5},75%,{100 - 60 * min(abs(value) / largest, 1):.0f}%)'/>"
            if np.isfinite(value)
            else "'black'/>"
        )
        for (y, x), value in np.ndenumerate(cells)
        if not abs(value) < largest / 100
    ]
    return (
        f"<figure><figcaption>{html.escape(title)}</figcaption><svg role=img "
        f"aria-label='{html.escape(title)}' viewBox='0 0 {cells.shape[1]} {cells.shape[0]}' "
        f"preserveAspectRatio=none shape-rendering=crispEdges>{''.join(boxes)}</svg></figure>"
    )


def picture(lab: Experiments) -> str:
    """Of the head that has the worst row."""
    b, h, _ = np.unravel_index(lab.errors.argmax(), lab.errors.shape)
    used, right = _binned(lab.weights[b, h]), _binned(lab.inputs.weights[b, h])
    largest, excess = np.quantile(right[right > 0], 0.95) if right.any() else 1, used - right
    gap = max(abs(excess[np.isfinite(excess)]).max(initial=0), lab.roundoff * 8 * largest)
    rows, keys = lab.weights.shape[2:]
    return (
        f"<p>Weights in sequence {b}, head {h} of {html.escape(str(lab.case))}, read with one-hot "
        f"values. Rows 0 to {rows - 1} run down, and keys 0 to {keys - 1} run right. Black is not "
        f"finite.<div class=maps>{_map('Right', right, largest)}{_map('Used', used, largest)}"
        f"{_map('Too much in blue, too little in red', excess, gap)}</div>"
    )
