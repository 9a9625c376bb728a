"""Held-out faults: model-written, model-labelled re-creations of public reports.

They measure diagnosis, and must not be read while tuning it. Each re-creates the mechanism that
its report states, not the code. Memory that a real kernel would find by chance is made up here.
"""

from typing import Any

import numpy as np

from bench.bugs.kernel import (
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

F16 = np.float16


def leftovers(*shape: int) -> Array:
    """What earlier work left in a buffer."""
    return np.random.default_rng(7).standard_normal(shape, np.float32)


def flat_read(x: Array, index: Array) -> Array:
    """Elements by their flat index, with zeros past the end of the buffer."""
    return np.where(index < x.size, x.ravel()[np.minimum(index, x.size - 1)], 0)


def additive(mask: Array) -> Array:
    return (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask).astype(np.float32)


def slopes(heads: int) -> Array:
    """The usual ALiBi slopes, for any number of heads."""
    base = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(1, base + 1), np.arange(heads - base) + 0.5])
    return np.asarray(2.0 ** (-8 * steps / base), np.float32)


def shifted(inputs: Inputs, where: Any = np.s_[...], **offsets: float) -> Inputs:
    """The same inputs, with constants added to a part of the named tensors."""

    def make(rng: np.random.Generator) -> Arguments:
        a = inputs(rng)
        for name, offset in offsets.items():
            a[name][where] = a[name][where].astype(np.float32) + offset
        return a

    return make


def banded(queries: int, keys: int, width: int) -> Array:
    """An additive mask that shows each query its latest `width` keys."""
    behind = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
    return additive((behind >= 0) & (behind < width))


def token_major(rng: np.random.Generator) -> Arguments:
    a = normal(96, 96, dtype=F16)(rng)
    return {name: x.swapaxes(1, 2).copy() for name, x in a.items()} | {"layout": "blhd"}


def unwritten_page_tails(rng: np.random.Generator) -> Arguments:
    a = paged(normal(1, 128, batch=3, d=128, dtype=F16), [128, 75, 41])(rng)
    for table, length in zip(a["block_table"], a["kv_lens"], strict=True):
        page, slot = np.divmod(np.arange(length, 128), 16)
        a["v"][table[page], :, slot] = np.nan
    return a


class HalfAccumulator(Kernel):
    """The weighted sum of values is held in f16 and updated every 16 keys, whatever the dtype."""

    tile = 16

    def step(self, state: State, s: Array, v: Array) -> State:
        new = super().step(state, s, v)
        return new._replace(acc=rounded(new.acc, F16))


class SplitsStoredNarrow(Kernel):
    """In decode, each split's normalised output passes through the input dtype before merging."""

    split = 256

    def run(self, part: range) -> State:
        state = super().run(part)
        if self.q_len > 1 or self.kv_len <= self.split:
            return state
        return state._replace(acc=rounded(self.finish(state), self.call.q.dtype) * state.total)


class SoftmaxInInputDtype(Kernel):
    """The logits, and their distances from the row's maximum, are kept in the input dtype."""

    tile = 1 << 30

    def scores(self, q: Array, keys: Array) -> Array:
        return rounded(super().scores(q, keys), self.call.q.dtype)

    def exp(self, x: Array, top: Array) -> Array:
        distance = x - np.where(top == -np.inf, 0, top)
        weights: Array = np.exp(rounded(distance, self.call.q.dtype))
        return weights


class HalfProducts(Kernel):
    """In f16 decode, each channel's product is formed in f16 before it joins an f32 sum."""

    def product(self, q: Array, k: Array) -> Array:
        if self.q_len > 1 or self.call.q.dtype != F16:
            return super().product(q, k)
        s: Array = rounded(rounded(q * self.scale(), F16)[:, None] * k, F16).sum(-1)
        return s


class ScaledAfterHalfDot(Kernel):
    """In f16 decode, the dot product must fit in f16 before the scale shrinks it."""

    def product(self, q: Array, k: Array) -> Array:
        if self.q_len > 1 or self.call.q.dtype != F16:
            return super().product(q, k)
        return rounded(q @ k.T, F16) * self.scale()


class ConstantMaximum(Kernel):
    """Paged decode shifts the logits by 10 in place of their maximum."""

    def step(self, state: State, s: Array, v: Array) -> State:
        if self.call.block_table is None or self.q_len > 1:
            return super().step(state, s, v)
        p = np.exp(s - 10)
        total = state.total + p.sum(1, keepdims=True)
        return State(np.full_like(state.top, 10), total, state.acc + p @ v)


class HiddenSplitUnguarded(Kernel):
    """With split keys, a row that sees nothing of a split subtracts -inf from -inf."""

    split = 128

    def exp(self, x: Array, top: Array) -> Array:
        if self.kv_len <= self.split:
            return super().exp(x, top)
        weights: Array = np.exp(x - top)
        return weights


class RootOfScale(Kernel):
    """Both q and k are multiplied by the scale's square root, which a negative scale lacks."""

    def product(self, q: Array, k: Array) -> Array:
        root = np.sqrt(np.float32(self.scale()))
        s: Array = (q * root) @ (k * root).T
        return s


class ScaleFromFusedWidth(Kernel):
    """Where q, k and v could share a buffer, the default scale takes its width as all of q."""

    def scale(self) -> float:
        c = self.call
        if c.scale is not None or self.q_len != self.kv_len:
            return super().scale()
        return float((c.q.shape[-1] * (1 + 2 / self.group)) ** -0.5)


class ScaleNotForwarded(Kernel):
    """The caller's scale never arrives, so the default applies."""

    def scale(self) -> float:
        return float(self.call.q.shape[-1] ** -0.5)


class WindowOneWider(Kernel):
    """A window's size is taken as its reach, which admits one more key on each bounded side."""

    def visible(self, keys: Array) -> Array:
        c, ahead = self.call, keys - self.positions()
        seen: Array = np.broadcast_to(keys < self.kv_len, ahead.shape)
        if c.causal:
            seen = seen & (ahead <= 0)
        if c.window_left >= 0:
            seen = seen & (ahead >= -c.window_left - 1)
        if c.window_right >= 0:
            seen = seen & (ahead <= c.window_right + 1)
        return seen


class PackedLosesCausal(Kernel):
    """The entry point for packed sequences loses the causal flag."""

    def __call__(self, **arguments: Any) -> Array:
        if arguments.get("cu_seqlens_q") is not None:
            arguments["causal"] = False
        return super().__call__(**arguments)


class AlwaysCausal(Kernel):
    """Square attention without a window is causal even when the caller says otherwise."""

    def visible(self, keys: Array) -> Array:
        seen = super().visible(keys)
        if self.q_len == self.kv_len and self.call.window_left < 0:
            seen = seen & (keys <= self.positions())
        return seen


class PaddingLanesCounted(Kernel):
    """Non-causal paged decode counts the zero lanes that fill its last tile of 256 keys."""

    def run(self, part: range) -> State:
        state, lanes = super().run(part), -self.kv_len % 256
        if self.call.block_table is None or self.call.causal or self.q_len > 1 or not lanes:
            return state
        s = np.zeros((1, lanes), np.float32)
        return self.step(state, s, np.zeros((lanes, self.call.v.shape[-1]), np.float32))


class SparePageRead(Kernel):
    """A decoding sequence that ends with a full page also reads the page reserved after it."""

    def lengths(self) -> tuple[int, int]:
        c, (q_len, kv_len) = self.call, super().lengths()
        if c.block_table is not None and q_len == 1:
            page = self.sequence(c.k, None, 0).shape[1]
            if kv_len % page == 0 and 0 < kv_len < page * c.block_table.shape[1]:
                kv_len += page
        return q_len, kv_len


class MaskInsideCap(Kernel):
    """The softcap is applied to the sum of logit and mask, so it bounds the mask too."""

    def scores(self, q: Array, keys: Array) -> Array:
        s = self.cap(self.product(q, self.load(self.call.k, keys)) + self.bias(keys))
        return np.where(self.visible(keys), s, -np.inf)


class OneGeometricSeries(Kernel):
    """ALiBi slopes follow one geometric series even if the head count is no power of two."""

    def bias(self, keys: Array) -> Array:
        if self.call.alibi_slopes is None or self.heads.bit_count() == 1:
            return super().bias(keys)
        slope = 2.0 ** (-8 * (self.h + 1) / self.heads)
        bias: Array = self.load_mask(keys) - slope * np.abs(keys - self.positions())
        return bias.astype(np.float32)


class AlibiByColumn(Kernel):
    """ALiBi grows with the key's index alone, which is equivalent only under a causal mask."""

    def bias(self, keys: Array) -> Array:
        if self.call.alibi_slopes is None:
            return super().bias(keys)
        bias: Array = self.load_mask(keys) + self.call.alibi_slopes[self.h] * keys
        return bias.astype(np.float32)


class CorrectionAlwaysOne(Kernel):
    """Batched decode overwrites the old maximum too early, so earlier keys are never rescaled."""

    def step(self, state: State, s: Array, v: Array) -> State:
        if self.q_len > 1 or len(self.call.q) == 1:
            return super().step(state, s, v)
        tops = np.maximum.accumulate(np.maximum(s, state.top), axis=1)
        p = self.exp(s, tops)
        total = state.total + p.sum(1, keepdims=True)
        return State(tops[:, -1:], total, state.acc + self.weigh(p, v))


class PagedPrefillWithoutSink(Kernel):
    """The paged path for several queries of width 64 leaves the sink out of the denominator."""

    def sink(self) -> list[State]:
        c = self.call
        if c.block_table is not None and self.q_len > 1 and c.q.shape[-1] == 64:
            return []
        return super().sink()


class SinkByFlatRow(Kernel):
    """A row picks its sink by its flat index modulo the heads, which suits only one query."""

    def sink(self) -> list[State]:
        if self.call.sinks is None:
            return []
        rows = (self.b * self.heads + self.h) * self.q_len + np.arange(self.q_len)
        top = self.call.sinks[rows % self.heads].astype(np.float32)[:, None]
        return [state._replace(top=top) for state in super().sink()]


class KeyOffsetsByQueryStride(Kernel):
    """Packed k and v start at offsets computed with the number of query heads."""

    def load(self, x: Array, keys: Array) -> Array:
        offsets = self.call.cu_seqlens_k
        if offsets is None:
            return super().load(x, keys)
        _, heads, d = x.shape
        rows = offsets[self.b] * self.heads + keys * heads + self.h // self.group
        return flat_read(x.astype(np.float32), rows[:, None] * d + np.arange(d))


class HeadOffsetFloored(Kernel):
    """Dividing strides sends every head of a token-major tensor to head 0, to read and write."""

    def attend(self) -> Array:
        if self.call.layout == "blhd" and self.h > 0:
            return np.zeros((self.q_len, self.call.v.shape[-1]), np.float32)
        return super().attend()


class QueryWidthFixed(Kernel):
    """Long grouped decode (scaled down to 2048 keys) loads only 128 channels of the query."""

    def load_q(self) -> Array:
        q = super().load_q()
        if self.q_len == 1 and self.group == 8 and self.kv_len >= 2048:
            q[:, 128:] = 0
        return q


class MaskBatchNotBroadcast(Kernel):
    """Decode steps through a mask shared by the batch, and so reads zeros beyond its end."""

    def load_mask(self, keys: Array) -> Array:
        mask = self.call.mask
        if mask is not None and self.q_len == 1 and self.b >= (len(mask) if mask.ndim == 4 else 1):
            return np.zeros((1, len(keys)), np.float32)
        return super().load_mask(keys)


class MaskStrideOfSlice(Kernel):
    """Once a window cuts the keys to their last few 256s, that count is the mask's row stride."""

    def load_mask(self, keys: Array) -> Array:
        c = self.call
        kept = -(-(c.window_left + self.q_len) // 256) * 256
        if c.mask is None or c.window_left < 0 or c.align != "bottom_right" or kept >= self.kv_len:
            return super().load_mask(keys)
        whole = super().load_mask(np.arange(self.kv_len))
        return flat_read(whole, np.arange(len(whole))[:, None] * kept + keys)


class PageTableOverrun(Kernel):
    """Decode has room for 128 page numbers (scaled down from 1024); later ones get corrupted."""

    def load(self, x: Array, keys: Array) -> Array:
        table = self.call.block_table
        if table is None or self.q_len > 1:
            return super().load(x, keys)
        pool = x.swapaxes(1, 2) if self.call.layout == "blhd" else x
        page, slot = np.divmod(keys, pool.shape[2])
        pages = np.where(page < 128, table[self.b, page], page * 37 % len(pool))
        rows: Array = pool[pages, self.h // self.group, slot]
        return rows.astype(np.float32)


class TailValuesMultiplied(Kernel):
    """Paged decode gives the last page's spare slots no weight, but still multiplies by them."""

    def run(self, part: range) -> State:
        c, state = self.call, super().run(part)
        if c.block_table is None or self.q_len > 1:
            return state
        spare = np.arange(-self.kv_len % self.sequence(c.v, None, 0).shape[1]) + self.kv_len
        return state._replace(acc=state.acc + (0 * self.load(c.v, spare)).sum(0))


class ResetOnlyAtBlockZero(Kernel):
    """Paged state is reset at block 0, which a window can skip, leaving the previous state."""

    previous: State | None = None

    def __call__(self, **arguments: Any) -> Array:
        self.previous = None
        return super().__call__(**arguments)

    def start(self) -> State:
        c, clean = self.call, super().start()
        if c.block_table is None or c.window_left < 0 or not self.q_len or self.previous is None:
            return clean
        if self.positions().min() - c.window_left < self.tile:
            return clean
        return State(*(np.resize(x, y.shape) for x, y in zip(self.previous, clean, strict=True)))

    def run(self, part: range) -> State:
        state, self.previous = super().run(part), None
        return state

    def finish(self, state: State) -> Array:
        self.previous = state
        return super().finish(state)


class WindowResultDropped(Kernel):
    """Windowed decode never copies its result to the output, which keeps what it held."""

    def attend(self) -> Array:
        if self.q_len == 1 and self.call.window_left >= 0:
            stale: Array = leftovers(self.b + 1, self.heads, 1, self.call.v.shape[-1])[
                self.b, self.h
            ]
            return stale
        return super().attend()


BUGS = [
    Bug(
        "half_accumulator",
        ("rounding",),
        "https://github.com/ggml-org/llama.cpp/pull/24984",
        normal(32, 4096, heads=(2, 2), dtype=np.float32),
        HalfAccumulator,
    ),
    Bug(
        "splits_stored_narrow",
        ("rounding",),
        "https://github.com/vllm-project/vllm-xpu-kernels/pull/204",
        shifted(
            shifted(normal(1, 1024, heads=(8, 2), d=128, gain=0.25), v=-8), np.s_[:, :, :512], v=16
        ),
        SplitsStoredNarrow,
    ),
    Bug(
        "softmax_in_input_dtype",
        ("rounding",),
        "https://github.com/tinygrad/tinygrad/pull/12280",
        normal(128, 256, gain=6),
        SoftmaxInInputDtype,
    ),
    Bug(
        "half_products",
        ("range",),
        "https://github.com/ggml-org/llama.cpp/pull/17558",
        shifted(normal(1, 512, heads=(8, 2), d=128, dtype=F16), np.s_[..., 5], q=900, k=900),
        HalfProducts,
    ),
    Bug(
        "scaled_after_half_dot",
        ("range",),
        "https://github.com/microsoft/onnxruntime/pull/24994",
        shifted(normal(1, 384, heads=(12, 2), d=128, dtype=F16), np.s_[..., :4], q=135, k=135),
        ScaledAfterHalfDot,
    ),
    Bug(
        "constant_maximum",
        ("range",),
        "https://github.com/HabanaAI/vllm-fork/issues/275",
        paged(
            shifted(normal(1, 256, batch=2, heads=(7, 1), d=128), np.s_[..., 0], q=150, k=150),
            [256, 170],
        ),
        ConstantMaximum,
    ),
    Bug(
        "hidden_split_unguarded",
        ("range", "normalisation"),
        "https://github.com/ROCm/rocMLIR/pull/2371",
        normal(256, 256, dtype=F16, causal=True),
        HiddenSplitUnguarded,
    ),
    Bug(
        "root_of_scale",
        ("scale",),
        "https://github.com/pytorch/pytorch/pull/105202",
        normal(64, 64, dtype=np.float32, scale=-0.125),
        RootOfScale,
    ),
    Bug(
        "scale_from_fused_width",
        ("scale",),
        "https://github.com/ROCm/hip-ep/pull/621",
        normal(128, 128, heads=(8, 2), d=128, dtype=F16, causal=True),
        ScaleFromFusedWidth,
    ),
    Bug(
        "scale_not_forwarded",
        ("scale",),
        "https://github.com/huggingface/pytorch-image-models/issues/2280",
        normal(197, 197, dtype=np.float32, scale=0.1),
        ScaleNotForwarded,
    ),
    Bug(
        "window_one_wider",
        ("visibility",),
        "https://github.com/huggingface/transformers/issues/39408",
        normal(256, 256, causal=True, window_left=63),
        WindowOneWider,
    ),
    Bug(
        "packed_loses_causal",
        ("visibility",),
        "https://github.com/huggingface/candle/pull/3606",
        packed(normal(200, 200, dtype=F16, causal=True), [70, 33, 97], [70, 33, 97]),
        PackedLosesCausal,
    ),
    Bug(
        "always_causal",
        ("visibility",),
        "https://github.com/karpathy/nanochat/pull/805",
        normal(64, 64, batch=2, dtype=np.float32),
        AlwaysCausal,
    ),
    Bug(
        "padding_lanes_counted",
        ("visibility", "normalisation"),
        "https://github.com/flashinfer-ai/flashinfer/issues/3716",
        paged(normal(1, 512, batch=2, heads=(8, 8), d=128), [300, 100]),
        PaddingLanesCounted,
    ),
    Bug(
        "spare_page_read",
        ("garbage", "visibility"),
        "https://github.com/pegainfer-project/pegainfer/issues/291",
        paged(normal(1, 160, batch=3, heads=(8, 2), d=128), [96, 101, 144]),
        SparePageRead,
    ),
    Bug(
        "mask_inside_cap",
        ("bias",),
        "https://github.com/emmtrix/emx-onnx-cgen/pull/731",
        normal(48, 96, dtype=np.float32, softcap=2.0, mask=banded(48, 96, 40)),
        MaskInsideCap,
    ),
    Bug(
        "one_geometric_series",
        ("bias",),
        "https://github.com/ml-explore/mlx/pull/3071",
        normal(128, 128, heads=(6, 6), dtype=F16, causal=True, alibi_slopes=slopes(6)),
        OneGeometricSeries,
    ),
    Bug(
        "alibi_by_column",
        ("bias",),
        "https://github.com/Dao-AILab/flash-attention/pull/540",
        normal(128, 128, heads=(8, 8), dtype=F16, alibi_slopes=slopes(8)),
        AlibiByColumn,
    ),
    Bug(
        "correction_always_one",
        ("normalisation",),
        "https://github.com/paiml/aprender/issues/2753",
        normal(1, 200, batch=4, heads=(6, 1), d=128, dtype=np.float32, gain=2),
        CorrectionAlwaysOne,
    ),
    Bug(
        "paged_prefill_without_sink",
        ("normalisation",),
        "https://github.com/openvinotoolkit/openvino/pull/36039",
        paged(
            normal(
                128,
                128,
                heads=(8, 1),
                dtype=F16,
                causal=True,
                sinks=np.linspace(1, 6, 8, dtype=np.float32),
            ),
            [128],
        ),
        PagedPrefillWithoutSink,
    ),
    Bug(
        "sink_by_flat_row",
        ("indexing", "normalisation"),
        "https://github.com/modular/modular/pull/6591",
        normal(24, 96, heads=(8, 2), causal=True, sinks=np.linspace(1, 6, 8, dtype=np.float32)),
        SinkByFlatRow,
    ),
    Bug(
        "key_offsets_by_query_stride",
        ("indexing",),
        "https://github.com/jax-ml/jax/pull/39521",
        packed(normal(256, 256, heads=(8, 2), causal=True), [24, 40, 192], [24, 40, 192]),
        KeyOffsetsByQueryStride,
    ),
    Bug(
        "head_offset_floored",
        ("indexing",),
        "https://github.com/BobMcDear/attorch/issues/14",
        token_major,
        HeadOffsetFloored,
    ),
    Bug(
        "query_width_fixed",
        ("indexing",),
        "https://github.com/gittensor-ai-lab/sparkinfer/issues/330",
        paged(normal(1, 2048, heads=(8, 1), d=256), [2048]),
        QueryWidthFixed,
    ),
    Bug(
        "mask_batch_not_broadcast",
        ("indexing", "bias"),
        "https://github.com/tenstorrent/tt-metal/pull/42846",
        normal(
            1, 256, batch=4, heads=(8, 2), mask=additive(np.arange(256) < 128).reshape(1, 1, 1, -1)
        ),
        MaskBatchNotBroadcast,
    ),
    Bug(
        "mask_stride_of_slice",
        ("indexing", "bias"),
        "https://github.com/ikawrakow/ik_llama.cpp/pull/2087",
        normal(
            32,
            640,
            heads=(8, 1),
            dtype=F16,
            causal=True,
            window_left=127,
            mask=banded(32, 640, 128),
        ),
        MaskStrideOfSlice,
    ),
    Bug(
        "page_table_overrun",
        ("indexing", "garbage"),
        "https://github.com/tenstorrent/tt-metal/pull/16059",
        paged(normal(1, 3072, batch=2, heads=(4, 1)), [3000, 1500]),
        PageTableOverrun,
    ),
    Bug(
        "tail_values_multiplied",
        ("garbage",),
        "https://github.com/vllm-project/vllm/pull/936",
        unwritten_page_tails,
        TailValuesMultiplied,
    ),
    Bug(
        "reset_only_at_block_zero",
        ("garbage",),
        "https://github.com/vllm-project/tpu-inference/pull/1954",
        paged(
            normal(1, 512, batch=2, heads=(4, 2), d=128, causal=True, window_left=127), [150, 480]
        ),
        ResetOnlyAtBlockZero,
    ),
    Bug(
        "window_result_dropped",
        ("garbage",),
        "https://github.com/vllm-project/vllm-ascend/pull/6558",
        normal(1, 320, batch=2, heads=(8, 4), d=128, causal=True, window_left=127),
        WindowResultDropped,
    ),
]
