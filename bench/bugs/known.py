"""Faults that are known by description alone."""

import ml_dtypes
import numpy as np

from bench.bugs.kernel import LOG2E, Arguments, Array, Bug, Kernel, State, normal, paged, rounded


class MergeInWrongBase(Kernel):
    """Two parts are merged with base-2 log-sum-exps taken as natural ones."""

    split = 384

    def merge(self, states: list[State]) -> State:
        return super().merge(
            [
                State((s.top + np.log(s.total)) * LOG2E, np.ones_like(s.total), self.finish(s))
                for s in states
            ]
        )


class SkippedRescale(Kernel):
    """When a rescale is skipped, the tile's weights use the new maximum and the sums the old."""

    def step(self, state: State, s: Array, v: Array) -> State:
        new = super().step(state, s, v)
        p = self.exp(s, new.top)
        old = State(state.top, state.total + p.sum(1, keepdims=True), state.acc + self.weigh(p, v))
        skip = (new.top - state.top) * LOG2E < 8
        return State(*(np.where(skip, a, b) for a, b in zip(old, new, strict=True)))


class FiniteFirstMaximum(Kernel):
    """The running maximum of the raw products starts at -5e4."""

    def start(self) -> State:
        state = super().start()
        return state._replace(top=np.full_like(state.top, -5e4 * self.scale()))


def one_head_far_below_zero(rng: np.random.Generator) -> Arguments:
    a = normal(64, 256)(rng)
    a["q"][:, 1, :, 0], a["k"][:, 1, :, 0] = 255, -255
    return a


class StaleValueTile(Kernel):
    """Every second V tile comes from the tile before."""

    tile = 32

    def load(self, x: Array, keys: Array) -> Array:
        stale = x is self.call.v and keys[0] // self.tile % 2
        return super().load(x, keys - self.tile if stale else keys)


class NoBatchOffset(Kernel):
    """K and V lack the batch offset."""

    def load(self, x: Array, keys: Array) -> Array:
        return super().load(np.broadcast_to(x[:1], x.shape), keys)


class NewestKeysLost(Kernel):
    """Every sequence reads only as many pages as the longest one's window spans."""

    def parts(self) -> list[range]:
        assert self.call.kv_lens is not None
        page, window = self.call.k.shape[2], self.call.window_left + 1
        longest = int(self.call.kv_lens.max())
        span = longest - (longest - window) // page * page
        first = (self.kv_len - window) // page * page
        return [range(first, min(first + span, self.kv_len))]


class PagePaddingAttended(Kernel):
    """Each page of 16 keys is padded to 32 with zeros that take weight."""

    tile = 16

    def step(self, state: State, s: Array, v: Array) -> State:
        return super().step(state, np.pad(s, ((0, 0), (0, 16))), np.pad(v, ((0, 16), (0, 0))))


class UnusedValuesTimesZero(Kernel):
    """NaN in V's unused slots is multiplied by 0."""

    def parts(self) -> list[range]:
        return [range(-(-self.kv_len // self.tile) * self.tile)]


def nan_in_unused_values(rng: np.random.Generator) -> Arguments:
    a = normal(1, 256, batch=2, kv_lens=np.array([256, 250]))(rng)
    a["v"][1, :, 250:] = np.nan
    return a


class UnscaledFp8Weights(Kernel):
    """Weights are cast to e4m3 unscaled, but summed before."""

    def weigh(self, p: Array, v: Array) -> Array:
        return super().weigh(rounded(p, ml_dtypes.float8_e4m3fn), v)


def one_key_far_above(rng: np.random.Generator) -> Arguments:
    a = normal(64, 512)(rng)
    a["q"][..., 0], a["k"][..., 0] = 8, 0
    a["k"][:, :, 0] = 0
    a["k"][:, :, 0, 0] = 8
    a["v"][:, :, 0] /= 8  # Small, as a real sink token's is, or it would drown the error.
    return a


class StaleSplitMerged(Kernel):
    """A split that this call did not write is merged, with an earlier output and log-sum-exp."""

    split = 128

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self.workspace = rng.normal(0, 0.15, (4, 8, 8, 1024)).astype(np.float32)
        self.workspace[..., 0] += 5

    def attend(self) -> Array:
        states, width = [self.run(part) for part in self.parts()], self.call.v.shape[-1]
        slots = self.workspace[self.b % 4, self.h % 8]
        for slot, state in zip(slots, states, strict=False):
            if state.total[0]:
                slot[0] = (state.top + np.log(state.total))[0, 0]
                slot[1 : width + 1] = self.finish(state)[0]
        _, zeros, acc = self.start()
        stale = slots[len(states) : -(-self.call.k.shape[2] // self.split)]
        states += [State(zeros + slot[0], zeros + 1, acc + slot[1 : width + 1]) for slot in stale]
        return self.finish(self.merge(states))


class MaskOffsetWraps(Kernel):
    """The offset into a head's mask has 16 bits."""

    def load_mask(self, keys: Array) -> Array:
        if (mask := self.call.mask) is None:
            return super().load_mask(keys)
        mask = mask[self.b % mask.shape[0], self.h % mask.shape[1]]
        rows = np.arange(self.q_len)[:, None] % mask.shape[0]
        terms: Array = mask.take((rows * mask.shape[1] + keys) % 2**16)
        return terms.astype(np.float32)


def large_mask(rng: np.random.Generator) -> Arguments:
    mask = rng.standard_normal((1, 1, 256, 320), np.float32)
    return normal(256, 320, heads=(1, 1), dtype=np.float32, mask=mask)(rng)


class ScalesLackBatch(Kernel):
    """Keys are stored over their head's largest, and each sequence takes the first's scales."""

    def load(self, x: Array, keys: Array) -> Array:
        rows = super().load(x, keys)
        scales = abs(x[:, self.h // self.group].astype(np.float32)).max((1, 2))
        return rows * (scales[0] / scales[self.b]) if x is self.call.k else rows


BUGS = [
    Bug(
        "merge_in_wrong_base",
        ("normalisation",),
        None,
        normal(64, 448, causal=True),
        MergeInWrongBase,
    ),
    Bug("skipped_rescale", ("normalisation",), None, normal(256, 512, gain=2), SkippedRescale),
    Bug("finite_first_maximum", ("range",), None, one_head_far_below_zero, FiniteFirstMaximum),
    Bug("stale_value_tile", ("indexing",), None, normal(1, 256, d=256), StaleValueTile),
    Bug("no_batch_offset", ("indexing",), None, normal(1, 512, batch=2), NoBatchOffset),
    Bug(
        "newest_keys_lost",
        ("visibility",),
        None,
        paged(normal(1, 512, batch=2, dtype=np.float16, causal=True, window_left=255), [512, 411]),
        NewestKeysLost,
    ),
    Bug(
        "page_padding_attended",
        ("visibility",),
        None,
        paged(normal(1, 208), [208]),
        PagePaddingAttended,
    ),
    Bug(
        "unused_values_times_zero", ("garbage",), None, nan_in_unused_values, UnusedValuesTimesZero
    ),
    Bug("unscaled_fp8_weights", ("rounding", "range"), None, one_key_far_above, UnscaledFp8Weights),
    Bug(
        "stale_split_merged",
        ("garbage",),
        None,
        normal(1, 512, batch=2, kv_lens=np.array([512, 200])),
        StaleSplitMerged,
    ),
    Bug("mask_offset_wraps", ("indexing", "bias"), None, large_mask, MaskOffsetWraps),
    Bug(
        "scales_lack_batch", ("scale", "indexing"), None, normal(16, 128, batch=2), ScalesLackBatch
    ),
]
