"""Experiments on a kernel, all in the shape of one case, which read what it really computes."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from attnd.conformance.cases import Case
from attnd.conformance.inputs import Array, Inputs, share
from attnd.conformance.subject import Subject

_ROUNDOFF = {"bf16": 2**-8, "f16": 2**-11}
_MOST_READS = 80  # calls for one reading of the weights
_MOST_TILES = 40_000  # of 64 queries by 64 keys, for one experiment


class Inconclusive(Exception):
    """An experiment would take too many calls, time has run out, or the kernel refuses it."""


def row_errors(given: Array, right: Array) -> Array:
    """Each row's, against the size of a typical row if that is larger. NaN is right for NaN."""
    lost, meant = (~np.isfinite(x).all(-1) for x in (given, right))
    sizes = np.linalg.norm(np.where(meant[..., None], 0, right), axis=-1)
    typical = sizes[sizes > 0].mean() if sizes.any() else 1
    errors = np.linalg.norm(given - right, axis=-1) / np.maximum(sizes, typical)
    return np.where(lost | meant, np.where(lost == meant, 0, np.inf), errors)


class Experiments:
    def __init__(self, subject: Subject, case: Case, tolerance: float, deadline: float) -> None:
        self.subject, self.case, self.deadline = subject, case, deadline
        self.tolerance = tolerance  # of a row's error
        self.roundoff = _ROUNDOFF.get(case.dtype, 2**-17)  # of a weight that was read
        self.rng = np.random.default_rng([case.seed, 1])
        self.inputs = case.inputs()

    def run(self, inputs: Inputs, earlier: list[Inputs] | None = None) -> Array:
        if time.monotonic() > self.deadline:
            raise Inconclusive
        for each in self.case.earlier() if earlier is None else earlier:
            self.subject.prime(each)
        try:
            return self.subject.output(inputs)
        except Exception as error:
            raise Inconclusive from error

    def afford(self, calls: int) -> None:
        batch, heads, queries, _ = self.inputs.q.shape
        if calls * batch * heads * (1 + queries / 64) * (1 + self.case.keys / 64) > _MOST_TILES:
            raise Inconclusive

    def fresh(self) -> Inputs:
        """The case with a q, k and v that the kernel has not seen."""
        drawn = replace(self.case, seed=int(self.rng.integers(1 << 40))).inputs()
        return self.inputs.but(q=drawn.q, k=drawn.k, v=drawn.v)

    def whole_tiles_cure(self) -> bool:
        """Whether the kernel is right once no tile is partial, and wrong just short of that."""

        def is_right(sizes: dict[str, Any]) -> bool:
            inputs = replace(self.case, **sizes).inputs()
            return bool(row_errors(self.run(inputs), inputs.output).max() <= self.tolerance)

        own = {name: getattr(self.case, name) for name in ("queries", "keys", "width")}
        whole = {name: size + -size % 128 for name, size in own.items()}
        short = {name: size - 3 * (own[name] % 128 > 0) for name, size in whole.items()}
        return is_right(whole) and not is_right(short | {"width": own["width"]})

    @cached_property
    def output(self) -> Array:
        return self.run(self.inputs)

    @cached_property
    def errors(self) -> Array:
        return row_errors(self.output, self.inputs.output)

    @property
    def wrong(self) -> Array:
        return self.errors > self.tolerance

    def read_weights(self, inputs: Inputs, only: Array = 1, times: int = 1) -> Array:
        """With one-hot values, each channel of the output is one key's weight.

        `only` picks the sequences and key heads whose values are not zero. `times` is how many
        such readings the caller needs. Very many keys are read in runs, which share a channel.
        """
        keys, width = inputs.v.shape[2:]
        run = 1 << ((keys - 1) // (_MOST_READS * width)).bit_length()
        run *= 16 if run > 1 else 1
        channel = np.arange(keys) // run
        firsts = range(0, channel[-1] + 1, width)
        self.afford(times * len(firsts))
        gain = 64  # keeps small weights out of f16's subnormal numbers
        values = (gain * only * (channel[:, None] == first + np.arange(width)) for first in firsts)
        read = np.concatenate([self.run(inputs.but(v=v)) for v in values], -1)[..., channel] / gain
        if run == 1:
            return read
        right = inputs.weights + 1e-30 * inputs.stored
        totals = np.add.reduceat(right, np.arange(0, keys, run), -1)
        return read * share(right, totals[..., channel])

    @cached_property
    def weights(self) -> Array:
        return self.read_weights(self.inputs)

    @cached_property
    def flat(self) -> Inputs:
        """With q at zero, the weights show the visible keys, the bias and the denominator alone."""
        return self.inputs.but(q=0)

    @cached_property
    def flat_weights(self) -> Array:
        return self.read_weights(self.flat)

    def log_gains(self, given: Array, right: Array) -> tuple[Array, Array]:
        """The log of each weight over the right one, and where both are large enough to tell."""
        least = 2e-4 if self.case.dtype == "f16" else 1e-12
        known = np.isfinite(given)
        for each in given, right:
            known &= each > np.maximum(least * each.max(-1, keepdims=True), 1e-30)
        return np.log(np.where(known, share(given, right), 1)), known

    def trace(self, size: int, marked: Callable[[Array], Inputs]) -> Array:
        """Which of `size` elements of an input the kernel reads for each query and key, or -1.

        `marked` makes inputs in which an element raises its score if its bit is set.
        """
        base = self.read_weights(marked(np.ones(size, bool)), times=size.bit_length() + 11)

        def read(bits: Array) -> Array:
            gains = share(self.read_weights(marked(bits)), base)
            return gains > 0.75 * gains.max(-1, keepdims=True)

        return np.where(base > 0, self.decode(size, read), -1)

    def decode(self, size: int, read: Callable[[Array], Array]) -> Array:
        """`read` gets a bit for each of `size` elements, and returns those that it sees.

        This says whose they are, or -1. Each element has a random code, which is sent bit by bit,
        and which is so long that few others match by chance.
        """
        bits = size.bit_length() + 10
        codes = self.rng.choice(1 << bits, size, replace=False)
        seen = sum(read(codes >> bit & 1 > 0).astype(np.int64) << bit for bit in range(bits))
        order = np.argsort(codes)
        found = order[np.searchsorted(codes[order], seen).clip(max=size - 1)]
        return np.where(codes[found] == seen, found, -1)
