"""Held-out faults: model-written, model-labelled re-creations of public reports.

They measure diagnosis and must not be read while tuning it. Each follows the cause that its report
states, not the original code. Tile and split sizes that a report leaves open are chosen here.
"""

import numpy as np

from bench.bugs.kernel import (
    BF16,
    LOG2E,
    Arguments,
    Array,
    Bug,
    Inputs,
    Kernel,
    State,
    normal,
    paged,
    rounded,
)


def log_sum(state: State) -> Array:
    lse: Array = state.top + np.log(state.total)
    return lse


class WindowOneWider(Kernel):
    """A sliding window reaches one key further into the past than was asked."""

    def visible(self, keys: Array) -> Array:
        seen, left = super().visible(keys), self.call.window_left
        return seen | (self.positions() - keys == left + 1) if left >= 0 else seen


class RowsPastWindowUnwritten(Kernel):
    """A windowed prefill computes one window's worth of rows, and the rest keep old contents."""

    def attend(self) -> Array:
        output, left = super().attend(), self.call.window_left
        if left >= 0:
            rest = output[left + 1 :]
            rest[:] = np.random.default_rng([self.b, self.h]).standard_normal(rest.shape)
        return output


class RunningOutputOverflows(Kernel):
    """The undivided f16 output overflows on long rows (here 4096 keys, scaled down from 32k)."""

    def step(self, state: State, s: Array, v: Array) -> State:
        state = super().step(state, s, v)
        half = self.call.q.dtype == np.float16
        return state._replace(acc=rounded(state.acc, np.float16)) if half else state


class DecodeCapsHiddenKeys(Kernel):
    """Decoding hides keys first and caps second, which gives the hidden ones a finite logit."""

    def scores(self, q: Array, keys: Array) -> Array:
        s, limit = super().scores(q, keys), self.call.softcap
        return np.where(self.visible(keys), s, -limit) if limit and self.q_len == 1 else s


class PrefillSkipsCap(Kernel):
    """Prefill at any head size but 128 takes a path that never applies the softcap."""

    def cap(self, s: Array) -> Array:
        return s if self.q_len > 1 and self.call.q.shape[-1] != 128 else super().cap(s)


class UnscaledProductInHalf(Kernel):
    """For f16 inputs the dot product is held in f16 until it is scaled, and can overflow there."""

    def product(self, q: Array, k: Array) -> Array:
        if self.call.q.dtype != np.float16:
            return super().product(q, k)
        return rounded(q @ k.T, np.float16) * self.scale()


class LastPageReadWhole(Kernel):
    """The unused slots of the last page get a weight of zero, but their values are multiplied."""

    def parts(self) -> list[range]:
        c = self.call
        if c.block_table is None:
            return super().parts()
        page = self.sequence(c.k, None, 0).shape[1]
        return [range(-(-self.kv_len // page) * page)]

    def load_mask(self, keys: Array) -> Array:
        return super().load_mask(np.minimum(keys, self.kv_len - 1))


class MaximumStartsFinite(Kernel):
    """The running maximum starts at a raw product of -50000, so lower rows underflow to zero."""

    def start(self) -> State:
        state = super().start()
        return state._replace(top=np.full_like(state.top, -5e4 * abs(self.scale())))


class MergeInWrongBase(Kernel):
    """Chunks of 1024 keys (scaled down from 8192) give base-2 log-sums, merged as natural ones."""

    split = 1024

    def attend(self) -> Array:
        parts = [self.run(part) for part in self.parts()]
        parts[0] = self.merge([parts[0], *self.sink()])
        states = [State(log_sum(p) * LOG2E, np.ones_like(p.total), self.finish(p)) for p in parts]
        return self.finish(self.merge(states))


class PageTailsSkipped(Kernel):
    """Addresses count whole tiles of 128 per page, and so jump over what is left of each page."""

    def load(self, x: Array, keys: Array) -> Array:
        table = self.call.block_table
        if table is not None:
            size = self.sequence(x, None, 0).shape[1]
            page, slot = np.divmod(keys, size // 128 * 128 or size)
            keys = page % table.shape[1] * size + slot
        return super().load(x, keys)


class PrefillIgnoresPageTable(Kernel):
    """With more than one query, the pool is read in storage order and not through the table."""

    def load(self, x: Array, keys: Array) -> Array:
        c = self.call
        if c.block_table is None or self.q_len == 1:
            return super().load(x, keys)
        pool = x.swapaxes(1, 2) if c.layout == "blhd" else x
        page, slot = np.divmod(keys, pool.shape[2])
        pages = (self.b * c.block_table.shape[1] + page) % len(pool)
        rows: Array = pool[pages, self.h // self.group, slot]
        return rows.astype(np.float32)


class CausalInFours(Kernel):
    """In 16-bit types, four neighbouring queries share the causal limit of the last of them."""

    def visible(self, keys: Array) -> Array:
        c, seen = self.call, super().visible(keys)
        if not c.causal or c.q.dtype == np.float32:
            return seen
        last = self.positions()[np.minimum(np.arange(self.q_len) | 3, self.q_len - 1)]
        leaked: Array = (keys > self.positions()) & (keys <= last)
        return seen | leaked


class MaskOfFirstSequence(Kernel):
    """For up to 8 queries, a mask that the heads share is always read at the first sequence."""

    def load_mask(self, keys: Array) -> Array:
        mask, b = self.call.mask, self.b
        if mask is not None and mask.ndim == 4 and mask.shape[1] == 1 and self.q_len <= 8:
            self.b = 0
        part = super().load_mask(keys)
        self.b = b
        return part


class SingleComputedInHalf(Kernel):
    """A call in f32 runs the f16 variant, with its operands and running output in f16."""

    def narrow(self, x: Array) -> Array:
        return rounded(x, np.float16) if self.call.q.dtype == np.float32 else x

    def product(self, q: Array, k: Array) -> Array:
        return super().product(self.narrow(q), self.narrow(k))

    def weigh(self, p: Array, v: Array) -> Array:
        return super().weigh(self.narrow(p), self.narrow(v))

    def step(self, state: State, s: Array, v: Array) -> State:
        state = super().step(state, s, v)
        return state._replace(acc=self.narrow(state.acc))


class ScaleOfPaddedHead(Kernel):
    """Heads of 65 to 127 channels are padded to 128, and the default scale follows the padding."""

    def scale(self) -> float:
        padded = self.call.scale is None and 64 < self.call.q.shape[-1] < 128
        return float(128**-0.5) if padded else super().scale()


class MergeExponentiatesLogSums(Kernel):
    """Blocks of 256 keys are merged by exponentiating their log-sums in f64, with no shift."""

    split = 256

    def merge(self, states: list[State]) -> State:
        if len(states) == 1:
            return states[0]
        sums = np.stack([log_sum(state) for state in states]).astype(np.float64)
        lse = np.log(np.exp(sums).sum(0))
        acc = (self.exp(sums, lse) * np.stack([self.finish(state) for state in states])).sum(0)
        return State(lse, np.ones_like(lse), acc)


class ScaleCastToInteger(Kernel):
    """A given scale loses its fraction on the way in, and zero then stands for the default."""

    def scale(self) -> float:
        return float(int(self.call.scale or 0) or self.call.q.shape[-1] ** -0.5)


class DecodeLosesAlibi(Kernel):
    """ALiBi is built for the length of the queries, so a lone query broadcasts a single zero."""

    def bias(self, keys: Array) -> Array:
        return self.load_mask(keys) if self.q_len == 1 else super().bias(keys)


class CausalIgnoresPrefix(Kernel):
    """The causal limit of a prefill chunk is not moved past the keys that were already cached."""

    def positions(self) -> Array:
        if self.call.causal and self.q_len > 1:
            return np.arange(self.q_len)[:, None]
        return super().positions()


class RecycledPagesInFirstTile(Kernel):
    """Paged decoding loads the window's first tile whole and adds -inf, which leaves NaN as is."""

    tile = 256

    def scores(self, q: Array, keys: Array) -> Array:
        s, seen = super().scores(q, keys), self.visible(keys)
        if self.call.block_table is None or self.q_len > 1 or not seen.any():
            return s
        return np.where(seen, s, self.product(q, self.load(self.call.k, keys)) - np.inf)


class SkippedRescaleKeepsNewWeights(Kernel):
    """If the maximum grows at most 8 bits, the old one is kept, yet the tile uses the new one."""

    tile = 128

    def step(self, state: State, s: Array, v: Array) -> State:
        new = super().step(state, s, v)
        p, skip = self.exp(s, new.top), (new.top - state.top) * LOG2E <= 8
        return State(
            np.where(skip, state.top, new.top),
            np.where(skip, state.total + p.sum(1, keepdims=True), new.total),
            np.where(skip, state.acc + self.weigh(p, v), new.acc),
        )


class ProductAndSumInBf16(Kernel):
    """The buffers for dot products and for the running denominator are bf16."""

    def product(self, q: Array, k: Array) -> Array:
        return rounded(q @ k.T, BF16) * self.scale()

    def step(self, state: State, s: Array, v: Array) -> State:
        state = super().step(state, s, v)
        return state._replace(total=rounded(state.total, BF16))


class TilePaddingCapped(Kernel):
    """With a softcap and no mask, the padding of the last tile is capped into the denominator."""

    def step(self, state: State, s: Array, v: Array) -> State:
        c, missing = self.call, self.tile - len(v)
        masked = c.mask is not None or c.causal or max(c.window_left, c.window_right) >= 0
        if c.softcap and not masked:
            s = np.pad(s, ((0, 0), (0, missing)), constant_values=-c.softcap)
            v = np.pad(v, ((0, missing), (0, 0)))
        return super().step(state, s, v)


class HeadSizeFixed(Kernel):
    """The head size is a constant 64, so further channels are neither read nor computed."""

    def load(self, x: Array, keys: Array) -> Array:
        rows = super().load(x, keys)
        rows[:, 64:] = 0
        return rows


def outlier_channel(queries: int, keys: int, q: float, k: float, half: bool = False) -> Inputs:
    """Normal inputs, but for one channel of the first head that is `q` and `k` in every row."""

    def make(rng: np.random.Generator) -> Arguments:
        a = normal(queries, keys, d=64 if half else 128, dtype=np.float16 if half else BF16)(rng)
        a["q"][:, 0, :, 5], a["k"][:, 0, :, 5] = q, k
        return a

    return make


def large_value_channel(rng: np.random.Generator) -> Arguments:
    a = normal(16, 4096, heads=(4, 2), d=128, dtype=np.float16, gain=0.5, causal=True)(rng)
    a["v"][..., 9] += 120
    return a


def unwritten_tails(rng: np.random.Generator) -> Arguments:
    a = paged(normal(1, 384, batch=2, dtype=np.float16), [375, 208])(rng)
    for name in "kv":
        a[name][a["block_table"][0, -1], :, 375 % 16 :] = np.nan
    return a


def recycled_pages(rng: np.random.Generator) -> Arguments:
    """Only k is spoilt, since the control also multiplies hidden values by zero."""
    inputs = normal(1, 1024, batch=2, heads=(8, 2), d=128, causal=True, window_left=511)
    a = paged(inputs, [900, 400])(rng)
    a["k"][a["block_table"][0, : (900 - 512) // 16]] = np.nan
    return a


def mask_per_sequence(rng: np.random.Generator) -> Arguments:
    mask = np.zeros((2, 1, 8, 48), np.float32)
    mask[0, 0, 4:, :24] = -np.inf
    return normal(8, 48, batch=2, dtype=np.float32, mask=mask)(rng)


BUGS = [
    Bug(
        "window_one_wider",
        ("visibility",),
        "https://github.com/sgl-project/sglang/pull/34273",
        normal(128, 384, heads=(4, 2), causal=True, window_left=127),
        WindowOneWider,
    ),
    Bug(
        "rows_past_window_unwritten",
        ("garbage",),
        "https://github.com/nntrainer/nntrainer/pull/3989",
        normal(623, 623, heads=(2, 1), dtype=np.float32, causal=True, window_left=511),
        RowsPastWindowUnwritten,
    ),
    Bug(
        "running_output_overflows",
        ("range",),
        "https://github.com/ggml-org/llama.cpp/pull/13975",
        large_value_channel,
        RunningOutputOverflows,
    ),
    Bug(
        "decode_caps_hidden_keys",
        ("visibility", "bias"),
        "https://github.com/flashinfer-ai/flashinfer/pull/350",
        normal(1, 300, d=128, dtype=np.float16, causal=True, window_left=63, softcap=2.0),
        DecodeCapsHiddenKeys,
    ),
    Bug(
        "prefill_skips_cap",
        ("bias",),
        "https://github.com/kekzl/imp/pull/688",
        normal(
            128, 128, heads=(4, 2), d=256, dtype=np.float16, gain=12.0, causal=True, softcap=50.0
        ),
        PrefillSkipsCap,
    ),
    Bug(
        "unscaled_product_in_half",
        ("range",),
        "https://github.com/philipturner/metal-flash-attention/issues/8",
        outlier_channel(128, 128, 280.0, 260.0, half=True),
        UnscaledProductInHalf,
    ),
    Bug(
        "last_page_read_whole",
        ("garbage",),
        "https://github.com/vllm-project/vllm/pull/47305",
        unwritten_tails,
        LastPageReadWhole,
    ),
    Bug(
        "maximum_starts_finite",
        ("range",),
        "https://github.com/flashinfer-ai/flashinfer/issues/4267",
        outlier_channel(1, 256, 448.0, -544.0),
        MaximumStartsFinite,
    ),
    Bug(
        "merge_in_wrong_base",
        ("normalisation",),
        "https://github.com/sgl-project/sglang/pull/35045",
        normal(64, 1280, d=128, causal=True),
        MergeInWrongBase,
    ),
    Bug(
        "page_tails_skipped",
        ("indexing",),
        "https://github.com/tile-ai/TileOPs/pull/1787",
        paged(normal(1, 1536, batch=2, heads=(8, 2), d=128, dtype=np.float16), [960, 768], 192),
        PageTailsSkipped,
    ),
    Bug(
        "prefill_ignores_page_table",
        ("indexing",),
        "https://github.com/golang-design/accel/issues/10",
        paged(normal(96, 96, heads=(4, 2), dtype=np.float32, causal=True), [96]),
        PrefillIgnoresPageTable,
    ),
    Bug(
        "causal_in_fours",
        ("visibility",),
        "https://github.com/pytorch/pytorch/issues/195910",
        normal(64, 64, causal=True),
        CausalInFours,
    ),
    Bug(
        "mask_of_first_sequence",
        ("indexing", "bias"),
        "https://github.com/pytorch/pytorch/pull/184180",
        mask_per_sequence,
        MaskOfFirstSequence,
    ),
    Bug(
        "single_computed_in_half",
        ("rounding",),
        "https://github.com/ggml-org/llama.cpp/issues/28124",
        normal(8, 4096, heads=(16, 1), d=128, dtype=np.float32),
        SingleComputedInHalf,
    ),
    Bug(
        "scale_of_padded_head",
        ("scale",),
        "https://github.com/intel/ipex-llm/pull/12619",
        normal(128, 128, d=80, dtype=np.float16),
        ScaleOfPaddedHead,
    ),
    Bug(
        "merge_exponentiates_log_sums",
        ("range",),
        "https://github.com/NVIDIA/TransformerEngine/pull/716",
        outlier_channel(64, 512, 96.0, 96.0),
        MergeExponentiatesLogSums,
    ),
    Bug(
        "scale_cast_to_integer",
        ("scale",),
        "https://github.com/microsoft/onnxruntime/pull/31956",
        normal(64, 64, d=32, dtype=np.float32, scale=0.5),
        ScaleCastToInteger,
    ),
    Bug(
        "decode_loses_alibi",
        ("bias",),
        "https://github.com/keras-team/keras-hub/pull/2862",
        normal(
            1,
            96,
            dtype=np.float32,
            causal=True,
            alibi_slopes=4 ** -np.arange(1, 5, dtype=np.float32),
        ),
        DecodeLosesAlibi,
    ),
    Bug(
        "causal_ignores_prefix",
        ("visibility",),
        "https://github.com/gittensor-ai-lab/sparkinfer/pull/4",
        normal(64, 256, heads=(4, 2), d=128, causal=True),
        CausalIgnoresPrefix,
    ),
    Bug(
        "recycled_pages_in_first_tile",
        ("garbage",),
        "https://github.com/sgl-project/sglang/pull/32480",
        recycled_pages,
        RecycledPagesInFirstTile,
    ),
    Bug(
        "skipped_rescale_keeps_new_weights",
        ("normalisation",),
        "https://github.com/ROCm/rocm-libraries/pull/6498",
        normal(128, 1024, d=128),
        SkippedRescaleKeepsNewWeights,
    ),
    Bug(
        "product_and_sum_in_bf16",
        ("rounding",),
        "https://github.com/tenstorrent/tt-metal/pull/48753",
        normal(128, 2048, gain=4.0),
        ProductAndSumInBf16,
    ),
    Bug(
        "tile_padding_capped",
        ("normalisation", "visibility"),
        "https://github.com/ggml-org/llama.cpp/pull/29034",
        normal(64, 65, dtype=np.float32, softcap=5.0),
        TilePaddingCapped,
    ),
    Bug(
        "head_size_fixed",
        ("indexing",),
        "https://github.com/triton-lang/triton/issues/621",
        normal(256, 256, heads=(2, 2), d=128, dtype=np.float16, causal=True),
        HeadSizeFixed,
    ),
]
