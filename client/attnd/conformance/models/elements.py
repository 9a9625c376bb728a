"""Wrong strides, by which a row of q, k or v is made of other rows' elements."""

from __future__ import annotations

import numpy as np

from attnd.conformance.experiments import Experiments, row_errors
from attnd.conformance.inputs import Array
from attnd.conformance.models.model import Model, Models, first

_LEAST = 8  # elements, since a few codes match by chance


def _numbers(x: Array) -> Array:
    return np.arange(x.size).reshape(x.shape)


def _of_k(lab: Experiments) -> tuple[Array, Array]:
    """Each query picks one channel. Returns the elements that are read, and the right ones."""
    x = lab.inputs
    channel = lab.rng.integers(x.q.shape[3], size=x.q.shape[2])
    q = np.eye(x.q.shape[3])[channel] / x.scale
    found = lab.trace(x.k.size, lambda bits: x.but(q=q, k=bits.reshape(x.k.shape) - 1.0))
    return found, x.by_query_head(_numbers(x.k))[..., channel].swapaxes(2, 3)


def _of_q(lab: Experiments) -> tuple[Array, Array]:
    x = lab.inputs
    channel = lab.rng.integers(x.q.shape[3], size=x.k.shape[2])
    k = np.eye(x.q.shape[3])[channel] / x.scale
    found = lab.trace(x.q.size, lambda bits: x.but(k=k, q=bits.reshape(x.q.shape) - 1.0))
    return found, _numbers(x.q)[..., channel]


def _of_v(lab: Experiments) -> tuple[Array, Array]:
    """Each query gives one key all its weight, and so has that key's value as its output."""
    x = lab.inputs
    signs = np.sign(lab.rng.standard_normal(x.k.shape[2:]))
    aims = (x.visible * lab.rng.random(x.visible.shape)).argmax(-1)
    aimed = x.but(k=signs, q=signs[aims] * 64 / (x.scale * signs.shape[1]))
    found = lab.decode(x.v.size, lambda bits: lab.run(aimed.but(v=bits.reshape(x.v.shape))) > 0.5)
    return found, np.take_along_axis(x.by_query_head(_numbers(x.v)), aims[..., None], 2)


def elements_moved(lab: Experiments) -> Models:
    # The others are traced through the weights, which are read through v.
    readable = row_errors(lab.flat_weights, lab.flat.weights).max() <= lab.tolerance
    for name, trace in [("k", _of_k), ("q", _of_q)] if readable else [("v", _of_v)]:
        shape = getattr(lab.inputs, name).shape
        found, own = trace(lab)
        moved = (found >= 0) & (found // shape[3] != own // shape[3])
        if len(np.unique(found[moved])) >= max(_LEAST, (found < 0).sum() / 50):
            place = first(moved & (own == own[moved].min()))
            meant, read = (
                [*map(int, np.unravel_index(int(n[place]), shape))] for n in (own, found)
            )
            detail = f"It reads {name}{read} in place of {name}{meant}, and more of that kind."
            fix = f"Check the strides and offsets of {name}."
            yield Model("elements_misplaced", "indexing", detail, fix)
