"""A model of a fault, and the tools for fitting and describing one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnd.conformance.inputs import Array, Inputs, share

TILES = (16, 32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True)
class Model:
    name: str
    family: str
    detail: str
    fix: str
    # The faulty output, with NaN for what is not finite. Or, as [B, H, Lq, n, Dv], a few vectors
    # of which each row is a sum: half of its channels then set the n factors, and half test them.
    # None if the experiment that made the model has shown the fault directly.
    predict: Callable[[Inputs], Array] | None = None
    # Makes the calls that test it out of a fresh one, if that alone would not do.
    trials: Callable[[Inputs], list[Inputs]] = lambda fresh: [fresh]
    # The rows that it speaks of, if it is silent on those near a limit.
    judged: Callable[[Inputs], Array] = lambda inputs: inputs.rows
    sure: bool = True  # False if faults of several families would predict the same


Models = Iterator[Model]


def span(noun: str, numbers: Array) -> str:
    """Such as "keys 0 to 15 and 40"."""
    numbers = np.unique(numbers)
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    names = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    names = [*names[:3], "more"] if len(names) > 4 else names
    listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    return f"{noun}{'s' * (len(numbers) > 1)} {listed}"


def where(rows: Array, inputs: Inputs) -> str:
    """Such as "head 1, rows 64 to 99", for a [B, H, Lq] of truths."""
    nouns = "sequence", "head", "row"
    axes = zip(nouns, np.nonzero(rows), np.nonzero(inputs.rows), strict=True)
    parts = [span(noun, some) for noun, some, every in axes if {*some} != {*every}]
    return ", ".join(parts) or ("every row" if (rows >= inputs.rows).all() else "some rows")


def first(rows: Array) -> tuple[int, ...]:
    return tuple(int(each) for each in np.argwhere(rows)[0])


def row_name(row: tuple[Any, ...]) -> str:
    return f"sequence {row[0]}, head {row[1]}, row {row[2]}"


def centred(x: Array, known: Array) -> Array:
    """Less each row's mean, of which a softmax takes no notice; and zero where it is not known."""
    x = np.where(known, x, 0)
    return np.where(known, x - share(x.sum(-1, keepdims=True), known.sum(-1, keepdims=True)), 0)


def regress(target: Array, known: Array, terms: list[Array]) -> Array:
    """The factors of the terms whose sum is nearest the target, but for a constant in each row."""
    columns = np.stack([centred(term, known)[known] for term in terms], -1)
    return np.linalg.lstsq(np.nan_to_num(columns), centred(target, known)[known], rcond=1e-9)[0]


def nearest(given: Array, candidates: Array) -> Array:
    """For each row of `given`, the number of the nearest row of `candidates`."""
    halves = (candidates**2).sum(-1) / 2
    return (np.nan_to_num(given) @ candidates.T - halves).argmax(-1)


def factor_name(factor: float, inputs: Inputs) -> str:
    """The number, and what it looks like."""
    known = {
        "log2(e)": np.log2(np.e),
        "ln 2": np.log(2),
        "the scale": inputs.scale,
        "1 over the scale": 1 / inputs.scale,
        "the default scale over the given one": inputs.q.shape[3] ** -0.5 / inputs.scale,
    }
    names = [name for name, each in known.items() if abs(factor / each - 1) < 0.01 and each != 1]
    return f"{round(factor, 5) + 0:.4g}" + "".join(f", which is {name}" for name in names[:1])
