"""Held-out faults: model-written, model-labelled re-creations of public reports.

They measure diagnosis, and must not be read while tuning it. Each models the mechanism that its
report states; none is the reported code. Memory that was never written is modelled as fixed noise.
"""

import numpy as np

from .kernel import (
    BF16,
    LOG2E,
    Arguments,
    Array,
    Bug,
    Inputs,
    Kernel,
    State,
    normal,
    packed,
    paged,
    rounded,
)


def changed(inputs: Inputs, name: str, *, times: float = 1.0, plus: float = 0.0) -> Inputs:
    """The same inputs, with one tensor stretched and shifted."""

    def make(rng: np.random.Generator) -> Arguments:
        a = inputs(rng)
        return a | {name: (a[name].astype(np.float32) * times + plus).astype(a[name].dtype)}

    return make


def biased(inputs: Inputs, shape: tuple[int, ...]) -> Inputs:
    """The same inputs, with a normal additive mask."""

    def make(rng: np.random.Generator) -> Arguments:
        a = inputs(rng)
        return a | {"mask": rng.standard_normal(shape, np.float32).astype(a["q"].dtype)}

    return make


def dominant_first_key(rng: np.random.Generator) -> Arguments:
    a = normal(64, 256, dtype=np.float16)(rng)
    a["q"][..., 0] = 16
    a["k"][..., 0] = 0
    a["k"][..., 0, 0] = 56
    return a


def nan_past_lengths(rng: np.random.Generator) -> Arguments:
    lens = np.array([37, 128, 90])
    a = normal(1, 128, batch=3, dtype=np.float16, kv_lens=lens)(rng)
    for b, length in enumerate(lens):
        a["k"][b, :, length:] = a["v"][b, :, length:] = np.nan
    return a


def stale(like: Array) -> Array:
    return np.random.default_rng(0).standard_normal(like.shape, np.float32)


def log_total(state: State) -> Array:
    lse: Array = state.top + np.log(state.total)
    return lse


class ScaleInInputType(Kernel):
    """Prefill narrows its base-2 scale factor to the input type and scales the query in it."""

    def product(self, q: Array, k: Array) -> Array:
        if self.q_len <= 8:
            return super().product(q, k)
        factor = rounded(np.array(self.scale() * LOG2E), self.call.q.dtype)
        s: Array = rounded(q * factor, self.call.q.dtype) @ k.T / LOG2E
        return s


class ScaledQueryRounded(Kernel):
    """The query takes the scale first and is then narrowed to its own type again."""

    def product(self, q: Array, k: Array) -> Array:
        s: Array = rounded(q * self.scale(), self.call.q.dtype) @ k.T
        return s


class NarrowIntermediates(Kernel):
    """With bf16 inputs, the products and the running output pass through bf16 buffers."""

    def narrow(self, x: Array) -> Array:
        return rounded(x, BF16) if self.call.q.dtype == BF16 else x

    def product(self, q: Array, k: Array) -> Array:
        return self.narrow(q @ k.T) * self.scale()

    def step(self, state: State, s: Array, v: Array) -> State:
        state = super().step(state, s, v)
        return state._replace(acc=self.narrow(state.acc))


class HalfAccumulatorOverflows(Kernel):
    """The undivided f16 output outgrows f16 (64k keys scaled to 4096, with larger values)."""

    def step(self, state: State, s: Array, v: Array) -> State:
        state = super().step(state, s, v)
        if self.call.q.dtype != np.float16:
            return state
        return state._replace(acc=rounded(state.acc, np.float16))


class ProductOverflowsBeforeScale(Kernel):
    """An f16 call holds its dot products in f16 before the scale has shrunk them."""

    def product(self, q: Array, k: Array) -> Array:
        if self.call.q.dtype != np.float16:
            return super().product(q, k)
        return rounded(q @ k.T, np.float16) * self.scale()


class MaximumOfLatestTile(Kernel):
    """The reference point follows each tile down as well as up, so a steep drop overflows."""

    def step(self, state: State, s: Array, v: Array) -> State:
        top = s.max(1, keepdims=True)
        top = np.where(top == -np.inf, state.top, top)
        p, keep = self.exp(s, top), self.exp(state.top, top)
        total = state.total * keep + p.sum(1, keepdims=True)
        return State(top, total, state.acc * keep + self.weigh(p, v))


class HiddenFirstChunk(Kernel):
    """A mask that hides all of the first 512 keys makes the row subtract -inf from itself."""

    tile = 512

    def exp(self, x: Array, top: Array) -> Array:
        if self.call.mask is None:
            return super().exp(x, top)
        weights: Array = np.exp(x - top)
        return weights


class DecodeDropsScale(Kernel):
    """The path for a single query falls back on the default scale whatever was asked."""

    def scale(self) -> float:
        return float(self.call.q.shape[-1] ** -0.5) if self.q_len == 1 else super().scale()


class FixedScale(Kernel):
    """The default scale is built in, so queries that arrive scaled are scaled once more."""

    def scale(self) -> float:
        return float(self.call.q.shape[-1] ** -0.5)


class PagedDecodeDropsWindow(Kernel):
    """Decoding from pages never learns of the window, and so looks at the whole past."""

    def visible(self, keys: Array) -> Array:
        seen = super().visible(keys)
        if self.call.block_table is not None and self.q_len == 1:
            seen = seen | (keys <= self.positions())
        return seen


class WindowOneTooWide(Kernel):
    """A window's total size is taken for its reach to the left, which admits one more key."""

    def visible(self, keys: Array) -> Array:
        seen, left = super().visible(keys), self.call.window_left
        if left >= 0:
            seen = seen | (keys == self.positions() - left - 1)
        return seen


class LoopStartsAtQueryOffset(Kernel):
    """Without a window, the causal loop begins at the first query and leaves out the cache."""

    def parts(self) -> list[range]:
        c = self.call
        if c.causal and c.align == "bottom_right" and c.window_left < 0:
            return [range(max(self.kv_len - self.q_len, 0), self.kv_len)]
        return super().parts()


class LastTileUnmasked(Kernel):
    """The zero keys that fill up the last tile count, unless another bound hides them."""

    tile = 128

    def merge(self, states: list[State]) -> State:
        c, filler = self.call, -self.kv_len % self.tile
        if filler and not c.causal and c.window_right < 0 and c.mask is None:
            _, zeros, acc = self.start()
            states = [*states, State(zeros, zeros + filler, acc)]
        return super().merge(states)


class PagedDropsSoftcap(Kernel):
    """The paged path is always launched with the softcap off."""

    def cap(self, s: Array) -> Array:
        return super().cap(s) if self.call.block_table is None else s


class BiasBatchStrideCountsHeads(Kernel):
    """A bias shared by heads is stepped through as if it were not (zeros lie past its end)."""

    def load_mask(self, keys: Array) -> Array:
        mask = self.call.mask
        if mask is None or mask.dtype == bool or mask.ndim < 4:
            return super().load_mask(keys)
        if mask.shape[0] == 1 or mask.shape[1] > 1:
            return super().load_mask(keys)
        plane = self.b * self.heads
        if plane >= len(mask):
            return np.zeros((1, len(keys)), np.float32)
        return mask[plane, 0, : self.q_len][:, keys].astype(np.float32)


class MaskRowNotBroadcast(Kernel):
    """Each query advances a row through a one-row mask (zeros lie past its end)."""

    def load_mask(self, keys: Array) -> Array:
        mask = self.call.mask
        if mask is None or mask.ndim < 4 or mask.shape[2] > 1:
            return super().load_mask(keys)
        rows = mask.reshape(-1, mask.shape[3])[:, keys]
        rows = np.where(rows, 0, -np.inf) if rows.dtype == bool else rows
        rows = np.pad(rows.astype(np.float32), ((0, self.q_len), (0, 0)))
        first = self.b % mask.shape[0] * mask.shape[1] + self.h % mask.shape[1]
        return rows[first : first + self.q_len]


class PrefixAndSuffix(Kernel):
    """A correct base that attends to the cached keys and to the new keys apart."""

    def extends(self) -> bool:
        return self.call.causal and self.call.align == "bottom_right" and self.q_len > 1

    def parts(self) -> list[range]:
        cached = self.kv_len - self.q_len
        if self.extends() and cached > 0:
            return [range(cached), range(cached, self.kv_len)]
        return super().parts()


class MergeInWrongBase(PrefixAndSuffix):
    """Cached and new keys report base-2 log totals to a merge that reads them as natural."""

    def run(self, part: range) -> State:
        state = super().run(part)
        if len(self.parts()) == 1:
            return state
        return State(log_total(state) * LOG2E, np.ones_like(state.total), self.finish(state))


class EmptyPrefixWeighsInfinity(PrefixAndSuffix):
    """Batched beside a sequence with a cache, one without merges a log total of +inf."""

    def any_cached(self) -> bool:
        c, own = self.call, self.b
        cached = False
        for self.b in range(len(c.q) if c.cu_seqlens_q is None else len(c.cu_seqlens_q) - 1):
            queries, keys = self.lengths()
            cached |= keys > queries
        self.b = own
        return cached

    def merge(self, states: list[State]) -> State:
        if self.extends() and self.kv_len == self.q_len and self.any_cached():
            _, zeros, acc = self.start()
            states = [State(zeros + np.inf, zeros + 1, acc), *states]
        return super().merge(states)


class MergeReadsOverwrittenTotal(Kernel):
    """Channels that spill into the next 128 threads merge with an already updated log total.

    The race is always lost here, and the chunks are scaled to 512 keys.
    """

    split = 512

    def merge(self, states: list[State]) -> State:
        thread = np.arange(self.call.v.shape[-1]) // (16 // self.call.v.dtype.itemsize)
        first = (np.arange(self.q_len)[:, None] * self.heads + self.h) * (thread[-1] + 1)
        late = (first + thread) // 128 > first // 128
        lse, out = log_total(states[0]), self.finish(states[0])
        for state in states[1:]:
            other = log_total(state)
            merged = np.logaddexp(lse, other)
            own = np.where(late, merged, lse)
            both = np.logaddexp(own, other)
            out = out * self.exp(own, both) + self.finish(state) * self.exp(other, both)
            lse = merged
        return State(lse, np.ones_like(lse), out)


class GroupedDecodeDropsBatch(Kernel):
    """Long unmasked grouped decoding reads the first sequence's cache (8192 scaled to 2048)."""

    def load(self, x: Array, keys: Array) -> Array:
        c = self.call
        dense = c.block_table is None and c.cu_seqlens_k is None and c.mask is None
        if dense and self.q_len == 1 and self.group > 1 and self.kv_len >= 2048:
            rows: Array = self.sequence(x, None, 0)[self.h // self.group, keys]
            return rows.astype(np.float32)
        return super().load(x, keys)


class HeadShuffleCollides(Kernel):
    """Blocks are dealt to heads as if the grouping were square, so some heads get no block."""

    def attend(self) -> Array:
        served = {x % self.group * self.group + x // self.group for x in range(self.heads)}
        out = super().attend()
        return out if self.h in served else stale(out)


class SmallHeadUnwritten(Kernel):
    """Paged decoding loops over whole groups of 64 channels, so a smaller head gets no output."""

    def finish(self, state: State) -> Array:
        if self.call.block_table is not None and self.q_len == 1 and state.acc.shape[1] < 64:
            return stale(state.acc)
        return super().finish(state)


class ReadsPastLength(Kernel):
    """A base whose loads run on to the end of the last page, or of the last tile of a cache."""

    def overreads(self) -> bool:
        return self.call.kv_lens is not None

    def parts(self) -> list[range]:
        if not self.overreads():
            return super().parts()
        c = self.call
        room = self.sequence(c.k, c.cu_seqlens_k, 0 if c.block_table is not None else self.b)
        if c.block_table is not None:
            return [range(self.kv_len + -self.kv_len % room.shape[1])]
        return [range(min(self.kv_len + -self.kv_len % self.tile, room.shape[1]))]

    def load_mask(self, keys: Array) -> Array:
        return super().load_mask(np.minimum(keys, self.kv_len - 1))


class PaddingValuesTimesZero(ReadsPastLength):
    """Values past a cache's length get no weight but are still multiplied, so NaN gets in."""

    tile = 128


class LastPageScored(ReadsPastLength):
    """Paged decoding scores the unused slots of the last page like any others."""

    def overreads(self) -> bool:
        return self.call.block_table is not None and self.q_len == 1

    def visible(self, keys: Array) -> Array:
        seen: Array = super().visible(keys) | (keys >= self.kv_len)
        return seen


BUGS = [
    Bug(
        "scale_in_input_type",
        ("rounding", "scale"),
        "https://github.com/ml-explore/mlx/pull/3119",
        normal(128, 256, d=128, gain=8),
        ScaleInInputType,
    ),
    Bug(
        "scaled_query_rounded",
        ("rounding",),
        "https://github.com/antirez/h3.c/issues/3",
        normal(32, 32, heads=(8, 2), d=128, gain=8, causal=True),
        ScaledQueryRounded,
    ),
    Bug(
        "narrow_intermediates",
        ("rounding",),
        "https://github.com/tenstorrent/tt-metal/pull/41683",
        normal(256, 256, gain=6, causal=True),
        NarrowIntermediates,
    ),
    Bug(
        "half_accumulator_overflows",
        ("range",),
        "https://github.com/ikawrakow/ik_llama.cpp/pull/1196",
        changed(normal(4, 4096, d=128, dtype=np.float16, gain=0.1), "v", plus=32),
        HalfAccumulatorOverflows,
    ),
    Bug(
        "product_overflows_before_scale",
        ("range",),
        "https://github.com/flashlight/flashlight/pull/448",
        changed(normal(64, 128, dtype=np.float16, gain=56), "k", times=56),
        ProductOverflowsBeforeScale,
    ),
    Bug(
        "maximum_of_latest_tile",
        ("range",),
        "https://github.com/tile-ai/tilelang/pull/1148",
        dominant_first_key,
        MaximumOfLatestTile,
    ),
    Bug(
        "hidden_first_chunk",
        ("range", "normalisation"),
        "https://github.com/pytorch/executorch/pull/10466",
        normal(
            1,
            700,
            dtype=np.float32,
            mask=np.where(abs(np.arange(700) - 545) <= 30, 0, -np.inf).astype(np.float32)[None],
        ),
        HiddenFirstChunk,
    ),
    Bug(
        "decode_drops_scale",
        ("scale",),
        "https://github.com/openvinotoolkit/openvino/pull/31074",
        normal(1, 448, dtype=np.float16, gain=0.125, scale=1.0),
        DecodeDropsScale,
    ),
    Bug(
        "fixed_scale",
        ("scale",),
        "https://github.com/AI-Hypercomputer/maxtext/issues/3138",
        normal(128, 128, d=192, gain=192**-0.5, scale=1.0, causal=True),
        FixedScale,
    ),
    Bug(
        "paged_decode_drops_window",
        ("visibility",),
        "https://github.com/EricLBuehler/mistral.rs/issues/2094",
        paged(normal(1, 1024, batch=2, heads=(8, 2), causal=True, window_left=511), [900, 300]),
        PagedDecodeDropsWindow,
    ),
    Bug(
        "window_one_too_wide",
        ("visibility",),
        "https://github.com/zml/zml/pull/763",
        normal(256, 256, causal=True, window_left=127),
        WindowOneTooWide,
    ),
    Bug(
        "loop_starts_at_query_offset",
        ("visibility",),
        "https://github.com/openai/gpt-oss/pull/196",
        normal(64, 192, heads=(8, 2), causal=True),
        LoopStartsAtQueryOffset,
    ),
    Bug(
        "last_tile_unmasked",
        ("visibility", "normalisation"),
        "https://github.com/moonmath-ai/LiteAttention/pull/3",
        normal(300, 300, d=128),
        LastTileUnmasked,
    ),
    Bug(
        "paged_drops_softcap",
        ("bias",),
        "https://github.com/vllm-project/vllm-metal/pull/666",
        paged(
            normal(8, 256, batch=2, heads=(8, 4), gain=10, causal=True, softcap=50.0), [256, 170]
        ),
        PagedDropsSoftcap,
    ),
    Bug(
        "bias_batch_stride_counts_heads",
        ("indexing", "bias"),
        "https://github.com/microsoft/onnxruntime/pull/24017",
        biased(normal(48, 96, batch=3, heads=(2, 2), dtype=np.float32), (3, 1, 48, 96)),
        BiasBatchStrideCountsHeads,
    ),
    Bug(
        "mask_row_not_broadcast",
        ("indexing", "bias"),
        "https://github.com/openvinotoolkit/openvino/pull/30698",
        biased(normal(64, 128, batch=2, dtype=np.float16), (2, 4, 1, 128)),
        MaskRowNotBroadcast,
    ),
    Bug(
        "merge_in_wrong_base",
        ("normalisation",),
        "https://github.com/vllm-project/vllm/pull/52796",
        normal(64, 576, d=128, causal=True),
        MergeInWrongBase,
    ),
    Bug(
        "empty_prefix_weighs_infinity",
        ("normalisation", "range"),
        "https://github.com/vllm-project/vllm/pull/15492",
        packed(normal(80, 272, causal=True), [32, 48], [224, 48]),
        EmptyPrefixWeighsInfinity,
    ),
    Bug(
        "merge_reads_overwritten_total",
        ("normalisation",),
        "https://github.com/local-inference-lab/vllm/pull/468",
        normal(32, 1024, d=192),
        MergeReadsOverwrittenTotal,
    ),
    Bug(
        "grouped_decode_drops_batch",
        ("indexing",),
        "https://github.com/ml-explore/mlx/pull/4431",
        normal(1, 2048, batch=2, heads=(8, 1), dtype=np.float16),
        GroupedDecodeDropsBatch,
    ),
    Bug(
        "head_shuffle_collides",
        ("indexing", "garbage"),
        "https://github.com/HazyResearch/HipKittens/pull/22",
        normal(64, 64, heads=(8, 4), d=128),
        HeadShuffleCollides,
    ),
    Bug(
        "small_head_unwritten",
        ("garbage",),
        "https://github.com/vllm-project/vllm/pull/34570",
        paged(normal(1, 128, batch=2, heads=(8, 2), d=32), [128, 75]),
        SmallHeadUnwritten,
    ),
    Bug(
        "padding_values_times_zero",
        ("garbage",),
        "https://github.com/Dao-AILab/flash-attention/issues/1745",
        nan_past_lengths,
        PaddingValuesTimesZero,
    ),
    Bug(
        "last_page_scored",
        ("garbage", "visibility"),
        "https://github.com/hw-native-sys/simpler/pull/72",
        paged(normal(1, 128, batch=2, heads=(8, 1), dtype=np.float16), [100, 53]),
        LastPageScored,
    ),
]
