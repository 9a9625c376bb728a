"""Makes a failing case small, and reads the kernel's weights in it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from attnd.conformance.cases import Case
from attnd.conformance.subject import Subject, as_floats

if TYPE_CHECKING:
    from attnd.client import Client

_MOST_CALLS = 16  # for reading weights


def outputs(
    client: Client, subject: Subject, case: Case, values: NDArray[Any] | None = None
) -> list[NDArray[np.float64]]:
    """The kernel's output and the right one, as [batch, heads, queries, width]. Padding is zero."""
    arguments = subject.convert(case.arguments(values), case.dtype)
    right = client.attention(**arguments, precision="f64", out_dtype="f64", verify="none").output
    q_lens, padded = case.lengths()[0], []
    for tensor in map(as_floats, (subject.run(arguments)["candidate"], right)):
        if "cu_seqlens_q" in case.features:
            sequences = [part.swapaxes(0, 1) for part in np.split(tensor, np.cumsum(q_lens)[:-1])]
        else:
            sequences = [*(tensor.swapaxes(1, 2) if "layout" in case.features else tensor)]
        padded.append(np.zeros((case.batch, len(sequences[0]), case.queries, tensor.shape[-1])))
        for b, length in enumerate(q_lens):
            padded[-1][b, :, :length] = sequences[b][:, :length]
    return padded


def worst_error(client: Client, subject: Subject, case: Case) -> float:
    """The worst row's, against the size of a typical row if that is larger."""
    given, right = outputs(client, subject, case)
    sizes = np.linalg.norm(right, axis=-1)
    errors = np.linalg.norm(given - right, axis=-1) / np.maximum(sizes, sizes.mean() + 1e-30)
    return float(np.nan_to_num(errors, nan=np.inf).max())


def shrink(case: Case, fails: Callable[[Case], bool], deadline: float) -> Case:
    while True:
        candidates = (each for each in case.smaller() if time.monotonic() < deadline)
        smaller = next((each for each in candidates if each.is_valid() and fails(each)), None)
        if not smaller:
            return case
        case = smaller


def _ranges(numbers: NDArray[Any]) -> str:
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    names = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(names[:4]) + (" and more" if len(names) > 4 else "")


def read_weights(client: Client, subject: Subject, case: Case, tolerance: float) -> str:
    """With one-hot values, each channel of the output is one key's weight."""
    width = case.value_width or case.width
    if case.keys > _MOST_CALLS * width:
        return ""
    parts = [
        outputs(client, subject, case, np.eye(case.keys, width, -first, np.float32))
        for first in range(0, case.keys, width)
    ]
    given, right = (np.concatenate(each, -1)[..., : case.keys] for each in zip(*parts, strict=True))
    gaps = np.nan_to_num(abs(given - right), nan=np.inf)
    place = np.unravel_index(gaps.max(-1).argmax(), gaps.shape[:-1])
    given, right, gaps = given[place], right[place], gaps[place]
    if gaps.max() <= tolerance * right.max():
        return "One-hot values show the right weights, so look at how v is read."
    with np.errstate(all="ignore"):
        common = np.median((given / right)[right > 0]) if right.any() else 1
        odd = ~(abs(given - common * right) <= tolerance * right.max() + right * tolerance)
    key = np.where(odd, gaps, 0).argmax() if odd.any() else gaps.argmax()
    return (
        f"In the smallest, one-hot values show that in batch {place[0]}, head {place[1]}, "
        f"row {place[2]}, key {key} has weight {given[key]:.4g}, not {right[key]:.4g}. "
        + (
            f"Keys out of line: {_ranges(np.flatnonzero(odd))}."
            if odd.any()
            else "So have all keys, in proportion."
        )
    )
