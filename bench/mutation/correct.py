"""Correct kernels that work in different ways, none of which the suite may fail."""

from __future__ import annotations

import numpy as np

from bench.bugs.kernel import LOG2E, Array, Kernel, State


class SmallTilesInSplits(Kernel):
    tile = 48
    split = 200


class RightToLeft(Kernel):
    tile = 128

    def tiles(self, part: range) -> list[Array]:
        return super().tiles(part)[::-1]


class BaseTwo(Kernel):
    def exp(self, x: Array, top: Array) -> Array:
        weights: Array = np.exp2((x - np.where(top == -np.inf, 0, top)) * np.float32(LOG2E))
        return weights


class OneTileAndWideWeights(Kernel):
    tile = 1 << 30

    def weigh(self, p: Array, v: Array) -> Array:
        weighed: Array = p @ v
        return weighed


class QueryScaledFirst(Kernel):
    def product(self, q: Array, k: Array) -> Array:
        scores: Array = (q * np.float32(self.scale())) @ k.T
        return scores


class NormalisedSplits(Kernel):
    """Each split gives its own output, as in flash decoding."""

    split = 256

    def run(self, part: range) -> State:
        state = super().run(part)
        return state._replace(acc=self.finish(state) * state.total)


class LazyRescaling(Kernel):
    """The maximum moves only when it has risen by 2^8, as in FlashAttention 4."""

    def step(self, state: State, s: Array, v: Array) -> State:
        top = np.maximum(state.top, s.max(1, keepdims=True))
        top = np.where((top - state.top) * LOG2E < 8, state.top, top)
        p, keep = self.exp(s, top), self.exp(state.top, top)
        total = state.total * keep + p.sum(1, keepdims=True)
        return State(top, total, state.acc * keep + self.weigh(p, v))


KERNELS = [
    *(Kernel, SmallTilesInSplits, RightToLeft, BaseTwo, OneTileAndWideWeights),
    *(QueryScaledFirst, NormalisedSplits, LazyRescaling),
]
