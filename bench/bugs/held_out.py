"""Held-out faults: model-written, model-labelled re-creations of public reports.

They measure diagnosis and must not be read while tuning it. Each follows the cause that its report
states, and none was compared with the original kernel. Tile sizes and other details that a report
leaves open are assumed.
"""

from typing import Any

import ml_dtypes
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


def round_up(n: Any, unit: int) -> Any:
    return -(-n // unit) * unit


class Bf16SumPerKey(Kernel):
    """A bf16 decode adds each weighted value row to an output that it keeps in bf16."""

    def attend(self) -> Array:
        if self.q_len != 1 or self.call.q.dtype != BF16:
            return super().attend()
        state = self.merge([self.run(part) for part in self.parts()] + self.sink())
        keys = np.arange(self.kv_len)
        p = self.exp(self.scores(self.load_q(), keys), state.top)
        p = rounded(np.where(state.total == 0, 0, p / state.total), BF16)
        acc = self.start().acc
        for term in p.T * self.load(self.call.v, keys):
            acc = rounded(acc + term, BF16)
        return acc


class Log2FactorRoundedIntoQ(Kernel):
    """The base-two scale is folded into q, which is then stored in the input type."""

    def product(self, q: Array, k: Array) -> Array:
        s: Array = rounded(q * (self.scale() * LOG2E), self.call.q.dtype) @ k.T / LOG2E
        return s


class WeightsFlushedInE4m3(Kernel):
    """Small weights vanish in e4m3 but stay in the denominator (here without fp8 inputs)."""

    def weigh(self, p: Array, v: Array) -> Array:
        weighed: Array = rounded(p, ml_dtypes.float8_e4m3fn) @ v
        return weighed


class Tf32ByDefault(Kernel):
    """Both products of an f32 call cut their operands to ten bits of mantissa."""

    def cut(self, x: Array) -> Array:
        return (x.astype(np.float32).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)

    def product(self, q: Array, k: Array) -> Array:
        return super().product(self.cut(q), self.cut(k))

    def weigh(self, p: Array, v: Array) -> Array:
        if self.call.q.dtype != np.float32:
            return super().weigh(p, v)
        return super().weigh(self.cut(p), self.cut(v))


class RawProductInF16(Kernel):
    """An f16 call holds the unscaled product in f16, where a large one turns infinite."""

    def product(self, q: Array, k: Array) -> Array:
        if self.call.q.dtype != np.float16:
            return super().product(q, k)
        return rounded(q @ k.T, np.float16) * self.scale()


class SinkAgainstLaneMaximum(Kernel):
    """A decode weighs the sink against the maximum of a quarter of each tile, and overflows."""

    def attend(self) -> Array:
        if self.q_len != 1 or self.call.sinks is None or not self.kv_len:
            return super().attend()
        keys = np.arange(self.kv_len)
        s, v = self.scores(self.load_q(), keys), self.load(self.call.v, keys)
        lane = keys % self.tile // (self.tile // 4)
        states = [self.step(self.start(), np.where(lane == i, s, -np.inf), v) for i in range(4)]
        top, total, acc = states[0]
        states[0] = State(top, total + np.exp(float(self.call.sinks[self.h]) - top), acc)
        return self.finish(self.merge(states))


class EmptyRowUnguarded(Kernel):
    """A row that the mask hides entirely is normalised like any other, and becomes NaN."""

    def finish(self, state: State) -> Array:
        output: Array = state.acc / state.total
        return output


class FallbackScaleOfOne(Kernel):
    """The path for types other than f16 takes one as its default scale."""

    def scale(self) -> float:
        if self.call.scale is None and self.call.q.dtype != np.float16:
            return 1.0
        return super().scale()


class ScaleFixedByHeadSize(Kernel):
    """The launcher derives the scale from the head size, whatever the model asks for."""

    def scale(self) -> float:
        return float(self.call.q.shape[-1] ** -0.5)


class RemainderMaskOnRows(Kernel):
    """The mask of a partial last tile falls on query rows and leaves the zero padding visible."""

    def step(self, state: State, s: Array, v: Array) -> State:
        missing = self.tile - len(v)
        if missing:
            kept = np.arange(self.q_len)[:, None] % self.tile < len(v)
            s = np.where(kept, np.pad(s, ((0, 0), (0, missing))), -np.inf)
            v = np.pad(v, ((0, missing), (0, 0)))
        return super().step(state, s, v)


class CausalBoundRoundedDown(Kernel):
    """The causal loop bound of 128 packed (query, head) rows is divided by the group with floor."""

    def visible(self, keys: Array) -> Array:
        if not self.call.causal:
            return super().visible(keys)
        rows = np.arange(self.q_len)[:, None]
        block = (rows * self.group + self.h % self.group) // 128
        end = self.positions() - rows + (block + 1) * 128 // self.group
        seen: Array = super().visible(keys) & (keys < round_up(end, self.tile))
        return seen


class SplitsSizedForCausalWindow(Kernel):
    """Splits span only the left window and a query tile, even if later keys are visible."""

    split = 256

    def visible(self, keys: Array) -> Array:
        c = self.call
        if c.causal or c.window_left < 0 or self.kv_len <= self.split:
            return super().visible(keys)
        first = self.positions() - np.arange(self.q_len)[:, None] % 128
        end = np.maximum(first - c.window_left, 0) + round_up(c.window_left + 128, self.split)
        seen: Array = super().visible(keys) & (keys < end)
        return seen


class DiagonalFromTopLeft(Kernel):
    """The causal diagonal starts at the first key, however many more keys there are."""

    def positions(self) -> Array:
        return np.arange(self.q_len)[:, None] if self.call.causal else super().positions()


class TailScoresCleared(Kernel):
    """Without a causal mask, places past the last key get a logit of zero and take weight."""

    def step(self, state: State, s: Array, v: Array) -> State:
        if not self.call.causal:
            missing = self.tile - len(v)
            s, v = np.pad(s, ((0, 0), (0, missing))), np.pad(v, ((0, missing), (0, 0)))
        return super().step(state, s, v)


class CausalLostOnEvenTiles(Kernel):
    """A biased call whose lengths fill whole tiles goes to a variant with no causal mask."""

    tile = 32

    def visible(self, keys: Array) -> Array:
        c = self.call
        if c.causal and c.mask is not None and not (self.q_len % 32 or self.kv_len % 32):
            return np.ones((self.q_len, len(keys)), bool)
        return super().visible(keys)


class AlibiInsideCap(Kernel):
    """ALiBi is added before the softcap, which then squeezes it along with the logit."""

    def scores(self, q: Array, keys: Array) -> Array:
        s = self.product(q, self.load(self.call.k, keys))
        if self.call.alibi_slopes is not None:
            s = s - float(self.call.alibi_slopes[self.h]) * np.abs(keys - self.positions())
        s = self.cap(s.astype(np.float32)) + self.load_mask(keys)
        return np.where(self.visible(keys), s, -np.inf)


class SlopeExponentOffByOne(Kernel):
    """The geometric series of ALiBi slopes starts a term early, so each is too steep."""

    def bias(self, keys: Array) -> Array:
        bias = self.load_mask(keys)
        if self.call.alibi_slopes is not None:
            slope = self.call.alibi_slopes[self.h] * 2 ** (8 / self.heads)
            bias = bias - slope * np.abs(keys - self.positions())
        return bias.astype(np.float32)


class DecodeScalesMask(Kernel):
    """A decode adds the mask ahead of the scale, which shrinks every finite entry."""

    def load_mask(self, keys: Array) -> Array:
        mask = super().load_mask(keys)
        return mask * self.scale() if self.q_len == 1 else mask


class FloatMaskInBooleanKernel(Kernel):
    """A decode hands an additive mask to code for boolean ones, assumed to read it as bytes."""

    def load_mask(self, keys: Array) -> Array:
        mask = self.call.mask
        if mask is None or mask.dtype == bool or self.q_len != 1:
            return super().load_mask(keys)
        mask = mask[(np.newaxis,) * (4 - mask.ndim)]
        places = np.arange(mask.size).reshape(mask.shape)
        row = places[self.b % mask.shape[0], self.h % mask.shape[1], :1][:, keys]
        flags = np.frombuffer(mask.tobytes(), np.uint8)[row]
        return np.where(flags, 0, -np.inf).astype(np.float32)


class NaturalLseMergedInBaseTwo(Kernel):
    """A decode merges two interleaved shards by raising two to their natural log-sums."""

    def attend(self) -> Array:
        if self.q_len != 1 or self.kv_len < 2:
            return super().attend()
        q, shards = self.load_q(), []
        for keys in (np.arange(0, self.kv_len, 2), np.arange(1, self.kv_len, 2)):
            shards.append(
                self.step(self.start(), self.scores(q, keys), self.load(self.call.v, keys))
            )
        shards[0] = self.merge(shards[:1] + self.sink())
        states = [
            State((s.top + np.log(s.total)) / LOG2E, np.ones_like(s.total), self.finish(s))
            for s in shards
        ]
        return self.finish(self.merge(states))


class DividedAtEveryStep(Kernel):
    """A decode divides its accumulator by the running sum on each step (here, each tile)."""

    def run(self, part: range) -> State:
        if self.q_len != 1:
            return super().run(part)
        q, state = self.load_q(), self.start()
        for keys in self.tiles(part):
            state = self.step(state, self.scores(q, keys), self.load(self.call.v, keys))
            state = state._replace(acc=self.finish(state))
        return state._replace(acc=state.acc * state.total)


class EmptySplitDividesByZero(Kernel):
    """A decode with fewer keys than its 16 splits normalises the empty ones and merges the NaN."""

    def attend(self) -> Array:
        if self.q_len != 1:
            return super().attend()
        states = []
        for i in range(16):
            part = range(i * self.kv_len // 16, (i + 1) * self.kv_len // 16)
            state = self.run(part)
            states.append(state if part else state._replace(acc=state.acc / state.total))
        return self.finish(self.merge(states + self.sink()))


class PackedOutputBaseWithoutHeads(Kernel):
    """The start of each packed sequence's output is computed as if a token had one head."""

    def __call__(self, **arguments: Any) -> Array:
        right = super().__call__(**arguments)
        offsets = self.call.cu_seqlens_q
        if offsets is None:
            return right
        flat = np.zeros(right.size, right.dtype)
        for b in range(len(offsets) - 1):
            rows, base = right[offsets[b] : offsets[b + 1]].ravel(), offsets[b] * right.shape[-1]
            flat[base : base + rows.size] = rows
        return flat.reshape(right.shape)


class ValuesAdvanceByTheirWidth(Kernel):
    """A decode moves on by Dk rows of k but by Dv rows of v after each block."""

    def load(self, x: Array, keys: Array) -> Array:
        c = self.call
        if x is c.v and self.q_len == 1:
            block, row = np.divmod(keys, c.k.shape[-1])
            keys = np.minimum(block * c.v.shape[-1] + row, self.kv_len - 1)
        return super().load(x, keys)


class BatchStrideOfOneRow(Kernel):
    """In the flattened tensors a batch entry starts one row after the previous one."""

    def sequence(self, x: Array, offsets: Array | None, b: int) -> Array:
        c = self.call
        if offsets is not None or c.layout != "bhld" or c.block_table is not None:
            return super().sequence(x, offsets, b)
        rows = x.reshape(-1, x.shape[-1])[b : b + x.shape[1] * x.shape[2]]
        return rows.reshape(x.shape[1:])


class MaskBatchMeetsKvHeads(Kernel):
    """Grouping adds an axis to the logits, so a mask's batch axis lines up with the KV heads."""

    def load_mask(self, keys: Array) -> Array:
        mask = self.call.mask
        if mask is None or mask.ndim < 4 or self.group == 1:
            return super().load_mask(keys)
        b, self.b = self.b, self.h // self.group
        part = super().load_mask(keys)
        self.b = b
        return part


class MaskPitchFromShape(Kernel):
    """Mask rows, assumed padded to 16 entries, are addressed by length and not by pitch."""

    def load_mask(self, keys: Array) -> Array:
        if self.call.mask is None:
            return super().load_mask(keys)
        width = self.call.mask.shape[-1]
        mask = super().load_mask(np.arange(width))
        memory = np.pad(mask, ((0, 0), (0, -width % 16))).ravel()
        part: Array = memory[np.arange(len(mask))[:, None] * width + keys]
        return part


class LastPageValuesUnmasked(Kernel):
    """A paged decode gives unused slots of the last page zero weight but still multiplies them."""

    def parts(self) -> list[range]:
        c = self.call
        if c.block_table is None or self.q_len != 1:
            return super().parts()
        return [range(round_up(self.kv_len, c.k.shape[1 if c.layout == "blhd" else 2]))]


class PaddingPageMaskedByAddition(Kernel):
    """Every page of the table is read, and adding -inf fails to hide a NaN in the padding page."""

    def parts(self) -> list[range]:
        c = self.call
        if c.block_table is None:
            return super().parts()
        return [range(c.block_table.shape[1] * c.k.shape[1 if c.layout == "blhd" else 2])]

    def scores(self, q: Array, keys: Array) -> Array:
        s = self.cap(self.product(q, self.load(self.call.k, keys)))
        real = keys < self.kv_len
        s[:, real] += self.bias(keys[real])
        return s + np.where(self.visible(keys), 0, -np.inf).astype(np.float32)


class UnwrittenSplitCells(Kernel):
    """A multi-token decode merges old workspace for rows, assumed idle, that a split skips."""

    split = 128

    def run(self, part: range) -> State:
        state = super().run(part)
        if not 1 < self.q_len <= 16 or self.kv_len <= self.split:
            return state
        rng = np.random.default_rng([self.b, self.h, part.start])
        idle = state.total == 0
        return State(
            np.where(idle, 4 * rng.standard_normal(state.top.shape, np.float32), state.top),
            np.where(idle, 1, state.total),
            np.where(idle, rng.standard_normal(state.acc.shape, np.float32), state.acc),
        )


def shifted(inputs: Inputs, **shifts: float) -> Inputs:
    """The same tensors, with a constant added to some."""

    def make(rng: np.random.Generator) -> Arguments:
        a = inputs(rng)
        return a | {
            n: (a[n].astype(np.float32) + by).astype(a[n].dtype) for n, by in shifts.items()
        }

    return make


def biased(inputs: Inputs, *shape: int) -> Inputs:
    """The same tensors and a normal additive mask."""

    def make(rng: np.random.Generator) -> Arguments:
        a = inputs(rng)
        return a | {"mask": (2 * rng.standard_normal(shape)).astype(a["q"].dtype)}

    return make


def slopes(heads: int) -> Array:
    return (2 ** (-8 * np.arange(1, heads + 1) / heads)).astype(np.float32)


def one_hot_key(rng: np.random.Generator) -> Arguments:
    a = shifted(normal(32, 2048, d=128, gain=0.25), q=0.5, v=0.5)(rng)
    a["k"][:, :, 0] = 1.5
    return a


def hidden_rows(rng: np.random.Generator) -> Arguments:
    mask = np.tril(np.ones((64, 64), bool))
    mask[:, :9] = False
    return normal(64, 64, dtype=np.float32, mask=mask)(rng)


def narrow_values(rng: np.random.Generator) -> Arguments:
    a = normal(1, 512, d=192, dtype=np.float16)(rng)
    return a | {"v": a["v"][..., :128].copy()}


def mask_per_example(rng: np.random.Generator) -> Arguments:
    mask = np.arange(96) < np.array([96, 57]).reshape(2, 1, 1, 1)
    return normal(48, 96, batch=2, heads=(8, 2), dtype=np.float16, mask=mask)(rng)


def unused_slots(rng: np.random.Generator) -> Arguments:
    a = paged(normal(1, 256, batch=2, heads=(8, 2), d=128), [256, 203])(rng)
    a["v"][a["block_table"][1, 203 // 16], :, 203 % 16 :] = np.nan
    return a


def padding_page(rng: np.random.Generator) -> Arguments:
    a = paged(normal(1, 128, batch=2, heads=(8, 2), dtype=np.float16), [128, 41])(rng)
    page = a["block_table"][1, -1]
    a["block_table"][1, 3:] = page
    a["k"][page] = a["v"][page] = np.nan
    return a


BUGS = [
    Bug(
        "bf16_sum_per_key",
        ("rounding",),
        "https://github.com/Xilinx/mlir-air/pull/1606",
        shifted(normal(1, 2048, heads=(8, 2), gain=0.5), v=0.5),
        Bf16SumPerKey,
    ),
    Bug(
        "log2_factor_rounded_into_q",
        ("rounding",),
        "https://github.com/InfiniTensor/ninetoothed/pull/203",
        normal(128, 1024, dtype=np.float16, gain=32),
        Log2FactorRoundedIntoQ,
    ),
    Bug(
        "weights_flushed_in_e4m3",
        ("range", "rounding"),
        "https://github.com/flashinfer-ai/flashinfer/pull/5020",
        one_hot_key,
        WeightsFlushedInE4m3,
    ),
    Bug(
        "tf32_by_default",
        ("rounding",),
        "https://github.com/pytorch/pytorch/issues/161022",
        normal(128, 128, dtype=np.float32),
        Tf32ByDefault,
    ),
    Bug(
        "raw_product_in_f16",
        ("range",),
        "https://github.com/mlc-ai/mlc-llm/pull/1638",
        shifted(normal(64, 64, d=80, dtype=np.float16, causal=True), q=30, k=30),
        RawProductInF16,
    ),
    Bug(
        "sink_against_lane_maximum",
        ("range",),
        "https://github.com/vllm-project/vllm-xpu-kernels/pull/514",
        normal(
            1,
            256,
            heads=(8, 1),
            causal=True,
            window_left=31,
            sinks=np.linspace(-1, 3, 8, dtype=np.float32),
        ),
        SinkAgainstLaneMaximum,
    ),
    Bug(
        "empty_row_unguarded",
        ("normalisation",),
        "https://github.com/pytorch/pytorch/issues/156707",
        hidden_rows,
        EmptyRowUnguarded,
    ),
    Bug(
        "fallback_scale_of_one",
        ("scale",),
        "https://github.com/mlc-ai/mlc-llm/pull/3426",
        normal(96, 96, dtype=np.float32),
        FallbackScaleOfOne,
    ),
    Bug(
        "scale_fixed_by_head_size",
        ("scale",),
        "https://github.com/zzhhjjj/gemma-triton-flash-attn/issues/6",
        normal(96, 96, heads=(8, 2), d=256, gain=0.125, causal=True, scale=1.0),
        ScaleFixedByHeadSize,
    ),
    Bug(
        "remainder_mask_on_rows",
        ("visibility",),
        "https://github.com/intel/sycl-tla/pull/813",
        normal(240, 240, dtype=np.float16),
        RemainderMaskOnRows,
    ),
    Bug(
        "causal_bound_rounded_down",
        ("visibility",),
        "https://github.com/flashinfer-ai/flashinfer/pull/1148",
        normal(120, 166, heads=(14, 2), d=128, dtype=np.float16, causal=True),
        CausalBoundRoundedDown,
    ),
    Bug(
        "splits_sized_for_causal_window",
        ("visibility",),
        "https://github.com/flashinfer-ai/flashinfer/pull/4992",
        normal(
            300, 1024, heads=(8, 2), d=128, dtype=np.float16, align="bottom_right", window_left=333
        ),
        SplitsSizedForCausalWindow,
    ),
    Bug(
        "diagonal_from_top_left",
        ("visibility",),
        "https://github.com/NVIDIA/cutlass/issues/2336",
        normal(3, 128, d=128, dtype=np.float16, causal=True),
        DiagonalFromTopLeft,
    ),
    Bug(
        "tail_scores_cleared",
        ("visibility", "normalisation"),
        "https://github.com/tile-ai/tilelang/pull/1222",
        normal(100, 100, dtype=np.float16),
        TailScoresCleared,
    ),
    Bug(
        "causal_lost_on_even_tiles",
        ("visibility",),
        "https://github.com/bledden/triton-msl/pull/7",
        biased(normal(64, 64, dtype=np.float32, causal=True), 1, 4, 64, 64),
        CausalLostOnEvenTiles,
    ),
    Bug(
        "alibi_inside_cap",
        ("bias",),
        "https://github.com/NVIDIA/TransformerEngine/pull/3391",
        normal(128, 128, heads=(8, 8), gain=4, causal=True, softcap=20.0, alibi_slopes=slopes(8)),
        AlibiInsideCap,
    ),
    Bug(
        "slope_exponent_off_by_one",
        ("bias",),
        "https://github.com/paiml/aprender/pull/2143",
        normal(96, 96, heads=(8, 8), dtype=np.float32, causal=True, alibi_slopes=slopes(8)),
        SlopeExponentOffByOne,
    ),
    Bug(
        "decode_scales_mask",
        ("bias",),
        "https://github.com/tenstorrent/tt-metal/issues/55337",
        biased(normal(1, 256, batch=2, heads=(8, 1)), 2, 8, 1, 256),
        DecodeScalesMask,
    ),
    Bug(
        "float_mask_in_boolean_kernel",
        ("bias",),
        "https://github.com/ml-explore/mlx/pull/2068",
        biased(normal(1, 200, dtype=np.float16), 1, 1, 1, 200),
        FloatMaskInBooleanKernel,
    ),
    Bug(
        "natural_lse_merged_in_base_two",
        ("normalisation",),
        "https://github.com/sgl-project/sglang/issues/33064",
        normal(1, 512, batch=2, heads=(8, 1), d=128, gain=3),
        NaturalLseMergedInBaseTwo,
    ),
    Bug(
        "divided_at_every_step",
        ("normalisation",),
        "https://github.com/1bit-MONSTER/1bit-MONSTER/pull/495",
        normal(1, 256, d=128, dtype=np.float16),
        DividedAtEveryStep,
    ),
    Bug(
        "empty_split_divides_by_zero",
        ("normalisation",),
        "https://github.com/ROCm/aiter/pull/3641",
        normal(1, 64, batch=2, heads=(8, 1), d=128, kv_lens=np.array([64, 9])),
        EmptySplitDividesByZero,
    ),
    Bug(
        "packed_output_base_without_heads",
        ("indexing",),
        "https://github.com/NVIDIA/cudnn-frontend/pull/577",
        packed(normal(160, 160, d=128), [48, 80, 32], [48, 80, 32]),
        PackedOutputBaseWithoutHeads,
    ),
    Bug(
        "values_advance_by_their_width",
        ("indexing",),
        "https://github.com/ikawrakow/ik_llama.cpp/pull/2031",
        narrow_values,
        ValuesAdvanceByTheirWidth,
    ),
    Bug(
        "batch_stride_of_one_row",
        ("indexing",),
        "https://github.com/triton-lang/triton/issues/6242",
        normal(128, 128, batch=2, dtype=np.float16, causal=True),
        BatchStrideOfOneRow,
    ),
    Bug(
        "mask_batch_meets_kv_heads",
        ("indexing",),
        "https://github.com/ml-explore/mlx/pull/1574",
        mask_per_example,
        MaskBatchMeetsKvHeads,
    ),
    Bug(
        "mask_pitch_from_shape",
        ("indexing", "bias"),
        "https://github.com/uxlfoundation/oneDNN/pull/4618",
        biased(normal(77, 77, dtype=np.float16), 1, 1, 77, 77),
        MaskPitchFromShape,
    ),
    Bug(
        "last_page_values_unmasked",
        ("garbage",),
        "https://github.com/ROCm/aiter/pull/5401",
        unused_slots,
        LastPageValuesUnmasked,
    ),
    Bug(
        "padding_page_masked_by_addition",
        ("garbage",),
        "https://github.com/nod-ai/amd-shark-ai/pull/665",
        padding_page,
        PaddingPageMaskedByAddition,
    ),
    Bug(
        "unwritten_split_cells",
        ("garbage",),
        "https://github.com/ROCm/aiter/pull/3069",
        normal(16, 260, heads=(8, 1), d=128, causal=True),
        UnwrittenSplitCells,
    ),
]
