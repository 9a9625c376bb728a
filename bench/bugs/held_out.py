"""Twelve bugs from public trackers that measure diagnosis. Do not read them while tuning it.

They were chosen by a seeded shuffle, not by judgement, after all 36 were written: they are the
first 12 of the sorted names after `random.Random(0).shuffle`.
"""

from typing import Any

import numpy as np

from bench.bugs.kernel import (
    BF16,
    LOG2E,
    Arguments,
    Array,
    Bug,
    Kernel,
    State,
    normal,
    packed,
    rounded,
)


class QueryScaledInBf16(Kernel):
    """The scale is multiplied into q, which is rounded to bf16 again before the product."""

    def product(self, q: Array, k: Array) -> Array:
        s: Array = rounded(q * self.scale(), BF16) @ k.T
        return s


class RunningSumsInBf16(Kernel):
    """The row sum and the output accumulator are stored in bf16 after every tile."""

    tile = 32

    def step(self, state: State, s: Array, v: Array) -> State:
        top, total, acc = super().step(state, s, v)
        return State(top, rounded(total, BF16), rounded(acc, BF16))


class MaximumStuckAtZero(Kernel):
    """Going right to left, a row whose first tile is hidden keeps 0 as its running maximum."""

    tile = 128

    def tiles(self, part: range) -> list[Array]:
        return super().tiles(part)[::-1]

    def step(self, state: State, s: Array, v: Array) -> State:
        new = super().step(state, s, v)
        return new._replace(top=np.where(new.top == -np.inf, 0, new.top))


def negative_logits(rng: np.random.Generator) -> Arguments:
    a = normal(88, 448, heads=(14, 2), causal=True)(rng)
    a["q"][:, 3, :, 0], a["k"][..., 0] = 32, -32
    return a


class ScaleGrowsEachTile(Kernel):
    """The scale is multiplied by log2(e) in place inside the loop, so it grows with each tile."""

    def scores(self, q: Array, keys: Array) -> Array:
        return super().scores(q, keys) * LOG2E ** (int(keys[0]) // self.tile)


class DiagonalOfLongest(Kernel):
    """Every packed sequence gets the causal offset of the batch's greatest lengths."""

    def positions(self) -> Array:
        c = self.call
        assert c.cu_seqlens_q is not None
        assert c.cu_seqlens_k is not None
        offset = int(np.diff(c.cu_seqlens_k).max() - np.diff(c.cu_seqlens_q).max())
        return np.arange(self.q_len)[:, None] + offset


class EmptyRowAveragesValues(Kernel):
    """Hidden keys get a finite score, so a row that sees none gives the mean of V."""

    def scores(self, q: Array, keys: Array) -> Array:
        lifted: Array = np.maximum(super().scores(q, keys), np.finfo(np.float32).min)
        return lifted


def some_rows_hidden(rng: np.random.Generator) -> Arguments:
    mask = rng.random((2, 1, 32, 96)) < 0.8
    mask[1, :, :5] = False
    return normal(32, 96, batch=2, dtype=np.float32, mask=mask)(rng)


class MaskScaledWithProduct(Kernel):
    """The mask is added before the scale, which is folded into the exponent."""

    def bias(self, keys: Array) -> Array:
        return super().bias(keys) * self.scale()


def position_bias(rng: np.random.Generator) -> Arguments:
    return normal(197, 197, mask=rng.standard_normal((1, 4, 197, 197)).astype(BF16))(rng)


class SplitsOverlap(Kernel):
    """Each split starts at its own offset but runs to the last key, so keys count repeatedly."""

    split = 128

    def parts(self) -> list[range]:
        return [range(part.start, self.kv_len) for part in super().parts()]


class KeyHeadsTiled(Kernel):
    """Key heads are tiled over the query heads, where each should be repeated."""

    def __call__(self, **arguments: Any) -> Array:
        group = arguments["q"].shape[1] // arguments["k"].shape[1]
        tiled = {name: np.tile(arguments[name], (1, group, 1, 1)) for name in "kv"}
        return super().__call__(**arguments | tiled)


class UnwrittenAccumulatorTimesZero(Kernel):
    """With no key the accumulator is never written, and its NaN is multiplied by 0."""

    def finish(self, state: State) -> Array:
        acc = state.acc if self.kv_len else np.full_like(state.acc, np.nan)
        output: Array = acc * np.where(state.total == 0, 0, 1 / state.total)
        return output


class PaddedChannelsUnmasked(Kernel):
    """Loads of q and k are a power of two wide and unmasked, so they run into the next head."""

    def __call__(self, **arguments: Any) -> Array:
        d = arguments["q"].shape[-1]
        channels = np.arange(1 << (d - 1).bit_length())
        for name in "qk":
            x = arguments[name]
            starts = np.arange(0, x.size, d).reshape(*x.shape[:-1], 1)
            arguments[name] = x.take(starts + channels, mode="wrap")
        return super().__call__(**arguments | {"scale": d**-0.5})


class AccumulatorNotCleared(Kernel):
    """Clearing misses one of two alternating accumulators, which keeps an earlier result."""

    left_over: Array

    def step(self, state: State, s: Array, v: Array) -> State:
        new = super().step(state, s, v)
        dirty = self.h % 2 and not state.total.any()
        return new._replace(acc=new.acc + self.left_over) if dirty else new

    def finish(self, state: State) -> Array:
        self.left_over = state.acc
        return super().finish(state)


BUGS = [
    Bug(
        "query_scaled_in_bf16",
        ("rounding",),
        "https://github.com/flashinfer-ai/flashinfer/pull/799",
        normal(128, 512, d=128, gain=64),
        QueryScaledInBf16,
    ),
    Bug(
        "running_sums_in_bf16",
        ("rounding",),
        "https://github.com/tenstorrent/tt-metal/pull/57127",
        normal(16, 16384, heads=(1, 1), causal=True),
        RunningSumsInBf16,
    ),
    Bug(
        "maximum_stuck_at_zero",
        ("range",),
        "https://github.com/Dao-AILab/flash-attention/issues/2082",
        negative_logits,
        MaximumStuckAtZero,
    ),
    Bug(
        "scale_grows_each_tile",
        ("scale",),
        "https://github.com/flagos-ai/FlagGems/pull/424",
        normal(256, 256, dtype=np.float16),
        ScaleGrowsEachTile,
    ),
    Bug(
        "diagonal_of_longest",
        ("visibility",),
        "https://github.com/ROCm/rocm-libraries/pull/10999",
        packed(normal(160, 576, d=128, causal=True), [64, 32, 64], [256, 192, 128]),
        DiagonalOfLongest,
    ),
    Bug(
        "empty_row_averages_values",
        ("visibility",),
        "https://github.com/microsoft/onnxruntime/pull/28958",
        some_rows_hidden,
        EmptyRowAveragesValues,
    ),
    Bug(
        "mask_scaled_with_product",
        ("bias",),
        "https://github.com/tenstorrent/tt-metal/pull/42891",
        position_bias,
        MaskScaledWithProduct,
    ),
    Bug(
        "splits_overlap",
        ("normalisation",),
        "https://github.com/vllm-project/flash-attention/pull/142",
        packed(normal(48, 896, heads=(4, 2)), [32, 16], [512, 384]),
        SplitsOverlap,
    ),
    Bug(
        "key_heads_tiled",
        ("indexing",),
        "https://github.com/ekzhang/jax-js/pull/180",
        normal(64, 64, heads=(6, 2), dtype=np.float32),
        KeyHeadsTiled,
    ),
    Bug(
        "unwritten_accumulator_times_zero",
        ("garbage",),
        "https://github.com/NVIDIA/cudnn-frontend/pull/757",
        packed(normal(80, 192), [16, 64], [0, 192]),
        UnwrittenAccumulatorTimesZero,
    ),
    Bug(
        "padded_channels_unmasked",
        ("garbage", "indexing"),
        "https://github.com/flagos-ai/FlagGems/pull/951",
        packed(normal(128, 128, d=96, dtype=np.float16), [80, 48], [80, 48]),
        PaddedChannelsUnmasked,
    ),
    Bug(
        "accumulator_not_cleared",
        ("garbage",),
        "https://github.com/tenstorrent/tt-metal/pull/47600",
        normal(1, 512, heads=(8, 1), d=128),
        AccumulatorNotCleared,
    ),
]
